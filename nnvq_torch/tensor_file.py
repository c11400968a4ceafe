"""A safetensors file with a JSON header, a format version and a checksum."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from nnvq_torch.errors import InputError
from nnvq_torch.files import utf8_name, write_whole

FORMAT_VERSION = 2
_KEY = "nnvq_torch"  # one key, because safetensors writes several in no fixed order
_MAX_HEADER_BYTES = 1 << 20  # far above what a model has


def write_tensors(path: Path, tensors: dict[str, Tensor], header: dict[str, Any]) -> None:
    """Store `tensors` with `header`. The same content always gives the same bytes."""
    tensors = {
        name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()
    }
    header = {"format_version": FORMAT_VERSION, **header}
    text = json.dumps({**header, "sha256": digest(tensors, header)})
    write_whole(path, safetensors.torch.save(tensors, {_KEY: text}))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and header of an undamaged file."""
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    try:
        with open_safetensors(path) as file:
            text = (file.metadata() or {}).get(_KEY)
            if text is None:
                raise InputError(f"{path} is damaged, or nnvq_torch did not write it")
            header = json.loads(text)
            # Copies, since the tensors would otherwise change with the mapped file.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, json.JSONDecodeError, RecursionError) as error:
        cause = "truncated" if _is_truncated(path, error) else "damaged or not a model file"
        raise InputError(f"{path} is {cause}: {error}") from None
    _check_version(path, header, tensors)
    if header.pop("sha256", None) != digest(tensors, header):
        raise InputError(f"{path} is damaged: its checksum does not match")
    return tensors, header


def is_tensor_file(path: Path) -> bool:
    """Whether `write_tensors` wrote the file, by its first bytes."""
    with path.open("rb") as file:
        return f'{{"__metadata__":{{"{_KEY}"'.encode() in file.read(64)


@contextmanager
def open_safetensors(path: Path) -> Iterator[Any]:
    """Any safetensors file, mapped."""
    with utf8_name(path) as name, safetensors.safe_open(name, "pt") as file:
        yield file


def _is_truncated(path: Path, error: Exception) -> bool:
    """Whether the file ends within its tensors, or within a header that no tensor follows."""
    with path.open("rb") as file:
        size, text = int.from_bytes(file.read(8), "little"), file.read(_MAX_HEADER_BYTES)
    unclosed = b'{"'.startswith(text[:2]) and b"]}}" not in text.rstrip()[:-1]
    return (unclosed and len(text) <= size) or not text or "not fully covered" in str(error)


def _check_version(path: Path, header: Any, tensors: dict[str, Tensor]) -> None:
    version = header.get("format_version") if isinstance(header, dict) else None
    if not isinstance(version, int) or version < 1:
        raise InputError(f"{path} is damaged: it has no valid format version")
    if version > FORMAT_VERSION:
        stored = header.pop("sha256", None)
        for known in range(1, FORMAT_VERSION + 1):
            if stored == digest(tensors, header | {"format_version": known}):
                raise InputError(
                    f"{path} is damaged: it claims the newer format version {version}, "
                    f"but its checksum is that of version {known}"
                )
        raise InputError(
            f"{path} has the newer format version {version}, but this release reads up to "
            f"{FORMAT_VERSION}: upgrade nnvq_torch"
        )


def digest(tensors: dict[str, Tensor], header: dict[str, Any]) -> str:
    """The SHA-256 of a header and contiguous CPU tensors, in hexadecimal."""
    hashed = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        dtype = str(tensor.dtype).removeprefix("torch.")
        hashed.update(json.dumps([name, dtype, list(tensor.shape)]).encode())
        if tensor.numel():
            hashed.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return hashed.hexdigest()

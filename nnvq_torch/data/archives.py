"""`.npz` and `.safetensors` files: one array is coded, and any others are stored as they are."""

import io
import json
import math
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from numpy.typing import NDArray

from nnvq_torch.data.arrays import NPY_ERRORS, ArraySource, check_filled, write_npy
from nnvq_torch.data.columns import listing
from nnvq_torch.data.framing import Framing
from nnvq_torch.data.sequences import to_array
from nnvq_torch.data.source import Block, Description
from nnvq_torch.errors import DamagedError, InputError
from nnvq_torch.files import FileVersion
from nnvq_torch.tensor_file import open_safetensors

SUFFIXES = frozenset({".npz", ".safetensors"})
MAX_OTHER_BYTES = 1 << 28  # of the arrays that are not coded
_MAX_LOADED_BYTES = 1 << 24  # a larger array is unpacked into a temporary file
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, NotImplementedError, RuntimeError, *NPY_ERRORS)


class ArchiveSource(ArraySource):
    """The array that `framing` names, or else the only one that could be a signal."""

    def __init__(
        self, path: Path, framing: Framing, finds_outliers: bool, keeps_rest: bool
    ) -> None:
        read = _read_npz if path.suffix.lower() == ".npz" else _read_safetensors
        self.version = FileVersion(path)
        name, array, others = read(path, framing.array, keeps_rest)
        check_filled(array, f"array {name!r}")
        super().__init__(lambda: array, f"array {name!r}", framing, finds_outliers)
        self.description = replace(self.description, array_name=name, attachment=others)
        if others:
            self.notes.append(f"with all but the array {name!r} stored as it is")


def write_archive(
    path: Path,
    suffix: str,
    description: Description,
    shape: tuple[int, ...],
    blocks: Iterator[Block],
) -> None:
    """Write the array, and the others that stood beside it in a file of this type."""
    name = description.array_name or "data"
    others = description.attachment if suffix == description.suffix else b""
    if description.attachment and not others:
        raise InputError(f"it holds other arrays too, so write it as {description.suffix}")
    if suffix == ".npz":
        if others and not zipfile.is_zipfile(io.BytesIO(others)):
            raise DamagedError("its other arrays cannot be read")
        path.write_bytes(others)
        with (
            zipfile.ZipFile(path, "a") as archive,
            archive.open(f"{name}.npy", "w", force_zip64=True) as member,
        ):
            write_npy(member, description, shape, blocks)
        return
    with tempfile.TemporaryFile(dir=path.parent) as spool:
        write_npy(spool, description, shape, blocks)
        tensors, metadata = _unpacked(others)
        tensors[name] = torch.from_numpy(_mapped(spool))
        path.write_bytes(safetensors.torch.save(tensors, metadata))


def _choose(shapes: dict[str, tuple[int, ...]], wanted: str | None) -> str:
    """Labels, times and settings beside a signal have fewer axes, or fewer values."""
    if wanted in shapes:
        return str(wanted)
    signals = [name for name, shape in shapes.items() if math.prod(shape) > 1]
    matrices = [name for name in signals if sum(size > 1 for size in shapes[name]) > 1]
    candidates = matrices or signals
    if len(candidates) == 1 and (wanted is None or len(shapes) == 1):
        return candidates[0]
    if not shapes:
        raise InputError("it holds no arrays")
    raise InputError(f"it holds the arrays {listing(list(shapes))}: name one in data.array")


def _check_other_bytes(size: int, name: str) -> None:
    if size > MAX_OTHER_BYTES:
        raise InputError(
            f"the arrays beside {name!r} take over {MAX_OTHER_BYTES >> 20} MB, too much to store "
            "as they are: save each in a file of its own"
        )


def _read_npz(path: Path, wanted: str | None, keeps_rest: bool) -> tuple[str, NDArray[Any], bytes]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {m.filename.removesuffix(".npy"): m for m in archive.infolist()}
            shapes = {
                name: _npy_header(archive.open(member))[0]
                for name, member in members.items()
                if member.filename.endswith(".npy")
            }
            name = _choose(shapes, wanted)
            array = _unzipped(archive, members.pop(name))
            others = io.BytesIO()
            if members and keeps_rest:
                _check_other_bytes(sum(member.file_size for member in members.values()), name)
                with zipfile.ZipFile(others, "w") as copy:
                    for member in members.values():
                        copy.writestr(zipfile.ZipInfo(member.filename), archive.read(member))
            return name, array, others.getvalue()
    except InputError:
        raise
    except _ZIP_ERRORS as error:
        raise InputError(f"it is damaged or not a .npz file of numbers: {error}") from None


def _unzipped(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> NDArray[Any]:
    with archive.open(member) as file:
        if member.file_size <= _MAX_LOADED_BYTES:
            return np.lib.format.read_array(file, allow_pickle=False)
        with tempfile.TemporaryFile() as spool:
            shutil.copyfileobj(file, spool)
            return _mapped(spool)


def _npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def _mapped(file: Any) -> NDArray[Any]:
    """The array in an open `.npy` file that has no name. The map outlasts the file."""
    file.seek(0)
    shape, is_fortran, dtype = _npy_header(file)
    if dtype.hasobject:
        raise ValueError("it holds Python objects")
    if 0 in shape:
        return np.empty(shape, dtype)
    return np.memmap(file, dtype, "c", file.tell(), shape, "F" if is_fortran else "C")


def _read_safetensors(
    path: Path, wanted: str | None, keeps_rest: bool
) -> tuple[str, NDArray[Any], bytes]:
    try:
        with open_safetensors(path) as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            metadata = file.metadata()
    except safetensors.SafetensorError as error:
        raise InputError(f"it is damaged or not a .safetensors file: {error}") from None
    name = _choose({name: tuple(tensor.shape) for name, tensor in tensors.items()}, wanted)
    tensor, others = tensors.pop(name), b""
    if (tensors or metadata) and keeps_rest:
        _check_other_bytes(sum(other.nbytes for other in tensors.values()), name)
        others = safetensors.torch.save(tensors, metadata)
    is_narrow = tensor.is_floating_point() and tensor.itemsize == 1  # NumPy has no float8
    return name, to_array(tensor.float() if is_narrow else tensor), others


def _unpacked(content: bytes) -> tuple[dict[str, torch.Tensor], dict[str, str] | None]:
    if not content:
        return {}, None
    try:
        tensors = safetensors.torch.load(content)
    except safetensors.SafetensorError:
        raise DamagedError("its other arrays cannot be read") from None
    size = int.from_bytes(content[:8], "little")
    return tensors, json.loads(content[8 : 8 + size]).get("__metadata__")

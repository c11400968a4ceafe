"""Save and load a model, and find the file that a name stands for."""

from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

import torch
from torch import Tensor

from nnvq_torch import shipped
from nnvq_torch.data.framing import Framing
from nnvq_torch.errors import InputError
from nnvq_torch.kernels.nearest import search_dtype
from nnvq_torch.quantizers.base import SETTINGS, Quantizer
from nnvq_torch.registry import find_class, find_entry, is_users
from nnvq_torch.signal.codec import SignalCodec
from nnvq_torch.speech.base import SpeechModel
from nnvq_torch.tensor_file import digest, read_tensors, write_tensors

if TYPE_CHECKING:
    from nnvq_torch.speech.codec import SpeechCodec

RUN_MODEL = "model.safetensors"  # in a run's folder
Model = Quantizer | SpeechModel | SignalCodec
Expected = TypeVar("Expected", bound=Model)

# Only training reads these, so they are no part of what a compressed file needs.
_RECORDS = frozenset("batches_seen counts idle leaf_counts moments pairs pending".split())


def save(model: Model, path: str | PathLike[str]) -> None:
    """Write one safetensors file with a model's weights, class, arguments and framing.

    Args:
        model: A quantizer or a codec, on any device. A class of your own must be registered.
        path: The file. It replaces an older one only once it is complete.

    Example:
        >>> from nnvq_torch import CodebookVQ, gauss_markov
        >>> save(CodebookVQ(4, 16).fit(gauss_markov(2000)), "model.safetensors")
        >>> load("model.safetensors").codebook_size
        16
    """
    name = type(model).__name__
    if not isinstance(model, Model) or not find_entry(name) or find_class(name) is not type(model):
        raise InputError(
            f"save takes a quantizer or a codec, got {name}; register a subclass with "
            "@nnvq_torch.register, and store a host model through its state_dict"
        )
    tensors = model.state_dict()
    _check_finite(tensors, "the model")
    if model.stores_half:
        tensors = {name: _narrowest(tensor) for name, tensor in tensors.items()}
    header = {"class": name, "arguments": model.arguments(), "framing": asdict(model.framing)}
    write_tensors(Path(path), tensors, header)


def find_model(name: str | PathLike[str]) -> Path:
    """The file that a model's path, a run's folder or a built-in name stands for.

    A bare name such as "speech-low" is the built-in model; "./speech-low" is a file or a run.
    """
    path = Path(name)
    is_bare = isinstance(name, str) or not path.exists()  # a `Path` has lost its "./"
    if is_bare and str(name).lower() in shipped.NAMES.values():
        return shipped.path(str(name).lower())
    if path.is_dir() and not (path / RUN_MODEL).is_file():
        is_run = (path / "config.yaml").exists()
        cause = "its training has not finished" if is_run else "it is not a run"
        raise InputError(f"{path} holds no {RUN_MODEL}: {cause}")
    if not path.exists():
        built_in = ", ".join(shipped.NAMES.values())
        raise InputError(f"{path}: no such file or run; the built-in models are {built_in}")
    return path / RUN_MODEL if path.is_dir() else path


@overload
def load(path: Literal["speech-low", "speech-default", "speech-high"]) -> "SpeechCodec": ...
@overload
def load(path: str | PathLike[str]) -> Model: ...
@overload
def load(path: str | PathLike[str], cls: type[Expected]) -> Expected: ...
def load(path: str | PathLike[str], cls: Any = None) -> Any:
    """Read a model that `save` or `nnvq train` wrote. No code in the file is run.

    Args:
        path: A model file, a run's folder, or "speech-low", "speech-default" or "speech-high".
        cls: The class that it must be of, such as `Quantizer`; type checkers then know it too.

    Returns:
        A model of the class that was saved, on the CPU, in eval mode.

    Raises:
        InputError: If the file is damaged, is not a model, or needs a newer release.
    """
    path = find_model(path)
    tensors, header = read_tensors(path)
    tensors = {name: t.float() if t.dtype == torch.float16 else t for name, t in tensors.items()}
    try:
        model = _build(header, tensors)
    except (InputError, KeyError, TypeError) as error:
        raise InputError(f"{path} does not hold a valid model: {error}") from None
    _check_finite(tensors, str(path))
    if cls is not None and not isinstance(model, cls):
        raise InputError(f"{path} holds a {type(model).__name__}, not a {cls.__name__}")
    return model.eval()


def fingerprint(model: Model) -> bytes:
    """What names the model in compressed files: a hash of its weights, whatever their device."""
    tensors = {
        name: tensor.to("cpu", torch.float32 if tensor.is_floating_point() else None).contiguous()
        for name, tensor in model.state_dict().items()
        if name.rpartition(".")[2] not in _RECORDS
    }
    arguments, names = model.arguments(), model.decoding_arguments
    if names is None:
        names = tuple(arguments.keys() - SETTINGS)
    settings = {name: arguments[name] for name in sorted(names)}
    if model.framing.scales is not None:
        settings |= {"offsets": model.framing.offsets, "scales": model.framing.scales}
    return bytes.fromhex(digest(tensors, settings))[: shipped.FINGERPRINT_BYTES]


def _narrowest(tensor: Tensor) -> Tensor:
    """The tensor in float16, if that loses nothing."""
    exact = tensor.dtype == torch.float32 and torch.equal(tensor.half().float(), tensor)
    return tensor.half() if exact else tensor


def _build(header: dict[str, Any], tensors: dict[str, Tensor]) -> Model:
    name = str(header["class"])
    # On the meta device, arguments that claim huge sizes allocate nothing. But a user's class may
    # hold tensors that are not stored.
    with torch.device("cpu" if is_users(name) else "meta"), torch.random.fork_rng(devices=[]):
        model = find_class(name)(**header["arguments"])
    dtype = search_dtype(*(tensor.dtype for tensor in tensors.values()))
    model.to(dtype)
    if "code_lengths" in model.state_dict():  # then its sizes come from the file
        model.load_state_dict(tensors, strict=False, assign=True)
    expected = model.state_dict()
    for name in sorted(expected.keys() | tensors.keys()):
        wanted, found = (_describe(source.get(name)) for source in (expected, tensors))
        if wanted != found:
            raise InputError(f"tensor {name} should be {wanted}, but is {found}")
    model.load_state_dict(tensors, assign=True)
    model.framing = framing = Framing(**header["framing"])
    if framing.scales and len(framing.scales) * framing.group != model.dim:
        raise InputError(f"its {len(framing.scales)} scales do not fit its vectors")
    return model


def _describe(tensor: Tensor | None) -> str:
    return "absent" if tensor is None else f"{tensor.dtype} {tuple(tensor.shape)}"


def _check_finite(tensors: dict[str, Tensor], owner: str) -> None:
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise InputError(f"{owner} holds NaN or infinity in {name}")

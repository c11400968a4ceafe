"""Save and load a model."""

from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nnvq_torch.data.framing import Framing
from nnvq_torch.errors import InputError
from nnvq_torch.kernels.nearest import search_dtype
from nnvq_torch.quantizers.base import Quantizer
from nnvq_torch.quantizers.codebook import CodebookVQ
from nnvq_torch.quantizers.genetic_tree import BinaryTreeVQ, GeneticTreeVQ
from nnvq_torch.quantizers.nnvq import NNVQ
from nnvq_torch.quantizers.predictive import PredictiveNNVQ
from nnvq_torch.quantizers.tree import TreeVQ
from nnvq_torch.speech import shipped
from nnvq_torch.speech.base import SpeechModel
from nnvq_torch.speech.codec import SpeechCodec
from nnvq_torch.speech.paper import PaperCelp
from nnvq_torch.tensor_file import digest, read_tensors, write_tensors

FINGERPRINT_BYTES = 8
Saved = Quantizer | SpeechModel

_QUANTIZERS = CodebookVQ, NNVQ, PredictiveNNVQ, GeneticTreeVQ, BinaryTreeVQ
CLASSES: dict[str, type[Saved]] = {
    cls.__name__: cls for cls in (*_QUANTIZERS, SpeechCodec, PaperCelp)
}
# Only training reads these, so they are no part of what a compressed file needs.
_RECORDS = frozenset("batches_seen counts idle leaf_counts moments pairs pending".split())


def save(model: Saved, path: str | PathLike[str]) -> None:
    """Write one safetensors file with the weights, the class, its arguments and its framing."""
    name = type(model).__name__
    if CLASSES.get(name) is not type(model):
        raise InputError(
            f"save takes one of {', '.join(CLASSES)}, got {name}; "
            "store a host model or a subclass through its state_dict"
        )
    tensors = model.state_dict()
    _check_finite(tensors, "the model")
    if isinstance(model, SpeechCodec):
        tensors = {name: _narrowest(tensor) for name, tensor in tensors.items()}
    header = {"class": name, "arguments": model.arguments(), "framing": asdict(model.framing)}
    write_tensors(Path(path), tensors, header)


def load(path: str | PathLike[str]) -> Any:
    """Read a file that `save` wrote, or a speech model by name, such as "speech-default".

    The model is on the CPU, in eval mode.
    """
    if path in shipped.NAMES.values():
        path = shipped.path(str(path))
    tensors, header = read_tensors(Path(path))
    tensors = {name: t.float() if t.dtype == torch.float16 else t for name, t in tensors.items()}
    try:
        model = _build(header, tensors)
    except (InputError, KeyError, TypeError) as error:
        raise InputError(f"{path} does not hold a valid model: {error}") from None
    _check_finite(tensors, str(path))
    return model.eval()


def fingerprint(model: Saved) -> bytes:
    """What names the model in compressed files: a hash of its weights, whatever their device."""
    tensors = {
        name: tensor.to("cpu", torch.float32 if tensor.is_floating_point() else None).contiguous()
        for name, tensor in model.state_dict().items()
        if name.rpartition(".")[2] not in _RECORDS
    }
    names = ("stage_choices", "weighting") if isinstance(model, SpeechCodec) else ()
    settings = {name: getattr(model, name) for name in names}
    return bytes.fromhex(digest(tensors, settings))[:FINGERPRINT_BYTES]


def _narrowest(tensor: Tensor) -> Tensor:
    """The tensor in float16, if that loses nothing."""
    exact = tensor.dtype == torch.float32 and torch.equal(tensor.half().float(), tensor)
    return tensor.half() if exact else tensor


def _build(header: dict[str, Any], tensors: dict[str, Tensor]) -> Saved:
    if header["class"] not in CLASSES:
        raise InputError(f"this release has no class {header['class']!r}")
    # On the meta device, arguments that claim huge sizes allocate nothing.
    with torch.device("meta"):
        model = CLASSES[header["class"]](**header["arguments"])
    dtype = search_dtype(*(tensor.dtype for tensor in tensors.values()))
    model.to(dtype)
    if isinstance(model, TreeVQ):  # its sizes come from the file, and loading checks them
        model.load_state_dict(tensors, strict=False, assign=True)
    expected = model.state_dict()
    for name in sorted(expected.keys() | tensors.keys()):
        wanted, found = (_describe(source.get(name)) for source in (expected, tensors))
        if wanted != found:
            raise InputError(f"tensor {name} should be {wanted}, but is {found}")
    model.load_state_dict(tensors, assign=True)
    model.framing = Framing(**header["framing"])
    return model


def _describe(tensor: Tensor | None) -> str:
    return "absent" if tensor is None else f"{tensor.dtype} {tuple(tensor.shape)}"


def _check_finite(tensors: dict[str, Tensor], owner: str) -> None:
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise InputError(f"{owner} holds NaN or infinity in {name}")

"""Which coder a model needs, and whether it is the right one for a compressed file."""

from collections.abc import Callable
from typing import Any, cast

import torch

from nnvq_torch.compression.coders.base import Coder
from nnvq_torch.compression.coders.speech import SpeechCoder
from nnvq_torch.compression.coders.vectors import VectorCoder
from nnvq_torch.errors import InputError
from nnvq_torch.model_file import load
from nnvq_torch.quantizers.base import Quantizer
from nnvq_torch.speech import shipped
from nnvq_torch.speech.codec import SpeechCodec

Model = Quantizer | SpeechCodec

_CODERS: dict[str, Callable[[Any, int | None], Coder]] = {
    "vectors": VectorCoder,
    "speech": SpeechCoder,
}


def coder_for(model: object, beam: int | None = None) -> Coder:
    """The coder of this model's blocks."""
    if not getattr(model, "writes_files", False):
        raise InputError(f"model must be a quantizer or a SpeechCodec, got {type(model).__name__}")
    return _CODERS[cast(Model, model).domain](model, beam)


def matching_coder(model: Model | None, wanted: bytes, device: torch.device | str = "cpu") -> Coder:
    """That of `model` if it has this fingerprint; for None, of the shipped model that has."""
    name = shipped.NAMES.get(wanted.hex())
    if model is None:
        if name is None:
            raise InputError(
                f"it needs the model that compressed it (--model), of fingerprint {wanted.hex()}"
            )
        return coder_for(load(name).to(device))
    coder = coder_for(model)
    if coder.fingerprint != wanted:
        raise InputError(
            f"wrong model: it was compressed with {name or 'the model'} of fingerprint "
            f"{wanted.hex()}, but this model's is {coder.fingerprint.hex()}"
        )
    return coder

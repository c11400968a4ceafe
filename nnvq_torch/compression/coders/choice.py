"""Which coder a model needs, and whether it is the right one for a compressed file."""

from typing import Any

import torch

from nnvq_torch import shipped
from nnvq_torch.compression.coders.base import Coder
from nnvq_torch.compression.coders.signal import SignalCoder
from nnvq_torch.compression.coders.speech import SpeechCoder
from nnvq_torch.compression.coders.vectors import VectorCoder
from nnvq_torch.compression.target import Target
from nnvq_torch.errors import InputError
from nnvq_torch.model_file import load
from nnvq_torch.quantizers.base import Quantizer
from nnvq_torch.signal.codec import SignalCodec
from nnvq_torch.speech.codec import SpeechCodec

Model = Quantizer | SpeechCodec | SignalCodec


def coder_for(model: Any, beam: int | None = None, target: Target | None = None) -> Coder:
    """The coder of this model's blocks; for None, that of the package's signal codec."""
    if model is not None and not getattr(model, "writes_files", False):
        raise InputError(
            "model must be a quantizer, a SpeechCodec, a SignalCodec or None, "
            f"got {type(model).__name__}"
        )
    if model is None or isinstance(model, SignalCodec):
        if beam is not None:
            raise InputError("beam does not apply to the signal codec")
        return SignalCoder(model, target)
    if target is not None:
        raise InputError(
            f"a {type(model).__name__} has a fixed rate, so it takes no target: leave the model "
            "out, or train one with model.type=signal"
        )
    return SpeechCoder(model, beam) if model.domain == "speech" else VectorCoder(model, beam)


def matching_coder(model: Model | None, wanted: bytes, device: torch.device | str = "cpu") -> Coder:
    """That of `model` if it has this fingerprint; for None, of the shipped model that has."""
    name = shipped.NAMES.get(wanted.hex())
    if model is None:
        if name is None:
            raise InputError(
                f"it needs the model that compressed it (--model), of fingerprint {wanted.hex()}"
            )
        return coder_for(None if name == shipped.SIGNAL else load(name).to(device))
    coder = coder_for(model)
    if coder.fingerprint != wanted:
        raise InputError(
            f"wrong model: it was compressed with {name or 'the model'} of fingerprint "
            f"{wanted.hex()}, but this model's is {coder.fingerprint.hex()}"
        )
    return coder

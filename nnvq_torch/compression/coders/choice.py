"""Which coder a model needs, and whether it is the right model for an input."""

from nnvq_torch.compression.coders.base import Coder
from nnvq_torch.compression.coders.speech import SpeechCoder
from nnvq_torch.compression.coders.vectors import VectorCoder
from nnvq_torch.compression.header import Header, Kind
from nnvq_torch.errors import InputError
from nnvq_torch.model_file import fingerprint, load
from nnvq_torch.quantizers.base import Quantizer
from nnvq_torch.speech import shipped
from nnvq_torch.speech.codec import SpeechCodec

Model = Quantizer | SpeechCodec


def check_model(model: object) -> Model:
    """Return `model` if it can compress."""
    if not isinstance(model, Quantizer | SpeechCodec):
        raise InputError(f"model must be a quantizer or a SpeechCodec, got {type(model).__name__}")
    return model


def coder_for(model: Model, beam: int | None) -> Coder:
    """The coder of this model's blocks."""
    return SpeechCoder(model, beam) if isinstance(model, SpeechCodec) else VectorCoder(model, beam)


def check_columns(model: Model, header: Header) -> None:
    """Refuse input whose rows are not what the model was trained on."""
    columns = len(header.coded_columns)
    if isinstance(model, SpeechCodec):
        if header.kind == Kind.TABLE or columns != 1 or header.sequences != 1:
            raise InputError(
                "it is not audio, so name a model that was trained on such data with --model"
            )
        return
    framing = model.framing
    own = model.dim // framing.group
    # Rows may be whole vectors already, and a bare signal is cut into vectors.
    bare = columns == 1 and framing.header is None and framing.features == "waveform"
    if columns not in (own, model.dim) and not (bare and framing.group == 1):
        raise InputError(f"it has {columns} column(s), but the model takes {own}")


def matching_model(model: Model | None, wanted: bytes) -> Model:
    """`model` if it has this fingerprint; for None, the shipped model that has."""
    name = shipped.NAMES.get(wanted.hex())
    if model is None:
        if name is None:
            raise InputError(
                f"it needs the model that compressed it (--model), of fingerprint {wanted.hex()}"
            )
        return check_model(load(shipped.path(name)))
    if (found := fingerprint(check_model(model))) != wanted:
        raise InputError(
            f"wrong model: it was compressed with {name or 'the model'} of fingerprint "
            f"{wanted.hex()}, but this model's is {found.hex()}"
        )
    return model

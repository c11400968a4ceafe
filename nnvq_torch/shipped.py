"""The trained models in the package. Users' files need them, so none is ever changed."""

from pathlib import Path

FINGERPRINT_BYTES = 8  # of the hash that names any model in a compressed file
SPEECH, SIGNAL = "speech-default", "signal-default"
NAMES = {  # by fingerprint
    "af30b2f128f1970a": "speech-low",
    "e6b3672830b9b839": SPEECH,
    "354de1d7e37a60cc": "speech-high",
    "1eba9633b1a7ec47": SIGNAL,
}


def path(name: str) -> Path:
    """The file of the model called `name`."""
    return Path(__file__).parent / name.partition("-")[0] / "weights" / f"{name}.safetensors"

"""Audio files as mono samples at a chosen rate."""

import re
from pathlib import Path

import numpy as np
import soundfile
from numpy.typing import NDArray

from nnvq_torch.errors import InputError

SUFFIXES = frozenset(
    ".aif .aifc .aiff .au .caf .flac .mp3 .oga .ogg .opus .rf64 .sph .w64 .wav .wave".split()
)
_BLOCK = 1 << 18
_UNKNOWN_SIZE = 0x7F000000  # programs that write to a pipe claim about this much, or more


def read_audio(path: Path, rate: int | None) -> tuple[NDArray[np.float32], int, list[str]]:
    """Mono samples at `rate` (None: the file's own), that rate, and what was done to get them."""
    try:
        with soundfile.SoundFile(path) as file:
            _check_complete(path, file.extra_info)
            blocks = [np.zeros(0, np.float32)]
            while len(block := file.read(_BLOCK, "float32", always_2d=True)):
                blocks.append(block.mean(1))
            own_rate, channels = file.samplerate, file.channels
    except soundfile.LibsndfileError as error:
        raise InputError(f"{path} is damaged or not audio: {error.error_string}") from None
    samples, changes = np.concatenate(blocks), []
    if channels > 1:
        changes.append("mixed down to mono")
    if rate not in (None, own_rate):
        from scipy.signal import resample_poly  # slow to import, and often not needed

        samples = resample_poly(samples, rate, own_rate).astype(np.float32)
        changes.append(f"resampled to {rate} Hz")
    return samples, rate or own_rate, changes


def _check_complete(path: Path, log: str) -> None:
    """libsndfile reads a WAV or AIFF file that was cut short, and says so only in its log."""
    sizes = re.search(r"(?:data|SSND) : (\d+) \(should be (\d+)\)", log)
    if sizes and int(sizes[2]) + 1 < int(sizes[1]) < _UNKNOWN_SIZE:
        raise InputError(f"{path} is damaged: it ends after {sizes[2]} of {sizes[1]} audio bytes")

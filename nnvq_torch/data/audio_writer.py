"""Writing audio files."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import soundfile

from nnvq_torch.data.source import Block, Description
from nnvq_torch.errors import InputError

LOSSLESS_FORMATS = {
    ".wav": "WAV",
    ".wave": "WAV",
    ".flac": "FLAC",
    ".aif": "AIFF",
    ".aiff": "AIFF",
    ".au": "AU",
    ".caf": "CAF",
    ".w64": "W64",
    ".rf64": "RF64",
}
FORMATS = LOSSLESS_FORMATS | {".ogg": "OGG", ".mp3": "MP3"}
_SUBTYPES = ("FLOAT", "PCM_24", "PCM_16")
_MAX_WAV_BYTES = (1 << 32) - (1 << 12)
_MAX_OGG_RATE, _MAX_OGG_CHANNELS = 200_000, 255  # past these, the Vorbis encoder crashes
_SAMPLES_AT_ONCE = 1 << 15  # it also puts a whole write on the stack


def write_audio(
    path: Path, suffix: str, description: Description, length: int, blocks: Iterator[Block]
) -> None:
    """Write blocks of `[1, samples, channels]`, with `length` samples in all."""
    form, rate, channels = FORMATS[suffix], description.rate, description.width
    if form in ("WAV", "AIFF") and length * channels * description.value_bytes > _MAX_WAV_BYTES:
        if form == "AIFF":
            raise InputError("it is too long for AIFF, so write it as .wav or .flac")
        form = "RF64"
    if form == "OGG" and (rate > _MAX_OGG_RATE or channels > _MAX_OGG_CHANNELS):
        raise InputError(
            f"Ogg holds up to {_MAX_OGG_CHANNELS} channels at {_MAX_OGG_RATE} Hz, but it has "
            f"{channels} at {rate} Hz, so write it as .wav"
        )
    subtypes = _SUBTYPES[4 - description.value_bytes :]
    subtype = next((name for name in subtypes if soundfile.check_format(form, name)), None)
    try:
        with (
            _WatchedFile(path, "w+") as raw,
            soundfile.SoundFile(raw, "w", rate, channels, subtype, format=form) as file,
        ):
            for block in blocks:
                for first in range(0, block.values.shape[1], _SAMPLES_AT_ONCE):
                    file.write(block.values[0, first : first + _SAMPLES_AT_ONCE])
                    raw.check()
    except soundfile.LibsndfileError as error:
        raise InputError(f"it cannot be written as {form}: {error.error_string}") from None
    raw.check()


class _WatchedFile(io.FileIO):
    """Remembers a failed write, since libsndfile ignores those that it makes while closing."""

    _failure: BaseException | None = None

    def write(self, content: Any, /) -> int:
        try:
            rest = memoryview(content)
            while rest:
                rest = rest[super().write(rest) :]
        except (OSError, KeyboardInterrupt) as error:  # neither could pass through C
            self._failure = self._failure or error
        return len(content)

    def check(self) -> None:
        if self._failure is not None:
            raise self._failure

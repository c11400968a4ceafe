"""Audio files, a block at a time."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import soundfile
from numpy.typing import NDArray

from nnvq_torch.data.blocks import Blocks, resampled
from nnvq_torch.data.sequences import check_values
from nnvq_torch.errors import InputError, check_int

SUFFIXES = frozenset(
    ".aif .aifc .aiff .au .avr .caf .flac .htk .ircam .mp2 .mp3 .nist .oga .ogg .opus .paf .pvf "
    ".rf64 .sds .snd .sph .svx .voc .w64 .wav .wave .wavex .wve .xi".split()
)
_BLOCK_VALUES = 1 << 18
_UNKNOWN_SIZE = 0x7F000000  # programs that write to a pipe claim about this much, or more
_MP3_START = 1 << 22  # tags with pictures may come first
_MP3_SLACK = 2304  # two frames' samples, and more than a frame's bytes
_SAMPLE_BYTES = {"PCM_24": 3, "ALAC_20": 3, "ALAC_24": 3, "PCM_32": 4, "FLOAT": 4, "DOUBLE": 4}


class Recording:
    """An open audio file. `samples_read` is its true length once `blocks` has ended."""

    def __init__(self, path: Path, file: soundfile.SoundFile) -> None:
        _check_complete(path, file.extra_info)
        self._path, self._file, self.samples_read = path, file, 0
        self.rate = check_int(f"the sample rate of {path}", file.samplerate, 1000, 768_000)
        self.channels: int = file.channels
        self.sample_bytes = _SAMPLE_BYTES.get(file.subtype, 2)

    @property
    def share_read(self) -> float:
        """How much of the length that the file claims has been read."""
        return min(1.0, self.samples_read / max(1, self._file.frames))

    def changes(self, rate: int, mono: bool) -> list[str]:
        """What `blocks` does to the recording."""
        changes = {"mixed down to mono": mono and self.channels > 1}
        changes[f"resampled to {rate} Hz"] = rate != self.rate
        return [change for change, made in changes.items() if made]

    def blocks(self, rate: int, mono: bool) -> Blocks:
        """float32 `[samples, channels]` at `rate`."""
        return resampled(self._own_blocks(mono), self.rate, rate)

    def _own_blocks(self, mono: bool) -> Blocks:
        mix = np.full((self.channels, 1), 1 / self.channels, np.float32)
        while len(block := self._file.read(_BLOCK_VALUES // self.channels, "float32", True)):
            check_values(block, str(self._path), first=self.samples_read)
            self.samples_read += len(block)
            yield block @ mix if mono and self.channels > 1 else block
        if self._file.format == "MP3":
            self._check_mp3_ended()

    def _check_mp3_ended(self) -> None:
        """Without a Xing or Info frame, libsndfile guesses the length, and stops at its guess."""
        missing = self._file.frames - self.samples_read
        unread = self._path.stat().st_size - os.lseek(self._file.name, 0, os.SEEK_CUR)
        with self._path.open("rb") as raw:
            declared = re.search(b"\0(Xing|Info)\0", raw.read(_MP3_START))
        if declared and missing > _MP3_SLACK:
            raise InputError(f"{self._path} is damaged: its last {missing} samples are missing")
        if not declared and missing == 0 and unread > _MP3_SLACK:
            raise InputError(
                f"{self._path} is an MP3 file that does not state its length, so its last "
                f"{unread} bytes cannot be read: convert it to WAV or FLAC"
            )


@contextmanager
def open_audio(path: Path) -> Iterator[Recording]:
    """The file, with libsndfile's errors turned into `InputError`."""
    try:
        with (
            path.open("rb", buffering=0) as raw,
            soundfile.SoundFile(raw.fileno(), closefd=False) as file,
        ):
            yield Recording(path, file)
    except soundfile.LibsndfileError as error:
        raise InputError(f"{path} is damaged or not audio: {error.error_string}") from None


def read_audio(path: Path, rate: int | None) -> tuple[NDArray[np.float32], int, list[str]]:
    """Mono samples at `rate` (None: the file's own), that rate, and what was done to get them."""
    with open_audio(path) as recording:
        rate = rate or recording.rate
        samples = np.concatenate([np.zeros((0, 1), np.float32), *recording.blocks(rate, True)])
        return samples[:, 0], rate, recording.changes(rate, True)


def _check_complete(path: Path, log: str) -> None:
    """libsndfile reads most files that were cut short, and says so only in its log."""
    sizes = re.search(r"(?:data|SSND|Data Size|riff|Riff size) +: (\d+) \(should be (\d+)\)", log)
    if sizes and int(sizes[2]) + 1 < int(sizes[1]) < _UNKNOWN_SIZE:
        raise InputError(f"{path} is damaged: it ends after {sizes[2]} of {sizes[1]} bytes")
    if "lacks an end-of-stream" in log or "to be a truncated file" in log:
        raise InputError(f"{path} is damaged: it ends too soon")

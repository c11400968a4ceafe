"""Reading audio files, a block at a time, as samples or as log-mel features."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import soundfile
import torch
from numpy.typing import NDArray

from nnvq_torch.data import mel
from nnvq_torch.data.blocks import Blocks, regrouped, resampled
from nnvq_torch.data.framing import MAX_RATE, MIN_RATE, Framing
from nnvq_torch.data.sequences import check_values
from nnvq_torch.data.source import Block, Description, Kind, Source, Tiling
from nnvq_torch.errors import InputError, check_int
from nnvq_torch.metrics import RunningError

SUFFIXES = frozenset(
    ".aif .aifc .aiff .au .avr .caf .flac .htk .ircam .mp2 .mp3 .nist .oga .ogg .opus .paf .pvf "
    ".rf64 .sds .snd .sph .svx .voc .w64 .wav .wave .wavex .wve .xi".split()
)
_AAC_SUFFIXES = (".aac", ".m4a", ".m4b", ".mp4", ".mov", ".3gp")
_BLOCK_VALUES = 1 << 18
_FEATURE_FRAMES = 1 << 13  # made at once
_UNKNOWN_LENGTH = 1 << 62
_CANCELLED = 0.25  # of its power, at most, is left in a mix whose channels cancel each other
_UNKNOWN_SIZE = 0x7F000000  # programs that write to a pipe claim about this much, or more
_MP3_START = 1 << 22  # tags with pictures may come first
_MP3_SLACK = 2304  # two frames' samples, and more than a frame's bytes
_SAMPLE_BYTES = {"PCM_24": 3, "ALAC_20": 3, "ALAC_24": 3, "PCM_32": 4, "FLOAT": 4, "DOUBLE": 4}


class Recording:
    """An open audio file. `samples_read` is its true length once `blocks` has ended."""

    def __init__(self, path: Path, file: soundfile.SoundFile) -> None:
        _check_complete(path, file.extra_info)
        self._path, self._file, self.samples_read = path, file, 0
        self.rate = check_int(f"the sample rate of {path}", file.samplerate, MIN_RATE, MAX_RATE)
        self.channels: int = file.channels
        self.sample_bytes = _SAMPLE_BYTES.get(file.subtype, 2)
        self.is_lossy = file.format in ("MP3", "OGG")
        self._signs = np.ones(self.channels, np.float32)

    @property
    def share_read(self) -> float:
        """How much of the length that the file claims has been read."""
        return min(1.0, self.samples_read / max(1, self._file.frames))

    def changes(self, rate: int, mono: bool) -> list[str]:
        """What `blocks` does to the recording."""
        changes = {"mixed down to mono": mono and self.channels > 1}
        changes["with an inverted channel, which was turned over for the mix"] = (
            min(self._signs) < 0
        )
        changes[f"resampled to {rate} Hz"] = rate != self.rate
        return [change for change, made in changes.items() if made]

    def blocks(self, rate: int, mono: bool) -> Blocks:
        """float32 `[samples, channels]` at `rate`."""
        return resampled(self._own_blocks(mono), self.rate, rate)

    def _own_blocks(self, mono: bool) -> Blocks:
        while len(block := self._file.read(_BLOCK_VALUES // self.channels, "float32", True)):
            check_values(block, str(self._path), first=self.samples_read)
            self.samples_read += len(block)
            yield self._mixed(block) if mono and self.channels > 1 else block
        if self._file.format == "MP3":
            self._check_mp3_ended()
        elif (
            self._file.format == "FLAC" and self.samples_read < self._file.frames < _UNKNOWN_LENGTH
        ):
            raise InputError(f"{self._path} is damaged: it ends too soon")

    def _mixed(self, block: NDArray[np.float32]) -> NDArray[np.float32]:
        """The mean of the channels, with any turned over that would cancel the loudest one."""
        centred = (block - block.mean(0)).astype(np.float64)
        products = centred.T @ centred
        loudest = products.diagonal().argmax()
        signs = np.where(products[loudest] < 0, -1, 1).astype(np.float32)
        signs *= signs[0]
        if self._signs @ products @ self._signs < _CANCELLED * (signs @ products @ signs):
            self._signs = signs
        return block @ (self._signs[:, None] / self.channels).astype(np.float32)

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


class AudioSource(Source):
    """A recording's samples at the rate of `framing`. Each channel is a sequence."""

    def __init__(self, recording: Recording, framing: Framing, mono: bool) -> None:
        rate = framing.sample_rate or recording.rate
        shape = 0, 1 if mono else recording.channels
        self.description = Description(
            Kind.AUDIO, shape, recording.sample_bytes, recording.rate, rate
        )
        self.framing, self.notes = replace(framing, sample_rate=rate), []
        self._recording, self._mono = recording, mono

    def widen(self) -> None:
        if self._recording.is_lossy:  # its samples are floats, and may pass full scale
            self.description = replace(self.description, value_bytes=4)

    def blocks(self, tiling: Tiling) -> Iterator[Block]:
        recording, rate = self._recording, self.description.coded_rate
        for block in regrouped(recording.blocks(rate, self._mono), tiling.rows, tiling.overlap):
            yield Block(block.T[..., None], share_done=recording.share_read)
        self._set_length(recording.samples_read)
        self.notes += recording.changes(rate, self._mono)


class FeatureSource(Source):
    """A recording's log-mel frames."""

    def __init__(self, recording: Recording, framing: Framing) -> None:
        self._recording, self._rate = recording, framing.sample_rate or recording.rate
        self.description = Description(Kind.FEATURES, (0, framing.bands))
        self.framing, self.notes = replace(framing, sample_rate=self._rate), []

    def blocks(self, tiling: Tiling) -> Iterator[Block]:
        recording, rate, bands = self._recording, self._rate, self.framing.bands
        window, hop = mel.window_and_hop(rate)
        spans = regrouped(recording.blocks(rate, True), _FEATURE_FRAMES * hop, window - hop)
        frames = (mel.log_mel(torch.from_numpy(span[:, 0]), rate, bands).numpy() for span in spans)
        length = 0
        for block in regrouped(frames, tiling.rows):
            length += len(block)
            yield Block(block[None], share_done=recording.share_read)
        self._set_length(length)
        self.notes += recording.changes(rate, True)


class _ForwardFile(soundfile.SoundFile):
    def seekable(self) -> bool:
        """Otherwise soundfile seeks after each read, which makes MP3 click and some FLAC fail."""
        return False


@contextmanager
def open_audio(path: Path) -> Iterator[Recording]:
    """The file, with libsndfile's errors turned into `InputError`."""
    try:
        with (
            path.open("rb", buffering=0) as raw,
            _ForwardFile(raw.fileno(), closefd=False) as file,
        ):
            yield Recording(path, file)
    except soundfile.LibsndfileError as error:
        with path.open("rb") as start:
            is_aac = start.read(8)[4:] == b"ftyp" or path.suffix.lower() in _AAC_SUFFIXES
        if is_aac:
            raise InputError(
                f"{path} is AAC or MP4, which cannot be read: convert it to WAV or FLAC first, "
                "as with `ffmpeg -i IN OUT.wav`"
            ) from None
        if path.suffix.lower() not in SUFFIXES:
            raise InputError(
                f"{path} is not a .npy, .npz, .safetensors, .csv, .tsv, .parquet or audio file; "
                "give a table in any other text file the suffix .txt"
            ) from None
        raise InputError(f"{path} is damaged or not audio: {error.error_string}") from None


def compare_audio(path: Path, copy: Blocks, error: RunningError) -> int:
    """Add to `error` the file's samples, and a copy that may be mono. Returns its channels."""
    with open_audio(path) as recording:
        rows = _BLOCK_VALUES // recording.channels
        originals = regrouped(recording.blocks(recording.rate, mono=False), rows)
        for x, x_hat in zip(originals, regrouped(copy, rows), strict=False):
            error.add(torch.from_numpy(x), torch.from_numpy(x_hat[: len(x)]).expand(x.shape))
        return recording.channels


def conversion_loss(path: Path, rate: int) -> RunningError:
    """What mixing the file down to mono at `rate` loses, before any coding."""
    error = RunningError()
    with open_audio(path) as recording:
        if recording.changes(rate, mono=True):
            compare_audio(
                path, resampled(recording.blocks(rate, True), rate, recording.rate), error
            )
    return error


def _check_complete(path: Path, log: str) -> None:
    """libsndfile reads most files that were cut short, and says so only in its log."""
    sizes = re.search(r"(?:data|SSND|Data Size|riff|Riff size) +: (\d+) \(should be (\d+)\)", log)
    if sizes and int(sizes[2]) + 1 < int(sizes[1]) < _UNKNOWN_SIZE:
        raise InputError(f"{path} is damaged: it ends after {sizes[2]} of {sizes[1]} bytes")
    if "lacks an end-of-stream" in log or "to be a truncated file" in log:
        raise InputError(f"{path} is damaged: it ends too soon")

"""The real data sets, from a folder that holds speech/, digits/, ecg/, mocap/ and sift/."""

import functools
from pathlib import Path

import torch
from torch import Tensor

from nnvq_torch import read_sequences

FRAMINGS = {
    "speech": {"features": "log_mel", "sample_rate": 16000},
    "ecg": {"group": 4},
    "mocap": {},
    "sift": {},
    "digits": {"features": "log_mel", "sample_rate": 8000, "bands": 30},
}


def load(folder: Path, name: str, split: str) -> list[Tensor]:
    """The sequences of `split`, "train" or "test"."""
    path = folder / name / split
    return read_sequences(path if path.is_dir() else path.with_suffix(".npy"), **FRAMINGS[name])


@functools.cache
def mel_frames(folder: Path, split: str, bands: int) -> Tensor:
    """The speech as `[T, bands]` log-mel frames."""
    return torch.cat(read_sequences(folder / "speech" / split, features="log_mel", bands=bands))

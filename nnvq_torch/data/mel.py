"""Log-mel frames of a mono waveform."""

import torch
from torch import Tensor

from nnvq_torch.errors import InputError

WINDOW_SECONDS = 0.025
HOP_SECONDS = 0.010
_POWER_FLOOR = 1e-6  # about the level of 16-bit rounding noise, so that digital silence is finite
_FRAMES_AT_ONCE = 1 << 13


def window_and_hop(rate: int) -> tuple[int, int]:
    """In samples."""
    return round(WINDOW_SECONDS * rate), round(HOP_SECONDS * rate)


def log_mel(samples: Tensor, rate: int, bands: int) -> Tensor:
    """`[samples]` to `[frames, bands]`: ln of mel power in 25 ms Hann windows every 10 ms."""
    length, hop = window_and_hop(rate)
    size = 1 << (length - 1).bit_length()
    filters = mel_filters(rate, size, bands)
    if len(samples) < length:
        return samples.new_empty((0, bands))
    window = torch.hann_window(length, device="cpu")
    powers = [
        torch.fft.rfft(frames * window, size).abs().square() @ filters
        for frames in samples.unfold(0, length, hop).split(_FRAMES_AT_ONCE)
    ]
    return torch.cat(powers).add(_POWER_FLOOR).log()


def mel_filters(rate: int, fft_size: int, bands: int) -> Tensor:
    """`[fft_size // 2 + 1, bands]` triangles, evenly spaced in mel from 0 Hz to half the rate."""
    mels = torch.log1p(torch.fft.rfftfreq(fft_size, 1 / rate, device="cpu") / 700)
    spacing = mels[-1] / (bands + 1)
    filters = (
        1 - (mels[:, None] / spacing - torch.arange(1, bands + 1, device="cpu")).abs()
    ).clamp(min=0)
    if not filters.any(0).all():
        raise InputError(f"{bands} mel bands are too many at {rate} Hz: some would be empty")
    return filters

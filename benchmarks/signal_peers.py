"""What users pick to shrink a `[T, channels]` signal. A coder gives a size and a copy."""

import bz2
import itertools
import warnings
from collections.abc import Callable

import numpy as np
import pywt
import zfpy
from pysz import sz, szAlgorithm, szConfig, szErrorBoundMode

from nnvq_torch import snr_db

Coder = Callable[[np.ndarray, float], tuple[int, np.ndarray]]

# How the signal is laid out for a coder, and back.
LAYOUTS = {
    "end to end": (lambda x: x.T.ravel(), lambda y, x: y.reshape(x.T.shape).T),
    "channels first": (lambda x: x.T, lambda y, x: y.T),
    "time first": (lambda x: x, lambda y, x: y),
}
SZ3_ALGORITHMS = szAlgorithm.INTERP_LORENZO, szAlgorithm.INTERP, szAlgorithm.LORENZO_REG


def sz3_config(bound: float, algorithm: int = szAlgorithm.INTERP_LORENZO) -> szConfig:
    config = szConfig()
    config.errorBoundMode, config.absErrorBound = szErrorBoundMode.ABS, bound
    config.cmprAlgo = algorithm
    return config


def sz3(layout: str, algorithm: int) -> Coder:
    def code(x: np.ndarray, bound: float) -> tuple[int, np.ndarray]:
        laid = np.ascontiguousarray(LAYOUTS[layout][0](x))
        data = sz.compress(laid, sz3_config(bound, algorithm))[0]
        return len(data), LAYOUTS[layout][1](sz.decompress(data, laid.dtype, laid.shape)[0], x)

    return code


def zfp(layout: str) -> Coder:
    def code(x: np.ndarray, bound: float) -> tuple[int, np.ndarray]:
        data = zfpy.compress_numpy(np.ascontiguousarray(LAYOUTS[layout][0](x)), tolerance=bound)
        return len(data), LAYOUTS[layout][1](zfpy.decompress_numpy(data), x)

    return code


def as_bytes(codes: np.ndarray) -> bytes:
    """A byte for each, and then in full those that it cannot hold."""
    small = codes.clip(-127, 127)
    return small.astype(np.int8).tobytes() + codes[np.abs(small) == 127].astype(np.int32).tobytes()


def wavelet(rounding: float) -> Coder:
    """Six levels of CDF 9/7, a dead zone and bzip2. It is not charged for any header."""

    def code(x: np.ndarray, step: float) -> tuple[int, np.ndarray]:
        with warnings.catch_warnings(action="ignore"):  # about levels, on a short signal
            bands = pywt.wavedec((x - x.mean(0)).T, "bior4.4", "periodization", level=6)
        codes = [np.sign(band) * np.floor(np.abs(band) / step + rounding) for band in bands]
        points = [(k + np.sign(k) * (0.42 - rounding)) * step for k in codes]
        copy = pywt.waverec(points, "bior4.4", "periodization").T[: len(x)] + x.mean(0)
        codes[0] = np.diff(codes[0], prepend=0)
        parts = [as_bytes(k) for k in codes]
        apart = sum(len(bz2.compress(part)) for part in parts)
        return min(apart, len(bz2.compress(b"".join(parts)))), copy

    return code


PEERS = {
    "SZ3": list(itertools.starmap(sz3, itertools.product(LAYOUTS, SZ3_ALGORITHMS))),
    "zfp": list(map(zfp, LAYOUTS)),
    "wavelet": list(map(wavelet, (0.25, 0.33, 0.4))),
}


def bytes_at_snr(peer: str, x: np.ndarray, snr: float) -> float:
    """The least over the peer's settings. Each is bisected, and interpolated to just this SNR."""
    sizes = []
    for code in PEERS[peer]:
        bounds, found = [x.std() * 10 ** (-snr / 20) * factor for factor in (0.25, 256)], {}
        for _ in range(9):
            size, copy = code(x, middle := float(np.sqrt(bounds[0] * bounds[1])))
            misses = (reached := snr_db(x, np.ascontiguousarray(copy))) < snr
            bounds[misses], found[misses] = middle, (reached, size)
        if False in found:
            sizes.append(np.interp(snr, *zip(*sorted(found.values()), strict=True)))
    return float(min(sizes))


def bytes_at_error(peer: str, x: np.ndarray, largest: float) -> int:
    """The least over the peer's settings."""
    return min(code(x, largest)[0] for code in PEERS[peer])

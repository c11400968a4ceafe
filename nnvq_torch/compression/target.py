"""What a user asks of a file, and each block's share of that."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from nnvq_torch.errors import InputError, check_float
from nnvq_torch.metrics import MAX_SNR_DB, Fidelity, RunningError
from nnvq_torch.signal.goals import NoiseGoal, SizeGoal
from nnvq_torch.signal.transforms import Floats

DEFAULT_SNR = 40.0
_NOISE_MARGIN = 1e-4  # so that the SNR also holds when it is measured in float32
_DROWNED = 2  # a column is, if its standard deviation is under so many times the noise's
# A block that may be a little off seldom needs a second try. In logs of noise; 0.15 is 0.65 dB.
_MAX_LEEWAY, _LEEWAY_A_BLOCK = 0.15, 0.1
_SIZE_LEEWAY = 0.4  # of that, for about as many dB
_LIMITS = {"snr": MAX_SNR_DB, "max_error": 1e30, "bits": 1 << 24}


@dataclass(frozen=True)
class Target:
    """Exactly one of the first three is set."""

    snr: float | None = None
    max_error: float | None = None
    bits: float | None = None
    is_default: bool = False  # the user named none

    @classmethod
    def of(cls, snr: float | None, max_error: float | None, bits: float | None) -> Self | None:
        """Check a user's arguments. None if there are none."""
        arguments = {"snr": snr, "max_error": max_error, "bits": bits}
        given = {name: value for name, value in arguments.items() if value is not None}
        if len(given) > 1:
            raise InputError(f"give one target, not {' and '.join(given)}")
        for name, value in given.items():
            if isinstance(value, bool) or not check_float(name, value, 0, _LIMITS[name]):
                raise InputError(f"{name} must be a number above 0, got {value!r}")
        snr, max_error, bits = (value and float(value) for value in (snr, max_error, bits))
        return cls(snr, max_error, bits) if given else None

    def check(self, fidelity: Fidelity | None, by_column: bool) -> None:
        """Refuse a decoded result that misses the target."""
        if fidelity is None:
            return
        snr = fidelity.worst_column_snr_db if by_column else fidelity.snr_db
        if snr < (self.snr or -np.inf) or fidelity.largest_error > (self.max_error or np.inf):
            raise InputError(
                f"the target is finer than its values can be written: it would come back with an "
                f"SNR of {snr:.1f} dB and a largest error of {fidelity.largest_error:.3g}"
            )


class Survey(NamedTuple):
    """What a first reading of the whole input found."""

    moments: RunningError
    other_bytes: int  # of the file, beside the codec's own; 0 unless the target is in bits


class Budget:
    """Shares an SNR or a rate out among blocks. Later ones make up for what each is off by.

    An SNR is against the whole file's variance, so quiet stretches are not coded more finely.
    """

    def __init__(self, target: Target, survey: Survey, by_column: bool) -> None:
        variation, present = survey.moments.variation.numpy(), survey.moments.present.numpy()
        stds = np.sqrt(variation / present.clip(1))
        # Unless the user asked for it, a loud column, such as a clock, must not drown the others.
        noise = np.sqrt(np.square(stds).mean()) / 10 ** (DEFAULT_SNR / 20)
        by_column |= target.is_default and bool(((stds > 0) & (stds < _DROWNED * noise)).any())
        self._target, self._by_column, self._rows = target, by_column, survey.moments.count
        self._scales = np.where(stds > 0, stds, 1) if by_column else np.ones(len(stds))
        if target.snr:
            share = (1 - _NOISE_MARGIN) / 10 ** (target.snr / 10)
            self._left, self._to_come = share * self._grouped(variation), self._grouped(present)
        else:
            self._left = np.floor([(target.bits or 0) * self._rows / 8]) - survey.other_bytes
            self._to_come = np.array([self._rows], np.float64)
            self._refuse_if(self._left[0] <= 0)

    def goal(self, x: Floats) -> NoiseGoal | SizeGoal:
        """For the next block, `[columns, T]` with NaN in its gaps."""
        size = self._grouped(x.shape[1] - np.isnan(x).sum(1)) if self._target.snr else x.shape[1]
        allowed = self._left.clip(0) * (size / self._to_come.clip(1))
        self._to_come = self._to_come - size
        blocks_to_come = np.min(self._to_come / np.maximum(size, 1), where=size > 0, initial=np.inf)
        leeway = min(_MAX_LEEWAY, _LEEWAY_A_BLOCK * float(blocks_to_come))
        if self._target.snr:
            return NoiseGoal(allowed, leeway)
        return SizeGoal(int(allowed[0]), self._scales, _SIZE_LEEWAY * leeway)

    def spend(self, used: Floats) -> None:
        """Take note of what that block used."""
        self._left = self._left - used
        self._refuse_if(bool(self._target.bits) and self._left[0] < 0 and self._to_come[0] == 0)

    def _refuse_if(self, is_spent: bool) -> None:
        if is_spent:
            allowed = int((self._target.bits or 0) * self._rows / 8)
            raise InputError(
                f"{self._target.bits:g} bits a row are too few: its {self._rows:,} row(s) may take "
                f"{allowed:,} bytes, but the header, what is kept exactly and the coarsest codes "
                f"take {allowed - int(self._left[0]):,} or more"
            )

    def _grouped(self, values: Floats) -> Floats:
        return values if self._by_column else values.sum(keepdims=True)

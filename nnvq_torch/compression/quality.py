"""How well a block comes back, and the refusal of a result that would be ruined."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from nnvq_torch.compression.target import Target
from nnvq_torch.data.framing import Framing
from nnvq_torch.data.precision import Precision
from nnvq_torch.data.source import Description, Kind
from nnvq_torch.errors import InputError
from nnvq_torch.metrics import Fidelity, RunningError

MIN_ARRAY_ROWS = 16  # the mean of fewer says nothing of how well they were coded
# A codebook gains a few tenths of a dB even on data that it does not reach at all.
_RUINED_DB = 0.5
_QUIET, _FAR = 2 / 3, 3  # times the standard deviation that a model is made for
_TINY = 1e-300  # so that only a column which is not coded has a scale of 0


def counts_by_column(kind: Kind, framing: Framing) -> bool:
    """Whether each column is rounded and judged by itself, as a table's are."""
    return kind == Kind.TABLE or (kind == Kind.ARRAY and framing.scale == "column")


def find_precision(values: NDArray[Any], by_column: bool) -> Precision | None:
    """What decoded copies of `[..., columns]` values are held to."""
    if by_column:
        return Precision.of(values)
    return Precision.of_constants(values) if values[..., 0].size >= MIN_ARRAY_ROWS else None


class Quality:
    """Compares blocks with what they decode to."""

    def __init__(self, description: Description, framing: Framing) -> None:
        self.error, self._framing = RunningError(), framing
        self._labels = description.labels(description.coded_columns)
        self._by_column = counts_by_column(description.kind, framing)
        self._dtype = description.output_dtype
        self._reach = RunningError()  # of the model's own output, for the first block

    def add(self, values: NDArray[Any], decoded: NDArray[Any], precision: Precision | None) -> None:
        """Take in a block's values and the model's output, which is finished as it will be."""
        if not self._reach.count:
            sample = torch.from_numpy(decoded[:, :: 1 + decoded.size // 4096])
            self._reach.add(sample, sample)
        finished = decoded if precision is None else precision.apply(decoded)
        if self._dtype.kind == "f":
            finished = finished.astype(self._dtype, copy=False)
        self.error.add(torch.from_numpy(values), torch.from_numpy(np.ascontiguousarray(finished)))

    @property
    def fidelity(self) -> Fidelity | None:
        """None if nothing was compared."""
        return self.error.fidelity(self._labels, self._by_column) if self.error.count else None

    def judge(self, target: Target | None) -> None:
        """Raise if the target is missed; without one, if the result is no better than its mean."""
        fidelity = self.fidelity
        if target is not None:
            return target.check(fidelity, self._by_column)
        if fidelity is None or (not self._by_column and self.error.count < MIN_ARRAY_ROWS):
            return
        snr = fidelity.worst_column_snr_db if self._by_column else fidelity.snr_db
        if snr >= _RUINED_DB:
            return
        subject = f"column {fidelity.worst_column!r}" if self._by_column else "it"
        raise InputError(
            f"{subject} would come back no better than its mean (SNR {snr:.1f} dB), "
            f"{self._cause(self._labels.index(fidelity.worst_column))}; "
            "or add --allow-poor (in Python, allow_poor=True) to write it anyway"
        )

    def _cause(self, worst: int) -> str:
        """One column that is unlike the training data also takes the bits of all the others."""
        more_bits = "train with more bits (model.stages)"
        others = range(len(self._labels)) if self._knows_training_data else ()
        for column in (worst, *others):
            mean, std = self.error.mean_and_std(column)
            own, own_mean, own_std = self._expected(column)
            subject = "it" if column == worst else f"column {self._labels[column]!r}"
            retrain = "train a model on data like this"
            if own_std and abs(mean - own_mean) > max(std, _FAR * own_std):
                places = f"it lies around {mean:.7g}, and {own} around {own_mean:.7g}"
                return f"as {subject} is offset: {places}: {retrain}"
            is_quiet = column == worst and std < _QUIET * own_std
            if is_quiet or (own_std and std > _FAR * own_std):
                sizes = f"its standard deviation is {std:.3g}, and that of {own} {own_std:.3g}"
                return f"as {subject} has another scale: {sizes}: {retrain}, or {more_bits}"
        if self._by_column:
            more_bits += ", or without the column (data.columns), which keeps it exactly"
        return f"as the model has too few bits for it: {more_bits}"

    @property
    def _knows_training_data(self) -> bool:
        return self._framing.scale == "column" and self._framing.scales is not None

    def _expected(self, column: int) -> tuple[str, float, float]:
        """What the model is made for, and its mean and standard deviation."""
        offsets, scales = self._framing.offsets or [], self._framing.scales or []
        if self._knows_training_data:
            return "its training data", offsets[column % len(scales)], scales[column % len(scales)]
        mean, std = self._reach.mean_and_std(column)
        return "the model's output", mean, max(std, _TINY)

"""How well a block comes back, and the refusal of a result that would be ruined."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from nnvq_torch.data.framing import Framing
from nnvq_torch.data.precision import Precision
from nnvq_torch.data.source import Description, Kind
from nnvq_torch.errors import InputError
from nnvq_torch.metrics import Fidelity, RunningError

MIN_ARRAY_ROWS = 16  # the mean of fewer says nothing of how well they were coded
# A codebook gains a few tenths of a dB even on data that it does not reach at all.
_RUINED_DB = 0.5
_USUAL_SCALES = 1 / 3, 1.5  # the model's standard deviation, over that of data that suits it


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

    def refuse_ruin(self) -> None:
        """Raise if the array, or any column of the table, is no better than its mean."""
        fidelity = self.fidelity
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

    def _cause(self, column: int) -> str:
        mean, std = self.error.mean_and_std(column)
        own_mean, own_std = self._reach.mean_and_std(column)
        own, framing = "the model's output", self._framing
        if framing.scale == "column" and framing.offsets and framing.scales:
            column %= len(framing.scales)
            own, own_mean, own_std = (
                "its training data",
                framing.offsets[column],
                framing.scales[column],
            )
        retrain = "train a model on data like this"
        if abs(mean - own_mean) > max(std, own_std):
            places = f"it lies around {mean:.7g}, and {own} around {own_mean:.7g}"
            return f"as it is offset: {places}: {retrain}"
        more_bits = "train with more bits (model.stages)"
        if not std * _USUAL_SCALES[0] < own_std < std * _USUAL_SCALES[1]:
            return (
                f"as its scale differs: its standard deviation is {std:.3g}, and that of {own} "
                f"{own_std:.3g}: {retrain}, or if this one was, {more_bits}"
            )
        if self._by_column:
            more_bits += ", or without the column (data.columns), which keeps it exactly"
        return f"as the model has too few bits for it: {more_bits}"

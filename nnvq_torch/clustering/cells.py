"""A set of vectors, shared out among centres."""

from typing import NamedTuple

from torch import Tensor

from nnvq_torch.kernels.cells import add_up_cells
from nnvq_torch.kernels.nearest import nearest_codewords


class Cells(NamedTuple):
    """What each centre holds of `[N, dim]` vectors."""

    centres: Tensor  # [cells, dim]
    labels: Tensor  # [N]
    counts: Tensor  # [cells]
    offset_sums: Tensor  # [cells, dim], the sum of the vectors' offsets from their centre
    errors: Tensor  # [N], each vector's squared distance from that centre
    distortions: Tensor  # [cells], the sum of those, in float64

    @staticmethod
    def of(x: Tensor, centres: Tensor, labels: Tensor | None = None) -> "Cells":
        """Vector i is in cell `labels[i]`; by default, in that of the nearest centre."""
        labels = nearest_codewords(x, centres) if labels is None else labels
        return Cells(centres, labels, *add_up_cells(x, labels, centres))

    @property
    def distortion(self) -> float:
        """The mean squared error of an element."""
        return float(self.distortions.sum()) / (len(self.labels) * self.offset_sums.shape[1])

    def centroids(self) -> Tensor:
        """Each cell's mean; an empty cell keeps its centre."""
        return self.centres.addcdiv(self.offset_sums, self.counts.clamp(min=1)[:, None])

    def offsets(self, x: Tensor) -> Tensor:
        """Each of the vectors `x`, less its centre."""
        return self.centres.index_select(0, self.labels).neg_().add_(x)

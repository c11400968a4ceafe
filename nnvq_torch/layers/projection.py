"""A learned linear map to fewer dimensions, and back."""

import torch
from torch import Tensor, nn

from nnvq_torch._utils.ranks import Ranks
from nnvq_torch._utils.sharding import Shardable, assign


class Projection(Shardable):
    """y = (x - mean) @ down, and x is about y @ up + mean."""

    def __init__(self, dim: int, inner_dim: int) -> None:
        super().__init__()
        self.mean = nn.Parameter(torch.empty(dim))
        self.down = nn.Parameter(torch.empty(dim, inner_dim))
        self.up = nn.Parameter(torch.empty(inner_dim, dim))

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        """Keep the first dimensions, until `fit` has seen some data."""
        dim, inner_dim = self.down.shape
        self._assign(torch.zeros(dim, device="cpu"), torch.eye(dim, inner_dim, device="cpu"))

    @torch.no_grad()
    def fit(self, vectors: Tensor, ranks: Ranks) -> None:
        """Take the principal axes of all ranks' `[N, dim]` vectors, if they are finite."""
        vectors = vectors.double()
        sums, count = vectors.sum(0), vectors.new_tensor(len(vectors))
        ranks.add_up([sums, count])
        mean = sums / count
        scatter = (vectors - mean).T @ (vectors - mean)
        ranks.add_up([scatter])
        if count > 0 and scatter.isfinite().all():
            axes = torch.linalg.eigh(scatter).eigenvectors[:, -len(self.up) :].flip(1)
            ranks.copy_from(0, [axes])  # their signs are arbitrary
            self._assign(mean, axes)

    def weights(self) -> list[Tensor]:
        """`mean`, `down` and `up`, in float32 at least."""
        dtype = torch.promote_types(self.mean.dtype, torch.float32)
        return [weight.to(dtype) for weight in (self.mean, self.down, self.up)]

    def _assign(self, mean: Tensor, axes: Tensor) -> None:
        for parameter, values in ((self.mean, mean), (self.down, axes), (self.up, axes.T)):
            assign(parameter, values)
        self.copy_to_shards()

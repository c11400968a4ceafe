"""Agreement between the processes of a distributed job."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Ranks:
    """The processes that train one model. With one process, every method does nothing."""

    rank: int = 0
    count: int = 1

    @staticmethod
    def current(enabled: bool = True) -> "Ranks":
        """The default process group if there is one and it is wanted, else this process alone."""
        if enabled and dist.is_available() and dist.is_initialized():
            return Ranks(dist.get_rank(), dist.get_world_size())
        return Ranks()

    def own_rows(self, rows: int) -> slice:
        """This rank's share of a batch."""
        return slice(rows * self.rank // self.count, rows * (self.rank + 1) // self.count)

    def add_up(self, tensors: Iterable[Tensor]) -> None:
        """Replace each tensor with its sum over the ranks."""
        if self.count > 1:
            for tensor in tensors:
                dist.all_reduce(tensor)

    def copy_from(self, rank: int, tensors: Iterable[Tensor]) -> None:
        """Replace each tensor with the one that `rank` holds."""
        if self.count > 1:
            for tensor in tensors:
                dist.broadcast(tensor, rank)

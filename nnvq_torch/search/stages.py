"""The search of residual codebooks, in which each stage codes what the others leave."""

import torch
from torch import Tensor

from nnvq_torch.kernels.nearest import nearest_codewords
from nnvq_torch.kernels.stage_search import extend_paths


def search_stages(x: Tensor, codebooks: Tensor, beam: int, kept: int = 1) -> Tensor:
    """The `kept` best code combinations, `[N, kept, stages]`, for `[N, dim]` vectors."""
    if kept == 1 and (beam == 1 or len(codebooks) == 1):
        return _greedy_codes(x, codebooks)[:, None]
    costs = x.new_zeros((x.shape[0], 1))
    return extend_paths(x[:, None], None, costs, codebooks, beam, kept, None)[2]


def _greedy_codes(residual: Tensor, codebooks: Tensor) -> Tensor:
    codes = [nearest_codewords(residual, codebooks[0])]
    for stage in range(1, len(codebooks)):
        residual = residual - codebooks[stage - 1][codes[-1]]
        codes.append(nearest_codewords(residual, codebooks[stage]))
    return torch.stack(codes, -1) if len(codes) > 1 else codes[0][:, None]

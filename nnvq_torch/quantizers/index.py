"""A tree quantizer as a search index."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from nnvq_torch.errors import InputError, check_int
from nnvq_torch.quantizers.inputs import as_frames, check_codes, check_finite
from nnvq_torch.search.settings import MAX_BEAM
from nnvq_torch.search.tree import Tree

if TYPE_CHECKING:
    from nnvq_torch.quantizers.base import Quantizer

_MIN_BEAM, _BEAM_A_LEAF = 8, 2


def paths(model: "Quantizer", tree: Tree, codes: Any) -> Tensor:
    """`GeneticTreeVQ.paths`."""
    codes, _ = check_codes(codes, model.codebook_size, 1, model.template)
    return tree.paths(codes[..., 0])


@torch.no_grad()
def nearest_leaves(
    model: "Quantizer", tree: Tree, x: Any, k: int, beam: int | None
) -> tuple[Tensor, Tensor]:
    """`GeneticTreeVQ.nearest_leaves`."""
    k = check_int("k", k, 1, min(model.codebook_size, MAX_BEAM))
    beam = max(_BEAM_A_LEAF * k, _MIN_BEAM, model.beam) if beam is None else check_int("beam", beam)
    if beam < k:
        raise InputError(f"beam must be at least k, {k}, got {beam}")
    x, _ = as_frames(x, None, model.dim, model.template)
    check_finite("x", x)
    x = model.framing.to_model_units(x)
    distances, codes = tree.nearest_leaves(x.flatten(0, -2), k, min(beam, model.codebook_size))
    return distances.view(*x.shape[:-1], k), codes.view(*x.shape[:-1], k)

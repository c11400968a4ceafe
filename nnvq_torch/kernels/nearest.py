"""The nearest codeword, exactly, in bounded memory."""

from typing import NoReturn

import torch
from torch import Tensor

from nnvq_torch._utils.precision import full_precision
from nnvq_torch._utils.tracing import compiling, exporting
from nnvq_torch.errors import InputError
from nnvq_torch.kernels.forms import block_elements, primitive

MAX_CODEBOOK_SIZE = 1 << 24  # the Numba form counts codewords in float32
UNDERFLOW = 1e-32  # below this, float32 scores lose their relative precision


def nearest(x: Tensor, codebook: Tensor) -> Tensor:
    """Index of the codeword nearest to each vector; the lowest index wins a tie.

    Close calls are settled in float64, so the answer holds at any offset and under autocast.

    Args:
        x: `[..., dim]`.
        codebook: `[codebook_size, dim]`.

    Returns:
        int64 `[...]`.

    Example:
        >>> nearest(torch.tensor([[0.1, 0.0], [0.8, 1.0]]), torch.tensor([[0.0, 0.0], [1.0, 1.0]]))
        tensor([0, 1])
    """
    if not (isinstance(x, Tensor) and isinstance(codebook, Tensor)):
        x, codebook = torch.as_tensor(x), torch.as_tensor(codebook)
    _check_shapes(x, codebook)
    traced, dtype = compiling() or exporting(), search_dtype(x.dtype, codebook.dtype)
    flat = x.ndim == 2
    rows = x if flat else x.reshape(-1, x.shape[-1])
    if x.dtype is codebook.dtype is dtype and rows.is_contiguous():
        found = nearest_codewords(rows, codebook)
    else:  # converted a block at a time
        blocks = [rows] if traced else rows.split(1 + 8 * block_elements(x.device) // x.shape[-1])
        codebook = codebook.to(dtype)
        found = torch.cat([nearest_codewords(block.to(dtype), codebook) for block in blocks])
    if not traced and _any_negative(found):
        _refuse(found, codebook)
    return found if flat else found.view(x.shape[:-1])


@primitive(lambda x, _: x.new_empty(x.shape[0], dtype=torch.int64))
def nearest_codewords(x: Tensor, codebook: Tensor) -> Tensor:
    """`nearest` for `[N, dim]`; -1 where the vector, or any codeword, is not finite."""
    if exporting():
        return (x[:, None] - codebook).square().sum(-1).argmin(-1)
    centre = codebook.mean(0)
    words = codebook - centre
    norms = words.square().sum(1)
    indices = torch.empty(len(x), dtype=torch.int64, device=x.device)
    certain = torch.empty(len(x), dtype=torch.bool, device=x.device)
    step = max(64, block_elements(x.device) // len(codebook))
    with full_precision(x.device):
        for start in range(0, len(x), step):
            block = x[start : start + step] - centre
            scores = torch.addmm(norms, block, words.T, alpha=-2)
            best, winner = scores.min(1)
            gap = scores.scatter_(1, winner[:, None], torch.inf).amin(1) - best
            indices[start : start + step] = winner
            size = 5 * block.square().sum(1) + best  # 4|a|² + d², as best = d² - |a|²
            fits = size < torch.finfo(x.dtype).max / 256  # or a rival's terms may have overflowed
            certain[start : start + step] = fits & (gap > rounding_share(x) * size + UNDERFLOW)
    close_calls = (~certain).nonzero()[:, 0]
    for start in range(0, len(close_calls), step):
        rows = close_calls[start : start + step]
        indices[rows] = _compare_directly(x[rows], codebook)
    return indices.where(codebook.isfinite().all(), -1)


def rounding_share(x: Tensor) -> float:
    """A bound on the rounding error in a gap between two scores, as a share of 4|a|² + d².

    Here a and w are a vector and a codeword less the codebook's centre, u is the unit roundoff, and
    d is the winner's distance. A score is |w|² - 2 a · w, which is its squared distance less |a|².

    1. Centring and multiplying put 3 roundings on each term. Adding up |w|² takes `dim` more, and
       so does the running sum that starts from it, in any order. To first order in u, a score is
       therefore off by at most 2 (dim + 3) u |w| (|w| + |a|).
    2. Only a codeword within d of the vector can be the true winner, so |w| <= |a| + d for it and
       for the winner. Then |w| (|w| + |a|) <= 2|a|² + 3|a|d + d² <= 1.55 (4|a|² + d²).
    3. Their gap is off by at most the sum of both errors: 6.2 (dim + 3) u (4|a|² + d²).

    The rest of 6.5 covers the higher orders. If the runner-up's score is further off than this from
    the best, the winner is the true one. Otherwise the call is settled in float64.
    """
    unit_roundoff = 2.0**-24 if x.itemsize == 4 else 2.0**-53
    return 6.5 * (x.shape[-1] + 3) * unit_roundoff


def search_dtype(*dtypes: torch.dtype) -> torch.dtype:
    """float64 if any input has it, else float32: half precision cannot rank codewords."""
    return torch.float64 if torch.float64 in dtypes else torch.float32


def _compare_directly(x: Tensor, codebook: Tensor) -> Tensor:
    mode = "donot_use_mm_for_euclid_dist"
    least, winner = torch.cdist(x.double(), codebook.double(), compute_mode=mode).min(1)
    return torch.where(least.isfinite(), winner, -1)


def _any_negative(found: Tensor) -> bool:
    if found.numel() <= 64:  # so few are read faster than they are reduced
        return -1 in found.tolist()
    return int(found.min()) < 0


def _refuse(found: Tensor, codebook: Tensor) -> NoReturn:
    if not codebook.isfinite().all():
        raise InputError("the codebook holds NaN or infinity")
    raise InputError(f"x holds NaN or infinity in vector {int(found.argmin())}")


def _check_shapes(x: Tensor, codebook: Tensor) -> None:
    shape = codebook.shape
    if len(shape) != 2 or 0 in shape or shape[0] > MAX_CODEBOOK_SIZE:
        raise InputError(
            f"codebook must be [codebook_size, dim] with 1 to {MAX_CODEBOOK_SIZE} codewords, "
            f"got shape {tuple(codebook.shape)}"
        )
    if x.ndim == 0 or x.shape[-1] != shape[1]:
        raise InputError(f"x must be [..., {codebook.shape[1]}], got shape {tuple(x.shape)}")
    if x.is_complex() or codebook.is_complex():
        raise InputError(f"x and codebook must be real, got {x.dtype} and {codebook.dtype}")
    if x.device != codebook.device:
        raise InputError(f"x is on {x.device} but the codebook is on {codebook.device}")

"""The nearest codeword, exactly, in bounded memory."""

from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nnvq_torch.errors import InputError
from nnvq_torch.kernels import fused
from nnvq_torch.kernels.tracing import exporting, tracing

MAX_CODEBOOK_SIZE = 1 << 24  # the fused kernel counts codewords in float32
_FLOAT32 = np.dtype(np.float32)
_UNDERFLOW = 1e-32  # below this, float32 scores lose their relative precision


def nearest(x: Tensor, codebook: Tensor) -> Tensor:
    """Index of the codeword nearest to each vector; the lowest index wins a tie.

    `x` is `[..., dim]`, `codebook` is `[codebook_size, dim]`, the result is int64 `[...]`.
    Close calls are settled in float64, so the answer holds at any offset and under autocast.
    """
    if not tracing():
        return _nearest(x, codebook)
    if exporting():
        return (x[..., None, :] - codebook).square().sum(-1).argmin(-1)
    return torch.compiler.disable(_nearest)(x, codebook)


def _nearest(x: Tensor, codebook: Tensor) -> Tensor:
    try:  # the usual case first, in as few calls as can be: they cost more than a small search
        rows, words = x.numpy(), codebook.numpy()
    except (AttributeError, TypeError, RuntimeError):
        x, codebook = torch.as_tensor(x), torch.as_tensor(codebook)
    else:
        if _suit_kernel(rows, words):
            return _nearest_fused(rows, words, 0)
    _check_shapes(x, codebook)
    dtype = search_dtype(x.dtype, codebook.dtype)
    codebook = codebook.detach().to(dtype).contiguous()
    step = max(1, 8 * block_elements(x.device) // x.shape[-1])  # converted and checked at a time
    found = []
    for index, part in enumerate(x.detach().reshape(-1, x.shape[-1]).split(step)):
        part = part.to(dtype).contiguous()
        if fused.suits(part):
            found.append(_nearest_fused(part.numpy(), codebook.numpy(), index * step))
        else:
            found.append(_nearest_checked(part, codebook, index * step))
    return (found[0] if len(found) == 1 else torch.cat(found)).reshape(x.shape[:-1])


def _suit_kernel(x: NDArray[Any], codebook: NDArray[Any]) -> bool:
    return (
        x.dtype is codebook.dtype is _FLOAT32
        and x.shape[-1:] == codebook.shape[1:] != ()
        and 0 < codebook.size <= MAX_CODEBOOK_SIZE
        and x.flags.c_contiguous
        and codebook.flags.c_contiguous
        and fused.installed()
    )


def _nearest_fused(x: NDArray[Any], codebook: NDArray[Any], first: int) -> Tensor:
    indices, finite = fused.module("nearest").nearest_rows(x, codebook, _rounding(x), _UNDERFLOW)
    if not finite:
        _refuse(torch.from_numpy(indices), torch.from_numpy(codebook), first)
    return torch.from_numpy(indices)


def _nearest_checked(x: Tensor, codebook: Tensor, first: int) -> Tensor:
    found = nearest_in_torch(x, codebook)
    if (found < 0).any() | ~codebook.isfinite().all():
        _refuse(found, codebook, first)
    return found


def _refuse(found: Tensor, codebook: Tensor, first: int) -> NoReturn:
    if not codebook.isfinite().all():
        raise InputError("the codebook holds NaN or infinity")
    raise InputError(f"x holds NaN or infinity in vector {first + int(found.argmin())}")


def search_dtype(*dtypes: torch.dtype) -> torch.dtype:
    """float64 if any input has it, else float32: half precision cannot rank codewords."""
    return torch.float64 if torch.float64 in dtypes else torch.float32


def block_elements(device: torch.device) -> int:
    """How many distances to hold at once: a CPU wants them in cache, a GPU wants few launches."""
    return 1 << 19 if device.type == "cpu" else 1 << 24


def nearest_in_torch(x: Tensor, codebook: Tensor) -> Tensor:
    """`[N, dim]` to `[N]` on any device; -1 for a row with no finite distance."""
    centre = codebook.mean(0)
    words = codebook - centre
    norms = words.square().sum(1)
    indices = torch.empty(len(x), dtype=torch.int64, device=x.device)
    certain = torch.empty(len(x), dtype=torch.bool, device=x.device)
    step = max(64, block_elements(x.device) // len(codebook))
    with torch.autocast(x.device.type, enabled=False):
        for start in range(0, len(x), step):
            block = x[start : start + step] - centre
            scores = torch.addmm(norms, block, words.T, alpha=-2)
            best, winner = scores.min(1)
            gap = scores.scatter_(1, winner[:, None], torch.inf).amin(1) - best
            indices[start : start + step] = winner
            size = 5 * block.square().sum(1) + best
            fits = size < torch.finfo(x.dtype).max / 256  # or a rival's terms may have overflowed
            certain[start : start + step] = fits & (gap > _rounding(x) * size + _UNDERFLOW)
    close_calls = (~certain).nonzero()[:, 0]
    for start in range(0, len(close_calls), step):
        rows = close_calls[start : start + step]
        indices[rows] = _compare_directly(x[rows], codebook)
    return indices


def _rounding(x: Tensor | NDArray[Any]) -> float:
    """Bound on the rounding in a gap between two scores, as a share of 4|x|² + distance².

    A rival to the winner lies within |x| + distance of the centre, which bounds both its terms.
    """
    return 2 * (x.shape[-1] + 4) * (2.0**-23 if x.itemsize == 4 else 2.0**-52)


def _compare_directly(x: Tensor, codebook: Tensor) -> Tensor:
    wide = torch.float32 if x.is_mps else torch.float64  # Apple's GPUs have no float64
    mode = "donot_use_mm_for_euclid_dist"
    least, winner = torch.cdist(x.to(wide), codebook.to(wide), compute_mode=mode).min(1)
    return torch.where(least.isfinite(), winner, -1)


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

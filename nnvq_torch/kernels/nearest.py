"""The nearest codeword, exactly, in bounded memory."""

import torch
from torch import Tensor

from nnvq_torch.errors import InputError
from nnvq_torch.kernels import fused
from nnvq_torch.kernels.tracing import compiling, exporting

MAX_CODEBOOK_SIZE = 1 << 24  # the fused kernel counts codewords in float32
_UNDERFLOW = 1e-32  # below this, float32 scores lose their relative precision
_CHUNK_ELEMENTS = 1 << 22  # input converted and checked at a time


@torch.no_grad()
def nearest(x: Tensor, codebook: Tensor) -> Tensor:
    """Index of the codeword nearest to each vector; the lowest index wins a tie.

    `x` is `[..., dim]`, `codebook` is `[codebook_size, dim]`, the result is int64 `[...]`.
    Close calls are settled in float64, so the answer holds at any offset and under autocast.
    """
    if exporting():
        return (x[..., None, :] - codebook).square().sum(-1).argmin(-1)
    if compiling():
        return torch.compiler.disable(_nearest)(x, codebook)
    return _nearest(torch.as_tensor(x), torch.as_tensor(codebook))


def _nearest(x: Tensor, codebook: Tensor) -> Tensor:
    _check_shapes(x, codebook)
    dtype = search_dtype(x.dtype, codebook.dtype)
    codebook = codebook.detach().to(dtype).contiguous()
    if not codebook.sum(dtype=torch.float64).isfinite():
        raise InputError("the codebook holds NaN or infinity")
    rows = x.detach().reshape(-1, x.shape[-1])
    search = _nearest_fused if fused.suits(codebook) else nearest_in_torch
    indices = torch.empty(len(rows), dtype=torch.int64, device=x.device)
    step = max(1, _CHUNK_ELEMENTS // x.shape[-1])
    for start in range(0, len(rows), step):
        found = search(rows[start : start + step].to(dtype).contiguous(), codebook)
        if found.min() < 0:
            raise InputError(f"x holds NaN or infinity in vector {start + int(found.argmin())}")
        indices[start : start + step] = found
    return indices.reshape(x.shape[:-1])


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
            certain[start : start + step] = (
                gap > _rounding(x) * (5 * block.square().sum(1) + best) + _UNDERFLOW
            )
    close_calls = (~certain).nonzero()[:, 0]
    for start in range(0, len(close_calls), step):
        rows = close_calls[start : start + step]
        indices[rows] = _compare_directly(x[rows], codebook)
    return indices


def _nearest_fused(x: Tensor, codebook: Tensor) -> Tensor:
    from nnvq_torch.kernels.fused.nearest import nearest_rows

    return torch.from_numpy(nearest_rows(x.numpy(), codebook.numpy(), _rounding(x), _UNDERFLOW))


def _rounding(x: Tensor) -> float:
    """Bound on the rounding in a gap between two scores, as a share of 4|x|² + distance².

    A rival to the winner lies within |x| + distance of the centre, which bounds both its terms.
    """
    return 2 * (x.shape[1] + 4) * torch.finfo(x.dtype).eps


def _compare_directly(x: Tensor, codebook: Tensor) -> Tensor:
    wide = torch.float32 if x.is_mps else torch.float64  # Apple's GPUs have no float64
    mode = "donot_use_mm_for_euclid_dist"
    least, winner = torch.cdist(x.to(wide), codebook.to(wide), compute_mode=mode).min(1)
    return torch.where(least.isfinite(), winner, -1)


def _check_shapes(x: Tensor, codebook: Tensor) -> None:
    if codebook.ndim != 2 or codebook.numel() == 0 or len(codebook) > MAX_CODEBOOK_SIZE:
        raise InputError(
            f"codebook must be [codebook_size, dim] with 1 to {MAX_CODEBOOK_SIZE} codewords, "
            f"got shape {tuple(codebook.shape)}"
        )
    if x.ndim == 0 or x.shape[-1] != codebook.shape[1]:
        raise InputError(f"x must be [..., {codebook.shape[1]}], got shape {tuple(x.shape)}")
    if x.is_complex() or codebook.is_complex():
        raise InputError(f"x and codebook must be real, got {x.dtype} and {codebook.dtype}")
    if x.device != codebook.device:
        raise InputError(f"x is on {x.device} but the codebook is on {codebook.device}")

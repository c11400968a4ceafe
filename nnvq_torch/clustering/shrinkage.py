"""Cell means that do well on unseen data when each rests on few vectors."""

import torch
from torch import Tensor

AMPLE = 256  # vectors for each codeword, beyond which its mean is as good as exact
_MAX_DIM = 1024


def is_scarce(vectors: int, dim: int, codewords: int) -> bool:
    """Whether `shrink` is worth its cost."""
    return vectors < AMPLE * codewords and dim <= _MAX_DIM


def shrink(centroids: Tensor, counts: Tensor, offsets: Tensor, samples: int) -> Tensor:
    """Cell means, pulled toward their common mean along the directions in which they are noise.

    The mean of a few vectors in many dimensions mostly fits those vectors. This is the estimate
    under a Gaussian prior, given `offsets` of vectors from their cells' means, and that the cells
    rest on `samples` independent vectors.
    """
    size, dim = centroids.shape
    within = (offsets.T @ offsets / len(offsets)).cpu().double()
    share = (counts / counts.sum()).cpu().double()[:, None]
    means = centroids.cpu().double()
    centre = (share * means).sum(0)
    if within.trace() <= 1e-12 * (share * (means - centre).square()).sum():
        return centroids
    noise = 1 / (share * samples).clamp(min=0.1)
    root = torch.linalg.cholesky(
        within + 1e-3 * within.trace() / dim * torch.eye(dim, device="cpu")
    )
    white = torch.linalg.solve_triangular(root, (means - centre).T, upper=False).T
    between, axes = torch.linalg.eigh((share * white).T @ white)
    signal = (between - size / samples).clamp(min=0)
    return (centre + (white @ axes * (signal / (signal + noise))) @ (root @ axes).T).to(centroids)

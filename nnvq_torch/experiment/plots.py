"""Pictures of what a quantizer does to a sample."""

import io
from pathlib import Path
from typing import Any

import torch
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from torch import Tensor

from nnvq_torch.files import write_whole
from nnvq_torch.search.tree import Tree

_MAX_LINES = 4  # more channels than this are drawn as an image
_SHOWN = 300  # rows of the signal
_MAX_STAGES = 8


def write_figures(pictures: dict[str, Figure], folder: Path) -> None:
    """Save each picture as `folder/name.png`."""
    for name, figure in pictures.items():
        buffer = io.BytesIO()
        figure.savefig(buffer, format="png", dpi=110)
        write_whole(folder / f"{name}.png", buffer.getvalue())


def reconstruction(x: Tensor, x_hat: Tensor) -> Figure:
    """The middle of a `[rows, channels]` signal, beside its copy."""
    start = max(0, (len(x) - _SHOWN) // 2)
    x, x_hat = x[start : start + _SHOWN], x_hat[start : start + _SHOWN]
    figure = Figure(figsize=(9, 5), layout="constrained")
    if x.shape[1] <= _MAX_LINES:
        axes = figure.subplots(x.shape[1], sharex=True, squeeze=False)[:, 0]
        for channel, axis in enumerate(axes):
            axis.plot(x[:, channel], label="input", color="0.55", linewidth=2)
            axis.plot(x_hat[:, channel], label="decoded", color="C3", linewidth=1)
        axes[0].legend(loc="upper right")
    else:
        axes = figure.subplots(3, sharex=True)
        span = float(x.max() - x.min()) / 2
        signal: dict[str, Any] = {"vmin": float(x.min()), "vmax": float(x.max())}
        error: dict[str, Any] = {"vmin": -span, "vmax": span, "cmap": "RdBu"}
        panels = ("input", x, signal), ("decoded", x_hat, signal), ("error", x_hat - x, error)
        for axis, (name, values, colours) in zip(axes, panels, strict=True):
            figure.colorbar(axis.imshow(values.T.numpy(), aspect="auto", origin="lower", **colours))
            axis.set_ylabel(name)
    axes[-1].set_xlabel("time")
    return figure


def codebook(words: Tensor) -> Figure:
    """`[size, dim]` codewords, as an image and along their principal axes."""
    centred = words - words.mean(0)
    axes_of_spread = torch.linalg.svd(centred, full_matrices=False).Vh
    points = torch.nn.functional.pad(centred @ axes_of_spread[:2].T, (0, 1))
    figure = Figure(figsize=(9, 4), layout="constrained")
    image, scatter = figure.subplots(1, 2)
    figure.colorbar(
        image.imshow(words[points[:, 0].argsort()].T.numpy(), aspect="auto", origin="lower")
    )
    image.set(xlabel="codeword, along the first principal axis", ylabel="dimension")
    scatter.scatter(points[:, 0], points[:, 1], s=12)
    scatter.set(xlabel="first principal axis", ylabel="second principal axis")
    figure.suptitle("First-stage codebook, in the model's units")
    return figure


def tree(stored: Tree, code_lengths: Tensor) -> Figure:
    """Each node above the middle of its leaves, which are coloured by their code's length."""
    tree = Tree(stored.centres.cpu(), stored.parents.cpu(), stored.penalties.cpu())
    widths = tree.totals((tree.child_counts == 0).double())
    left, depth = torch.zeros_like(widths), torch.zeros_like(widths)
    for level, nodes in enumerate(tree.levels, 1):
        nodes = nodes[left[tree.parents[nodes]].argsort(stable=True)]
        parents, family, sizes = tree.parents[nodes].unique_consecutive(True, True)
        before = widths[nodes].cumsum(0) - widths[nodes]
        left[nodes] = before + (left[parents] - before[sizes.cumsum(0) - sizes])[family]
        depth[nodes] = level
    points = torch.stack([left + widths / 2, depth], 1)
    figure = Figure(figsize=(9, 4), layout="constrained")
    axis = figure.subplots()
    edges = torch.stack([points[tree.parents[1:]], points[1:]], 1)
    axis.add_collection(LineCollection(list(edges.numpy()), colors="0.6", linewidths=0.5))
    across, down = points[tree.leaves].T
    leaves = axis.scatter(across, down, c=code_lengths.cpu(), s=12, zorder=2)
    figure.colorbar(leaves, label="bits of the leaf's code")
    axis.set(ylabel="depth", xticks=[], title=f"{len(code_lengths)} leaves")
    axis.yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axis.invert_yaxis()
    return figure


def usage(counts: Tensor) -> Figure:
    """How often each stage's codewords occur, from `[stages, size]` counts."""
    figure = Figure(figsize=(9, 4), layout="constrained")
    axis = figure.subplots()
    for stage, row in enumerate(counts[:_MAX_STAGES]):
        axis.stairs(row.sort(descending=True).values / row.sum(), label=f"stage {stage + 1}")
    axis.axhline(1 / counts.shape[1], color="0.55", linestyle=":", label="even use")
    axis.set(xlabel="codeword, most used first", ylabel="share of the sample")
    axis.legend()
    return figure

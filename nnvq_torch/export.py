"""Export the streaming steps to ONNX."""

import copy
from os import PathLike
from pathlib import Path

import torch
from torch import Tensor, nn

from nnvq_torch.errors import check_int
from nnvq_torch.files import write_whole
from nnvq_torch.quantizers.base import Quantizer


class _Step(nn.Module):
    """One streaming method as a module's `forward`, which is what the exporter takes."""

    def __init__(self, model: Quantizer, method: str) -> None:
        super().__init__()
        self.model, self.method = model, method

    def forward(self, values: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        result, next_state = getattr(self.model, self.method)(values, state)
        return result, next_state.clone()  # an output may not be the input itself


def export_onnx(
    model: Quantizer, folder: str | PathLike[str], *, frames: int = 1
) -> tuple[Path, Path]:
    """Write the two streaming steps as float32 graphs, which do not check their input.

    `encode.onnx` maps `x`, `[batch, frames, dim]`, to `codes`, `[batch, frames, stages]`, and
    `decode.onnx` maps those to `x_hat`. Each also maps `state` to `next_state`,
    `[batch, model.state_size]`, where zeros start a stream. This needs the `onnx` extra.

    Args:
        model: A trained quantizer.
        folder: Where the files go.
        frames: The frames in one step.

    Returns:
        The paths of the two files.
    """
    model = copy.deepcopy(model).cpu().float().eval().freeze()
    x = torch.zeros(2, check_int("frames", frames, 1, 1024), model.dim, device="cpu")
    # These also make a tree lay out its search, which a graph could not do.
    codes, state = model.encode_chunk(x)
    model.decode_chunk(codes)
    paths = Path(folder, "encode.onnx"), Path(folder, "decode.onnx")
    steps = ("encode_chunk", x, "x", "codes"), ("decode_chunk", codes, "codes", "x_hat")
    for path, (method, example, source, result) in zip(paths, steps, strict=True):
        batch = {0: torch.export.Dim.DYNAMIC}
        program = torch.onnx.export(
            _Step(model, method).eval(),
            (example, state),
            input_names=[source, "state"],
            output_names=[result, "next_state"],
            dynamic_shapes=(batch, batch),
            dynamo=True,
            verbose=False,
        )
        assert program is not None
        write_whole(path, program.model_proto.SerializeToString())
    return paths

"""The time to encode one frame, and a stream of a million rough vectors.

Uses the models that benchmarks.rate_distortion saved.
"""

import argparse
import functools
import tempfile
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from torch import Tensor

from benchmarks import datasets, peers
from benchmarks.common import best_seconds, print_table, run_jobs
from nnvq_torch import Quantizer, export_onnx, load, snr_db

_CALLS = 500
_EPISODE, _ROUGH, _GRACE = 2500, 500, 200  # frames: the whole, its rough start, time to recover


@torch.inference_mode()
def one_frame(model: Quantizer, rivals: list[Any], test: Tensor, mean: Tensor) -> list[Any]:
    """Against the largest `ResidualVQ` that is still no better than `model`."""
    x = test[: len(test) // 1000 * 1000].view(-1, 1000, model.dim)
    snr = snr_db(x, model.decode(model.encode(x)))
    scores = [snr_db(test - mean, peers.residual_vq_output(rival, test - mean)) for rival in rivals]
    chosen = max(index for index, score in enumerate(scores) if score <= snr or index == 0)
    frames = test[None, :_CALLS].split(1, 1)

    def stream() -> None:
        state = None
        for frame in frames:
            _, state = model.encode_chunk(frame, state)

    ours = best_seconds(stream) / _CALLS
    theirs = best_seconds(lambda: [rivals[chosen](frame) for frame in frames]) / _CALLS
    exported = onnx_seconds(model, frames)
    times = [f"{1e6 * seconds:.0f} ({theirs / seconds:.1f}x)" for seconds in (ours, exported)]
    return [8 * model.stages, snr, *times, 8 * (chosen + 1), scores[chosen], f"{1e6 * theirs:.0f}"]


@torch.inference_mode(False)
def onnx_seconds(model: Quantizer, frames: tuple[Tensor, ...]) -> float:
    """The time for one frame of the exported step."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as folder:
        session = onnxruntime.InferenceSession(export_onnx(model, folder)[0], options)
    arrays = [frame.numpy() for frame in frames]

    def stream() -> None:
        state = torch.zeros(1, model.state_size).numpy()
        for array in arrays:
            _, state = session.run(None, {"x": array, "state": state})

    return best_seconds(stream) / len(frames)


def rough_stream(folder: Path, models: Path, data: str) -> list[Any]:
    """One unbroken stream whose episodes open with silence, a jump, overload or outliers."""
    model = load(models / f"{data}-8-bits.safetensors")
    test = torch.cat(datasets.load(folder, data, "test"))
    clean = test[torch.arange(1_000_000) % len(test)].view(-1, _EPISODE, model.dim)
    rough, spread = clean.clone(), test.std(0).mean()
    noise = torch.randn(len(clean) // 4, _ROUGH, model.dim, generator=torch.manual_seed(0))
    rough[0::4, :_ROUGH] = 0
    rough[1::4, :_ROUGH] += 20 * spread * noise[:, :1]
    rough[2::4, :_ROUGH] *= 30
    rough[3::4, 49:_ROUGH:50] = 1e6 * spread * noise[:, ::50]
    usual = model.decode(model.encode(clean))
    decoded = model.decode(model.encode(rough.flatten(0, 1))).view_as(clean)
    calm = slice(_ROUGH + _GRACE, None)
    errors = [(y - clean)[:, calm].square().mean((1, 2)) for y in (usual, decoded)]
    worst = float(10 * (errors[1] / errors[0]).log10().max())
    return [data, *(snr_db(clean[:, calm], y[:, calm]) for y in (usual, decoded)), worst]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data sets")
    parser.add_argument("--models", type=Path, default=Path("runs/benchmarks"))
    options = parser.parse_args()
    train, test = (torch.cat(datasets.load(options.data, "speech", s)) for s in ("train", "test"))
    mean = train.mean(0)
    rivals = peers.trained_residual_vqs(train - mean, list(range(1, 7)))
    models = [load(options.models / f"speech-{bits}-bits.safetensors") for bits in (8, 16)]
    header = ["bits", "SNR dB", "µs", "µs in onnxruntime", "its bits", "its SNR dB", "its µs"]
    rows = [one_frame(model, rivals, test, mean) for model in models]
    print_table("One log-mel frame, beside ResidualVQ", header, rows)
    work = functools.partial(rough_stream, options.data, options.models)
    header = ["data", "usual SNR dB", "after rough input", "worst episode's loss, dB"]
    print_table("A million vectors", header, run_jobs(work, ["speech", "ecg", "mocap"], None))


if __name__ == "__main__":
    main()

"""`PredictiveNNVQ` on one stream and one frame, beside its peers, and on a busy machine."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import Tensor

from benchmarks import peers
from benchmarks.common import best_seconds, print_table
from benchmarks.datasets import mel_frames
from nnvq_torch import PredictiveNNVQ, export_onnx, snr_db

_STEPS, _STREAM, _CALLS = 500, 20_000, 300
_FIT = """
import time, nnvq_torch as n
x, model = n.gauss_markov(100_000, 40), n.PredictiveNNVQ(40, 256)
model.fit(x, steps=1)
started = time.perf_counter()
model.fit(x, steps=500)
print(time.perf_counter() - started)
"""


def microseconds(*seconds: float) -> list[str]:
    """Each time, and how many times as fast the first is as the last."""
    return [*(f"{1e6 * time:.3g}" for time in seconds), f"{seconds[-1] / seconds[0]:.1f}x"]


def one_stream(model: PredictiveNNVQ, train: Tensor, x: Tensor) -> list[object]:
    """On one core, beside faiss's residual quantizer of twice the bits at beam 5."""
    import faiss

    peer, array = faiss.ResidualQuantizer(model.dim, 2, 8), x.numpy()
    peer.train(train[::4].contiguous().numpy())
    peer.max_beam_size, threads = 5, torch.get_num_threads()
    torch.set_num_threads(1), faiss.omp_set_num_threads(1)
    ours = best_seconds(lambda: model.encode(x)) / len(x)
    times = []
    for peer.use_beam_LUT in (0, 1):
        peer.compute_codebook_tables()
        times.append(best_seconds(lambda: peer.compute_codes(array)) / len(x))
    torch.set_num_threads(threads), faiss.omp_set_num_threads(threads)
    outputs = model.decode(model.encode(x)), peer.decode(peer.compute_codes(array))
    return [model.dim, *(snr_db(x, y) for y in outputs), *microseconds(ours, min(times))]


def one_frame(model: PredictiveNNVQ, train: Tensor, x: Tensor) -> list[object]:
    """Beside the smallest `ResidualVQ` that comes within 0.2 dB."""
    import onnxruntime

    snr, frames = snr_db(x, model.decode(model.encode(x))), x[None, :_CALLS].split(1, 1)
    for peer in peers.trained_residual_vqs(train, [1, 2, 3, 4, 5]):
        if (their_snr := snr_db(x, peers.residual_vq_output(peer, x))) >= snr - 0.2:
            break
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as folder:
        session = onnxruntime.InferenceSession(export_onnx(model, folder)[0], options)
    start, arrays = torch.zeros(1, model.state_size), [frame.numpy() for frame in frames]

    def stream(state: Tensor = start) -> None:
        for frame in frames:
            _, state = model.encode_chunk(frame, state)

    def exported() -> None:
        state = start.numpy()
        for array in arrays:
            _, state = session.run(None, {"x": array, "state": state})

    with torch.inference_mode():
        works = stream, exported, lambda: [peer(frame) for frame in frames]
        times = [best_seconds(work) / _CALLS for work in works]
    return [model.dim, snr, len(peer.layers), their_snr, *microseconds(*times)]


def at_once(name: str, count: int) -> float:
    """The seconds that the slowest of so many like trainings takes."""
    with tempfile.TemporaryDirectory() as folder:
        command = "-m nnvq_torch train gauss_markov train.steps=500 device=cpu".split()
        jobs = [["-c", _FIT] if name == "`fit`" else [*command, f"out={n}"] for n in range(count)]
        quiet = {"cwd": folder, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        started = time.perf_counter()
        running = [subprocess.Popen([sys.executable, *job], **quiet) for job in jobs]
        printed = [process.communicate()[0] for process in running]
    if any(process.returncode for process in running):
        raise RuntimeError(f"{name} failed")
    return max(map(float, printed)) if name == "`fit`" else time.perf_counter() - started


def report(folder: Path) -> None:
    cases = []
    for dim in (40, 72):
        train, test = (mel_frames(folder, split, dim) for split in ("train", "test"))
        train, test = train - train.mean(0), test[:_STREAM] - train.mean(0)
        cases.append((PredictiveNNVQ(dim, 256).fit(train, steps=_STEPS), train, test))
    header = ["bands", "SNR dB", "faiss's SNR dB", "µs a frame", "faiss's µs", "times as fast"]
    print_table("One stream at 8 bits", header, (one_stream(*case) for case in cases))
    header = ["bands", "SNR dB", "peer's stages", "peer's SNR dB", "µs", "µs in onnxruntime"]
    rows = (one_frame(*case) for case in cases)
    print_table("One frame, beside ResidualVQ", [*header, "peer's µs", "times as fast"], rows)
    times = [(name, at_once(name, 1), at_once(name, 2)) for name in ("`fit`", "`nnvq train`")]
    header = ["training", "seconds alone", "seconds beside another", "times as long"]
    print_table("Two at once", header, ([*row, f"{row[2] / row[1]:.1f}x"] for row in times))

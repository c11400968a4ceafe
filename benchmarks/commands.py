"""Each command, and importing a quantizer, from a cold start."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common import print_table, run_command
from benchmarks.datasets import mel_frames

_IMPORT = "import time, torch; t = time.perf_counter(); {}; print(time.perf_counter() - t)"
_IMPORTS = {
    "importing a quantizer, after torch": "from nnvq_torch import PredictiveNNVQ",
    "importing `ResidualVQ`, after torch": "from vector_quantize_pytorch import ResidualVQ",
}
_COMMANDS = (
    "--help",
    "train gauss_markov sede=1",
    "train vectors data.train=x.npy train.steps=100 out=run overwrite=true",
    "evaluate run",
    "compress x.npy x.nnvq --model run --force",
    "decompress x.nnvq y.npy --model run --force",
    "info x.nnvq",
    "info run",
    "compress talk.flac talk.nnvq --force",
    "decompress talk.nnvq talk.wav --force",
)


def report(folder: Path) -> None:
    rows: list[list[object]] = []
    for label, statement in _IMPORTS.items():
        command = [sys.executable, "-c", _IMPORT.format(statement)]
        rows.append([label, min(float(subprocess.check_output(command)) for _ in range(3)), ""])
    with tempfile.TemporaryDirectory() as scratch:
        np.save(Path(scratch, "x.npy"), mel_frames(folder, "test", 24)[:30_000].numpy())
        Path(scratch, "talk.flac").write_bytes(min((folder / "speech/test").iterdir()).read_bytes())
        for arguments in _COMMANDS:
            status = 2 if "sede" in arguments else 0
            seconds, peak = min(run_command(arguments, scratch, status) for _ in range(2))
            rows.append([f"`nnvq {arguments}`", seconds, round(peak)])
    print_table("From a cold start", ["", "seconds", "peak MB"], rows)

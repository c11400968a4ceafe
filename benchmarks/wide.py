"""Time every public operation beside its best peer, in one run."""

import argparse
from pathlib import Path

import torch

from benchmarks import coding, commands, nearest, speech, steps, training
from benchmarks.peers import choose_faiss_blas


def main() -> None:
    parts = {
        "nearest": lambda: nearest.report(options.device),
        "training": lambda: training.report(options.data, options.device),
        "steps": lambda: steps.report(options.device),
        "coding": lambda: coding.report(options.data, options.device),
        "speech": lambda: speech.report_speed(options.data / "speech/test", options.device),
        "commands": lambda: commands.report(options.data),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data sets")
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    options = parser.parse_args()
    print(f"{torch.get_num_threads()} threads; faiss on OpenBLAS kernels: {choose_faiss_blas()}")
    for name in options.only:
        parts[name]()


if __name__ == "__main__":
    main()

"""Time every public operation beside its best peer, on the CPU, in one run."""

import argparse
from pathlib import Path

import torch

from benchmarks import coding, commands, nearest, operations, recurrent, speech, steps, training
from benchmarks.peers import choose_faiss_blas


def main() -> None:
    parts = {
        "nearest": nearest.report,
        "training": lambda: training.report(options.data),
        "steps": lambda: steps.report("cpu"),
        "operations": operations.report,
        "recurrent": lambda: recurrent.report(options.data),
        "coding": lambda: coding.report(options.data),
        "speech": lambda: speech.report_speed(options.data / "speech/test"),
        "commands": lambda: commands.report(options.data),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data sets")
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    options = parser.parse_args()
    print(f"{torch.get_num_threads()} threads; faiss on OpenBLAS kernels: {choose_faiss_blas()}")
    for name in options.only:
        parts[name]()


if __name__ == "__main__":
    main()

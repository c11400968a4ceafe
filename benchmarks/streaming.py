"""A stream of a million rough vectors.

Uses the models that benchmarks.rate_distortion saved.
"""

import argparse
import functools
from pathlib import Path
from typing import Any

import torch

from benchmarks import datasets
from benchmarks.common import print_table, run_jobs
from nnvq_torch import load, snr_db

_EPISODE, _ROUGH, _GRACE = 2500, 500, 200  # frames: the whole, its rough start, time to recover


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
    work = functools.partial(rough_stream, options.data, options.models)
    header = ["data", "usual SNR dB", "after rough input", "worst episode's loss, dB"]
    print_table("A million vectors", header, run_jobs(work, ["speech", "ecg", "mocap"], None))


if __name__ == "__main__":
    main()

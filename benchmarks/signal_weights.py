"""Train the package's `signal-default` weights from nothing, on the training splits.

python -m benchmarks.signal_weights DATA OUT.safetensors
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from scipy.signal import resample_poly

from benchmarks import synthetic
from nnvq_torch import FitContext, FitSettings, SignalCodec, read_sequences, save
from nnvq_torch.signal.network import Predictor
from nnvq_torch.signal.training import train

# Each round codes the data with the weights of the one before.
ROUNDS = ((1500, 6e-3), (6000, 6e-3), (20_000, 4e-3), (150_000, 3e-3))
PIECES = {"ecg": 240, "mocap": 160, "speech": 60, "mel": 30}
SYNTHETIC_PIECES = {"eeg": 70, "sensors": 80, "vibration": 30, "noise": 40}
VALUES = 1 << 16  # in a piece


def varied(name: str, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A piece of a recording, as another device might have made it."""
    rows = VALUES // x.shape[1]
    first = rng.integers(max(1, len(x) - rows))
    x = x[first : first + rows] * rng.choice([-1, 1], x.shape[1])
    if name in ("ecg", "mocap") and rng.random() < 0.4:
        x = resample_poly(x, rng.choice([2, 3, 6, 8]), 4, padtype="line")
        x += x.std() * 10 ** rng.uniform(-3, -1.7) * rng.standard_normal(x.shape)
    return x / x.std(0) if name == "mocap" and rng.random() < 0.2 else x


def pieces(folder: Path, rng: np.random.Generator) -> list[np.ndarray]:
    """Each is `[channels, T]`."""
    found = []
    for name, count in PIECES.items():
        options = {"features": "log_mel"} if name == "mel" else {}
        data = read_sequences(folder / ("speech" if options else name) / "train", **options)
        found += [varied(name, data[i].numpy(), rng) for i in rng.integers(len(data), size=count)]
    for name, count in SYNTHETIC_PIECES.items():
        found += [synthetic.KINDS[name](rng, rng.integers(1000, 12_000)) for _ in range(count)]
    return [np.ascontiguousarray(x.T, np.float64) for x in found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    torch.manual_seed(0)
    model, data = SignalCodec(1), pieces(options.data, np.random.default_rng(0))
    model.predictor = Predictor(1)
    model.tables.start_from_laws()
    for seed, (steps, rate) in enumerate(ROUNDS):
        with torch.no_grad():
            train(model, data, FitSettings(steps, learning_rate=rate), FitContext(seed))
        save(model, options.out)


if __name__ == "__main__":
    main()

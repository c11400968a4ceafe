"""Testing a `SignalCodec` on real files, beside the package's own. See `domains.Domain`."""

from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from nnvq_torch.compression.target import DEFAULT_SNR
from nnvq_torch.compression.tensors import compress, decompress
from nnvq_torch.data.dataset import Dataset
from nnvq_torch.data.scaling import float64_like
from nnvq_torch.data.sequences import Sequences
from nnvq_torch.errors import InputError
from nnvq_torch.experiment import plots
from nnvq_torch.metrics import RunningError
from nnvq_torch.signal.codec import SignalCodec
from nnvq_torch.signal.training import as_recordings

_TABLE_SNRS, _PLOT_SNRS, _SHOWN_SNR = (DEFAULT_SNR, 30, 20), (15, 20, 25, 30, 35, 40, 45), 30
_TEST_VALUES, _FILE_VALUES, _SAMPLE_VALUES = 1 << 23, 1 << 21, 1 << 18
_MIN_ROWS = 1024
_UNFITTED = "no model"


def fit_baseline(model: SignalCodec, train: Sequences, seed: int) -> None:
    """The baseline is the codec as constructed, which needs no training."""


def picture_sample(model: SignalCodec, data: Sequences) -> Tensor:
    """`[T, channels]`: the start of the longest recording."""
    rows = max(_MIN_ROWS, _SAMPLE_VALUES // data.dim)
    longest = data.select(np.argsort(-data.lengths, kind="stable")[:rows])
    longest = longest.select(np.cumsum(longest.lengths) - longest.lengths < _MIN_ROWS)
    firsts = np.zeros(len(longest), np.int64)
    return longest.parts(np.arange(len(longest)), firsts, rows).vectors(float64_like())[:rows]


def measure(
    model: SignalCodec, baseline: None, test: Dataset, segment: int, stages: int | None
) -> dict[str, Any]:
    """Each recording becomes a file, at the default target and at two lower ones."""
    if stages is not None:
        raise InputError("--stages does not apply to a SignalCodec")
    rows = max(_MIN_ROWS, _FILE_VALUES // test.sequences.dim)
    recordings = as_recordings(test.sequences, _TEST_VALUES, rows, seed=0)
    results = {
        f"{name} at {snr:g} dB": _figures(codec, recordings, snr, test.has_tables)
        for snr in _TABLE_SNRS
        for name, codec in _codecs(model).items()
    }
    (name, metrics), *others = results.items()
    metrics |= {"model": name, "test_vectors": sum(map(len, recordings)), "segment": rows}
    return metrics | {name: figures | {"model": name} for name, figures in others}


def figures(model: SignalCodec, sample: Tensor) -> dict[str, Figure]:
    """The sample's SNR against its rate, and its copy at one target."""
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axis = figure.subplots()
    for name, codec in _codecs(model).items():
        points = [_figures(codec, [sample], snr) for snr in _PLOT_SNRS]
        rates, snrs = ([point[key] for point in points] for key in ("bits_per_vector", "snr_db"))
        axis.plot(rates, snrs, marker="o", markersize=4, label=name)
    axis.set(xlabel="bits a row, from the file's size", ylabel="SNR in dB", xlim=0)
    axis.set_title(f"One recording of {len(sample):,} rows")
    axis.grid(alpha=0.3)
    axis.legend()
    copy = decompress(model, compress(model, sample, snr=_SHOWN_SNR)).cpu()
    shown = (x.float().nan_to_num() for x in (sample, copy))
    return {"rate-distortion": figure, "reconstruction": plots.reconstruction(*shown)}


def log(writer: Any, model: SignalCodec, sample: Tensor, step: int, in_full: bool) -> None:
    """The sample's rate at each target of the table."""
    for snr in _TABLE_SNRS:
        size = len(compress(model, sample, snr=snr, allow_poor=True))
        writer.add_scalar(f"bits_a_row/{snr:g}_db", 8 * size / len(sample), step)


def _codecs(model: SignalCodec) -> dict[str, SignalCodec]:
    unfitted = SignalCodec(model.channels)
    unfitted.framing = model.framing
    return ({model.description: model} if model.is_fitted else {}) | {_UNFITTED: unfitted}


def _figures(
    model: SignalCodec, recordings: list[Tensor], snr: float, has_tables: bool = False
) -> dict[str, Any]:
    error, size = RunningError(), 0
    for x in recordings:
        data = compress(model, x, snr=snr, allow_poor=True)
        error.add(x, decompress(model, data).to(torch.float64))
        size += len(data)
    labels = model.framing.header or list(map(str, range(recordings[0].shape[1])))
    fidelity = error.fidelity(labels, has_tables or model.framing.scale == "column")
    return {"bits_per_vector": 8 * size / error.count, **fidelity._asdict()}

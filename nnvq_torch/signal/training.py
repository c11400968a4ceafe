"""Fitting a `SignalCodec`: code pieces of the data at many rates, and learn from what was coded."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nnvq_torch.data.scaling import float64_like
from nnvq_torch.data.sequences import Sequences
from nnvq_torch.errors import InputError
from nnvq_torch.kernels.subbands import Record
from nnvq_torch.signal import estimates, rotations
from nnvq_torch.signal.bands import Spectrum
from nnvq_torch.signal.goals import NoiseGoal
from nnvq_torch.signal.network import bits_of
from nnvq_torch.signal.plan import Plan
from nnvq_torch.signal.transforms import Floats
from nnvq_torch.training.context import FitContext
from nnvq_torch.training.loop import Outcome, Phase, Trainer
from nnvq_torch.training.sampling import Batch
from nnvq_torch.training.settings import FitSettings

if TYPE_CHECKING:
    from nnvq_torch.signal.codec import SignalCodec

_STEPS, _BATCH_SIZE, _LEARNING_RATE = 12_000, 1024, 4e-3
_LEAST_SNR, _MOST_SNR = 14, 44
_PIECE_VALUES, _MIN_PIECE, _MAX_PIECE = 1 << 17, 1 << 10, 1 << 15
_MIN_ROWS = 64
_MAX_VALUES = 1 << 24  # that are read
_EXAMPLES_A_STEP, _MAX_EXAMPLES, _EXAMPLES_A_PIECE = 320, 1 << 22, 1 << 14
_HELD_OUT_SHARE = 0.08
_RECOUNTS = 5  # the tables and the search that uses them settle together


def as_recordings(data: Sequences, values: int, rows: int, seed: int) -> list[Tensor]:
    """About so many values at most, as float64 `[T, channels]` of at most so many rows.

    Short sequences are joined, as they are in a file.
    """
    chosen = data.subset(max(values // data.dim, 4 * rows), rows, np.random.default_rng(seed))
    is_long = chosen.lengths >= min(rows, _MIN_ROWS)
    pieces = [chosen.select([i]).vectors(float64_like()) for i in np.flatnonzero(is_long)]
    rest = chosen.select(~is_long).vectors(float64_like())
    return pieces + list(rest.split(rows) if len(rest) else [])


def read_pieces(data: Sequences, seed: int) -> list[Floats]:
    """Four or more stretches of the data, each `[channels, T]`."""
    if data.total < _MIN_ROWS:
        raise InputError(f"training needs {_MIN_ROWS} rows, got {data.total}")
    rows = min(max(_PIECE_VALUES // data.dim, _MIN_PIECE), _MAX_PIECE, data.total // 4)
    return [x.T.contiguous().numpy() for x in as_recordings(data, _MAX_VALUES, rows, seed)]


def fit_rotation(pieces: list[Floats]) -> Floats:
    """The principal axes of the channels' bands, with each column of them counting about alike."""
    products = np.zeros((len(pieces[0]),) * 2)
    for piece in pieces:
        segments = Spectrum(piece).segments
        goal = _noise_goal(piece, (_LEAST_SNR + _MOST_SNR) / 2)
        step = goal.steps(estimates.sample(*segments), piece.shape[1])
        sample, weight = rotations.significant([part / (step[0] or 1) for part in segments])
        products += weight * (sample / (1 + np.square(sample).mean(0))) @ sample.T
    return np.linalg.eigh(products).eigenvectors.T[::-1].copy()


def train(
    model: "SignalCodec", pieces: list[Floats], settings: FitSettings, context: FitContext
) -> None:
    """The network first, and then its tables."""
    steps, rng = settings.steps or _STEPS, np.random.default_rng(context.seed)
    order = rng.permutation(len(pieces))
    held, rest = np.split(order, [max(1, round(_HELD_OUT_SHARE * len(order)))])
    count = min(_EXAMPLES_A_STEP * steps, _MAX_EXAMPLES)
    record = _code(model, [pieces[i] for i in rest], count, rng)
    if record is None:
        raise InputError("the training data is constant or only steps, so there is nothing to fit")
    held_record = _code(model, [pieces[i] for i in held], count // 10, rng)
    examples, held_out = _Examples(model, record), _Examples(model, held_record or record)
    size = settings.batch_size or _BATCH_SIZE
    sampler = _Sampler(len(examples.targets), size, context.seed, model.template.device)

    def objective(batch: Batch, state: Tensor, stages: int) -> Outcome:
        loss = examples.bits(batch.z)
        return Outcome(loss, state, {"bits": loss.detach()})

    def validate() -> float:
        with torch.no_grad():
            return float(first_bits - held_out.bits(slice(None)))

    first_bits = held_out.bits(slice(None))
    weights = list(model.predictor.parameters())
    phase = Phase(steps, weights, [], objective, 0, validate, score_name="validation_bits_saved")
    Trainer(model, [phase], sampler, settings.learning_rate or _LEARNING_RATE, 0, context).run()
    for _ in range(_RECOUNTS):
        if record := _code(model, pieces, count, rng, 4 * _EXAMPLES_A_PIECE):
            model.tables.count(record.entries)


def _noise_goal(x: Floats, snr: float) -> NoiseGoal:
    return NoiseGoal(x.var(1).sum(keepdims=True) * x.shape[1] / 10 ** (snr / 10))


def _code(
    model: "SignalCodec",
    pieces: list[Floats],
    count: int,
    rng: np.random.Generator,
    most: int = _EXAMPLES_A_PIECE,
) -> Record | None:
    """About `count` coded values, if any. A piece gives at most `most`, so low rates count too."""
    engine, found, total = model.engine(), [], 0
    most = min(most, max(count // 16, 256))
    for _ in range(4 * count // most + 4):
        x, records = pieces[rng.integers(len(pieces))], list[Record]()
        goal = _noise_goal(x, rng.uniform(_LEAST_SNR, _MOST_SNR))
        plan = Plan(x, goal, replace(engine, records=records))
        plan.encode(plan.steps)
        if not records:  # every channel was stepped
            continue
        # Threads finish in any order, but the same seed must give the same model.
        records.sort(key=lambda record: record.entries["target"][:64].tobytes())
        features, entries = (np.concatenate(parts) for parts in zip(*records, strict=True))
        chosen = rng.permutation(len(entries))[:most]
        found.append(Record(features[chosen], entries[chosen]))
        if (total := total + len(chosen)) >= count:
            break
    return Record(*map(np.concatenate, zip(*found, strict=True))) if total else None


class _Examples:
    """A record as tensors, on the model's device."""

    def __init__(self, model: "SignalCodec", record: Record) -> None:
        def tensor(values: NDArray[Any]) -> Tensor:
            return torch.from_numpy(np.ascontiguousarray(values)).to(model.template.device)

        self._predictor, entries = model.predictor, record.entries
        self._features, self._norms = tensor(record.features), tensor(entries["norm"])
        self._channels, self.targets = tensor(entries["channel"]), tensor(entries["target"]).float()

    def bits(self, which: Tensor | slice) -> Tensor:
        """The mean cost of some of the values."""
        features = self._features[which].to(self._predictor.channel_bias.dtype)
        output = self._predictor(features, self._channels[which])
        return bits_of(output, self._norms[which], self.targets[which]).mean()


class _Sampler:
    """Batches whose `z` holds the numbers of some examples."""

    def __init__(self, count: int, size: int, seed: int, device: torch.device) -> None:
        self._count, self._size, self._seed, self._device = count, size, seed, device

    def __len__(self) -> int:
        return self._size

    def cursors(self) -> dict[str, NDArray[Any]]:
        return {}

    def batch(self, step: int, rows: slice) -> Batch:
        rng = np.random.default_rng([self._seed, step])
        which = torch.from_numpy(rng.integers(self._count, size=self._size)[rows]).to(self._device)
        never = torch.zeros_like(which, dtype=torch.bool)
        return Batch(which, ~never, never, never)

"""What the speech models share: their training data, and a `fit` in several parts."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from nnvq_torch._utils.ranks import Ranks
from nnvq_torch._utils.seeding import generator
from nnvq_torch.data.framing import Framing
from nnvq_torch.data.sequences import Sequences, to_array
from nnvq_torch.errors import InputError, check_int
from nnvq_torch.speech.augment import vary
from nnvq_torch.speech.celp import Celp
from nnvq_torch.speech.envelope import FRAME
from nnvq_torch.speech.level import normalise
from nnvq_torch.speech.spectra import RATE
from nnvq_torch.training.context import Callbacks, Checkpoints, Fitting, Snapshot, section
from nnvq_torch.training.settings import FitSettings

SEGMENT_FRAMES = 256
SEGMENTS_AT_ONCE = 128
_SEGMENT = SEGMENT_FRAMES * FRAME
_PIECE = 3 * _SEGMENT  # the span of one set of random conditions
_MAX_SAMPLES = 5 * 3600 * RATE  # trained on, with the varied copies
_HELD_OUT_SHARE, _MAX_HELD_OUT_SEGMENTS = 0.05, 24


class Speech(NamedTuple):
    """Training segments, `[rows, samples]`, at the usual level. The first are for validation."""

    segments: Tensor
    held_out: int


class Part(NamedTuple):
    """A stretch of training, and its share of the steps."""

    name: str
    share: float
    train: Callable[[Speech, int, Fitting], None]


class SpeechModel(nn.Module, ABC):
    """A model of 8 kHz mono speech."""

    framing = Framing(sample_rate=RATE)
    fit_options = ("steps", "augment")
    celp: Celp
    _usual_steps: int
    _usual_copies: int

    @property
    def like(self) -> Tensor:
        """A tensor of the device and dtype in which the model computes."""
        return self.celp.excitation.codewords.weight.detach()

    def fit(
        self,
        data: Any,
        seed: int = 0,
        callback: Callbacks = None,
        *,
        checkpoints: Checkpoints | None = None,
        distributed: bool = False,
        **settings: Any,
    ) -> Self:
        """Train afresh on a list of recordings, each `[samples]` at 8 kHz, as `Quantizer.fit` does.

        `steps=` counts the steps of all parts, and `augment=` the varied copies of each recording.
        """
        chosen = FitSettings.of(settings, self.fit_options)
        fitting = Fitting(
            check_int("seed", seed, 0), callback, checkpoints, Ranks.current(distributed)
        )
        copies = self._usual_copies if chosen.augment is None else round(chosen.augment)
        with torch.inference_mode(False), torch.no_grad():
            speech = _training_speech(_recordings(data), copies, seed)
            self.eval()._draw_weights(generator(seed))
            self._train_parts(speech, chosen.steps or self._usual_steps, fitting)
        return self

    def gpu_saving_to_encode(self, vectors: int) -> float:
        """Nothing: the search makes a hundred small launches for each subframe."""
        return 0.0

    def gpu_saving_to_fit(self, data: Sequences, settings: FitSettings) -> float:
        """Nothing, for the same reason."""
        return 0.0

    @abstractmethod
    def arguments(self) -> dict[str, Any]:
        """The constructor's arguments."""

    @abstractmethod
    def _draw_weights(self, source: torch.Generator | None) -> None:
        """Draw the weights from `source`, or from the global generator."""

    @abstractmethod
    def _parts(self) -> Sequence[Part]:
        """What `fit` trains, in order."""

    def _train_parts(self, speech: Speech, steps: int, fitting: Fitting) -> None:
        parts, snapshot, first = self._parts(), fitting.snapshot(), 0
        counts = [math.ceil(part.share * steps) for part in parts]
        if snapshot is not None and snapshot.notes["step"] > counts[0]:
            self.load_state_dict(section("model", snapshot.tensors))
        for part, count in zip(parts, counts, strict=True):
            if snapshot is None or snapshot.notes["step"] <= first + count:
                label = f"{part.name}/" * (len(parts) > 1)
                stretch = _Stretch(fitting, snapshot, label, first, sum(counts))
                own = fitting._replace(callback=stretch.report, checkpoints=stretch)
                part.train(speech, count, own)
                snapshot = None
            first += count


@dataclass
class _Stretch:
    """Lets one part count its steps from zero, in its reports and snapshots."""

    fitting: Fitting
    snapshot: Snapshot | None
    label: str
    first: int
    total: int

    def report(self, step: int, metrics: dict[str, float]) -> None:
        named = {
            self.label + name: value for name, value in metrics.items() if name != "total_steps"
        }
        self.fitting.report(self.first + step, named | {"total_steps": self.total})

    def read(self) -> Snapshot | None:
        return self.snapshot and _shifted(self.snapshot, -self.first)

    def write(self, snapshot: Snapshot) -> None:
        if self.fitting.checkpoints:
            self.fitting.checkpoints.write(_shifted(snapshot, self.first))


def _shifted(snapshot: Snapshot, steps: int) -> Snapshot:
    return snapshot._replace(notes=snapshot.notes | {"step": snapshot.notes["step"] + steps})


def _recordings(data: Any) -> Sequences:
    if not isinstance(data, Sequences):
        arrays = [to_array(item) for item in (data if isinstance(data, list | tuple) else [data])]
        data = [array[:, None] if array.ndim == 1 else array for array in arrays]
    data = Sequences.of(data, 1)
    if data.total < 2 * _SEGMENT:
        raise InputError(
            f"training needs {2 * _SEGMENT / RATE:.1f} s of speech, got {data.total / RATE:.1f} s"
        )
    return data


def _training_speech(data: Sequences, copies: int, seed: int) -> Speech:
    rng = np.random.default_rng(seed)
    rest, held = data.split(_HELD_OUT_SHARE, rng)
    held_out = _segments(held.subset(_MAX_HELD_OUT_SEGMENTS * _SEGMENT, _SEGMENT, rng), None)
    share = _MAX_SAMPLES // (1 + copies)
    versions = [
        _segments(rest.subset(share, _PIECE, rng), rng if n else None) for n in range(1 + copies)
    ]
    return Speech(torch.cat([held_out, *versions]), len(held_out))


def _segments(pieces: Sequences, rng: np.random.Generator | None) -> Tensor:
    """The pieces end to end at one power, varied if there is an `rng`, and cut into segments."""
    parts = [torch.zeros(0, device="cpu")]
    for piece in pieces.tensors():
        x = piece[:, 0] - piece.mean()
        x = x / x.abs().max().clamp(min=1e-30)
        x = x if rng is None else vary(x, rng)
        parts.append(x / x.square().mean().sqrt().clamp(min=1e-9))
    joined = torch.cat(parts)
    rows = nn.functional.pad(joined, (0, -len(joined) % _SEGMENT or _SEGMENT * (not len(joined))))
    return torch.cat(
        [normalise(batch)[1] for batch in rows.view(-1, _SEGMENT).split(SEGMENTS_AT_ONCE)]
    )

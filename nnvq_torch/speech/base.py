"""What the speech models share: their training data, and a `fit` in several parts."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from nnvq_torch._utils.integers import ceil_div
from nnvq_torch._utils.seeding import seeded_generator
from nnvq_torch.codec import Codec
from nnvq_torch.data.framing import Framing
from nnvq_torch.data.sequences import Sequences, as_columns
from nnvq_torch.errors import InputError
from nnvq_torch.speech.augment import vary
from nnvq_torch.speech.celp import Celp
from nnvq_torch.speech.envelope import FRAME
from nnvq_torch.speech.level import normalize
from nnvq_torch.speech.spectra import RATE
from nnvq_torch.training.context import (
    Callbacks,
    Checkpoints,
    FitContext,
    check_not_frozen,
    fitting,
    section,
)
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
    train: Callable[[Speech, int, FitContext], None]


class SpeechModel(Codec):
    """A model of 8 kHz mono speech."""

    framing = Framing(sample_rate=RATE)
    fit_options = ("steps", "augment")
    domain, dim = "speech", 1
    celp: Celp
    _usual_steps: int
    _usual_copies: int

    @property
    def template(self) -> Tensor:
        """A tensor of the device and dtype in which the model computes."""
        return self.celp.excitation.codewords.weight.detach()

    @property
    def is_trained(self) -> bool:
        """Whether the model has been fitted, if only in part."""
        return bool(self.celp.excitation.codewords.counts.any())

    def variants(self) -> dict[str, "SpeechModel"]:
        """Models to test beside this one.

        Returns:
            The models, by name.
        """
        return {}

    def fit(
        self,
        data: Any,
        seed: int = 0,
        callback: Callbacks = None,
        *,
        steps: int | None = None,
        augment: float | None = None,
        warm_start: bool = False,
        checkpoints: Checkpoints | None = None,
        distributed: bool = False,
    ) -> Self:
        """Train on recordings.

        Args:
            data: A recording, `[samples]` at 8 kHz, or a list of them.
            seed: Decides every random choice.
            callback: `callback(step, metrics)`, or a list of them.
            steps: Of all parts together.
            augment: How many varied copies of each recording to add.
            warm_start: Whether to go on from the present weights.
            checkpoints: Where to keep snapshots, and to resume from.
            distributed: Whether all ranks make this call, and share each batch.

        Returns:
            This model, in eval mode.
        """
        check_not_frozen(self)
        settings, recordings = FitSettings(steps, augment=augment), _recordings(data)
        copies = self._usual_copies if augment is None else round(augment)
        options = checkpoints, distributed, bool(warm_start) and self.is_trained
        with fitting(self.template.device, seed, callback, *options) as context:
            speech = _training_speech(recordings, copies, seed)
            if not context.warm_start:
                self.reset_parameters(seeded_generator(seed))
            self.eval()._train_parts(speech, settings.steps or self._usual_steps, context)
        return self

    @abstractmethod
    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        """Forget all training, and draw the weights again.

        Args:
            generator: A CPU generator; None is torch's global one.
        """

    @abstractmethod
    def _parts(self) -> Sequence[Part]:
        """What `fit` trains, in order."""

    def _train_parts(self, speech: Speech, steps: int, context: FitContext) -> None:
        parts, snapshot = self._parts(), context.snapshot
        counts = [math.ceil(part.share * steps) for part in parts]
        context.expect(sum(counts))
        if snapshot is not None and snapshot.notes["step"] > counts[0]:
            self.load_state_dict(section("model", snapshot.tensors))  # later parts build on it
        for part, count in zip(parts, counts, strict=True):
            if not context.skips(count):
                context.label = f"{part.name}/" if len(parts) > 1 else ""
                part.train(speech, count, context)


def _recordings(data: Any) -> Sequences:
    data = Sequences.of(as_columns(data), 1)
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
    parts = [torch.zeros(0, device="cpu", dtype=torch.float32)]
    for piece in pieces.tensors():
        x = piece[:, 0] - piece.mean()
        x = x / x.abs().max().clamp(min=1e-30)
        x = x if rng is None else vary(x, rng)
        parts.append(x / x.square().mean().sqrt().clamp(min=1e-9))
    joined = torch.cat(parts)
    segments = max(1, ceil_div(len(joined), _SEGMENT))
    rows = nn.functional.pad(joined, (0, segments * _SEGMENT - len(joined))).view(segments, -1)
    return torch.cat([normalize(batch)[1] for batch in rows.split(SEGMENTS_AT_ONCE)])

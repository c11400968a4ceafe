"""`fit` for a quantizer whose decoder is a network: search for codes, then take a gradient step."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from nnvq_torch._utils.seeding import seeded_generator
from nnvq_torch.data.sequences import Sequences
from nnvq_torch.errors import check_int
from nnvq_torch.layers.frames import masked_mean
from nnvq_torch.search.settings import Search
from nnvq_torch.training.context import FitContext
from nnvq_torch.training.loop import Outcome, Phase, Trainer
from nnvq_torch.training.online import FITTED, OnlineUpdater, draw_stages
from nnvq_torch.training.sampling import Batch, WindowSampler
from nnvq_torch.training.scoring import recovers, score
from nnvq_torch.training.settings import FitSettings

if TYPE_CHECKING:
    from nnvq_torch.quantizers.base import Quantizer

_VALIDATION_SHARE, _VALIDATION_VECTORS = 0.05, 1 << 15
_MIN_VECTORS_TO_SPLIT = 1000
_START_VECTORS = 1 << 16  # what the data-dependent weights start from
_PIECE = 512  # the longest sequence used to validate or to start
_BATCH_FRAMES, _WINDOW = 2048, 32
_EPOCHS, _MIN_STEPS, _MAX_STEPS = 100, 300, 6000
_WORK_BUDGET = 2 * 10**12  # in multiply-adds: a few minutes of one core
_FRAME_OVERHEAD = 20_000  # the cost of a frame's gradient, in the same terms
_MIN_STAGE_DROPOUT = 0.1  # so that a fitted model can always be cut to fewer stages
_WARM_RATE_SHARE = 0.3  # the full rate would first undo much of what a warm start brings
_LOW_SNR_DB = 10
_WEAK_PREDICTION = 0.75  # the innovation's size, beside the signal's
_WEAK_SHARE, _STRONG_SHARE = 0.5, 0.8  # of the predictor, at such an SNR
_HUBER_FROM = 4  # times the mean squared error


class Plan(NamedTuple):
    """`FitSettings` with every choice made."""

    steps: int
    temperature: float
    batch_size: int
    window: int
    learning_rate: float
    beam: int
    stage_dropout: float
    augment: float

    @staticmethod
    def of(
        model: "Quantizer",
        data: Sequences,
        settings: FitSettings,
        path_work: int,
        learning_rate: float,
        context: FitContext,
    ) -> "Plan":
        """Fill in defaults. The search takes `path_work` multiply-adds for each path and frame."""
        window = min(settings.window or _WINDOW, int(data.lengths.max()))
        batch_size = settings.batch_size or max(1, _BATCH_FRAMES // window)
        beam = settings.beam or model.beam
        affordable = _WORK_BUDGET // context.groups // (beam * path_work + _FRAME_OVERHEAD)
        steps = min(_EPOCHS * data.total, affordable) // (batch_size * window)
        defaults = Plan(
            steps=min(max(steps, _MIN_STEPS), _MAX_STEPS),
            temperature=0.0,
            batch_size=batch_size,
            window=window,
            learning_rate=learning_rate * (_WARM_RATE_SHARE if context.warm_start else 1),
            beam=beam,
            stage_dropout=max(model.stage_dropout, _MIN_STAGE_DROPOUT),
            augment=1.0,
        )
        return defaults._replace(**settings.given() | {"window": window})

    @property
    def frames(self) -> int:
        """How many a step takes."""
        return self.batch_size * self.window


@dataclass
class DecoderFit:
    """One `fit` of a model with an `OnlineUpdater`: its held-out data, sampler and main phase."""

    model: "Quantizer"
    updater: OnlineUpdater
    plan: Plan
    context: FitContext
    held_out: Sequences
    sampler: WindowSampler

    @staticmethod
    def start(model: "Quantizer", data: Sequences, plan: Plan, context: FitContext) -> "DecoderFit":
        """Hold out some of the data, and unless it is warm, start the model from the rest."""
        check_int("batch_size", plan.batch_size, context.ranks.count)
        rng, held_out, updater = np.random.default_rng(context.seed), data, model.updater
        assert updater is not None
        if data.total >= _MIN_VECTORS_TO_SPLIT:
            data, held_out = data.split(_VALIDATION_SHARE, rng)
        held_out = held_out.subset(_VALIDATION_VECTORS, _PIECE, rng)
        if not context.warm_start:
            x, mask = data.subset(_START_VECTORS, _PIECE, rng).padded(model.template)
            generator = seeded_generator(context.seed)
            model.reset_parameters(generator)
            updater.initialize(x, mask, generator, is_sample=True)
            updater.set_calls(model, FITTED)
            if updater.predictor is not None and updater.predictor.matrices.any():
                _try_closed_loop_start(model, updater, x, mask, held_out, generator)
        updater.set_calls(model, FITTED)
        context.ranks.copy_from(0, model.state_dict().values())
        sizes = plan.batch_size, plan.window
        sampler = WindowSampler(data, updater.normalizer, *sizes, plan.augment, context.seed)
        return DecoderFit(model, updater, plan, context, held_out, sampler)

    def decoder_phase(
        self,
        steps: int,
        network: list[nn.Parameter],
        emphasis: Callable[[Search], Tensor | float] = lambda _: 1.0,
    ) -> Phase:
        """Train `network` and the codebook. `emphasis` weighs each dimension as the search does."""
        model, held_out = self.model, self.held_out
        encode = functools.partial(model.encode, beam=self.plan.beam)
        return Phase(
            steps,
            network=network,
            codebook=list(self.updater.codebook.parameters()),
            objective=functools.partial(self._objective, emphasis),
            state_size=model.state_size,
            validate=lambda: score(model, held_out, encode).snr_db,
            is_sound=lambda: not model.state_size or recovers(model, held_out),
            draw_stages=functools.partial(draw_stages, model.stages, self.plan.stage_dropout),
        )

    def run(self, *phases: Phase) -> None:
        """Train, and keep the weights that validate best."""
        rate, temperature = self.plan.learning_rate, self.plan.temperature
        Trainer(self.model, phases, self.sampler, rate, temperature, self.context).run()
        self.updater.codebook.pending.zero_()

    def _objective(
        self, emphasis: Callable[[Search], Tensor | float], batch: Batch, state: Tensor, stages: int
    ) -> Outcome:
        """Search for codes, then measure the error with those codes held fixed."""
        codebook, ranks = self.updater.codebook, self.context.ranks
        codebook.apply_pending()
        search = self.model.search_settings(self.plan.beam, self.plan.window, stages)
        codes, decoded = self.model._quantize(batch.z, batch.mask, state, search)
        is_usual = batch.mask & ~batch.is_outlier[:, None]
        codebook.update(batch.z, is_usual, codes, decoded, ranks, k_means=False, revive=True)

        errors = decoded.output - batch.z
        measured = torch.where(is_usual.any(), is_usual, batch.mask)  # a batch may be all outliers
        mse = masked_mean(errors.detach().square().mean(-1), measured).clamp(min=1e-10)
        # Relative to the mean, so that the gradient has the same size at any SNR.
        relative_errors = (errors * emphasis(search)).square().mean(-1) / mse
        weights = _robust_weights(relative_errors.detach(), is_usual)
        loss = masked_mean(weights * relative_errors, batch.mask)

        used, perplexity = codebook.usage()
        metrics = {
            "loss": mse,
            "train_snr_db": -10 * mse.log10(),
            "code_usage": used.mean(),
            "perplexity": perplexity.mean(),
        }
        return Outcome(loss, decoded.state, metrics)


def _try_closed_loop_start(
    model: "Quantizer",
    updater: OnlineUpdater,
    x: Tensor,
    mask: Tensor,
    held_out: Sequences,
    generator: torch.Generator,
) -> None:
    """At a low SNR, shrink the predictor and design the codebook in the closed loop, if it helps.

    The predictor is then fed much quantization noise, which its fit to clean frames did not see.
    """
    predictor, normalizer = updater.predictor, updater.normalizer
    assert predictor is not None
    before = score(model, held_out).snr_db
    if before > _LOW_SNR_DB:
        return
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    z = normalizer.clipped(x)
    predictor.matrices.mul_(
        _WEAK_SHARE if predictor.innovation > _WEAK_PREDICTION else _STRONG_SHARE
    )
    updater.codebook.design(predictor.innovations(z)[mask], generator)
    predicted = normalizer.normalize(model.decoder_states(model.encode(x, mask, 1)).prediction)
    z[:, 1:] = (z[:, 1:] - predicted[:, :-1]) / predictor.innovation
    updater.codebook.design(z[mask], generator)
    if score(model, held_out).snr_db < before:
        model.load_state_dict(weights)


def _robust_weights(squared_errors: Tensor, is_usual: Tensor) -> Tensor:
    """Weights that give squared errors the gradient of a robust loss.

    Usual frames get Huber's, as rare large errors are mostly noise. Outliers get Cauchy's, which
    lets them count for less the worse they are coded.
    """
    huber = (squared_errors / _HUBER_FROM).clamp(min=1).rsqrt()
    cauchy = 1 / (1 + squared_errors)
    return torch.where(is_usual, huber, cauchy)

"""How a quantizer adapts to the batches of a host model, beside what the host's optimizer does."""

import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from nnvq_torch._utils.host import CallCount
from nnvq_torch._utils.meta import LoadMarker, if_meta
from nnvq_torch._utils.ranks import Ranks
from nnvq_torch._utils.seeding import seeded_generator
from nnvq_torch.layers.codebook import ResidualCodebook
from nnvq_torch.layers.frames import Decoded
from nnvq_torch.layers.normalizer import Normalizer
from nnvq_torch.layers.predictor import LinearPredictor
from nnvq_torch.training.recompute import CheckpointedCalls

if TYPE_CHECKING:
    from nnvq_torch.quantizers.base import Quantizer

_SETTLED_CALLS = 1000  # after this many, the running statistics move at their slowest
# Work that changes things slowly is shared out over a round of calls, so that each stays lean.
_ROUND, _PREDICTOR_TURN, _REVIVAL_TURN = 4, 1, 3
# The count of calls also says how a model began.
FITTED = 1 << 32  # from here on: its decoder was trained by `fit`
IMPORTED = 1 << 31  # exactly this: its codewords were given, and it has seen no input yet
_FITTED_PATIENCE = 64  # times the usual
_MAX_REFIT_PERIOD = 64  # calls between solutions of the linear predictor


class Call(NamedTuple):
    """A training call that adapts."""

    number: int
    counted: Tensor  # true for the frames to learn from; a single flag if there is no mask
    stages: int | None  # how many it uses, if stage dropout chose
    ranks: Ranks


class OnlineUpdater:
    """Keeps a model's normalizer, codebook and linear predictor fitted to its recent input.

    Weights change only in `begin`, so the codes of a call still decode to its output. Nothing
    waits for a GPU after the first call: a batch that must be ignored is masked, not skipped.

    Args:
        normalizer: Follows the input's mean and scale.
        codebook: Has its dead codewords revived.
        predictor: Is refitted now and then, if the model has one.
        k_means: Whether the codewords also move by online k-means. That needs an output which is
            linear in them.
    """

    def __init__(
        self,
        normalizer: Normalizer,
        codebook: ResidualCodebook,
        predictor: LinearPredictor | None = None,
        *,
        k_means: bool = True,
    ) -> None:
        self.normalizer, self.codebook, self.predictor = normalizer, codebook, predictor
        self.k_means = k_means
        self._calls, self._checkpointed = CallCount(), CheckpointedCalls()
        self._last_stages: int | None = None
        self._was_loaded = False

    def attach(self, model: "Quantizer") -> None:
        """Become the model's updater. The count of its training calls is a buffer of the model."""
        model.updater = self
        model.register_buffer(
            "batches_seen", if_meta(LoadMarker, torch.zeros((), dtype=torch.int64))
        )
        model.register_load_state_dict_post_hook(_forget_call_count)

    def reset(self, model: "Quantizer", generator: torch.Generator | None) -> None:
        """Return every part to its untrained state, so that the next batch starts it."""
        self.normalizer.reset_parameters()
        self.codebook.reset_parameters(generator)
        if self.predictor is not None:
            self.predictor.reset_parameters()
        self.set_calls(model, 0)

    def has_started(self, model: "Quantizer") -> bool:
        """Whether the model has been fitted, or has seen a batch."""
        if not self._calls.known:
            self._calls.known = max(0, int(model.batches_seen))
        return self._calls.known > 0

    def set_calls(self, model: "Quantizer", calls: int = _SETTLED_CALLS) -> None:
        """Go on as after so many calls. By default, a host's batches then move things slowly."""
        model.batches_seen.fill_(calls)
        self._calls.known = calls

    @torch.no_grad()
    def initialize(
        self, x: Tensor, mask: Tensor, generator: torch.Generator, is_sample: bool = False
    ) -> None:
        """Set the weights that depend on the data, from `[rows, T, dim]` frames.

        `is_sample` says that they stand for all the data, as a host's first batch may not.
        """
        self.normalizer.fit(x[mask], is_sample)
        if self.predictor is not None:
            z = self.normalizer.clipped(x)
            self.predictor.fit(z, mask)
            self.codebook.design(self.predictor.innovations(z)[mask], generator)
        elif self.k_means:
            self.codebook.design(self.normalizer.normalize(x[mask]), generator)

    @torch.no_grad()
    def measure_input(self, vectors: Tensor) -> None:
        """Fit the normalizer to `[N, dim]` vectors, and keep the codewords where they are."""
        words = self.codebook.in_input_units(self.normalizer)
        self.normalizer.fit(vectors)
        words[0] -= self.normalizer.mean
        self.codebook.start_from(words / self.normalizer.spread)
        self.codebook.settle()

    @torch.no_grad()
    def begin(
        self, model: "Quantizer", x: Tensor, mask: Tensor | None, finite: Tensor, will_repeat: bool
    ) -> Call | None:
        """Update the weights before the search. None if a first batch gave nothing to start from.

        No frame counts, and so nothing changes, unless some rank has one and all are finite.
        """
        ranks = Ranks.current(model.sync_ranks)
        usable = finite if mask is None else finite & mask.any()
        if ranks.count > 1:
            tally = torch.stack([usable, ~finite]).long()
            ranks.add_up([tally])
            usable = (tally[0] > 0) & (tally[1] == 0)
        counted = usable if mask is None else mask & usable
        if self._was_loaded:
            self._migrate_count(model)
        number = self._calls.next(model.batches_seen)
        self._checkpointed.before_update(self._adapted_weights())
        if number not in (0, IMPORTED):
            self.codebook.apply_pending(usable)
            # In every call: coding even a few batches at a scale that a jump has left far behind
            # would wreck the codewords, and the moments of the host's optimizer.
            self.normalizer.update(x, mask, usable, _tracking_rate(number), ranks)
            self._update_predictor(number, x, counted, usable, ranks)
        elif usable:
            self._start(model, x, counted.expand(x.shape[:2]), ranks, number == IMPORTED)
        else:
            self._calls.known = None
            return None
        model.batches_seen.add_(usable)
        stages = None
        if model.stage_dropout:
            stages = draw_stages(model.stages, model.stage_dropout, seeded_generator(number))
        self._last_stages = stages
        if will_repeat:
            self._checkpointed.record(x, stages)
        return Call(number, counted, stages, ranks)

    def repeating(self, x: Tensor) -> AbstractContextManager[int | None]:
        """A block in which to repeat the call on `x` without adapting. Gives that call's stages."""
        if not self._checkpointed:
            return nullcontext(self._last_stages)
        return self._checkpointed.repeating(x, self._adapted_weights())

    def finish(self, call: Call, z: Tensor, codes: Tensor, decoded: Decoded) -> None:
        """After the search, choose the codewords' moves. The next `begin` makes them."""
        # A fitted decoder also suits louder and shifted data, for which it has codewords in
        # reserve. K-means would pull those in, so only the host's optimizer moves them.
        is_fitted = call.number >= FITTED
        self.codebook.update(
            z,
            call.counted,
            codes,
            decoded,
            call.ranks,
            k_means=self.k_means and not is_fitted,
            revive=call.number % _ROUND == _REVIVAL_TURN,
            patience=_FITTED_PATIENCE if is_fitted else 1,
        )

    def _start(
        self, model: "Quantizer", x: Tensor, mask: Tensor, ranks: Ranks, imported: bool
    ) -> None:
        """The rank with the most frames initializes, and the others copy it."""
        frames = mask.new_zeros(ranks.count, dtype=torch.int64)
        frames[ranks.rank] = mask.sum()
        ranks.add_up([frames])
        fullest = int(frames.argmax())
        if ranks.rank == fullest and imported:
            self.measure_input(x[mask])
        elif ranks.rank == fullest:
            self.initialize(x, mask, seeded_generator(0))
        # Not the state dict: asking for that makes FSDP shard the parameters in mid-call.
        state = itertools.chain(model.parameters(), model.buffers())
        ranks.copy_from(fullest, [tensor.detach() for tensor in state if tensor.numel()])
        self.codebook.copy_to_shards()

    def _migrate_count(self, model: "Quantizer") -> None:
        """Before 0.3.0, `fit` left the count at `_SETTLED_CALLS`, with no moves pending."""
        self._was_loaded = False
        is_settled = self.predictor is not None and model.batches_seen == _SETTLED_CALLS
        if is_settled and not self.codebook.pending.any():
            self.set_calls(model, FITTED)

    def _adapted_weights(self) -> Iterator[Tensor]:
        """Those that `begin` changes, and that decide a call's result."""
        yield from (self.codebook.weight, self.normalizer.mean, self.normalizer.spread)
        if self.predictor is not None:
            yield from (self.predictor.matrices, self.predictor.innovation, self.predictor.emphasis)

    def _update_predictor(
        self, number: int, x: Tensor, counted: Tensor, usable: Tensor, ranks: Ranks
    ) -> None:
        if self.predictor is None:
            return
        dim = x.shape[-1]
        if number % _ROUND == _PREDICTOR_TURN:
            z, rate = self.normalizer.clipped(x), _tracking_rate(number)
            self.predictor.observe(z, counted.expand(x.shape[:2]), rate, ranks)
            if _is_refit_due(number - _PREDICTOR_TURN + _ROUND, dim):
                self.predictor.prepare_refit()
        elif _is_refit_due(number, dim):
            self.predictor.refit(usable)
            ranks.copy_from(0, self.predictor.buffers())


def draw_stages(stages: int, dropout: float, generator: torch.Generator) -> int:
    """All the stages or, with probability `dropout`, a random smaller number."""
    if stages == 1 or torch.rand((), generator=generator, device="cpu") >= dropout:
        return stages
    return int(torch.randint(1, stages, (), generator=generator, device="cpu"))


def _tracking_rate(call: int) -> float:
    """How far a running statistic moves toward a batch: by half at first, and by 1% in the end."""
    return 10 / (min(call, _SETTLED_CALLS) + 19)


def _is_refit_due(call: int, dim: int) -> bool:
    """Four times in each doubling of the calls; less often if wide, as solving costs dim³."""
    period = min(max(_ROUND, 2 ** call.bit_length() // 8), _MAX_REFIT_PERIOD)
    return call % (period * (1 + dim // 128)) == 0


def _forget_call_count(model: "Quantizer", _: object) -> None:
    assert model.updater is not None
    model.updater._calls.known, model.updater._was_loaded = None, True

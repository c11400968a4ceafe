"""The one gradient training loop, of the neural quantizers and the speech models."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nnvq_torch._utils.seeding import seeded_generator
from nnvq_torch.errors import InputError
from nnvq_torch.training.annealing import AnnealedOptimizer
from nnvq_torch.training.context import FitContext, Snapshot, prefixed, section
from nnvq_torch.training.sampling import Batch, Sampler

_VALIDATIONS = 10  # in each phase
_CHECKPOINTS = 40  # in each phase, or more if that would leave over _MAX_UNSAVED steps
_MAX_UNSAVED = 250
_UNSOUND_DB = 1000.0  # taken off the score of weights that fail `is_sound`
_WEIGHT_DECAY = 0.05
_NETWORK_TEMPERATURE = 0.01  # as a share of the codebook's


class Outcome(NamedTuple):
    """What an objective makes of one batch."""

    loss: Tensor
    state: Tensor
    metrics: dict[str, Tensor]  # scalars


@dataclass(frozen=True)
class Phase:
    """A stretch of training with one objective."""

    steps: int
    network: list[nn.Parameter]
    codebook: list[nn.Parameter]
    objective: Callable[[Batch, Tensor, int], Outcome]  # of a batch, its state and its stages
    state_size: int
    validate: Callable[[], float]  # the best-scoring weights are kept
    # Weights that fail this are kept only if there are no others.
    is_sound: Callable[[], bool] = lambda: True
    score_name: str = "validation_snr_db"
    prepare: Callable[[], None] | None = None  # runs once, before the first step
    draw_stages: Callable[[torch.Generator], int] = lambda _: 1  # how many a step uses


@dataclass
class Trainer:
    """Runs phases in turn with Adam, a falling learning rate and transient annealing noise."""

    model: nn.Module
    phases: Sequence[Phase]
    sampler: Sampler
    learning_rate: float
    temperature: float
    context: FitContext

    def run(self) -> None:
        """Train, from the context's snapshot if it has one."""
        self.context.expect(sum(phase.steps for phase in self.phases))
        first = 0
        with torch.enable_grad():
            for phase in self.phases:
                if not self.context.skips(phase.steps):
                    _PhaseRun(self, phase, first).run()
                first += phase.steps
        self.model.zero_grad()


class _PhaseRun:
    """One phase's optimizer, stream states and best weights. `first` steps came before it."""

    def __init__(self, trainer: Trainer, phase: Phase, first: int) -> None:
        self.context, self.ranks = trainer.context, trainer.context.ranks
        self.trainer, self.phase, self.first, self.model = trainer, phase, first, trainer.model
        self.parameters = [p for p in phase.network + phase.codebook if p.requires_grad]
        self.optimizer = self._make_optimizer()
        self.rows = self.ranks.own_rows(len(trainer.sampler))
        self.states = self.parameters[0].new_zeros((len(trainer.sampler), phase.state_size))
        self.best_score = -math.inf
        self.best: dict[str, Tensor] = {}

    def run(self) -> None:
        context, phase, start = self.context, self.phase, self.context.step
        if (snapshot := context.resume()) is not None:
            self._restore(snapshot)
        else:
            if phase.prepare:
                phase.prepare()
            self._validate()
        validate_every = max(10, phase.steps // _VALIDATIONS)
        save_every = min(_MAX_UNSAVED, max(10, phase.steps // _CHECKPOINTS))
        for done in range(context.step - start + 1, phase.steps + 1):
            metrics = self._step(done - 1)
            if (phase.steps - done) % validate_every == 0:
                metrics[phase.score_name] = self._validate()
            if context.checkpoints is not None and done % save_every == 0:
                self._save(start + done)
            context.report(metrics)
        self.model.load_state_dict(self.best)

    def _make_optimizer(self) -> AnnealedOptimizer:
        trainer, phase = self.trainer, self.phase
        groups = [
            {"params": phase.codebook, "weight_decay": 0.0},
            {"params": phase.network, "temperature": trainer.temperature * _NETWORK_TEMPERATURE},
        ]
        adam = torch.optim.AdamW(
            [group for group in groups if group["params"]],
            trainer.learning_rate,
            betas=(0.9, 0.99),
            weight_decay=_WEIGHT_DECAY,
            fused=True,
        )
        return AnnealedOptimizer(
            adam,
            total_steps=phase.steps,
            temperature=trainer.temperature,
            seed=self.context.seed,
            transient=True,
        )

    def _step(self, done: int) -> dict[str, float]:
        trainer, step = self.trainer, self.first + done
        rate = trainer.learning_rate * _rate_share(done / self.phase.steps)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        batch = trainer.sampler.batch(step, self.rows)
        state = self.states[self.rows].masked_fill(batch.restarts[:, None], 0)
        stages = self.phase.draw_stages(seeded_generator(self.context.seed, step))
        loss, state, metrics = self.phase.objective(batch, state, stages)
        self.states[self.rows] = state.detach()
        norm = self._set_gradients(loss / self.ranks.count)
        self.optimizer.step()
        # The figures are read together, once all of the step's work has been started.
        figures = torch.stack([norm, *(value.to(norm) for value in metrics.values())])
        gradient_norm, *values = figures.tolist()
        if not math.isfinite(gradient_norm):
            raise InputError(f"training diverged at step {step}: lower the learning rate")
        schedule = {"learning_rate": rate, "temperature": self.optimizer.temperature}
        return dict(zip(metrics, values, strict=True)) | schedule

    def _set_gradients(self, loss: Tensor) -> Tensor:
        """Summed over the ranks and clipped to a norm of one. Returns the norm that they had."""
        found = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        flat = torch.cat([gradient.flatten() for gradient in found])
        self.ranks.add_up([flat])
        norm = torch.linalg.vector_norm(flat)
        parts = flat.div_(norm.clamp(min=1)).split([p.numel() for p in self.parameters])
        for parameter, part in zip(self.parameters, parts, strict=True):
            parameter.grad = part.view_as(parameter)
        return norm

    def _validate(self) -> float:
        self.optimizer.shift_transient_noise(-1)
        score = self.phase.validate()
        merit = score
        if score > self.best_score and not self.phase.is_sound():
            merit -= _UNSOUND_DB
        # Ranks on unlike hardware must still keep the same weights.
        agreed = self.states.new_tensor(merit)
        self.ranks.copy_from(0, [agreed])
        if agreed > self.best_score:
            self.best_score = float(agreed)
            self.best = {name: value.clone() for name, value in self.model.state_dict().items()}
        self.optimizer.shift_transient_noise(1)
        return score

    def _save(self, step: int) -> None:
        states = torch.zeros_like(self.states)
        states[self.rows] = self.states[self.rows]
        self.ranks.add_up([states])
        optimizer = self.optimizer.state_dict()
        cursors = {
            name: torch.from_numpy(value.copy())
            for name, value in self.trainer.sampler.cursors().items()
        }
        tensors = {"states": states} | prefixed("cursors", cursors)
        tensors |= prefixed("model", self.model.state_dict()) | prefixed("best", self.best)
        tensors |= prefixed("noise", optimizer["anneal_noise"])
        for index, moments in optimizer["state"].items():
            tensors |= prefixed(f"optimizer/{index}", moments)
        groups, indices = optimizer["param_groups"], list(optimizer["state"])
        self.context.save(tensors, step, groups=groups, moments=indices, best=self.best_score)

    def _restore(self, snapshot: Snapshot) -> None:
        tensors, notes = snapshot
        self.best_score = notes["best"]
        self.states.copy_(tensors["states"])
        self.best = section("best", tensors)
        self.model.load_state_dict(section("model", tensors))
        for name, value in section("cursors", tensors).items():
            self.trainer.sampler.cursors()[name][:] = value.numpy()
        moments = {index: section(f"optimizer/{index}", tensors) for index in notes["moments"]}
        stored = {"state": moments, "param_groups": notes["groups"]}
        self.optimizer.load_state_dict(stored | {"anneal_noise": section("noise", tensors)})


def _rate_share(progress: float) -> float:
    """The learning rate's schedule: it warms up for 5% of a phase, and falls for the last 2/3."""
    return min(0.05 + 20 * progress, 1, 1.5 * (1 - progress))

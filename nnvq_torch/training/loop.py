"""The gradient training loop of the neural quantizers."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nnvq_torch._utils.seeding import generator
from nnvq_torch.errors import InputError
from nnvq_torch.training.annealing import AnnealedOptimizer
from nnvq_torch.training.context import Fitting, Snapshot, prefixed, section
from nnvq_torch.training.sampling import Batch, Streams

_VALIDATIONS = 10  # in each phase
_CHECKPOINTS = 40  # in each phase, or more if that would leave over _MAX_UNSAVED steps
_MAX_UNSAVED = 250
_UNSOUND_DB = 1000.0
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
    phases: list[Phase]
    streams: Streams
    learning_rate: float
    temperature: float
    fitting: Fitting

    def run(self) -> None:
        """Train, from the stored snapshot if there is one."""
        snapshot = self.fitting.snapshot()
        first = 0
        for phase in self.phases:
            if snapshot is None or snapshot.notes["step"] <= first + phase.steps:
                _PhaseRun(self, phase, first, snapshot).run()
                snapshot = None
            first += phase.steps
        self.model.zero_grad()


class _PhaseRun:
    """One phase's optimizer, stream states and best weights."""

    def __init__(
        self, trainer: Trainer, phase: Phase, first: int, snapshot: Snapshot | None
    ) -> None:
        self.fitting, self.ranks = trainer.fitting, trainer.fitting.ranks
        self.trainer, self.phase, self.first, self.model = trainer, phase, first, trainer.model
        self.parameters = [p for p in phase.network + phase.codebook if p.requires_grad]
        self.optimizer = self._make_optimizer()
        count, ranks = len(trainer.streams.cursors["offset"]), self.ranks
        self.rows = slice(
            count * ranks.rank // ranks.count, count * (ranks.rank + 1) // ranks.count
        )
        self.states = self.parameters[0].new_zeros((count, phase.state_size))
        self.done, self.best_score = 0, -math.inf
        self.best: dict[str, Tensor] = {}
        if snapshot is None:
            if phase.prepare:
                phase.prepare()
            self._validate()
        else:
            self._restore(snapshot)

    def run(self) -> None:
        steps, trainer = self.phase.steps, self.trainer
        total = sum(phase.steps for phase in trainer.phases)
        save_every = min(_MAX_UNSAVED, max(10, steps // _CHECKPOINTS))
        while self.done < steps:
            metrics = self._step()
            self.done += 1
            if (steps - self.done) % max(10, steps // _VALIDATIONS) == 0:
                metrics[self.phase.score_name] = self._validate()
            if self.fitting.checkpoints and self.done % save_every == 0:
                self.fitting.checkpoints.write(self._snapshot())
            self.fitting.report(self.first + self.done, {**metrics, "total_steps": total})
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
            seed=self.fitting.seed,
            transient=True,
        )

    def _step(self) -> dict[str, float]:
        trainer, step = self.trainer, self.first + self.done
        progress = self.done / self.phase.steps
        rate = trainer.learning_rate * min(0.05 + 20 * progress, 1, 1.5 * (1 - progress))
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        batch = trainer.streams.batch(step, self.rows)
        state = self.states[self.rows].masked_fill(batch.fresh[:, None], 0)
        stages = self.phase.draw_stages(generator(self.fitting.seed, step))
        loss, state, metrics = self.phase.objective(batch, state, stages)
        self.states[self.rows] = state.detach()
        norm = self._set_gradients(loss / self.ranks.count)
        self.optimizer.step()
        # The figures are read together, once all of the step's work has been started.
        size, *values = torch.stack(
            [norm, *(value.to(norm) for value in metrics.values())]
        ).tolist()
        if not math.isfinite(size):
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
        merit = score - (
            _UNSOUND_DB if score > self.best_score and not self.phase.is_sound() else 0
        )
        # Ranks on unlike hardware must still keep the same weights.
        agreed = self.states.new_tensor(merit)
        self.ranks.copy_from(0, [agreed])
        if agreed > self.best_score:
            self.best_score = float(agreed)
            self.best = {name: value.clone() for name, value in self.model.state_dict().items()}
        self.optimizer.shift_transient_noise(1)
        return score

    def _snapshot(self) -> Snapshot:
        states = torch.zeros_like(self.states)
        states[self.rows] = self.states[self.rows]
        self.ranks.add_up([states])
        optimizer = self.optimizer.state_dict()
        cursors = {
            name: torch.from_numpy(value.copy())
            for name, value in self.trainer.streams.cursors.items()
        }
        tensors = {"states": states} | prefixed("cursors", cursors)
        tensors |= prefixed("model", self.model.state_dict()) | prefixed("best", self.best)
        tensors |= prefixed("noise", optimizer["anneal_noise"])
        for index, moments in optimizer["state"].items():
            tensors |= prefixed(f"optimizer/{index}", moments)
        notes = {"groups": optimizer["param_groups"], "moments": list(optimizer["state"])}
        return Snapshot(tensors, notes | {"step": self.first + self.done, "best": self.best_score})

    def _restore(self, snapshot: Snapshot) -> None:
        tensors, notes = snapshot
        self.done, self.best_score = notes["step"] - self.first, notes["best"]
        self.states.copy_(tensors["states"])
        self.best = section("best", tensors)
        self.model.load_state_dict(section("model", tensors))
        for name, value in section("cursors", tensors).items():
            self.trainer.streams.cursors[name][:] = value.numpy()
        moments = {index: section(f"optimizer/{index}", tensors) for index in notes["moments"]}
        stored = {"state": moments, "param_groups": notes["groups"]}
        self.optimizer.load_state_dict(stored | {"anneal_noise": section("noise", tensors)})

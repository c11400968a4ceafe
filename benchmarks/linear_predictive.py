"""The classical baseline: a linear predictor on past outputs, and residual codebooks."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nnvq_torch import CodebookVQ
from nnvq_torch.data.sequences import Sequences
from nnvq_torch.kernels.beam import Extensions, State, beam_search, follow
from nnvq_torch.kernels.stage_search import extend_paths

_ROUNDS = 5
_STAGE_BEAM = 4  # as PredictiveNNVQ


@dataclass
class LinearPredictiveVQ:
    """y = [past outputs] @ matrix + codewords, about the training mean."""

    mean: Tensor
    matrix: Tensor  # [order * dim, dim]
    codebooks: Tensor

    def reconstruct(self, x: Tensor, mask: Tensor, beam: int) -> Tensor:
        """Encode and decode `[rows, T, dim]`, looking 32 frames ahead if `beam` is above one."""

        def step(frame: Tensor, state: State, cost: Tensor) -> tuple[Extensions, State]:
            past = state[0].unflatten(0, cost.shape)
            target = frame - past @ self.matrix
            paths = Extensions(
                *extend_paths(target, None, cost, self.codebooks, beam * _STAGE_BEAM, beam, None)
            )
            return paths, [self._advance(follow(past, paths.parent), paths.codes).flatten(0, 1)]

        state = x.new_zeros(len(x), len(self.matrix))
        codes, _ = beam_search(step, x - self.mean, mask, [state], 32)
        states = [state := self._advance(state, frame) for frame in codes.unbind(1)]
        return torch.stack(states, 1)[..., : x.shape[2]] + self.mean

    def _advance(self, state: Tensor, codes: Tensor) -> Tensor:
        words = self.codebooks[torch.arange(len(self.codebooks)), codes].sum(-2)
        return torch.cat([state @ self.matrix + words, state], -1)[..., : len(self.matrix)]


def design(train: list[Tensor], stages: int) -> LinearPredictiveVQ:
    """The best on held-out training data of orders 1 and 2, over rounds of closed-loop design."""
    rng, dim, like = np.random.default_rng(0), train[0].shape[1], train[0]
    rest, held_out = Sequences.of(train, dim).split(0.1, rng)
    x, mask = rest.subset(100_000, 1000, rng).padded(like)
    check, check_mask = held_out.subset(30_000, 1000, rng).padded(like)
    mean, candidates = x[mask].mean(0), []
    for order in (1, 2):
        y = x
        for _ in range(_ROUNDS):
            padded = torch.nn.functional.pad(y - mean, (0, 0, order, 0))
            past = torch.cat([padded[:, order - lag : -lag] for lag in range(1, order + 1)], -1)
            inputs, targets = past[mask].double(), (x - mean)[mask].double()
            gram = inputs.T @ inputs
            gram += 1e-4 * gram.diagonal().mean() * torch.eye(len(gram))
            matrix = torch.linalg.solve(gram, inputs.T @ targets)
            memoryless = CodebookVQ(dim, 256, stages=stages, beam=_STAGE_BEAM)
            memoryless.fit(targets - inputs @ matrix, steps=15)
            model = LinearPredictiveVQ(mean, matrix.float(), memoryless.codebooks)
            y = model.reconstruct(x, mask, 1)
            if not y[mask].abs().max() < 100 * x.abs().max():
                break  # this loop is unstable
            error = (model.reconstruct(check, check_mask, 1) - check)[check_mask].square().mean()
            candidates.append((float(error.nan_to_num(torch.inf)), model))
    return min(candidates, key=lambda candidate: candidate[0])[1]

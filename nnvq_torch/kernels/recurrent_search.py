"""`PredictiveNNVQ`'s search over whole sequences."""

import torch
from torch import Tensor

from nnvq_torch._utils.tracing import exporting
from nnvq_torch.kernels.beam import Extensions, State, beam_search, flat_parents
from nnvq_torch.kernels.decoder import memory_gates, predict
from nnvq_torch.kernels.forms import block_elements, primitive
from nnvq_torch.kernels.stage_search import extend_paths


def _empty_result(
    z: Tensor, mask: Tensor | None, state: Tensor, codebooks: Tensor, *_: object
) -> tuple[Tensor, Tensor]:
    codes = z.new_empty((*z.shape[:2], len(codebooks)), dtype=torch.int64)
    return codes, state.new_empty(state.shape)


@primitive(_empty_result)
def recurrent_search(
    z: Tensor,
    mask: Tensor | None,
    state: Tensor,
    codebooks: Tensor,
    head: list[Tensor],
    cell: list[Tensor],
    matrices: Tensor,
    innovation: Tensor,
    emphasis: Tensor,
    paths: int,
    width: int,
    lookahead: int,
) -> tuple[Tensor, Tensor]:
    """The codes `[rows, T, stages]` whose output is nearest to `z`, and the state after them.

    Args:
        z: `[rows, T, dim]`.
        mask: `[rows, T]`, true for each row's leading frames. The padding gets any valid codes.
        state: `[rows, state_size]`: the memory, the first stage's last output and, if the model
            has later stages, theirs.
        codebooks: `[stages, codebook_size, dim]`.
        head: The `perceptron` that reads the memory.
        cell: The `perceptron` that reads a first-stage codeword.
        matrices: `[2, dim, dim]`, which carry those two outputs to the next frame.
        innovation: A scalar, the size of what the matrices cannot predict.
        emphasis: `[dim]`, the weight of each dimension's error.
        paths: How many paths are kept between frames.
        width: How many are kept between stages; at least `paths`.
        lookahead: How many later frames a code may depend on.
    """
    stages, size, dim = codebooks.shape
    memory_size = head[0].shape[1]
    stage_numbers = torch.arange(stages, device=z.device)

    def step(x: Tensor, state: State, cost: Tensor) -> tuple[Extensions, State]:
        memory, *outputs = state
        shift, scale = predict(memory, head, innovation)
        centres = [output @ matrices[loop] for loop, output in enumerate(outputs)]
        centres[0] = centres[0] + shift
        target = x - sum(centres[1:], centres[0]).view(*cost.shape, dim)
        gain = scale.view_as(target) * emphasis
        best = Extensions(
            *extend_paths(target * emphasis, gain, cost, codebooks, width, paths, None)
        )

        parents = flat_parents(best.parent, cost.shape[1])
        words = codebooks[stage_numbers, best.codes.flatten(0, 1)]
        decay, drive = memory_gates(words[:, 0], cell).unbind(1)
        excitations = words[:, 0], words[:, 1:].sum(1)
        outputs = [
            centre[parents] + scale[parents] * excitation
            for centre, excitation in zip(centres, excitations, strict=False)
        ]
        return best, [decay * memory[parents] + drive, *outputs]

    parts = [state[:, :memory_size], *state[:, memory_size:].split(dim, 1)]
    if exporting():
        return beam_search(step, z, mask, parts, lookahead)
    rows = 4 * block_elements(z.device) // (width * (size + dim) + paths * state.shape[1])
    return beam_search(step, z, mask, parts, lookahead, rows_at_once=max(1, rows))

"""The network of the NNVQ paper's equation 6."""

import torch
from torch import Tensor, nn

from nnvq_torch._utils.sharding import assign
from nnvq_torch._utils.tracing import exporting
from nnvq_torch.kernels.decoder import soft_limit
from nnvq_torch.layers.frames import last_present, next_state
from nnvq_torch.layers.perceptron import reset_linear

_MAX_FEEDBACK_GAIN = 0.995
_FEW_VALUES = 2048  # below this, one slow tanh beats the four quick calls of `soft_limit`


class ElmanNetwork(nn.Module):
    """h' = tanh(W x + S h + b), then a linear output. The feed-forward form has no S."""

    def __init__(self, dim: int, hidden: int, recurrent: bool) -> None:
        super().__init__()
        self.input = nn.Linear(dim, hidden)
        self.output = nn.Linear(hidden, dim)
        self.feedback = nn.Parameter(torch.empty(hidden, hidden)) if recurrent else None

    @torch.no_grad()
    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        """Draw small weights, for which tanh starts out nearly linear."""
        reset_linear(self.input, generator, gain=0.5)
        reset_linear(self.output, generator)
        if self.feedback is not None:
            noise = torch.empty(self.feedback.shape, device="cpu").normal_(generator=generator)
            assign(self.feedback, noise * 0.1 / len(noise) ** 0.5)

    def forward(self, x: Tensor, mask: Tensor | None, state: Tensor) -> tuple[Tensor, Tensor]:
        """Outputs for `[rows, T, dim]`, and the state after each row's last present frame."""
        if self.feedback is None:
            return self.output(soft_limit(self.input(x))), state
        states = self.states(x, state)
        return self.output(states), next_state(last_present(states, mask), state, mask)

    def states(self, x: Tensor, state: Tensor) -> Tensor:
        """The hidden values after each frame, `[rows, T, hidden]`."""
        feedback, history = self.contraction(), []
        for drive in self.input(x).unbind(1):
            state = self.advance(drive, state, feedback)
            history.append(state)
        return torch.stack(history, 1)

    @staticmethod
    def advance(drive: Tensor, hidden: Tensor, feedback: Tensor) -> Tensor:
        """The next hidden values, from `drive` = W x + b."""
        total = drive + hidden @ feedback
        few = not exporting() and (total.numel() < _FEW_VALUES or not total.is_cpu)
        return total.tanh_() if few else soft_limit(total)

    def contraction(self) -> Tensor:
        """S, shrunk if need be to a norm below one, so the state forgets rounding differences."""
        assert self.feedback is not None
        # The Frobenius norm of (S'S)^16, to the power 1/32, is a close upper bound on the spectral
        # norm of S. Unlike an SVD, it exports to ONNX. Each square is rescaled to stay in range.
        bound = self.feedback.square().sum().clamp(min=1e-12).sqrt()
        power = self.feedback / bound
        power = power.T @ power
        for exponent in (4, 8, 16, 32):
            power = power @ power
            norm = power.square().sum().clamp(min=1e-12).sqrt()
            power, bound = power / norm, bound * norm ** (1 / exponent)
        return self.feedback * (_MAX_FEEDBACK_GAIN / bound).clamp(max=1)

"""The codebook-excited neural quantizer of Ma, Nishi and Wei (1997)."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from nnvq_torch._utils.ranks import Ranks
from nnvq_torch._utils.tracing import exporting
from nnvq_torch.data.sequences import Sequences
from nnvq_torch.errors import check_int
from nnvq_torch.kernels.beam import Extensions, State, beam_search, cheapest, follow
from nnvq_torch.kernels.decoder import soft_limit
from nnvq_torch.kernels.forms import block_elements
from nnvq_torch.kernels.nearest import nearest_codewords
from nnvq_torch.layers.perceptron import draw_linear
from nnvq_torch.quantizers.base import COMMITMENT, RATE_PENALTY, Decoded, Search, mean_error
from nnvq_torch.training.context import Fitting
from nnvq_torch.training.decoder import (
    MAX_HIDDEN,
    NeuralQuantizer,
    Plan,
    last_present,
    next_state,
)
from nnvq_torch.training.loop import Outcome, Phase
from nnvq_torch.training.sampling import Batch
from nnvq_torch.training.scoring import score
from nnvq_torch.training.settings import FitSettings

_MAX_FEEDBACK_GAIN = 0.995
_GREEDY = Search(beam=1, lookahead=0, stages=1)
_FEW_VALUES = 2048  # below this, one slow call beats the four of `soft_limit`
_ENCODER_SHARE = 0.2  # of the training steps


class Network(nn.Module):
    """Equation 6: h' = tanh(W x + S h + b), then a linear output. Feed-forward has no S."""

    def __init__(self, dim: int, hidden: int, recurrent: bool) -> None:
        super().__init__()
        self.input = nn.Linear(dim, hidden)
        self.output = nn.Linear(hidden, dim)
        self.feedback = nn.Parameter(torch.empty(hidden, hidden)) if recurrent else None

    def forward(self, x: Tensor, mask: Tensor | None, state: Tensor) -> tuple[Tensor, Tensor]:
        """Outputs for `[rows, T, dim]`, and the state after each row's last present frame."""
        if self.feedback is None:
            return self.output(soft_limit(self.input(x))), state
        feedback, hidden, history = self.contraction(), state, []
        for drive in self.input(x).unbind(1):
            hidden = self.advance(drive, hidden, feedback)
            history.append(hidden)
        states = torch.stack(history, 1)
        return self.output(states), next_state(last_present(states, mask), state, mask)

    @staticmethod
    def advance(drive: Tensor, hidden: Tensor, feedback: Tensor) -> Tensor:
        """The next hidden values, from `drive` = W x + b."""
        total = drive + hidden @ feedback
        few = not exporting() and (total.numel() < _FEW_VALUES or not total.is_cpu)
        return total.tanh_() if few else soft_limit(total)

    def contraction(self) -> Tensor:
        """S, shrunk if need be to a norm below one, so the state forgets rounding differences."""
        assert self.feedback is not None
        size = self.feedback.square().sum().clamp(min=1e-12).sqrt()
        power = self.feedback / size
        power = power.T @ power
        for halvings in range(2, 6):  # |(S'S)^16|^(1/32) bounds the norm closely, with no SVD
            power = power @ power
            norm = power.square().sum().clamp(min=1e-12).sqrt()
            power, size = power / norm, size * norm ** (0.5**halvings)
        return self.feedback * (_MAX_FEEDBACK_GAIN / size).clamp(max=1)

    @torch.no_grad()
    def draw_weights(self, source: torch.Generator | None) -> None:
        """Draw small weights, for which tanh starts out nearly linear."""
        draw_linear(self.input, source, gain=0.5)
        draw_linear(self.output, source)
        if self.feedback is not None:
            noise = torch.empty(self.feedback.shape, device="cpu").normal_(generator=source)
            self.feedback.copy_(noise * 0.1 / len(noise) ** 0.5)


class NNVQ(NeuralQuantizer):
    """An encoder network, a Gaussian excitation codebook and a decoder network.

    By default the code is the one whose decoded output is nearest (eq. 4), keeping `beam` paths
    for up to `lookahead` frames. With `use_encoder=True`, which can also be set after training, it
    is the codeword nearest to the encoder's output (eq. 3). `learn_codebook=False` leaves the
    codebook as drawn. See `Quantizer` for `commitment` and `rate_penalty`.
    """

    _linear_in_codewords = False

    def __init__(
        self,
        dim: int,
        codebook_size: int,
        *,
        hidden: int | None = None,
        recurrent: bool = True,
        learn_codebook: bool = True,
        use_encoder: bool = False,
        beam: int = 1,
        lookahead: int = 32,
        commitment: float = COMMITMENT,
        rate_penalty: float = RATE_PENALTY,
    ) -> None:
        super().__init__(
            dim,
            codebook_size,
            stages=1,
            beam=beam,
            commitment=commitment,
            rate_penalty=rate_penalty,
            learn_codebook=learn_codebook,
        )
        hidden = max(16, min(2 * self.dim, 256), self.dim) if hidden is None else hidden
        self.hidden = check_int("hidden", hidden, 1, MAX_HIDDEN)
        self.lookahead = check_int("lookahead", lookahead, 0)
        self.recurrent, self.learn_codebook = bool(recurrent), bool(learn_codebook)
        self.use_encoder = bool(use_encoder)
        self.state_size = self.hidden if recurrent else 0
        self.encoder = Network(self.dim, self.hidden, self.recurrent)
        self.decoder = Network(self.dim, self.hidden, self.recurrent)
        self._draw_first_weights()

    def arguments(self) -> dict[str, Any]:
        names = "dim codebook_size hidden recurrent learn_codebook use_encoder beam lookahead"
        return self._attributes(names)

    def search_settings(
        self, beam: int | None = None, lookahead: int | None = None, stages: int | None = None
    ) -> Search:
        search = super().search_settings(beam, lookahead, stages)
        return search._replace(beam=1, lookahead=0) if self.use_encoder else search

    def _search(
        self, z: Tensor, mask: Tensor | None, state: Tensor, search: Search
    ) -> tuple[Tensor, Tensor]:
        if not self.use_encoder:
            return self._search_decoder(z, mask, state, search)
        mapped, state = self.encoder(z, mask, state)
        return _nearest_codes(mapped, self.codewords.weight[0]), state

    @torch.no_grad()
    def _search_decoder(
        self, z: Tensor, mask: Tensor | None, state: Tensor, search: Search
    ) -> tuple[Tensor, Tensor]:
        decoder, words = self.decoder, self.codewords.weight[0]
        if not self.recurrent:
            return _nearest_codes(z, decoder(words, None, state)[0]), state
        feedback, drives = decoder.contraction(), decoder.input(words)
        kept = search.beam if search.lookahead else 1

        def step(x: Tensor, state: State, cost: Tensor) -> tuple[Extensions, State]:
            hidden = decoder.advance(
                drives, state[0].reshape(*cost.shape, 1, self.hidden), feedback
            )
            errors = (decoder.output(hidden) - x[:, :, None]).square_().sum(-1)
            paths = cheapest(cost[..., None] + errors, kept)
            position = paths.parent * self.codebook_size + paths.codes[..., 0]
            return paths, [follow(hidden.flatten(1, 2), position).flatten(0, 1)]

        if exporting():
            return beam_search(step, z, mask, [state], search.lookahead)
        path_elements = self.codebook_size * (self.hidden + self.dim)
        rows = max(1, 4 * block_elements(z.device) // (search.beam * path_elements))
        with torch.inference_mode():  # small operations cost a third less in it
            codes, state = beam_search(step, z, mask, [state], search.lookahead, rows)
        return codes.clone(), state.clone()  # or autograd could not keep them

    def _decode_block(self, codes: Tensor, mask: Tensor | None, state: Tensor) -> Decoded:
        output, state = self.decoder(self.codewords(codes)[..., 0, :], mask, state)
        return Decoded(output, state, None)

    def _path_work(self) -> int:
        return self.codebook_size * self.hidden * (self.dim + 8)

    def gpu_saving_to_encode(self, vectors: int) -> float:
        return 0.0  # its loop makes a dozen launches for each frame

    def _torch_work(self) -> int:
        return self._search_work(self.beam)  # the search is in torch too

    def _loss(self, z: Tensor, mask: Tensor | None, codes: Tensor, decoded: Decoded) -> Tensor:
        """Both networks' losses, so that a host trains both."""
        state = z.new_zeros((len(z), self.state_size))
        if self.use_encoder:
            codes, _ = self._search_decoder(z, mask, state, _GREEDY)
        return super()._loss(z, mask, codes, decoded) + self._encoder_loss(z, mask, codes, state)[0]

    def _fit(self, data: Sequences, settings: FitSettings, fitting: Fitting) -> None:
        with self._choosing(by_encoder=False):
            super()._fit(data, settings, fitting)

    def _phases(self, plan: Plan, held_out: Sequences, ranks: Ranks) -> list[Phase]:
        """The decoder and codebook first; then the encoder, with those two fixed."""

        def validate() -> float:
            with self._choosing(by_encoder=True):
                return score(self, held_out).snr_db

        steps = int(plan.steps * _ENCODER_SHARE)
        encoder = Phase(
            steps,
            network=list(self.encoder.parameters()),
            codebook=[],
            objective=self._encoder_objective,
            state_size=2 * self.state_size,
            validate=validate,
            score_name="encoder_validation_snr_db",
            prepare=self._align_codebook,
        )
        decoder = super()._phases(plan._replace(steps=plan.steps - steps), held_out, ranks)
        return [*decoder, encoder] if steps else decoder

    def _encoder_objective(self, batch: Batch, state: Tensor, _: int) -> Outcome:
        decoder_state, encoder_state = state.tensor_split(2, -1)
        codes, decoder_state = self._search_decoder(batch.z, batch.mask, decoder_state, _GREEDY)
        loss, encoder_state = self._encoder_loss(batch.z, batch.mask, codes, encoder_state)
        state = torch.cat([decoder_state, encoder_state], -1)
        return Outcome(loss, state, {"encoder_loss": loss.detach()})

    @contextmanager
    def _choosing(self, by_encoder: bool) -> Iterator[None]:
        before, self.use_encoder = self.use_encoder, by_encoder
        try:
            yield
        finally:
            self.use_encoder = before

    def _encoder_loss(
        self, z: Tensor, mask: Tensor | None, codes: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Equation 5: the distance from the encoder's output to the search's codeword."""
        mapped, state = self.encoder(z, mask, state)
        target = self.codewords(codes)[..., 0, :].detach()
        return mean_error(mapped, target, mask), state

    @torch.no_grad()
    def _align_codebook(self) -> None:
        """Change the codebook's coordinates so that its distances are those of the output.

        The decoder's output stays the same, and eq. 3 becomes a good stand-in for eq. 4.
        """
        words = self.codewords.weight[0]
        outputs, _ = self.decoder(
            words[:, None], None, words.new_zeros(len(words), self.state_size)
        )
        c, y = ((v - v.mean(0)).cpu().double() for v in (words, outputs[:, 0]))
        slope = torch.linalg.pinv(c) @ y
        axes, sizes, _ = torch.linalg.svd(slope)
        if self.learn_codebook and sizes[0] > 0:
            sizes = sizes.clamp(min=0.05 * sizes[0]) / (c @ slope).square().mean().sqrt()
            words.copy_(words @ (axes * sizes).to(words))
            self.decoder.input.weight.copy_(self.decoder.input.weight @ (axes / sizes).to(words))

    def _decoder_parameters(self) -> list[nn.Parameter]:
        return list(self.decoder.parameters())

    def _default_settings(self) -> FitSettings:
        return FitSettings(learning_rate=2e-2)

    def _draw_weights(self, source: torch.Generator | None) -> None:
        self.encoder.draw_weights(source)
        self.decoder.draw_weights(source)
        super()._draw_weights(source)

    def _initialise(self, x: Tensor, mask: Tensor, source: torch.Generator) -> None:
        self.units.reset(x[mask])


def _nearest_codes(x: Tensor, codebook: Tensor) -> Tensor:
    """`[rows, T, dim]` to `[rows, T, 1]`."""
    return nearest_codewords(x.flatten(0, 1), codebook).view(*x.shape[:2], 1)

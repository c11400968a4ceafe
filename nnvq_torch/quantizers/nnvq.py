"""The codebook-excited neural quantizer of Ma, Nishi and Wei (1997)."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from nnvq_torch._utils.tracing import exporting
from nnvq_torch.data.sequences import Sequences
from nnvq_torch.errors import check_int
from nnvq_torch.kernels.beam import Extensions, State, beam_search, cheapest, follow
from nnvq_torch.kernels.forms import block_elements, small_steps
from nnvq_torch.kernels.nearest import nearest_codewords
from nnvq_torch.layers.codebook import ResidualCodebook
from nnvq_torch.layers.frames import Decoded, mean_error
from nnvq_torch.layers.normalizer import Normalizer
from nnvq_torch.layers.recurrent import ElmanNetwork
from nnvq_torch.quantizers.base import COMMITMENT, MAX_HIDDEN, RATE_PENALTY, Quantizer
from nnvq_torch.search.settings import Search
from nnvq_torch.training.context import FitContext
from nnvq_torch.training.decoder import DecoderFit, Plan
from nnvq_torch.training.loop import Outcome, Phase
from nnvq_torch.training.online import OnlineUpdater
from nnvq_torch.training.sampling import Batch
from nnvq_torch.training.scoring import score
from nnvq_torch.training.settings import FitSettings

_GREEDY = Search(beam=1, lookahead=0, stages=1)
_LEARNING_RATE = 2e-2
_ENCODER_SHARE = 0.2  # of the training steps
_TANH_WORK = 8  # in multiply-adds


class NNVQ(Quantizer):
    """An encoder network, a Gaussian excitation codebook and a decoder network.

    By default the code is the one whose decoded output is nearest (the paper's eq. 4).

    Args:
        dim: The length of a vector.
        codebook_size: The number of codewords.
        hidden: The size of each network. None is twice `dim`, within 16 to 256, and at least `dim`.
        recurrent: False gives feed-forward networks.
        learn_codebook: False leaves the codebook as it was drawn.
        use_encoder: Whether the code is instead the codeword nearest to the encoder's output
            (eq. 3). It can also be set after training.
        beam: The paths that `encode` and `forward` keep by default. At 1, nothing looks ahead.
        lookahead: How many later frames a code may depend on, at a wider beam.
        commitment: See `Quantizer`.
        rate_penalty: See `Quantizer`.

    Example:
        >>> from nnvq_torch import gauss_markov
        >>> x = gauss_markov(1000)
        >>> NNVQ(4, 16).fit(x, steps=5, batch_size=8).encode(x).shape
        torch.Size([1000, 1])
    """

    decoding_arguments = ()
    units: Normalizer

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
        weights = {"commitment": commitment, "rate_penalty": rate_penalty}
        super().__init__(dim, codebook_size, stages=1, beam=beam, **weights)
        hidden = max(16, min(2 * self.dim, 256), self.dim) if hidden is None else hidden
        self.hidden = check_int("hidden", hidden, 1, MAX_HIDDEN)
        self.lookahead = check_int("lookahead", lookahead, 0)
        self.recurrent, self.learn_codebook = bool(recurrent), bool(learn_codebook)
        self.use_encoder = bool(use_encoder)
        self.state_size = self.hidden if recurrent else 0
        self.units = Normalizer(self.dim)
        self.codewords = ResidualCodebook(1, self.codebook_size, self.dim, learnable=learn_codebook)
        self.encoder = ElmanNetwork(self.dim, self.hidden, self.recurrent)
        self.decoder = ElmanNetwork(self.dim, self.hidden, self.recurrent)
        OnlineUpdater(self.units, self.codewords, k_means=False).attach(self)
        self._finish_building()

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        self.encoder.reset_parameters(generator)
        self.decoder.reset_parameters(generator)
        super().reset_parameters(generator)

    @property
    def description(self) -> str:
        return super().description + (", encoder network" if self.use_encoder else "")

    def variants(self) -> dict[str, Quantizer]:
        other = copy.deepcopy(self)
        other.use_encoder = not self.use_encoder
        return {"encoder" if other.use_encoder else "search": other}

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

    def _decode(self, codes: Tensor, mask: Tensor | None, state: Tensor) -> Decoded:
        output, state = self.decoder(self.codewords(codes)[..., 0, :], mask, state)
        return Decoded(output, state)

    def _decoder_states(self, codes: Tensor) -> tuple[Tensor, Tensor]:
        if not self.recurrent:
            return super()._decoder_states(codes)
        decoder, words = self.decoder, self.codewords(codes)[..., 0, :]
        states = decoder.states(words, words.new_zeros((len(words), self.hidden)))
        undriven = decoder.advance(decoder.input.bias, states, decoder.contraction())
        return states, self.units.denormalize(decoder.output(undriven))

    def _loss(self, z: Tensor, mask: Tensor | None, codes: Tensor, decoded: Decoded) -> Tensor:
        """Both networks' losses, so that a host trains both."""
        state = z.new_zeros((len(z), self.state_size))
        if self.use_encoder:
            codes, _ = self._search_decoder(z, mask, state, _GREEDY)
        return super()._loss(z, mask, codes, decoded) + self._encoder_loss(z, mask, codes, state)[0]

    def _fit(self, data: Sequences, settings: FitSettings, context: FitContext) -> None:
        """The decoder and codebook first; then the encoder, with those two fixed."""
        path_work = self.codebook_size * self.hidden * (self.dim + _TANH_WORK)
        plan = Plan.of(self, data, settings, path_work, _LEARNING_RATE, context)
        encoder_steps, work = int(plan.steps * _ENCODER_SHARE), plan.frames * plan.beam * path_work
        with self._choosing(by_encoder=False), small_steps(self.template, work):
            fit = DecoderFit.start(self, data, plan, context)
            phases = [fit.decoder_phase(plan.steps - encoder_steps, [*self.decoder.parameters()])]
            if encoder_steps:
                phases.append(self._encoder_phase(encoder_steps, fit.held_out))
            fit.run(*phases)

    def _encoder_phase(self, steps: int, held_out: Sequences) -> Phase:
        def validate() -> float:
            with self._choosing(by_encoder=True):
                return score(self, held_out).snr_db

        return Phase(
            steps,
            network=list(self.encoder.parameters()),
            codebook=[],
            objective=self._encoder_objective,
            state_size=2 * self.state_size,
            validate=validate,
            score_name="encoder_validation_snr_db",
            prepare=self._align_codebook,
        )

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
        start = words.new_zeros(len(words), self.state_size)
        outputs = self.decoder(words[:, None], None, start)[0][:, 0]
        inputs, outputs = ((values - values.mean(0)).cpu().double() for values in (words, outputs))
        slope = torch.linalg.pinv(inputs) @ outputs  # the decoder, as a linear map
        axes, sizes, _ = torch.linalg.svd(slope)
        if self.learn_codebook and sizes[0] > 0:
            sizes = sizes.clamp(min=0.05 * sizes[0]) / (inputs @ slope).square().mean().sqrt()
            words.copy_(words @ (axes * sizes).to(words))
            self.decoder.input.weight.copy_(self.decoder.input.weight @ (axes / sizes).to(words))


def _nearest_codes(x: Tensor, codebook: Tensor) -> Tensor:
    """`[rows, T, dim]` to `[rows, T, 1]`."""
    return nearest_codewords(x.flatten(0, 1), codebook).view(*x.shape[:2], 1)

"""The CELP coder of Ma, Nishi and Wei's Table 3, in which only the excitation is quantized."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from nnvq_torch.errors import InputError, check_float, check_int
from nnvq_torch.speech import lpc, spectra
from nnvq_torch.speech.base import SEGMENT_FRAMES, SEGMENTS_AT_ONCE, Part, Speech, SpeechModel
from nnvq_torch.speech.celp import Celp, Side
from nnvq_torch.speech.envelope import FRAME
from nnvq_torch.speech.excitation import CUES
from nnvq_torch.speech.level import amplitude, normalize
from nnvq_torch.speech.paper_excitation import PlainExcitation, RecurrentExcitation
from nnvq_torch.speech.pitch import PitchPredictor, estimate_lags
from nnvq_torch.speech.training import Examples, softened_error, train_loop
from nnvq_torch.training.context import FitContext

ORDER, SUBFRAME, VECTOR = 12, 40, 20
EXCITATIONS = ("gaussian", "trained", "nnvq")
_WINDOW, _FFT_SIZE = 320, 512
# With steeper filters, free gains find excitations that fit one vector and ring into the next.
_NOISE = 1e-4


class PaperCelp(SpeechModel):
    """12th-order LPC on 160 samples, three pitch taps on 40, and excitation vectors of 20.

    `excitation` is a "gaussian" codebook, a "trained" one, or a recurrent "nnvq". The filters, taps
    and gains stay exact, so this model measures excitations and cannot write a file.
    """

    _usual_steps, _usual_copies = 3000, 2

    def __init__(
        self, codebook_size: int, *, excitation: str = "nnvq", weighting: float = 0.9
    ) -> None:
        super().__init__()
        self.codebook_size = check_int("codebook_size", codebook_size, 1, 1 << 12)
        self.weighting = check_float("weighting", weighting, 0, 1)
        if excitation not in EXCITATIONS:
            raise InputError(
                f"excitation must be one of {', '.join(EXCITATIONS)}, got {excitation!r}"
            )
        self.excitation = excitation
        codebook = (
            RecurrentExcitation(VECTOR, codebook_size)
            if excitation == "nnvq"
            else PlainExcitation(VECTOR, codebook_size, trained=excitation == "trained")
        )
        self.celp = Celp(ORDER, PitchPredictor(SUBFRAME, None), codebook)
        self._finish_building()

    @property
    def description(self) -> str:
        return f"CELP, {self.excitation} excitation"

    def variants(self) -> dict[str, SpeechModel]:
        gaussian = PaperCelp(self.codebook_size, excitation="gaussian", weighting=self.weighting)
        gaussian.reset_parameters(torch.Generator().manual_seed(0))
        return {"baseline": gaussian.to(self.template)}

    @torch.no_grad()
    def forward(self, recordings: Sequence[Tensor]) -> list[Tensor]:
        """Each recording, `[samples]`, as the decoder gives it back."""
        size = SEGMENT_FRAMES * FRAME
        rows = [pad(x.to(self.template), (0, -len(x) % size)).view(-1, size) for x in recordings]
        outputs = []
        for batch in torch.cat(rows).split(SEGMENTS_AT_ONCE):
            level, x = normalize(batch)
            filters, residual, estimates, side = self._prepare(x)
            excitation = self.celp.search(residual, estimates, side, 1).excitation.transpose(0, 1)
            outputs.append(lpc.synthesise(filters, excitation) * amplitude(level)[:, :1])
        parts = torch.cat(outputs).split([len(part) for part in rows])
        return [part.flatten()[: len(x)] for part, x in zip(parts, recordings, strict=True)]

    def _prepare(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Side]:
        powers = spectra.power(spectra.stft(x, _WINDOW, FRAME, _FFT_SIZE))
        filters, _ = lpc.levinson(torch.fft.irfft(powers.double())[..., : ORDER + 1], _NOISE)
        filters = filters.to(x).repeat_interleave(FRAME // SUBFRAME, 1)
        residual, weighting = lpc.residual(filters, x), lpc.widen(filters, self.weighting)
        estimates = estimate_lags(lpc.synthesise(weighting, residual), SUBFRAME, 1)
        nothing = x.new_zeros((*estimates.shape, CUES))
        side = Side(weighting, nothing[..., 0], nothing, torch.ones_like(estimates))
        return filters, residual, estimates, side

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        self.celp.reset_parameters(generator)

    def _parts(self) -> Sequence[Part]:
        return [] if self.excitation == "gaussian" else [Part("excitation", 1, self._train)]

    def _train(self, speech: Speech, steps: int, context: FitContext) -> None:
        def fields(x: Tensor) -> list[Tensor]:
            _, residual, estimates, side = self._prepare(x)
            return [residual, estimates, *side]

        train_loop(
            self,
            self.celp,
            Examples.of(speech, fields, self.template),
            1,
            softened_error,
            steps,
            context,
        )

"""The memoryless quantizer: a full search of residual codebooks."""

from torch import Tensor

from nnvq_torch._utils.devices import cpu_seconds
from nnvq_torch.clustering.lloyd import SETTLING_PASSES
from nnvq_torch.data.sequences import Sequences, design_size
from nnvq_torch.errors import check_float
from nnvq_torch.kernels.forms import small_steps
from nnvq_torch.layers.codebook import ResidualCodebook
from nnvq_torch.layers.frames import Decoded
from nnvq_torch.layers.normalizer import Normalizer
from nnvq_torch.quantizers.base import COMMITMENT, RATE_PENALTY, Quantizer
from nnvq_torch.search.settings import Search
from nnvq_torch.search.stages import search_stages
from nnvq_torch.training.codebook import fit_codebook
from nnvq_torch.training.context import FitContext
from nnvq_torch.training.online import OnlineUpdater
from nnvq_torch.training.settings import FitSettings


class CodebookVQ(Quantizer):
    """Codes each vector alone, as the sum of one codeword from each of `stages` codebooks.

    `fit` is LBG. Each stage ends with one Lloyd step on a sample, or with up to `steps` on a larger
    one. `temperature=1` anneals.

    Args:
        dim: The length of a vector.
        codebook_size: The codewords in each stage.
        stages: The codes of a vector.
        beam: The partial sums that the search keeps between stages. Nothing looks ahead.
        stage_dropout: The share of training calls that use only some of the stages.
        commitment: See `Quantizer`.
        rate_penalty: See `Quantizer`.

    Example:
        >>> x = torch.randn(2000, 1, 8)  # unordered vectors are sequences of one frame
        >>> quantizer = CodebookVQ(8, 64, stages=2).fit(x)
        >>> codes = quantizer.encode(x)
        >>> codes.shape, quantizer.decode(codes).shape
        (torch.Size([2000, 1, 2]), torch.Size([2000, 1, 8]))
    """

    fit_options = ("steps", "temperature")
    units: Normalizer
    updater: OnlineUpdater

    def __init__(
        self,
        dim: int,
        codebook_size: int,
        *,
        stages: int = 1,
        beam: int = 8,
        stage_dropout: float = 0.0,
        commitment: float = COMMITMENT,
        rate_penalty: float = RATE_PENALTY,
    ) -> None:
        weights = {"commitment": commitment, "rate_penalty": rate_penalty}
        super().__init__(dim, codebook_size, stages=stages, beam=beam, **weights)
        self.stage_dropout = check_float("stage_dropout", stage_dropout, 0, 1)
        self.units = Normalizer(self.dim)
        self.codewords = ResidualCodebook(self.stages, self.codebook_size, self.dim)
        OnlineUpdater(self.units, self.codewords).attach(self)
        self._initialize_unless_meta()

    @property
    def codebooks(self) -> Tensor:
        """A copy of the codewords, `[stages, codebook_size, dim]`, in the units of the input."""
        words = self.codewords.weight.detach() * self.units.spread
        words[0] += self.units.mean
        return words

    def gpu_saving_to_encode(self, vectors: int) -> float:
        searches = 1 + self.beam * (self.stages - 1)
        return cpu_seconds(vectors * searches * self.codebook_size * self.dim)

    def gpu_saving_to_fit(self, data: Sequences, settings: FitSettings) -> float:
        vectors = min(data.total, design_size(self.codebook_size, self.dim))
        passes = SETTLING_PASSES + (settings.steps or 1)
        return cpu_seconds(passes * vectors * self.stages * self.codebook_size * self.dim)

    def _fit(self, data: Sequences, settings: FitSettings, context: FitContext) -> None:
        with small_steps(self.template):
            fit_codebook(self.units, self.codewords, self.beam, data, settings, context)
        self.updater.set_calls(self)
        context.ranks.copy_from(0, self.state_dict().values())

    def _search(
        self, z: Tensor, mask: Tensor | None, state: Tensor, search: Search
    ) -> tuple[Tensor, Tensor]:
        codebooks = self.codewords.weight.detach()[: search.stages]
        codes = search_stages(z.flatten(0, 1), codebooks, search.beam)[:, 0]
        return codes.unflatten(0, z.shape[:2]), state

    def _decode(self, codes: Tensor, mask: Tensor | None, state: Tensor) -> Decoded:
        return Decoded(self.codewords.total(codes), state)

"""The memoryless quantizer: a full search of residual codebooks."""

from typing import Any, Self

import torch
from torch import Tensor

from nnvq_torch._utils.devices import cpu_seconds
from nnvq_torch.clustering.lloyd import SETTLING_PASSES
from nnvq_torch.data.sequences import Sequences, design_size
from nnvq_torch.errors import InputError, check_float
from nnvq_torch.kernels.forms import small_steps
from nnvq_torch.layers.codebook import ResidualCodebook
from nnvq_torch.layers.frames import Decoded
from nnvq_torch.layers.normalizer import Normalizer, power_of_two_scale
from nnvq_torch.quantizers.base import COMMITMENT, RATE_PENALTY, Quantizer
from nnvq_torch.quantizers.composite import split
from nnvq_torch.quantizers.inputs import as_codebooks
from nnvq_torch.search.settings import Search
from nnvq_torch.search.stages import search_stages
from nnvq_torch.training.codebook import fit_codebook, refit_codebook
from nnvq_torch.training.context import FitContext
from nnvq_torch.training.online import IMPORTED, OnlineUpdater
from nnvq_torch.training.settings import FitSettings


class CodebookVQ(Quantizer):
    """Codes each vector alone, as the sum of one codeword from each of `stages` codebooks.

    `fit` is LBG. Each stage ends with one Lloyd step on a sample, or with up to `steps` on a larger
    one. `temperature=1` anneals. A warm start takes `steps` Lloyd steps on all stages together.

    Args:
        dim: The length of a vector.
        codebook_size: The codewords in each stage.
        stages: The codes of a vector.
        beam: The partial sums that the search keeps between stages. Nothing looks ahead.
        stage_dropout: The share of training calls that use only some of the stages.
        groups: How many equal slices of the vector are coded side by side, each by a quantizer of
            its own. Code `stage * groups + group` of a frame is that pair's.
        codebook_dim: The length of a codeword, if a vector or slice is to be projected to fewer
            dimensions and back.
        commitment: See `Quantizer`.
        rate_penalty: See `Quantizer`.

    Example:
        >>> x = torch.randn(2000, 1, 8)  # unordered vectors are sequences of one frame
        >>> quantizer = CodebookVQ(8, 64, stages=2).fit(x)
        >>> codes = quantizer.encode(x)
        >>> codes.shape, quantizer.decode(codes).shape
        (torch.Size([2000, 1, 2]), torch.Size([2000, 1, 8]))
    """

    decoding_arguments = ()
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
        groups: int = 1,
        codebook_dim: int | None = None,
        commitment: float = COMMITMENT,
        rate_penalty: float = RATE_PENALTY,
    ) -> None:
        weights = {"commitment": commitment, "rate_penalty": rate_penalty}
        super().__init__(dim, codebook_size, stages=stages, beam=beam, **weights)
        self.stage_dropout = check_float("stage_dropout", stage_dropout, 0, 1)
        if split(self, CodebookVQ, groups, codebook_dim):
            return
        self.units = Normalizer(self.dim)
        self.codewords = ResidualCodebook(self.stages, self.codebook_size, self.dim)
        OnlineUpdater(self.units, self.codewords).attach(self)
        self._finish_building()

    @classmethod
    def from_codebooks(cls, codebooks: Any, **options: Any) -> Self:
        """A trained quantizer whose codes are the row numbers of given codebooks.

        Args:
            codebooks: `[size, dim]` or `[stages, size, dim]`, as a tensor, an array or a list.
            **options: The constructor's, such as `beam`.

        Returns:
            The quantizer, on the codebooks' device and in eval mode. Training goes on from there.

        Example:
            >>> quantizer = CodebookVQ.from_codebooks(torch.tensor([[0.0, 0.0], [3.0, 4.0]]))
            >>> quantizer.encode(torch.tensor([[2.0, 5.0]]))
            tensor([[1]])
        """
        words = as_codebooks("codebooks", codebooks, staged=True)
        stages, size, dim = words.shape
        if options.get("groups", 1) != 1 or options.get("codebook_dim") is not None:
            raise InputError(
                "given codebooks code whole vectors: leave out groups and codebook_dim"
            )
        with torch.random.fork_rng(devices=[]):
            model = cls(dim, size, stages=stages, **options).to(words)
        # With no offset and a power of two as the scale, the codewords come back bit for bit.
        model.units.spread.fill_(power_of_two_scale(words[0]))
        model.codewords.start_from(words / model.units.spread)
        model.updater.set_calls(model, IMPORTED)
        return model.eval()

    @property
    def codebooks(self) -> Tensor:
        """A copy of the codewords, `[stages, codebook_size, dim]`, in the units of the input."""
        if self.inner is not None:
            raise InputError("with groups or codebook_dim, see the codebooks of inner.quantizers")
        words, framing = self.codewords.in_input_units(self.units), self.framing
        if framing.scales is not None:  # the offsets belong in the first stage alone
            words = framing.to_file_units(words)
            words[1:] -= framing.to_file_units(words.new_zeros(self.dim))
        return words

    def gpu_saving_to_encode(self, vectors: int) -> float:
        searches = 1 + self.beam * (self.stages - 1)
        return cpu_seconds(vectors * searches * self.codebook_size * self.dim)

    def gpu_saving_to_fit(self, data: Sequences, settings: FitSettings) -> float:
        vectors = min(data.total, design_size(self.codebook_size, self.dim))
        passes = SETTLING_PASSES + (settings.steps or 1)
        return cpu_seconds(passes * vectors * self.stages * self.codebook_size * self.dim)

    def _fit(self, data: Sequences, settings: FitSettings, context: FitContext) -> None:
        if context.warm_start and self.batches_seen == IMPORTED:
            self.updater.measure_input(data.design_vectors(1, context.seed, self.template))
        self.updater.set_calls(self)
        fit = refit_codebook if context.warm_start else fit_codebook
        with small_steps(self.template):
            fit(self.units, self.codewords, self.beam, data, settings, context)
        context.ranks.copy_from(0, self.state_dict().values())

    def _search(
        self, z: Tensor, mask: Tensor | None, state: Tensor, search: Search
    ) -> tuple[Tensor, Tensor]:
        codebooks = self.codewords.weight.detach()[: search.stages]
        codes = search_stages(z.flatten(0, 1), codebooks, search.beam)[:, 0]
        return codes.unflatten(0, z.shape[:2]), state

    def _decode(self, codes: Tensor, mask: Tensor | None, state: Tensor) -> Decoded:
        return Decoded(self.codewords.total(codes), state)

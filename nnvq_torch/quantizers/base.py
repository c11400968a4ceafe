"""The contract that every quantizer keeps."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from nnvq_torch._utils.arguments import constructor_arguments
from nnvq_torch._utils.precision import keeping_float32
from nnvq_torch._utils.tracing import compiling
from nnvq_torch.data.framing import Framing
from nnvq_torch.data.sequences import Sequences
from nnvq_torch.errors import InputError, check_float, check_int
from nnvq_torch.kernels.nearest import MAX_CODEBOOK_SIZE
from nnvq_torch.layers.frames import Decoded, decode_in_blocks, mean_error, with_stages
from nnvq_torch.layers.normalizer import Normalizer
from nnvq_torch.metrics import CodeUsage, code_counts, mean_bits
from nnvq_torch.quantizers import calls
from nnvq_torch.quantizers.calls import Quantized
from nnvq_torch.quantizers.inputs import check_codes
from nnvq_torch.search.settings import MAX_BEAM, Search
from nnvq_torch.training.context import Callbacks, Checkpoints, FitContext, fitting
from nnvq_torch.training.online import OnlineUpdater
from nnvq_torch.training.settings import FitSettings

if TYPE_CHECKING:
    from nnvq_torch.entropy.huffman import HuffmanCode

MAX_DIM = MAX_HIDDEN = 1 << 13
MAX_STAGES = 256
COMMITMENT, RATE_PENALTY = 0.01, 0.02


class Quantizer(nn.Module, ABC):
    """Maps sequences `[..., T, dim]` to integer codes `[..., T, stages]` and back.

    Unordered vectors are `[N, 1, dim]`. The code -1 means absent, and a frame whose first code is
    absent decodes to zeros. A subclass writes `_fit`, `_search` and `_decode`, and keeps each
    argument of its constructor as an attribute of the same name.

    Args:
        dim: The length of a vector.
        codebook_size: The codewords in each stage.
        stages: The codes of a frame.
        beam: The paths that a search keeps by default.
        commitment: The weight of the loss that moves the input toward its quantized value.
        rate_penalty: The weight of the loss that moves it toward what could be predicted of it.
            That keeps a host's latents bounded without, as a strong commitment does, starving
            their weaker dimensions.
    """

    state_size = 0  # of one stream
    lookahead = 0
    stage_dropout = 0.0
    sync_ranks = True  # False if, in a distributed job, only some ranks make training calls
    fit_options: tuple[str, ...] | None = None  # the settings that `fit` takes; None is all
    framing = Framing()  # how the commands turn files into this model's vectors

    # The parts that a model may own.
    units: Normalizer | None  # `_search` and `_decode` work in its units
    code_lengths: Tensor | None  # [codebook_size], if codes differ in their number of bits
    updater: OnlineUpdater | None = None  # adapts the model inside a host
    batches_seen: Tensor  # the updater's count
    _output_like: Tensor

    def __init__(
        self,
        dim: int,
        codebook_size: int,
        *,
        stages: int = 1,
        beam: int = 1,
        commitment: float = COMMITMENT,
        rate_penalty: float = RATE_PENALTY,
    ) -> None:
        super().__init__()
        self.dim = check_int("dim", dim, 1, MAX_DIM)
        self.codebook_size = check_int("codebook_size", codebook_size, 1, MAX_CODEBOOK_SIZE)
        self.stages = check_int("stages", stages, 1, MAX_STAGES)
        self.beam = check_int("beam", beam, 1, MAX_BEAM)
        self.commitment = check_float("commitment", commitment)
        self.rate_penalty = check_float("rate_penalty", rate_penalty)
        self._was_frozen = False
        self.register_module("units", None)
        self.register_buffer("code_lengths", None)
        self.register_buffer("_output_like", torch.empty(0, device="cpu"), persistent=False)

    def fit(
        self,
        data: Any,
        seed: int = 0,
        callback: Callbacks = None,
        *,
        steps: int | None = None,
        temperature: float | None = None,
        batch_size: int | None = None,
        window: int | None = None,
        learning_rate: float | None = None,
        beam: int | None = None,
        stage_dropout: float | None = None,
        augment: float | None = None,
        checkpoints: Checkpoints | None = None,
        distributed: bool = False,
    ) -> Self:
        """Train afresh. A setting left as None is chosen by the model, from the data.

        Args:
            data: A tensor or array `[..., T, dim]`, or a list of `[T_i, dim]`.
            seed: Decides every random choice.
            callback: `callback(step, metrics)`, or a list of them.
            steps: Gradient steps; Lloyd steps for `CodebookVQ`; refining steps for a tree.
            temperature: The starting variance of the annealing noise. Not for trees.
            batch_size: Streams in a batch. This and the next five are for the neural models.
            window: Frames of each stream in a batch.
            learning_rate: The peak rate.
            beam: The beam of the search during training.
            stage_dropout: The share of steps that use fewer stages.
            augment: The strength of the random offsets and gains; 0 turns them off.
            checkpoints: Where to keep snapshots, and to resume from.
            distributed: Whether all ranks make this call, and share each batch.

        Returns:
            This model, in eval mode.
        """
        if self.frozen:
            raise InputError("this quantizer is frozen: call freeze(False) before fit")
        settings = FitSettings(
            steps, temperature, batch_size, window, learning_rate, beam, stage_dropout, augment
        ).check_options(self.fit_options)
        data = Sequences.of(data, self.dim, ordered=self.state_size > 0)
        with fitting(self.template.device, seed, callback, checkpoints, distributed) as context:
            self.eval()._fit(data, settings, context)
        return self

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Quantized:
        """Quantize, inside a host model. In training mode, unless frozen, also adapt to the input.

        There, input that is not finite gives a loss that is not finite and changes nothing, as
        `GradScaler` expects. In eval mode it is refused.

        Args:
            x: `[..., T, dim]`.
            mask: `[..., T]`, true where a frame is present.

        Returns:
            `(quantized, codes, loss)`.
        """
        if compiling():
            # Adapting follows a schedule in Python, so the host compiles around this call.
            return torch.compiler.disable(calls.forward)(self, x, mask)
        return calls.forward(self, x, mask)

    @torch.no_grad()
    def encode(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        beam: int | None = None,
        *,
        stages: int | None = None,
        lookahead: int | None = None,
    ) -> Tensor:
        """Find the codes of whole sequences. None means the model's default.

        Args:
            x: `[..., T, dim]`.
            mask: `[..., T]`, true where a frame is present.
            beam: How many paths the search keeps.
            stages: How many stages to use; the others get absent codes.
            lookahead: How many later frames a code may depend on.

        Returns:
            int64 `[..., T, stages]`.
        """
        return calls.encode(self, x, mask, None, self.search_settings(beam, lookahead, stages))[0]

    def decode(self, codes: Tensor) -> Tensor:
        """Turn whole sequences of codes into vectors.

        Args:
            codes: `[..., T, stages]`; the last stages may be cut off.

        Returns:
            `[..., T, dim]`.
        """
        return self.decode_chunk(codes)[0]

    @torch.no_grad()
    def encode_chunk(
        self,
        x: Tensor,
        state: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        beam: int = 1,
        stages: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Encode the next frames of a stream, with no look-ahead.

        Args:
            x: `[..., T, dim]`.
            state: `[..., state_size]`, from the last call. None starts a stream.
            mask: `[..., T]`, true where a frame is present.
            beam: Widens the search over each frame's stages.
            stages: How many stages to use.

        Returns:
            The codes, `[..., T, stages]`, and the next state.
        """
        return calls.encode(self, x, mask, state, self.search_settings(beam, 0, stages))

    def decode_chunk(self, codes: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Decode the next frames of a stream.

        Args:
            codes: `[..., T, stages]`.
            state: `[..., state_size]`, from the last call. None starts a stream.

        Returns:
            The vectors, `[..., T, dim]`, and the next state.
        """
        return calls.decode(self, codes, state)

    def reset_state(self, state: Tensor, rows: Any) -> Tensor:
        """Start some streams of a batch afresh.

        Args:
            state: `[..., state_size]`.
            rows: Indices of the streams, or a boolean mask.

        Returns:
            A changed copy of `state`.
        """
        state = state.clone()
        state[rows] = 0
        return state

    def search_settings(
        self, beam: int | None = None, lookahead: int | None = None, stages: int | None = None
    ) -> Search:
        """Check the arguments of `encode`, and fill in the model's defaults.

        Args:
            beam: See `encode`.
            lookahead: See `encode`.
            stages: See `encode`.

        Returns:
            The search that `encode` makes. Its look-ahead is zero where none is used.
        """
        beam = check_int("beam", self.beam if beam is None else beam, 1, MAX_BEAM)
        lookahead = check_int("lookahead", self.lookahead if lookahead is None else lookahead, 0)
        stages = check_int("stages", self.stages if stages is None else stages, 1, self.stages)
        return Search(beam, lookahead if beam > 1 and self.state_size else 0, stages)

    def bits_per_vector(self, codes: Tensor) -> float:
        """The mean rate of some codes.

        Args:
            codes: `[..., T, stages]`.

        Returns:
            Bits for each frame that is present.
        """
        codes, _ = check_codes(codes, self.codebook_size, self.stages, self.template)
        return mean_bits(code_counts(codes, self.codebook_size), self.code_lengths)

    def huffman_code(self) -> "HuffmanCode | None":
        """The code that turns a tree's codes into bits, `code_lengths` of them each.

        Returns:
            None for a model whose codes all take the same number of bits.
        """
        from nnvq_torch.entropy.huffman import HuffmanCode

        self.check_trained()
        return None if self.code_lengths is None else HuffmanCode(self.code_lengths.cpu().numpy())

    def usage(self) -> CodeUsage:
        """How evenly the codewords were chosen in recent training.

        Returns:
            The share in use and the perplexity, each `[stages]`.
        """
        if self.updater is None:
            raise InputError(f"{type(self).__name__} keeps no record of its codes: use code_usage")
        return self.updater.codebook.usage()

    def freeze(self, frozen: bool = True) -> Self:
        """Stop, or restart, all learning in this module. Gradients still reach the input.

        Args:
            frozen: False restarts it.

        Returns:
            This model.
        """
        return self.requires_grad_(not frozen)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self._was_frozen = not requires_grad  # a model with no parameters must remember it too
        return super().requires_grad_(requires_grad)

    @property
    def frozen(self) -> bool:
        """Whether learning is off, after `freeze` or `requires_grad_(False)`."""
        if any(parameter.requires_grad for parameter in self.parameters()):
            return False
        return self._was_frozen or next(self.parameters(), None) is not None

    @property
    def template(self) -> Tensor:
        """Some tensor of the device and dtype in which the model computes."""
        if self.units is not None:
            return self.units.mean
        for tensor in itertools.chain(self.buffers(), self.parameters()):
            if tensor.is_floating_point() and tensor.numel():
                return tensor.detach()
        return self._output_like.to(torch.promote_types(self._output_like.dtype, torch.float32))

    @property
    def output_dtype(self) -> torch.dtype:
        """What the model was last converted to. Its weights stay in float32 at least."""
        return self._output_like.dtype

    def check_trained(self) -> None:
        """Refuse a model that cannot code yet."""
        if not self.codebook_size:
            raise InputError(f"this {type(self).__name__} has no tree yet: call fit first")

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        """Forget all training, and draw the weights again.

        Args:
            generator: A CPU generator; None is torch's global one.
        """
        if self.updater is not None:
            self.updater.reset(self, generator)

    def arguments(self) -> dict[str, Any]:
        """What a model file needs to build this model again.

        Returns:
            The constructor's arguments, by name.
        """
        return constructor_arguments(self)

    def gpu_saving_to_encode(self, vectors: int) -> float:
        """For `device=auto`.

        Args:
            vectors: How many there are to encode.

        Returns:
            About how many seconds a running GPU would save.
        """
        return 0.0

    def gpu_saving_to_fit(self, data: Sequences, settings: FitSettings) -> float:
        """For `device=auto`.

        Args:
            data: The training data.
            settings: Those of `fit`.

        Returns:
            About how many seconds a running GPU would save.
        """
        return 0.0

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.arguments().items())

    @abstractmethod
    def _fit(self, data: Sequences, settings: FitSettings, context: FitContext) -> None:
        """Set every weight from checked data. Gradients are off."""

    @abstractmethod
    def _search(
        self, z: Tensor, mask: Tensor | None, state: Tensor, search: Search
    ) -> tuple[Tensor, Tensor]:
        """Codes `[rows, T, search.stages]` for normalized `[rows, T, dim]`, and the next state.

        Here and in `_decode`, padding only follows a row's frames, and there is at least one frame.
        """

    @abstractmethod
    def _decode(self, codes: Tensor, mask: Tensor | None, state: Tensor) -> Decoded:
        """Decode `[rows, T, stages]`; gradients reach the weights."""

    def _loss(self, z: Tensor, mask: Tensor | None, codes: Tensor, decoded: Decoded) -> Tensor:
        """The loss that trains this model's own parameters inside a host."""
        has_parameters = next(self.parameters(), None) is not None
        return mean_error(decoded.output, z, mask) if has_parameters else z.new_zeros(())

    def _prediction(self, x: Tensor) -> Tensor:
        """What could be predicted of `[rows, T, dim]` frames without coding them."""
        return torch.zeros_like(x) if self.units is None else self.units.mean.clone().expand_as(x)

    def _initialize_unless_meta(self) -> None:
        """A constructor's last step. `load` builds on the meta device, where drawing is slow."""
        if not self.template.is_meta:
            self.reset_parameters()

    def _quantize(
        self, z: Tensor, mask: Tensor | None, state: Tensor, search: Search
    ) -> tuple[Tensor, Decoded]:
        """Search without gradients, then decode with them."""
        with torch.no_grad():
            codes = with_stages(self._search(z, mask, state, search)[0], self.stages)
        return codes, decode_in_blocks(self._decode, codes, mask, state, self.dim)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return super()._apply(keeping_float32(fn), recurse)

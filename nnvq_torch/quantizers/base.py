"""The contract that every quantizer keeps."""

import copy
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from nnvq_torch._utils.arguments import constructor_arguments
from nnvq_torch._utils.opaque import Handle
from nnvq_torch._utils.precision import keeping_float32, upcast_stored
from nnvq_torch.data.framing import Framing
from nnvq_torch.data.sequences import Sequences
from nnvq_torch.errors import InputError, check_float, check_int
from nnvq_torch.kernels.nearest import MAX_CODEBOOK_SIZE
from nnvq_torch.layers.frames import Decoded, decode_in_blocks, mean_error, with_stages
from nnvq_torch.layers.normalizer import Normalizer
from nnvq_torch.metrics import CodeUsage, code_counts, mean_bits
from nnvq_torch.quantizers import dispatch
from nnvq_torch.quantizers.calls import DecoderStates, Quantized
from nnvq_torch.quantizers.composite import Composite
from nnvq_torch.quantizers.inputs import check_codes
from nnvq_torch.search.settings import MAX_BEAM, Search
from nnvq_torch.training.context import (
    Callbacks,
    Checkpoints,
    FitContext,
    check_not_frozen,
    fitting,
)
from nnvq_torch.training.online import OnlineUpdater
from nnvq_torch.training.settings import FitSettings

if TYPE_CHECKING:
    from nnvq_torch.entropy.huffman import HuffmanCode

MAX_DIM = MAX_HIDDEN = 1 << 13
MAX_STAGES = 256
COMMITMENT, RATE_PENALTY = 0.01, 0.02
# What may be set on a trained model. A composite passes these on to its narrower quantizers.
SETTINGS = "beam lookahead stage_dropout commitment rate_penalty sync_ranks use_encoder".split()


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
        rate_penalty: The weight of the loss that moves it toward its mean, or toward part of what
            could be predicted of it. That keeps a host's latents bounded without, as a strong
            commitment does, starving their weaker dimensions.
    """

    state_size = 0  # of one stream
    lookahead = 0
    stage_dropout = 0.0
    groups = 1
    codebook_dim: int | None = None
    sync_ranks = True  # False if, in a distributed job, only some ranks make training calls
    fit_options: tuple[str, ...] | None = None  # the settings that `fit` takes; None is all
    decoding_arguments: tuple[str, ...] | None = None  # that a fingerprint covers; None is all
    domain = "vectors"  # decides how the commands test it, and code files with it
    writes_files = True
    stores_half = False  # whether a model file keeps in float16 the tensors that it holds exactly
    framing = Framing()  # how the commands turn files into this model's vectors

    # The parts that a model may own.
    units: Normalizer | None  # `_search` and `_decode` work in its units
    code_lengths: Tensor | None  # [codebook_size], if codes differ in their number of bits
    inner: Composite | None  # narrower quantizers, which then do all the work
    updater: OnlineUpdater | None = None  # adapts the model inside a host
    batches_seen: Tensor  # the updater's count
    _output_like: Tensor
    _is_inner = False  # then the outer model rounds the output, and starts the weights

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
        self._was_frozen, self._was_built_on_meta = False, torch.empty(0).is_meta
        self._handle = Handle(self)
        self.units, self.inner = None, None
        self.register_buffer("code_lengths", None)
        self.register_buffer("_output_like", torch.empty(0, device="cpu"), persistent=False)
        self.register_load_state_dict_pre_hook(upcast_stored)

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
        warm_start: bool = False,
        checkpoints: Checkpoints | None = None,
        distributed: bool = False,
    ) -> Self:
        """Train on a data set. A setting left as None is chosen by the model, from the data.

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
            warm_start: Whether to go on from the present weights, if the model has been trained.
            checkpoints: Where to keep snapshots, and to resume from.
            distributed: Whether all ranks make this call, and share each batch.

        Returns:
            This model, in eval mode.
        """
        check_not_frozen(self, self._was_frozen)
        settings = FitSettings(
            steps, temperature, batch_size, window, learning_rate, beam, stage_dropout, augment
        ).check_options(self.fit_options)
        data = Sequences.of(data, self.dim, ordered=self.state_size > 0)
        is_warm, model = bool(warm_start) and self.is_trained, self.eval()
        if not is_warm:
            self.framing = self.framing.without_scales()  # they were those of other data
        elif self.framing.scales is not None:
            data = data.mapped(self.dim, self.framing.to_model_units)
            model = self.without_scales()
        options = checkpoints, distributed, is_warm
        with fitting(self.template.device, seed, callback, *options) as context:
            model._train(data, settings, context)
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
        return dispatch.forward(self, x, mask)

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
        return self._encode(x, mask, None, self.search_settings(beam, lookahead, stages))[0]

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
        return self._encode(x, mask, state, self.search_settings(beam, 0, stages))

    def decode_chunk(self, codes: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Decode the next frames of a stream.

        Args:
            codes: `[..., T, stages]`.
            state: `[..., state_size]`, from the last call. None starts a stream.

        Returns:
            The vectors, `[..., T, dim]`, and the next state.
        """
        return dispatch.decode(self, codes, state)

    def decoder_states(self, codes: Tensor) -> DecoderStates:
        """What the decoder knows after each frame, for a model of the codes to condition on.

        Args:
            codes: `[..., T, stages]`, from the start of each stream.

        Returns:
            `(state, prediction)`. Entry t depends on the codes up to and including frame t.
        """
        return dispatch.decoder_states(self, codes)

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
        codes, _ = check_codes(codes, self.codebook_size, self.codes_per_frame, self.template)
        return mean_bits(code_counts(codes, self.codebook_size), self.code_lengths)

    def huffman_code(self) -> "HuffmanCode | None":
        """The code that turns a tree's codes into bits, `code_lengths` of them each.

        Returns:
            None for a model whose codes all take the same number of bits.
        """
        from nnvq_torch.entropy.huffman import HuffmanCode

        if self.code_lengths is None:
            return None
        self.check_trained()
        return HuffmanCode(self.code_lengths.round().long().cpu().numpy())

    def usage(self) -> CodeUsage:
        """How evenly the codewords were chosen in recent training.

        Returns:
            The share in use and the perplexity, each `[stages]`.
        """
        if self.inner is not None:
            each = zip(*(quantizer.usage() for quantizer in self.inner.quantizers), strict=True)
            return CodeUsage(*(torch.stack(figures, 1).flatten() for figures in each))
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
    def codebook_size(self) -> int:
        """The codewords in each stage; the leaves of a tree."""
        return self._codebook_size if self.code_lengths is None else self.code_lengths.numel()

    @codebook_size.setter
    def codebook_size(self, size: int) -> None:
        self._codebook_size = size

    @property
    def codes_per_frame(self) -> int:
        """The length of the codes' last axis: `stages` for each of the `groups`."""
        return self.stages * self.groups

    @property
    def is_trained(self) -> bool:
        """Whether the model has been fitted, or has made a training call."""
        if self.inner is not None:
            return all(quantizer.is_trained for quantizer in self.inner.quantizers)
        return self.codebook_size > 0 if self.updater is None else self.updater.has_started(self)

    @property
    def template(self) -> Tensor:
        """Some tensor of the device and dtype in which the model computes."""
        if self.units is not None:
            return self.units.mean
        if self.inner is not None:
            return self.inner.quantizers[0].template
        for tensor in itertools.chain(self.buffers(), self.parameters()):
            if tensor.is_floating_point() and tensor.numel() and tensor is not self.code_lengths:
                return tensor.detach()
        return self._output_like.to(torch.promote_types(self._output_like.dtype, torch.float32))

    @property
    def output_dtype(self) -> torch.dtype:
        """What the model was last converted to. Its weights stay in float32 at least."""
        return self.template.dtype if self._is_inner else self._output_like.dtype

    @property
    def input_mean(self) -> Tensor:
        """The mean of the training input, `[dim]`; zeros if the model does not keep it."""
        if self.inner is not None:
            return self.inner.input_mean()
        return self.template.new_zeros(self.dim) if self.units is None else self.units.mean

    @property
    def description(self) -> str:
        """The model's name in a table of results."""
        return type(self).__name__

    def variants(self) -> dict[str, "Quantizer"]:
        """Other ways to use the same weights, which `nnvq evaluate` tests too.

        Returns:
            The models, by name.
        """
        return {}

    def without_scales(self) -> Self:
        """For input from which a table's column offsets and scales were taken out already.

        Returns:
            A view of the same weights.
        """
        view = copy.copy(self)
        view.framing = self.framing.without_scales()
        return view

    def check_trained(self) -> None:
        """Refuse a model that cannot code yet."""
        if not self.is_trained:
            in_a_host = "" if self.updater is None else ", or call it in training mode"
            raise InputError(f"this {type(self).__name__} is untrained: call fit first{in_a_host}")

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        """Forget all training, and draw the weights again.

        Args:
            generator: A CPU generator; None is torch's global one.
        """
        if self.inner is not None:
            self.inner.reset_parameters(generator)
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
        return self.input_mean.clone().expand_as(x)

    def _decoder_states(self, codes: Tensor) -> tuple[Tensor, Tensor]:
        """`decoder_states` of `[rows, T, stages]`. A model with memory must write its own."""
        if self.state_size:
            raise InputError(f"{type(self).__name__} does not give its decoder's states")
        frames = self.template.new_zeros((*codes.shape[:2], self.dim))
        return frames[..., :0], self._prediction(frames).contiguous()

    def _finish_building(self) -> None:
        """A constructor's last step. A default dtype of half precision applies to the output."""
        self._apply(lambda tensor: tensor)
        if not self.template.is_meta:
            self.reset_parameters()

    def _train(self, data: Sequences, settings: FitSettings, context: FitContext) -> None:
        (self._fit if self.inner is None else self.inner.fit)(data, settings, context)

    def _encode(
        self, x: Tensor, mask: Tensor | None, state: Tensor | None, search: Search
    ) -> tuple[Tensor, Tensor]:
        return dispatch.encode(self, x, mask, state, search)

    def _quantize(
        self, z: Tensor, mask: Tensor | None, state: Tensor, search: Search
    ) -> tuple[Tensor, Decoded]:
        """Search without gradients, then decode with them."""
        with torch.no_grad():
            codes = with_stages(self._search(z, mask, state, search)[0], self.stages)
        return codes, decode_in_blocks(self._decode, codes, mask, state, self.dim)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        was_meta = self.template.is_meta
        super()._apply(keeping_float32(fn), recurse)
        if was_meta and not (self.template.is_meta or self._is_inner):  # `to_empty` leaves garbage
            self.reset_parameters()
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in SETTINGS and getattr(self, "inner", None) is not None:
            for quantizer in self.inner.quantizers:  # type: ignore[union-attr]
                setattr(quantizer, name, value)

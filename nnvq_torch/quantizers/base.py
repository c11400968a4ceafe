"""The contract that every quantizer keeps."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from nnvq_torch.data.framing import Framing
from nnvq_torch.data.sequences import Sequences
from nnvq_torch.devices import cpu_seconds
from nnvq_torch.errors import InputError, check_float, check_int
from nnvq_torch.kernels.forms import choose_form
from nnvq_torch.kernels.nearest import MAX_CODEBOOK_SIZE
from nnvq_torch.kernels.precision import full_precision
from nnvq_torch.kernels.threads import sleeping_threads
from nnvq_torch.kernels.tracing import compiling, exporting
from nnvq_torch.metrics import code_counts
from nnvq_torch.quantizers.frames import (
    ABSENT,
    check_codes,
    check_finite,
    check_input,
    is_finite,
    with_stages,
)
from nnvq_torch.quantizers.progress import Callbacks, Checkpoints, Fitting
from nnvq_torch.quantizers.settings import FitSettings
from nnvq_torch.ranks import Ranks

MAX_DIM = 1 << 13
MAX_STAGES = 256
MAX_BEAM = 1 << 12
COMMITMENT, RATE_PENALTY = 0.01, 0.02


class Quantized(NamedTuple):
    """What a quantizer's `forward` returns."""

    quantized: Tensor  # [..., T, dim]; its gradient passes straight through to the input
    codes: Tensor  # int64 [..., T, stages]
    loss: Tensor  # a scalar to add to the host's loss


class Decoded(NamedTuple):
    """A decoder's pass over `[rows, T, stages]` codes, in the model's own units."""

    output: Tensor  # [rows, T, dim]
    state: Tensor  # [rows, state_size], after the last present frame
    gain: Tensor | None  # [rows, T, dim], how much a codeword counts in the output, if not once


class Search(NamedTuple):
    """How hard to look for codes."""

    beam: int
    lookahead: int
    stages: int


class Quantizer(nn.Module, ABC):
    """Maps sequences `[..., T, dim]` to integer codes `[..., T, stages]` and back.

    Unordered vectors are `[N, 1, dim]`. The code -1 means absent, and a frame whose first code is
    absent decodes to zeros.

    The loss of `forward` trains this module, and also pulls on the input in two ways: toward its
    quantized value, by `commitment`, and toward what could be predicted of it, by `rate_penalty`.
    The second keeps a host's latents bounded without, as a strong commitment does, starving their
    weaker dimensions.
    """

    state_size = 0
    lookahead = 0
    fit_options: tuple[str, ...] | None = None  # the settings that `fit` takes; None is all
    framing = Framing()  # how the commands turn files into this model's vectors
    _fits_in_order = True  # whether `fit` needs to know which vectors follow each other
    _output_like: Tensor

    def __init__(
        self,
        dim: int,
        codebook_size: int,
        *,
        stages: int,
        beam: int,
        commitment: float,
        rate_penalty: float,
    ) -> None:
        super().__init__()
        self.dim = check_int("dim", dim, 1, MAX_DIM)
        self.codebook_size = check_int("codebook_size", codebook_size, 1, MAX_CODEBOOK_SIZE)
        self.stages = check_int("stages", stages, 1, MAX_STAGES)
        self.beam = check_int("beam", beam, 1, MAX_BEAM)
        self.commitment = check_float("commitment", commitment)
        self.rate_penalty = check_float("rate_penalty", rate_penalty)
        self.register_buffer("_output_like", torch.empty(0, device="cpu"), persistent=False)

    def fit(
        self,
        data: Any,
        seed: int = 0,
        callback: Callbacks = None,
        *,
        checkpoints: Checkpoints | None = None,
        distributed: bool = False,
        **settings: Any,
    ) -> Self:
        """Train afresh on `[..., T, dim]` or a list of `[T_i, dim]`, and end in eval mode.

        `settings` are fields of `FitSettings`, such as `steps=`. `callback(step, metrics)` may also
        be a list of callbacks. With `distributed=True`, every rank must make the same call.
        """
        if self.frozen:
            raise InputError("this quantizer is frozen: call freeze(False) before fit")
        ranks = Ranks.current(distributed)
        fitting = Fitting(check_int("seed", seed, 0), callback, checkpoints, ranks)
        chosen = FitSettings.of(settings, self.fit_options)
        data = Sequences.of(data, self.dim, ordered=self._fits_in_order)
        self.framing = replace(self.framing, offsets=None, scales=None)  # of the earlier data
        threads = sleeping_threads() if self._fits_in_small_steps(chosen) else nullcontext()
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            full_precision(self.like.device),
            threads,
        ):
            self.eval()._fit(data, chosen, fitting)
        return self

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Quantized:
        """Quantize `x`, `[..., T, dim]`; `mask`, `[..., T]`, is true where a frame is present.

        In training mode, unless frozen, the quantizer also adapts to its input. There, input
        that is not finite gives a loss that is not finite and changes nothing, as `GradScaler`
        expects; in eval mode it is refused.
        """
        if compiling():
            # Adapting follows a schedule in Python, so the host compiles around this call.
            return torch.compiler.disable(self._forward)(x, mask)
        return self._forward(x, mask)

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
        """Codes, int64 `[..., T, stages]`, for `x`, `[..., T, dim]`.

        `beam` paths are kept, and a code depends on at most `lookahead` later frames. With
        `stages=n`, the stages after the first n are absent. None means the model's default.
        """
        return self._encode(x, mask, None, self.search_settings(beam, lookahead, stages))[0]

    def decode(self, codes: Tensor) -> Tensor:
        """`[..., T, dim]` from codes `[..., T, stages]`, whose last stages may be cut off."""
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
        """Encode the next frames of a stream with no look-ahead; returns `(codes, state)`.

        `state` is `[..., state_size]`, and None starts a stream. `beam` widens the search over
        each frame's stages.
        """
        return self._encode(x, mask, state, self.search_settings(beam, 0, stages))

    def decode_chunk(self, codes: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Decode the next frames of a stream; returns `(x_hat, state)`."""
        codes, layout = check_codes(codes, self.codebook_size, self.stages, self.like)
        state = layout.pack_state(state, self.state_size, self.like)
        with torch.no_grad(), full_precision(self.like.device):
            if codes.numel() == 0:
                output = state.new_empty((layout.rows, layout.frames, self.dim))
            else:
                output, state, _ = self._decode(layout.pack(codes), layout.mask, state)
            output = self.framing.to_file_units(self._restore(output))
            output = layout.unpack(output, 0).contiguous()
        return output.to(self._output_like.dtype), layout.unpack_state(state)

    def bits_per_vector(self, codes: Tensor) -> float:
        """The mean rate of `[..., T, stages]` codes, over the frames that are present."""
        codes, _ = check_codes(codes, self.codebook_size, self.stages, self.like)
        return self.mean_bits(code_counts(codes, self.codebook_size))

    def mean_bits(self, counts: Tensor) -> float:
        """`bits_per_vector` of codes that occur `[stages, codebook_size]` times."""
        return math.log2(self.codebook_size) * int(counts.sum()) / max(1, int(counts[0].sum()))

    def gpu_saving_to_encode(self, vectors: int) -> float:
        """About how many seconds a running GPU would save on so many vectors; `auto` reads it."""
        return cpu_seconds(vectors * self._search_work(self.beam))

    def gpu_saving_to_fit(self, data: Sequences, settings: FitSettings) -> float:
        """The same, for `fit`. A design in many small steps gains nothing."""
        return 0.0

    def without_scales(self) -> Self:
        """The same weights, for input whose column offsets and scales were taken out already."""
        view = copy.copy(self)
        view.framing = replace(self.framing, offsets=None, scales=None)
        return view

    def prepare_export(self) -> None:
        """Work out whatever the search derives from the weights, which a graph could not."""

    def reset_state(self, state: Tensor, rows: Any) -> Tensor:
        """A copy of `state` in which the streams that `rows` indexes or masks start afresh."""
        state = state.clone()
        state[rows] = 0
        return state

    def freeze(self, frozen: bool = True) -> Self:
        """Stop, or restart, all learning in this module. Gradients still reach the input."""
        return self.requires_grad_(not frozen)

    @property
    @abstractmethod
    def frozen(self) -> bool:
        """Whether learning is off, after `freeze` or `requires_grad_(False)`."""

    @property
    @abstractmethod
    def like(self) -> Tensor:
        """The training mean, `[dim]`, in the device and dtype in which the model computes."""

    @abstractmethod
    def first_codebook(self) -> Tensor:
        """The first stage's codewords, `[codebook_size, dim]`, in the model's own units."""

    def search_settings(
        self, beam: int | None = None, lookahead: int | None = None, stages: int | None = None
    ) -> Search:
        """The search that `encode` makes with these arguments; its look-ahead is the true one."""
        beam = check_int("beam", self.beam if beam is None else beam, 1, MAX_BEAM)
        lookahead = check_int("lookahead", self.lookahead if lookahead is None else lookahead, 0)
        stages = check_int("stages", self.stages if stages is None else stages, 1, self.stages)
        return Search(beam, lookahead if beam > 1 and self.state_size else 0, stages)

    @abstractmethod
    def arguments(self) -> dict[str, Any]:
        """The constructor's arguments."""

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.arguments().items())

    @abstractmethod
    def _fit(self, data: Sequences, settings: FitSettings, fitting: Fitting) -> None:
        """Set every weight from checked data, with gradients off."""

    @abstractmethod
    def _search(
        self, z: Tensor, mask: Tensor | None, state: Tensor, search: Search
    ) -> tuple[Tensor, Tensor]:
        """Codes `[rows, T, search.stages]` for normalised input, and the next state.

        Here and in `_decode`, padding only follows a row's frames, and there is at least one frame.
        """

    @abstractmethod
    def _decode(self, codes: Tensor, mask: Tensor | None, state: Tensor) -> Decoded:
        """Decode `[rows, T, stages]`; gradients reach the weights."""

    @abstractmethod
    def _learn(
        self, x: Tensor, mask: Tensor | None, finite: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Codes, detached output and this module's own loss.

        In training mode, `finite` says whether `x` is, and so whether to adapt to it.
        """

    def _search_work(self, beam: int) -> int:
        """About how many multiply-adds the search takes for a vector."""
        return self.dim * self.codebook_size * (1 + beam * (self.stages - 1))

    def _fits_in_small_steps(self, settings: FitSettings) -> bool:
        """Whether `fit` leaves torch only operations that are too small to gain from threads."""
        return choose_form(self.like) != "torch"

    def _normalise(self, x: Tensor) -> Tensor:
        """From the input's units to the model's."""
        return x

    def _restore(self, output: Tensor) -> Tensor:
        """From the model's units to the input's."""
        return output

    def _expected(self, x: Tensor) -> Tensor:
        """What could be predicted of each of `[rows, T, dim]` frames, without coding it."""
        return self.like.clone().expand_as(x)

    def _attributes(self, names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in f"{names} commitment rate_penalty".split()}

    def _encode(
        self, x: Tensor, mask: Tensor | None, state: Tensor | None, search: Search
    ) -> tuple[Tensor, Tensor]:
        like = self.like
        x, layout = check_input(x, mask, self.dim, like)
        check_finite("x", x)
        state = layout.pack_state(state, self.state_size, like)
        if x.numel() == 0:
            codes = x.new_empty((layout.rows, layout.frames, self.stages), dtype=torch.int64)
        else:
            with full_precision(x.device):
                z = self._normalise(self.framing.to_model_units(layout.pack(x)))
                codes, state = self._search(z, layout.mask, state, search)
        return layout.unpack(with_stages(codes, self.stages), ABSENT), layout.unpack_state(state)

    def _forward(self, x: Tensor, mask: Tensor | None) -> Quantized:
        x, layout = check_input(x, mask, self.dim, self.like)
        if x.numel() == 0:
            # One absent frame keeps the loss attached to the weights, and the ranks in step.
            absent = x.new_zeros(1, dtype=torch.bool)
            loss = self._forward(x.new_zeros((1, self.dim)), absent).loss
            codes = x.new_empty((*x.shape[:-1], self.stages), dtype=torch.int64)
            return Quantized(x.to(self._output_like.dtype), codes, loss)
        packed, finite = self.framing.to_model_units(layout.pack(x)), None
        if self.training and not exporting():
            finite = is_finite(x.detach())
        else:
            check_finite("x", x)
        with full_precision(x.device):
            codes, output, loss = self._learn(packed.detach(), layout.mask, finite)
            output, expected = self._restore(output), self._expected(packed)
            loss = loss.add(mean_error(packed, output, layout.mask), alpha=self.commitment)
            loss = loss.add(mean_error(packed, expected, layout.mask), alpha=self.rate_penalty)
        if finite is not None:
            loss = loss / finite  # so that no gradient is finite either, and the step is skipped
        quantized = (x - x.detach()).add_(layout.unpack(self.framing.to_file_units(output), 0))
        return Quantized(quantized.to(self._output_like.dtype), layout.unpack(codes, ABSENT), loss)

    def _quantize(
        self, z: Tensor, mask: Tensor | None, state: Tensor, search: Search
    ) -> tuple[Tensor, Decoded]:
        with torch.no_grad():
            codes = with_stages(self._search(z, mask, state, search)[0], self.stages)
        return codes, self._decode(codes, mask, state)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Convert as any module does, but keep float32 weights when asked for half precision.

        Rounded weights would decode stored codes wrongly. Only the output takes the new dtype.
        """

        def at_least_float32(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            if tensor.numel() and converted.dtype in (torch.float16, torch.bfloat16):
                return tensor.to(converted.device, torch.float32)
            return converted

        return super()._apply(at_least_float32, recurse)


def mean_error(first: Tensor, second: Tensor, mask: Tensor | None) -> Tensor:
    """The mean squared difference of the `[rows, T, dim]` frames that are present."""
    if mask is None:
        return nn.functional.mse_loss(first, second)
    return masked_mean((first - second).square().mean(-1), mask)


def masked_mean(values: Tensor, mask: Tensor | None) -> Tensor:
    """The mean of `values` where `mask` is true; zero if it never is."""
    if mask is None:
        return values.mean()
    return torch.where(mask, values, 0).sum() / mask.sum().clamp(min=1)

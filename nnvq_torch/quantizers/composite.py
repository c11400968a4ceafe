"""`groups` and `codebook_dim`: a model that hands its work to narrower ones of its own class."""

import operator
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from nnvq_torch._utils.arguments import argument_names
from nnvq_torch._utils.opaque import Handle, call_eagerly
from nnvq_torch._utils.precision import full_precision
from nnvq_torch._utils.ranks import Ranks
from nnvq_torch._utils.tracing import compiling
from nnvq_torch.data.sequences import Sequences
from nnvq_torch.errors import InputError, check_int
from nnvq_torch.layers.frames import ABSENT, masked_mean, mean_error, with_stages
from nnvq_torch.layers.projection import Projection
from nnvq_torch.quantizers.calls import Quantized
from nnvq_torch.quantizers.inputs import is_finite
from nnvq_torch.search.settings import Search
from nnvq_torch.training.context import FitContext, prefixed, section
from nnvq_torch.training.settings import FitSettings

if TYPE_CHECKING:
    from nnvq_torch.quantizers.base import Quantizer

_AXES_VECTORS = 1 << 15  # from which `fit` finds the principal axes


def split(
    model: "Quantizer", cls: type["Quantizer"], groups: int, codebook_dim: int | None
) -> bool:
    """Check the two arguments. If they ask for narrower quantizers, build those, and say so.

    `model` must hold the other arguments of `cls` already.
    """
    model.groups = check_int("groups", groups, 1, model.dim)
    if model.dim % groups:
        raise InputError(f"groups must divide dim, but {groups} does not divide {model.dim}")
    if codebook_dim is not None:
        model.codebook_dim = check_int("codebook_dim", codebook_dim, 1, model.dim)
    arguments: dict[str, Any] = {name: getattr(model, name) for name in argument_names(cls)}
    arguments["groups"] = 1
    if groups > 1:
        model.inner = Groups([cls(**arguments | _slice_of(model)) for _ in range(groups)])
    elif codebook_dim is not None and codebook_dim < model.dim:
        arguments.update(dim=codebook_dim, codebook_dim=None)
        model.inner = Projected(model.dim, cls(**arguments))
    else:
        return False
    model._apply(lambda tensor: tensor)  # float32, whatever the default dtype
    model.state_size = sum(quantizer.state_size for quantizer in model.inner.quantizers)
    return True


def _slice_of(model: "Quantizer") -> dict[str, Any]:
    dim = model.dim // model.groups
    return {"dim": dim, "codebook_dim": model.codebook_dim and min(model.codebook_dim, dim)}


class Composite(nn.Module, ABC):
    """Its methods are those of `calls.py`, for input whose shape has been checked."""

    def __init__(self, quantizers: list["Quantizer"]) -> None:
        super().__init__()
        self.quantizers: Any = nn.ModuleList(quantizers)
        for quantizer in quantizers:
            quantizer._is_inner = True

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        """Forget all training."""
        for quantizer in self.quantizers:
            quantizer.reset_parameters(generator)

    @abstractmethod
    def input_mean(self) -> Tensor: ...

    @abstractmethod
    def fit(self, data: Sequences, settings: FitSettings, context: FitContext) -> None: ...

    @abstractmethod
    def forward(self, x: Tensor, mask: Tensor | None) -> Quantized: ...

    @abstractmethod
    def encode(
        self, x: Tensor, mask: Tensor | None, state: Tensor | None, search: Search
    ) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def decode(self, codes: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def decoder_states(self, codes: Tensor) -> tuple[Tensor, Tensor]: ...


class Groups(Composite):
    """One quantizer for each slice of the vector. Code `stage * groups + group` is that pair's."""

    def input_mean(self) -> Tensor:
        return torch.cat([quantizer.input_mean for quantizer in self.quantizers])

    def fit(self, data: Sequences, settings: FitSettings, context: FitContext) -> None:
        stored = {} if context.snapshot is None else context.snapshot.tensors
        context.groups = len(self.quantizers)
        for group, quantizer in enumerate(self.quantizers):
            name, context.groups_left = f"group {group}", len(self.quantizers) - group
            if name in stored:
                quantizer.load_state_dict(section(name, stored))
                context.step = int(stored[name])
            else:
                columns = slice(group * quantizer.dim, (group + 1) * quantizer.dim)
                own = data.mapped(quantizer.dim, operator.itemgetter((..., columns)))
                quantizer._train(own, settings, context)
            context.finished |= prefixed(name, quantizer.state_dict())
            context.finished[name] = torch.tensor(context.step, device="cpu")

    def forward(self, x: Tensor, mask: Tensor | None) -> Quantized:
        if self.training and x.numel():
            x = x / is_finite(x.detach())  # if one slice is not finite, no group may adapt
        pairs = zip(self.quantizers, self._slices(x), strict=True)
        outputs, codes, losses = zip(*(each(part, mask) for each, part in pairs), strict=True)
        return Quantized(torch.cat(outputs, -1), _interleaved(codes), torch.stack(losses).mean())

    def encode(
        self, x: Tensor, mask: Tensor | None, state: Tensor | None, search: Search
    ) -> tuple[Tensor, Tensor]:
        work = zip(self.quantizers, self._slices(x), self._slices(state), strict=True)
        found = [each._encode(part, mask, own, search) for each, part, own in work]
        codes, states = zip(*found, strict=True)
        return _interleaved(codes), torch.cat(states, -1)

    def decode(self, codes: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        work = zip(self.quantizers, self._columns(codes), self._slices(state), strict=True)
        return _joined([each.decode_chunk(columns, own) for each, columns, own in work])

    def decoder_states(self, codes: Tensor) -> tuple[Tensor, Tensor]:
        work = zip(self.quantizers, self._columns(codes), strict=True)
        return _joined([each.decoder_states(columns) for each, columns in work])

    def _slices(self, values: Tensor | None) -> Any:
        groups = len(self.quantizers)
        return [None] * groups if values is None else values.tensor_split(groups, -1)

    def _columns(self, codes: Tensor) -> tuple[Tensor, ...]:
        shape = self.quantizers[0].stages, len(self.quantizers)
        return with_stages(codes, shape[0] * shape[1]).unflatten(-1, shape).unbind(-1)


class Projected(Composite):
    """One quantizer, between the two maps of a `Projection`.

    These start as the principal axes of the first data. In a host they then learn from its loss and
    from their own error, and the input's gradient passes through both.
    """

    def __init__(self, dim: int, quantizer: "Quantizer") -> None:
        super().__init__([quantizer])
        self.projection, self._handle = Projection(dim, quantizer.dim), Handle(self)
        if not self.projection.mean.is_meta:
            self.projection.reset_parameters()

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        self.projection.reset_parameters(generator)
        super().reset_parameters(generator)

    def input_mean(self) -> Tensor:
        return self.projection.mean.detach()

    def fit(self, data: Sequences, settings: FitSettings, context: FitContext) -> None:
        quantizer = self.quantizers[0]
        if not context.warm_start:
            rng = np.random.default_rng(context.seed)
            self.projection.fit(data.sample(_AXES_VECTORS, rng, quantizer.template), context.ranks)
        mean, down, _ = (weight.detach() for weight in self.projection.weights())
        projected = data.mapped(quantizer.dim, lambda x: (x.to(mean) - mean) @ down)
        quantizer._train(projected, settings, context)

    def forward(self, x: Tensor, mask: Tensor | None) -> Quantized:
        weights = self.projection.weights()
        if not compiling():
            weights = _started_weights(self, x.detach(), mask)
        elif self.training:
            started = call_eagerly(_started_weights, self._handle, [x, mask], [], weights)
            weights = [
                new + (old - old.detach()) for new, old in zip(started, weights, strict=True)
            ]
        mean, down, up = weights
        with full_precision(x.device):
            narrow, codes, loss = self.quantizers[0]((x - mean) @ down, mask)
            if x.numel():
                # The projection's own error, as a share of the variance, moves only the projection.
                centred = x.detach() - mean
                variance = masked_mean(centred.detach().square().mean(-1), mask).clamp(min=1e-30)
                loss = loss + mean_error(centred @ down @ up, centred, mask) / variance
            return Quantized(_widened(narrow, codes, mean, up), codes, loss)

    def encode(
        self, x: Tensor, mask: Tensor | None, state: Tensor | None, search: Search
    ) -> tuple[Tensor, Tensor]:
        mean, down, _ = self.projection.weights()
        with full_precision(x.device):
            return self.quantizers[0]._encode((x - mean) @ down, mask, state, search)

    def decode(self, codes: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        narrow, state = self.quantizers[0].decode_chunk(codes, state)
        return self._widen(narrow, codes), state

    def decoder_states(self, codes: Tensor) -> tuple[Tensor, Tensor]:
        states, predictions = self.quantizers[0].decoder_states(codes)
        return states, self._widen(predictions, codes)

    @torch.no_grad()
    def _widen(self, narrow: Tensor, codes: Tensor) -> Tensor:
        mean, _, up = self.projection.weights()
        with full_precision(narrow.device):
            return _widened(narrow, codes, mean, up)


def _started_weights(layer: Projected, x: Tensor, mask: Tensor | None) -> list[Tensor]:
    """The projection's weights, which a first training batch sets."""
    quantizer = layer.quantizers[0]
    if layer.training and not quantizer.is_trained and layer.projection.down.requires_grad:
        vectors = x.flatten(0, -2) if mask is None else x[mask]
        layer.projection.fit(vectors, Ranks.current(quantizer.sync_ranks))
    return layer.projection.weights()


def _widened(narrow: Tensor, codes: Tensor, mean: Tensor, up: Tensor) -> Tensor:
    return (narrow @ up + mean).masked_fill(codes[..., :1] == ABSENT, 0)


def _interleaved(codes: tuple[Tensor, ...]) -> Tensor:
    return torch.stack(codes, -1).flatten(-2)


def _joined(pairs: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    first, second = (torch.cat(parts, -1) for parts in zip(*pairs, strict=True))
    return first, second

"""Any quantizer, on the layout of torch's convolutions."""

from typing import Any

from torch import Tensor, nn

from nnvq_torch.errors import InputError
from nnvq_torch.quantizers.base import Quantizer
from nnvq_torch.quantizers.calls import Quantized


class ChannelsFirst(nn.Module):
    """Quantizes audio, images or video of shape `[batch, dim, *positions]`.

    Each item is one sequence, whose positions are read in row order. Codes are laid out like the
    input, as `[batch, stages, *positions]`.

    Args:
        quantizer: Its `dim` is the number of channels.

    Example:
        >>> from nnvq_torch import CodebookVQ
        >>> layer = ChannelsFirst(CodebookVQ(16, 32, stages=2))
        >>> quantized, codes, loss = layer(torch.randn(4, 16, 8, 8))
        >>> quantized.shape, codes.shape
        (torch.Size([4, 16, 8, 8]), torch.Size([4, 2, 8, 8]))
    """

    def __init__(self, quantizer: Quantizer) -> None:
        super().__init__()
        if not isinstance(quantizer, Quantizer):
            raise InputError(f"quantizer must be a Quantizer, got {type(quantizer).__name__}")
        self.quantizer = quantizer

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Quantized:
        """As `Quantizer.forward`.

        Args:
            x: `[batch, dim, *positions]`.
            mask: `[batch, *positions]`, true where a position is present.

        Returns:
            `(quantized, codes, loss)`.
        """
        quantized, codes, loss = self.quantizer(*self._sequences(x, mask))
        return Quantized(_laid_out(quantized, x), _laid_out(codes, x), loss)

    def encode(self, x: Tensor, mask: Tensor | None = None, *args: Any, **search: Any) -> Tensor:
        """As `Quantizer.encode`.

        Args:
            x: `[batch, dim, *positions]`.
            mask: `[batch, *positions]`.
            *args: `beam`, if it is given by position.
            **search: `beam`, `stages` and `lookahead`.

        Returns:
            int64 `[batch, stages, *positions]`.
        """
        return _laid_out(self.quantizer.encode(*self._sequences(x, mask), *args, **search), x)

    def decode(self, codes: Tensor) -> Tensor:
        """As `Quantizer.decode`.

        Args:
            codes: `[batch, stages, *positions]`; the last stages may be cut off.

        Returns:
            `[batch, dim, *positions]`.
        """
        stages = self.quantizer.codes_per_frame
        if codes.ndim < 2 or not 1 <= codes.shape[1] <= stages:
            shape = tuple(codes.shape)
            raise InputError(f"codes must be [batch, {stages}, *positions], got shape {shape}")
        return _laid_out(self.quantizer.decode(_as_sequences(codes)), codes)

    def _sequences(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        dim = self.quantizer.dim
        if x.ndim < 2 or x.shape[1] != dim:
            raise InputError(f"x must be [batch, {dim}, *positions], got shape {tuple(x.shape)}")
        if mask is not None and mask.shape != (shape := (len(x), *x.shape[2:])):
            raise InputError(f"mask must have shape {shape}, got {tuple(mask.shape)}")
        return _as_sequences(x), None if mask is None else mask[..., None].flatten(1)


def _as_sequences(values: Tensor) -> Tensor:
    return values[..., None].flatten(2).mT  # the extra axis stands in if there are no positions


def _laid_out(sequences: Tensor, like: Tensor) -> Tensor:
    shape = like.shape[0], sequences.shape[-1], *like.shape[2:]
    return sequences.mT.reshape(shape).contiguous()

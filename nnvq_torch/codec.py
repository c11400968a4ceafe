"""What model files, the commands and host models need of every codec."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self

from torch import Tensor, nn

from nnvq_torch._utils.arguments import constructor_arguments
from nnvq_torch._utils.precision import keeping_float32, upcast_stored
from nnvq_torch.data.sequences import Sequences
from nnvq_torch.training.settings import FitSettings


class Codec(nn.Module, ABC):
    """The base of the speech and signal models. Its weights stay in float32 at least."""

    decoding_arguments: tuple[str, ...] | None = ()  # these three are as in `Quantizer`
    stores_half = False
    writes_files = False

    @property
    @abstractmethod
    def template(self) -> Tensor:
        """A tensor of the device and dtype in which the model trains."""

    @abstractmethod
    def reset_parameters(self) -> None:
        """Forget all training."""

    @property
    def description(self) -> str:
        """The model's name in a table of results."""
        return type(self).__name__

    def arguments(self) -> dict[str, Any]:
        """What a model file needs to build this model again.

        Returns:
            The constructor's arguments, by name.
        """
        return constructor_arguments(self)

    def gpu_saving_to_encode(self, vectors: int) -> float:
        """For `device=auto`.

        Args:
            vectors: How many rows or samples there are to encode.

        Returns:
            Zero: signals are coded on the CPU, and speech takes a hundred small launches for each
            subframe.
        """
        return 0.0

    def gpu_saving_to_fit(self, data: Sequences, settings: FitSettings) -> float:
        """For `device=auto`.

        Args:
            data: The training data.
            settings: Those of `fit`.

        Returns:
            Zero, since training runs those same searches, and the networks are small.
        """
        return 0.0

    def _finish_building(self) -> None:
        """A constructor's last step."""
        self._apply(lambda tensor: tensor)
        self.register_load_state_dict_pre_hook(upcast_stored)
        if not self.template.is_meta:
            self.reset_parameters()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        was_meta = self.template.is_meta
        super()._apply(keeping_float32(fn), recurse)
        if was_meta and not self.template.is_meta:  # `to_empty` leaves garbage
            self.reset_parameters()
        return self

"""How a model is tested and shown, by the `domain` that it declares."""

from typing import Any, Protocol

from matplotlib.figure import Figure
from torch import Tensor

from nnvq_torch.data.dataset import Dataset
from nnvq_torch.data.sequences import Sequences
from nnvq_torch.experiment import signal, speech, vectors
from nnvq_torch.model_file import Model


class Domain(Protocol):
    """The functions of `vectors.py`, `speech.py` and `signal.py`, each for its own models."""

    def fit_baseline(self, model: Any, train: Sequences, seed: int) -> Any:
        """A model to keep beside this one, or None. `train` is in the model's units."""

    def picture_sample(self, model: Any, data: Sequences) -> Tensor:
        """A short piece of the data, for `figures` and `log`."""

    def measure(
        self, model: Any, baseline: Any, test: Dataset, segment: int, stages: int | None
    ) -> dict[str, Any]:
        """The model's test figures, with those of others under their own keys."""

    def figures(self, model: Any, sample: Tensor) -> dict[str, Figure]:
        """Pictures, by name."""

    def log(self, writer: Any, model: Any, sample: Tensor, step: int, in_full: bool) -> None:
        """Write to TensorBoard what is quick to measure or, `in_full`, all but the pictures."""


_DOMAINS: dict[str, Domain] = {"vectors": vectors, "speech": speech, "signal": signal}


def domain_of(model: Model) -> Domain:
    """The functions for this model."""
    return _DOMAINS[model.domain]

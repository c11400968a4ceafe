"""Callbacks for `fit`: a progress bar and TensorBoard."""

from collections import defaultdict
from os import PathLike
from typing import Any

from torch import Tensor
from tqdm.auto import tqdm

from nnvq_torch._utils.integers import ceil_div
from nnvq_torch.model_file import Model

_TAGS = {
    "train_snr_db": "snr_db/train",
    "validation_snr_db": "snr_db/validation",
    "encoder_validation_snr_db": "snr_db/encoder_validation",
    "loss": "loss/decoder",
    "encoder_loss": "loss/encoder",
    "bits": "bits_a_value/train",
    "validation_bits_saved": "bits_a_value/validation_saving",
    "code_usage": "codes/usage",
    "perplexity": "codes/perplexity",
    "fitness": "tree/fitness",
    "leaves": "tree/leaves",
    "temperature": "schedule/temperature",
    "learning_rate": "schedule/learning_rate",
}
_POINTS = 400  # on each curve
_PICTURES = 4  # in each run


class ProgressBar:
    """A callback for `fit` that shows the steps done and the latest SNR on standard error.

    Args:
        description: The text before the bar.
    """

    def __init__(self, description: str = "training") -> None:
        self._description = description
        self._bar: tqdm[Any] | None = None
        self._shown: dict[str, str] = {}

    def __call__(self, step: int, metrics: dict[str, float]) -> None:
        if self._bar is None:
            total = metrics["total_steps"]
            self._bar = tqdm(desc=self._description, total=total, initial=step, mininterval=1)
        for name, value in metrics.items():
            label = name.rpartition("/")[2].removesuffix("_snr_db")
            if label in ("train", "validation"):
                self._shown[label] = f"{value:.2f} dB"
        self._bar.set_postfix(self._shown, refresh=False)
        self._bar.total = metrics["total_steps"]  # a tree learns its total as it grows
        self._bar.update(step - self._bar.n)
        if step >= metrics["total_steps"]:
            self.close()

    def close(self) -> None:
        """End the bar's line. The last step does this by itself."""
        if self._bar is not None:
            self._bar.close()
            self._bar = None


class TensorBoard:
    """A callback for `fit` that writes its metrics as TensorBoard events. `close` it afterwards.

    Args:
        log_dir: The folder for the event file.
        model: The model being fitted; with `sample`, `add_model` is called now and then.
        sample: `[T, dim]`. For a speech model it is `[samples]`, and can be heard as well.
    """

    def __init__(
        self,
        log_dir: str | PathLike[str],
        model: Model | None = None,
        sample: Tensor | None = None,
    ) -> None:
        self._log_dir, self._model, self._sample = str(log_dir), model, sample
        self._writer: Any = None
        self._recent: dict[str, list[float]] = defaultdict(list)

    def __call__(self, step: int, metrics: dict[str, float]) -> None:
        total = int(metrics["total_steps"])
        writer = self._open(purge_step=step)  # a resumed run replaces the points past its snapshot
        for name in metrics.keys() - {"total_steps"}:
            self._recent[name].append(metrics[name])
        validated = any("validation" in name for name in metrics)
        if validated or (total - step) % max(1, total // _POINTS) == 0:
            for name, values in self._recent.items():
                writer.add_scalar(_TAGS.get(name, name), sum(values) / len(values), step)
            self._recent.clear()
        in_full = (total - step) % ceil_div(total, _PICTURES) == 0
        if in_full or validated:
            self.add_model(step, in_full)
        if validated or step >= total:
            writer.flush()

    def add_model(self, step: int, in_full: bool = True) -> None:
        """Log each stage's SNR, usage and perplexity on the sample. A host may call this too.

        Args:
            step: Where the points go.
            in_full: Whether to add the pictures, and the codebook projector or the audio.
        """
        if self._model is None or self._sample is None or not self._model.is_trained:
            return
        from nnvq_torch.experiment.domains import domain_of

        domain, writer = domain_of(self._model), self._open()
        domain.log(writer, self._model, self._sample, step, in_full)
        for name, figure in domain.figures(self._model, self._sample).items() if in_full else ():
            writer.add_figure(name, figure, step, close=False)

    def add_results(self, hyperparameters: dict[str, Any], results: dict[str, float]) -> None:
        """Record a finished run in the HPARAMS table.

        Args:
            hyperparameters: Its settings, by name.
            results: Its test figures, by name.
        """
        from torch.utils.tensorboard.summary import hparams

        settings = {
            name: value
            if isinstance(value, int | float)
            else str(value).encode(errors="replace").decode()
            for name, value in hyperparameters.items()
        }
        results = {f"test/{name}": value for name, value in results.items()}
        writer = self._open()
        # `add_hparams` would put these in a second run, apart from the curves.
        for summary in hparams(settings, results):
            writer.file_writer.add_summary(summary)
        for name, value in results.items():
            writer.add_scalar(name, value)

    def close(self) -> None:
        """Flush and close the event file."""
        if self._writer is not None:
            self._writer.close()
            self._writer = None

    def _open(self, purge_step: int | None = None) -> Any:
        if self._writer is None:
            from torch.utils.tensorboard import SummaryWriter

            self._writer = SummaryWriter(self._log_dir, purge_step=purge_step, flush_secs=5)
        return self._writer

"""`nnvq evaluate`: test a run or a model file."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from nnvq_torch.data.dataset import Reader
from nnvq_torch.devices import choose_device
from nnvq_torch.errors import InputError, check_int
from nnvq_torch.experiment.build import load_test_data
from nnvq_torch.experiment.config import Config, Data, load_config
from nnvq_torch.experiment.plots import figures, write_figures
from nnvq_torch.experiment.report import fit_baseline, measure, picture_sample
from nnvq_torch.experiment.run_folder import RunFolder
from nnvq_torch.model_file import load
from nnvq_torch.quantizers.base import MAX_BEAM, Quantizer
from nnvq_torch.speech import shipped
from nnvq_torch.speech.paper import PaperCelp


def evaluate(
    target: Path,
    say: Callable[[str], object],
    *,
    data: Path | None = None,
    train: Path | None = None,
    plots: Path | None = None,
    device: str = "auto",
    beam: int | None = None,
) -> dict[str, Any]:
    """Metrics of `target` on `data`, or on the run's own test data. Also writes the plots.

    The baseline is the run's own, or is fitted on `train`.
    """
    model_file, folder, config = _locate(target)
    model = load(model_file)
    if beam is not None:
        if isinstance(model, PaperCelp):
            raise InputError("--beam does not apply to a celp model")
        model.beam = check_int("beam", beam, 1, MAX_BEAM)
    reader, source, dim = Reader(model.framing), None, getattr(model, "dim", 1)
    if data is not None:
        test = reader.read(data, dim)
    elif config is not None:
        test = load_test_data(config, reader, dim)
        source = config.data.source if config.data.test is None else None
    else:
        raise InputError(f"{target} is not part of a run, so name the test data with --data PATH")
    place = choose_device(device, model.gpu_saving_to_encode(test.total))
    model.to(place)
    baseline: Quantizer | None = None
    if train is not None:
        baseline = fit_baseline(model, reader.read(train, dim), seed=0)
    elif config is not None and folder.baseline.exists():
        baseline = load(folder.baseline).to(place)
    elif isinstance(model, Quantizer):
        say("for the LBG baseline, name the training data with --train PATH")
    for note in reader.notes():
        say(note)
    metrics = measure(model, baseline, test, (config.data if config else Data()).segment, source)
    if plots is None:
        own_test = config is not None and data is None and beam is None
        plots = folder.path if own_test else folder.path / f"{model_file.stem}-plots"
    try:
        write_figures(figures(model, picture_sample(test, model)), plots)
        say(f"plots are in {plots}")
    except OSError as error:  # a model in a read-only folder still gets its figures
        say(f"no plots were written ({error}); choose a folder with --plots")
    return metrics


def _locate(target: Path) -> tuple[Path, RunFolder, Config | None]:
    """The model file, its folder, and the config of the run that it belongs to, if any."""
    if str(target) in shipped.NAMES.values():
        return shipped.path(str(target)), RunFolder(Path()), None
    if not target.exists():
        raise InputError(f"{target}: no such run or model file")
    folder = RunFolder(target if target.is_dir() else target.parent)
    if target.is_dir() and not folder.model.exists():
        cause = "its training has not finished" if folder.config.exists() else "it is not a run"
        raise InputError(f"{target} holds no {folder.model.name}: {cause}")
    model_file = folder.model if target.is_dir() else target
    in_run = model_file == folder.model and folder.config.exists()
    return model_file, folder, load_config(folder.config) if in_run else None

"""`nnvq evaluate`: test a run or a model file."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from nnvq_torch import shipped
from nnvq_torch._utils.devices import choose_device
from nnvq_torch.data.dataset import Reader
from nnvq_torch.data.scaling import training_vectors
from nnvq_torch.errors import InputError, check_int
from nnvq_torch.experiment.build import load_test_data
from nnvq_torch.experiment.config import Config, Data, load_config
from nnvq_torch.experiment.domains import domain_of
from nnvq_torch.experiment.plots import write_figures
from nnvq_torch.experiment.report import measure
from nnvq_torch.experiment.run_folder import RunFolder
from nnvq_torch.model_file import find_model, load
from nnvq_torch.search.settings import MAX_BEAM


def evaluate(
    target: str,
    say: Callable[[str], object],
    *,
    data: Path | None = None,
    train: Path | None = None,
    plots: Path | None = None,
    device: str = "auto",
    beam: int | None = None,
    stages: int | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Metrics of `target` on `data`, or on the run's own test data. Also writes the plots.

    The baseline is the run's own, or is fitted on `train`. `options` say how to read the files.
    """
    model_file, folder, config = _locate(target)
    model = load(model_file)
    if beam is not None:
        if not hasattr(model, "beam"):
            raise InputError(f"--beam does not apply to a {type(model).__name__}")
        model.beam = check_int("beam", beam, 1, MAX_BEAM)
    reader, source = Reader(model.framing.for_file(options)), None
    dim = None if model.domain == "signal" and model.dim == 1 else model.dim  # then any will do
    if data is not None:
        test = reader.read(data, dim)
    elif config is not None:
        test = load_test_data(config, reader, dim)
        source = config.data.source if config.data.test is None else None
    else:
        raise InputError(f"{target} is not part of a run, so name the test data with --data PATH")
    place = choose_device(device, model.gpu_saving_to_encode(test.sequences.total))
    model.to(place)
    domain, baseline = domain_of(model), None
    if train is not None:
        found = reader.read(train, dim)
        vectors = training_vectors(found.sequences, model.framing, found.has_gaps)
        baseline = domain.fit_baseline(model, vectors, seed=0)
    elif config is not None and folder.baseline.exists():
        baseline = load(folder.baseline).to(place)
    elif model.domain == "vectors":
        say("for the LBG baseline, name the training data with --train PATH")
    for note in reader.notes():
        say(note)
    segment = (config.data if config else Data()).segment
    metrics = measure(model, baseline, test, segment, source, stages)
    if plots is None:
        own_test = config is not None and data is None and beam is None
        plots = folder.path if own_test else folder.path / f"{model_file.stem}-plots"
    try:
        write_figures(domain.figures(model, domain.picture_sample(model, test.sequences)), plots)
        say(f"plots are in {plots}")
    except OSError as error:  # a model in a read-only folder still gets its figures
        say(f"no plots were written ({error}); choose a folder with --plots")
    return metrics


def _locate(target: str) -> tuple[Path, RunFolder, Config | None]:
    """The model file, its folder, and the config of the run that it belongs to, if any."""
    model_file = find_model(target)
    is_shipped = model_file in map(shipped.path, shipped.NAMES.values())
    folder = RunFolder(Path() if is_shipped else model_file.parent)
    in_run = model_file == folder.model and folder.config.exists()
    return model_file, folder, load_config(folder.config) if in_run else None

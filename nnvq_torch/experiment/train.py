"""`nnvq train`: from a config to a finished run."""

import hashlib
import importlib
import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from nnvq_torch._utils.devices import choose_device
from nnvq_torch._utils.ranks import Ranks
from nnvq_torch.data.sequences import Sequences
from nnvq_torch.errors import InputError
from nnvq_torch.experiment.build import Corpus, build_model, load_corpus, load_init
from nnvq_torch.experiment.callbacks import ProgressBar, TensorBoard
from nnvq_torch.experiment.config import Config
from nnvq_torch.experiment.domains import domain_of
from nnvq_torch.experiment.plots import write_figures
from nnvq_torch.experiment.report import measure
from nnvq_torch.experiment.run_folder import RunFolder
from nnvq_torch.files import utf8_name, write_whole
from nnvq_torch.model_file import Model, save
from nnvq_torch.tensor_file import read_tensors, write_tensors
from nnvq_torch.training.context import Callback, Snapshot


def train(config: Config, say: Callable[[str], object]) -> dict[str, Any] | None:
    """Train, or resume, and write the run. Returns its metrics, on the first rank only.

    Everything that the user can get wrong is checked before the run's folder is touched.
    """
    run = RunFolder(config.out)
    choose_device(config.device, 0)  # a wrong name is refused before the data is read
    folder, resumes = run.plan(config)
    init = load_init(config)
    corpus = load_corpus(config, init)
    model = init or build_model(config.model, corpus.train.dim)
    model.framing = corpus.framing.without_scales()  # until it is fitted
    settings = config.train.check_options(model.fit_options)
    device = choose_device(config.device, model.gpu_saving_to_fit(corpus.train, settings))
    model.to(device)
    checkpoints = _CheckpointFile(folder.checkpoint, _fingerprint(corpus.train))
    snapshot = checkpoints.read() if resumes else None

    def fit(callbacks: list[Callback]) -> None:
        options: dict[str, Any] = settings.given() | {"checkpoints": checkpoints}
        model.fit(
            corpus.train,
            config.seed,
            callbacks,
            distributed=True,
            warm_start=init is not None,
            **options,
        )

    with _process_group(device) as ranks, ExitStack() as stack:
        if ranks.rank == 0:
            stack.enter_context(run.claim(config))
        ranks.add_up([torch.zeros(1, device=device)])  # wait until an old checkpoint is gone
        if ranks.rank > 0:
            checkpoints.writes = False
            fit([])
            return None
        for note in corpus.notes:
            say(note)
        say(f"{corpus.train.total:,} training vectors of dimension {corpus.train.dim}, on {device}")
        if snapshot is not None:
            say(f"resuming from step {snapshot.notes['step']}")
        sample = domain_of(model).picture_sample(model, corpus.train)
        log_dir = stack.enter_context(utf8_name(folder.path))
        board = stack.enter_context(closing(TensorBoard(log_dir, model, sample)))
        started = time.perf_counter()
        with closing(ProgressBar()) as bar:
            fit([bar, board])
        seconds = time.perf_counter() - started
        model.framing = corpus.framing
        save(model, folder.model)
        say(f"trained in {seconds:.0f} s; testing")
        return _finish(model, corpus, config, folder, board)


def _finish(
    model: Model, corpus: Corpus, config: Config, folder: RunFolder, board: TensorBoard
) -> dict[str, Any]:
    domain = domain_of(model)
    baseline = domain.fit_baseline(model, corpus.train, config.seed)
    if baseline is not None:
        save(baseline, folder.baseline)
    source = config.data.source if config.data.test is None else None
    metrics = measure(model, baseline, corpus.test, config.data.segment, source)
    write_figures(
        domain.figures(model, domain.picture_sample(model, corpus.test.sequences)), folder.path
    )
    settings = {key: value for key, value in config.flat().items() if value is not None}
    settings |= {f"model.{name}": value for name, value in model.arguments().items()}
    results = {name: metrics[name] for name in ("snr_db", "bits_per_vector")}
    if "baseline" in metrics:
        results["baseline_snr_db"] = metrics["baseline"]["snr_db"]
    board.add_results(settings, results)
    board.close()
    write_whole(folder.metrics, json.dumps(metrics, indent=2).encode() + b"\n")
    return metrics


@dataclass
class _CheckpointFile:
    """A run's latest snapshot, tied to the data that it was made from."""

    path: Path
    data: str
    writes: bool = True

    def read(self) -> Snapshot | None:
        if not self.path.exists():
            return None
        try:
            tensors, header = read_tensors(self.path)
        except InputError as error:
            raise InputError(f"{error}; delete it to start the run again") from None
        if header.get("data") != self.data:
            raise InputError(
                f"the training data has changed since {self.path} was written; "
                "delete it to start the run again"
            )
        return Snapshot(tensors, header["notes"])

    def write(self, snapshot: Snapshot) -> None:
        if self.writes:
            write_tensors(self.path, snapshot.tensors, {"data": self.data, "notes": snapshot.notes})


def _fingerprint(data: Sequences) -> str:
    """A hash of the lengths and a fixed sample: the data may be too large to read again."""
    sample = data.subset(1 << 14, 16, np.random.default_rng(0)).vectors(
        torch.empty(0, device="cpu")
    )
    return hashlib.sha256(data.lengths.tobytes() + sample.numpy().tobytes()).hexdigest()


@contextmanager
def _process_group(device: torch.device) -> Iterator[Ranks]:
    """Join the other processes that torchrun started, if there are any."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield Ranks()
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # Optimizers import this on first use, and its default arguments would keep the group alive.
    # Its threads would then outlast Python, which can abort a rank as it exits.
    importlib.import_module("torch.distributed.nn")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield Ranks.current()
    finally:
        dist.destroy_process_group()

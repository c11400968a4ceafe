"""The files of one run, and the rule that none is overwritten unasked."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from nnvq_torch.errors import InputError
from nnvq_torch.experiment.config import Config, load_config
from nnvq_torch.files import write_whole

PLOTS = ("reconstruction", "codebook", "usage", "tree", "spectrograms")


class RunFolder:
    """A run is finished once `metrics` exists."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.model = path / "model.safetensors"
        self.baseline = path / "baseline.safetensors"
        self.checkpoint = path / "checkpoint.safetensors"
        self.metrics = path / "metrics.json"

    def check(self, config: Config) -> bool:
        """Whether `config` resumes the run here. Raises if it would destroy something."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"out is {self.path}, which is a file, not a folder")
        found = self._files()
        if not found:
            return False
        if self.metrics in found:
            cause = "a finished run"
        elif (changes := self._changes(config)) is None:
            cause = found[0].name
        elif changes:
            cause = f"an unfinished run with another {', '.join(changes)}"
        else:
            return True
        if config.overwrite:
            return False
        raise InputError(f"{self.path} already holds {cause}: set another out=, or overwrite=true")

    @contextmanager
    def claim(self, config: Config) -> Iterator[None]:
        """Hold the folder against other processes; start it afresh unless `config` resumes it."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / ".lock")
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            raise InputError(f"{self.path} is in use by another training run") from None
        try:
            if not self.check(config):
                for file in self._files():
                    file.unlink()
                write_whole(self.config, config.as_yaml().encode())
            for left_by_a_kill in self.path.glob(".*.safetensors.*.partial"):
                left_by_a_kill.unlink()
            yield
        finally:
            lock.release()

    def _files(self) -> list[Path]:
        # The config goes last, so that a kill while they are removed leaves a run, not strays.
        own = [self.checkpoint, self.model, self.baseline]
        own += [self.path / f"{name}.png" for name in PLOTS]
        own += [*self.path.glob("events.out.tfevents.*"), self.metrics, self.config]
        return [file for file in own if file.exists()]

    def _changes(self, config: Config) -> list[str] | None:
        """The keys in which the stored config differs; None if there is no readable one."""
        try:
            stored = load_config(self.config).flat()
        except InputError:
            return None
        new = config.flat()
        keys = (stored.keys() | new.keys()) - {"out", "device", "overwrite"}
        return sorted(key for key in keys if stored.get(key) != new.get(key))

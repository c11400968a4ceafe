"""The files of one run, and the rule that none is overwritten unasked."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from nnvq_torch.errors import InputError
from nnvq_torch.experiment import projector
from nnvq_torch.experiment.config import Config, load_config
from nnvq_torch.files import write_whole
from nnvq_torch.model_file import RUN_MODEL

PLOTS = ("reconstruction", "codebook", "usage", "tree", "spectrograms")
_REPLACEMENT = "replacement.partial"  # the folder in which a run's successor trains


class RunFolder:
    """A run is finished once `metrics` exists."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.model = path / RUN_MODEL
        self.baseline = path / "baseline.safetensors"
        self.checkpoint = path / "checkpoint.safetensors"
        self.metrics = path / "metrics.json"

    def plan(self, config: Config) -> tuple["RunFolder", bool]:
        """The folder in which `config` trains, and whether it resumes there.

        A model that is to be overwritten stays where it is until its successor is complete.
        """
        resumes = self._check(config)
        if resumes or not self.model.exists():
            return self, resumes
        successor = RunFolder(self.path / _REPLACEMENT)
        return successor, successor._changes(config) == []

    def _check(self, config: Config) -> bool:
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
        """Hold the folder against other processes; start it afresh unless `config` resumes it.

        If the block succeeds, the run is finished, and takes the place of any older one.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / ".lock")
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            raise InputError(f"{self.path} is in use by another training run") from None
        try:
            folder, resumes = self.plan(config)
            if not resumes:
                for file in folder._files():
                    file.unlink()
                write_whole(folder.config, config.as_yaml().encode())
            for left_by_a_kill in folder.path.glob(".*.safetensors.*.partial"):
                left_by_a_kill.unlink()
            yield
            folder.checkpoint.unlink(missing_ok=True)
            if folder is not self:
                self._replace_with(folder)
        finally:
            lock.release()

    def _replace_with(self, successor: "RunFolder") -> None:
        """One rename swaps the models, so the folder is never without one."""
        for file in reversed(self._files()):
            if file not in (self.model, self.config):
                file.unlink()
        for file in successor._files():
            file.replace(self.path / file.name)
        with suppress(OSError):  # the user may have put files of their own there
            successor.path.rmdir()

    def _files(self) -> list[Path]:
        # The config goes last, so that a kill while they are removed leaves a run, not strays.
        own = [self.checkpoint, self.model, self.baseline]
        own += [self.path / f"{name}.png" for name in PLOTS]
        own += [self.path / name for name in projector.FILES]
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

"""Reading and writing files so that nobody ever gets half of one."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nnvq_torch.errors import InputError


class FileVersion:
    """A file as it is now. `check` refuses one that has been written or replaced since."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._first = self._now()

    def check(self) -> None:
        """Raise if the file has changed."""
        if self._now() != self._first:
            raise InputError(f"{self.path} changed while it was read: try again once it is whole")

    def _now(self) -> tuple[int, int, int]:
        status = self.path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns


@contextmanager
def unchanged(path: Path) -> Iterator[None]:
    """Fail if the file changes during the block, which is then the cause of any other error too."""
    version = FileVersion(path)
    try:
        yield
    except InputError:
        version.check()
        raise
    version.check()


@contextmanager
def utf8_name(path: Path) -> Iterator[str]:
    """A name for an existing file or folder, for libraries that take only UTF-8."""
    if os.fsencode(path) == str(path).encode(errors="replace"):
        yield str(path)
        return
    descriptor = os.open(path, os.O_RDONLY)  # other names occur only on Unix
    try:
        yield f"/dev/fd/{descriptor}"
    finally:
        os.close(descriptor)


def write_whole(path: Path, content: bytes) -> None:
    """Write `content` through `whole_file`."""
    with whole_file(path) as temporary:
        temporary.write_bytes(content)


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """A temporary name beside `path`, renamed if the block succeeds. Missing folders are made."""
    temporary = _temporary_name(path)
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def whole_folder(path: Path) -> Iterator[Path]:
    """A temporary folder, whose files move to `path` if the block succeeds."""
    merges = path.is_dir()
    # Inside an existing folder, which may be a mount point or have a read-only parent.
    temporary = _temporary_name(path / "nnvq" if merges else path)
    temporary.mkdir()
    try:
        yield temporary
        if not merges:
            temporary.rename(path)
            return
        for file in [file for file in temporary.rglob("*") if file.is_file()]:
            target = path / file.relative_to(temporary)
            target.parent.mkdir(parents=True, exist_ok=True)
            file.replace(target)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def _temporary_name(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}.partial")

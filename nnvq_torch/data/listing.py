"""Which files of a folder hold data."""

from collections.abc import Collection
from pathlib import Path

from nnvq_torch.errors import InputError


def list_files(
    path: Path, kinds: list[Collection[str]], described: str
) -> tuple[list[Path], list[Path]]:
    """The files of the first of `kinds` of suffix that occurs, and the other visible files.

    A file that is named directly is taken whatever its suffix.
    """
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    if not path.is_dir():
        return [path], []
    visible = [
        file
        for file in sorted(path.rglob("*"))
        if file.is_file() and not any(part[0] in ".~" for part in file.relative_to(path).parts)
    ]
    for suffixes in kinds:
        if files := [file for file in visible if file.suffix.lower() in suffixes]:
            return files, [file for file in visible if file.suffix.lower() not in suffixes]
    raise InputError(f"{path} holds no {described}")


def skipped_note(file: Path) -> str:
    """How the commands mention a file that they passed over."""
    return f"of type {file.suffix.lower() or 'unknown'} skipped"

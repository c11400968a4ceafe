"""Which files of a folder hold data. Whatever is passed over is counted."""

import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from nnvq_torch.errors import InputError
from nnvq_torch.tensor_file import is_tensor_file


def list_files(
    path: Path, kinds: Sequence[Collection[str]], described: str
) -> tuple[list[Path], list[str]]:
    """The files of the first of `kinds` of suffix that occurs, and a note for each other entry.

    A file that is named directly is taken whatever its suffix.
    """
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    if not path.is_dir():
        return [path], []
    notes: list[str] = []
    found = sorted(_walk(path, {path.resolve()}, notes))
    for suffixes in kinds:
        if files := [file for file in found if file.suffix.lower() in suffixes]:
            others = [file.suffix.lower() for file in found if file.suffix.lower() not in suffixes]
            return files, notes + [f"of type {suffix or 'unknown'} skipped" for suffix in others]
    raise InputError(f"{path} holds no {described}")


def _walk(folder: Path, visited: set[Path], notes: list[str]) -> Iterator[Path]:
    # Links come last, so that a folder which is also linked to is read under its own name.
    for entry in sorted(folder.iterdir(), key=lambda entry: (os.path.islink(entry), entry)):  # noqa: PTH114
        try:
            if entry.name.startswith((".", "~$")) or entry.name == "__MACOSX":
                notes.append("or folder(s) skipped as hidden or temporary")
            elif entry.is_dir() and entry.resolve() in visited:
                notes.append("skipped as links to a folder that was read already")
            elif entry.is_dir():
                visited.add(entry.resolve())
                yield from _walk(entry, visited, notes)
            elif not entry.is_file():
                notes.append("skipped as broken links or special files")
            elif entry.suffix == ".safetensors" and is_tensor_file(entry):
                notes.append("skipped as models")
            else:
                yield entry
        except PermissionError:
            notes.append("or folder(s) skipped as unreadable")

"""Where the output of each file goes, and what it must never replace."""

from collections import Counter
from pathlib import Path

from nnvq_torch.compression.container import MAGIC
from nnvq_torch.compression.header import Header
from nnvq_torch.data import audio, formats
from nnvq_torch.data.source import Kind
from nnvq_torch.errors import InputError
from nnvq_torch.tensor_file import is_tensor_file

SUFFIX = ".nnvq"


def compressed_name(source: Path, file: Path, target: Path) -> Path:
    """Where `file`, which is `source` or lies in it, is compressed to."""
    return _inside(source, file, target, file.name + SUFFIX) or target


def restored_name(header: Header, source: Path, file: Path, target: Path) -> Path:
    """Where it is decompressed to."""
    own = Path(file.stem)
    suits = own.suffix.lower() in formats.own_suffixes(header)
    name = own.name + ("" if suits else formats.usual_suffix(header))
    output = _inside(source, file, target, name) or target
    if header.kind == Kind.FEATURES and output.suffix.lower() in audio.SUFFIXES:
        return output.with_suffix(".npy")
    formats.check_suffix(header, output.suffix)
    return output


def check_outputs(
    source: Path, target: Path, jobs: dict[Path, Path], force: bool, compresses: bool
) -> None:
    """Refuse outputs, one for each input in `jobs`, that would destroy something."""
    if source.is_dir() and target.exists() and not target.is_dir():
        raise InputError(f"{source} is a folder, so the output must be one, but {target} is a file")
    for output, count in Counter(jobs.values()).most_common(1):
        if count > 1:
            raise InputError(f"{count} files would be written as {output}: rename one")
    inputs = set(map(_identity, jobs))
    for output in filter(Path.exists, jobs.values()):
        if not output.is_file():
            raise InputError(f"the output {output} is not a regular file")
        if _identity(output) in inputs:
            raise InputError(f"the output {output} is the input itself")
        if cause := _protected(output, compresses):
            raise InputError(f"the output {output} is {cause}, which even --force does not replace")
        if not force:
            raise InputError(f"{output} already exists: add --force to replace it")


def _protected(output: Path, compresses: bool) -> str | None:
    """`nnvq compress *.npy` names a second input as the output, and so does `decompress *`."""
    if is_tensor_file(output):
        return "a model"
    with output.open("rb") as file:
        start = file.read(len(MAGIC))
    if not compresses:
        return "a compressed file" if start == MAGIC else None
    is_data = start not in (MAGIC, b"") and output.suffix.lower() in formats.INPUT_SUFFIXES
    return "a data file (to compress several, name their folder)" if is_data else None


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _inside(source: Path, file: Path, target: Path, name: str) -> Path | None:
    """Where a file called `name` goes, if `target` is a folder."""
    if source.is_dir():
        return target / file.relative_to(source).with_name(name)
    return target / name if target.is_dir() else None

"""What the commands say about compressed files. Nothing here imports torch."""

import math
from pathlib import Path
from typing import Any, NamedTuple

from nnvq_torch.compression.container import FORMAT_VERSION, ContainerReader
from nnvq_torch.compression.header import Header, Kind
from nnvq_torch.errors import about
from nnvq_torch.speech import shipped


class FileReport(NamedTuple):
    """One file that was read, and the one that was written."""

    source: Path
    target: Path
    source_bytes: int
    target_bytes: int
    header: Header  # of the compressed one; it has `shape` and `snr_db`


class Report(NamedTuple):
    """What `compress_file` or `decompress_file` did. `str` gives what the command prints."""

    files: list[FileReport]
    notes: list[str]  # what was skipped, resampled or mixed down
    compressed: bool = True

    def __str__(self) -> str:
        lines = []
        for source, target, read, written, header in self.files:
            line = f"{source} -> {target}: {self._sizes(read, written)}"
            if header.block_count:
                line += f", {_rate(header, written if self.compressed else read)}"
            lines.append(line + _snr(header))
        if len(self.files) > 1:
            read, written = (sum(file[i] for file in self.files) for i in (2, 3))  # type: ignore[misc]
            lines.append(f"{len(self.files)} files: {self._sizes(read, written)}")
        return "\n".join(lines)

    def _sizes(self, read: int, written: int) -> str:
        ratio = read / written if self.compressed else written / read
        return f"{read:,} -> {written:,} bytes, ratio {ratio:.1f}"


def describe_compressed(path: Path) -> dict[str, Any]:
    """The facts of a compressed file, all of whose checksums are checked."""
    with about(path), path.open("rb") as file:
        reader = ContainerReader(file)
        blocks = sum(1 for _ in reader.blocks())
    header, audio = reader.header, reader.header.kind == Kind.AUDIO
    facts = {
        "file": "compressed",
        "format_version": FORMAT_VERSION,
        "fingerprint": header.fingerprint.hex(),
        "model": shipped.NAMES.get(header.fingerprint.hex()),
        "content": header.kind.name.lower(),
        "shape": list(header.shape),
        "columns": header.names,
        "sample_rate": header.rate if audio else None,
        "coded_sample_rate": header.coded_rate if audio else None,
        "seconds": header.length / header.rate if audio else None,
        "bytes": reader.size,
        "blocks": blocks,
        "rate": _rate(header, reader.size) if blocks else None,
        "ratio": round(math.prod(header.shape) * header.value_bytes / reader.size, 2),
        "snr_db": header.snr_db,
    }
    return {name: value for name, value in facts.items() if value is not None}


def _rate(header: Header, size: int) -> str:
    if header.kind == Kind.AUDIO:
        return f"{8 * size * header.rate / header.length / 1000:.2f} kbit/s"
    return f"{8 * size / (header.sequences * header.length):.3f} bits a row"


def _snr(header: Header) -> str:
    if header.snr_db is None:
        return ""
    where = f" at {header.coded_rate} Hz" * (header.coded_rate != header.rate)
    return f", SNR {header.snr_db:.2f} dB{where}"

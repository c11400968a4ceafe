"""What the commands say about compressed files."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from nnvq_torch import shipped
from nnvq_torch.compression.container import ContainerReader
from nnvq_torch.compression.header import Header
from nnvq_torch.data.source import Kind
from nnvq_torch.errors import about

if TYPE_CHECKING:  # `nnvq info` answers without torch
    from nnvq_torch.metrics import Fidelity


class FileReport(NamedTuple):
    """One file that was read, and the one that was written."""

    source: Path
    target: Path
    source_bytes: int
    target_bytes: int
    header: Header  # of the compressed one; it has `shape` and `snr_db`
    fidelity: "Fidelity | None" = None  # after compressing: the worst column and the largest error


class Report(NamedTuple):
    """What `compress_file` or `decompress_file` did. `str` gives what the command prints."""

    files: list[FileReport]
    notes: list[str]  # what was skipped, resampled or mixed down
    compressed: bool = True

    def __str__(self) -> str:
        lines = []
        for source, target, read, written, header, fidelity in self.files:
            line = f"{source} -> {target}: {self._sizes(read, written)}"
            if header.block_count:
                line += f", {_rate(header, written if self.compressed else read)}"
            if header.snr_db is not None:
                line += f", SNR {header.snr_db:.2f} dB{_measured_on(header)}"
            lines.append(f"{line}; {fidelity}" if fidelity else line)
        if len(self.files) > 1:
            read = sum(file.source_bytes for file in self.files)
            written = sum(file.target_bytes for file in self.files)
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
        "format_version": header.version,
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
        "rate": _rate(header, reader.size) if header.length and blocks else None,
        "ratio": round(math.prod(header.shape) * header.value_bytes / reader.size, 2),
        "snr_db": header.snr_db,
    }
    return {name: value for name, value in facts.items() if value is not None}


def _rate(header: Header, size: int) -> str:
    if header.kind == Kind.AUDIO:
        return f"{8 * size * header.rate / header.length / 1000:.2f} kbit/s"
    return f"{8 * size / (header.sequences * header.length):.3f} bits a row"


def _measured_on(header: Header) -> str:
    if header.version == 1 and header.coded_rate != header.rate:
        return f" at {header.coded_rate} Hz"
    return " on the features" if header.kind == Kind.FEATURES else ""

"""Tables: reading speed, how the cost grows with rows, columns and files, and what clocks cost."""

import argparse
import tempfile
from collections.abc import Callable
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np

from benchmarks.common import best_seconds, print_table, run_command
from nnvq_torch import CodebookVQ, compress_file, decompress_file, read_sequences, save

_START = datetime(2030, 1, 1)
CLOCKS: dict[str, Callable[[int], object]] = {
    "row number": lambda i: i,
    "`2030-01-01 00:00:01`": lambda i: _START + timedelta(seconds=i),
    "ISO with milliseconds, 250 Hz": lambda i: (_START + timedelta(milliseconds=4 * i)).isoformat(
        timespec="milliseconds"
    ),
    "`31/01/2030 09:15 PM`": lambda i: f"{_START + timedelta(minutes=15 * i):%d/%m/%Y %I:%M %p}",
    "seconds to 4 decimals, 120 Hz": lambda i: f"{i / 120:.4f}",
    "seconds in full, 360 Hz": lambda i: i / 360,
    "Unix nanoseconds": lambda i: 1_900_000_000_000_000_000 + 7_812_500 * i,
}


def write_table(
    path: Path, rows: int, columns: int, clock: Callable[[int], object] | None = None
) -> Path:
    """Columns c0, c1... of noise with four decimals, after any clock."""
    values = np.random.default_rng(0).normal(20, 3, (min(rows, 10_000), columns))
    lines = [",".join(f"{value:.4f}" for value in row) + "\n" for row in values]
    path.parent.mkdir(exist_ok=True)
    with path.open("w") as file:
        file.write(("time," if clock else "") + ",".join(f"c{i}" for i in range(columns)) + "\n")
        for i in range(rows):
            file.write((f"{clock(i)}," if clock else "") + lines[i % len(lines)])
    return path


def reading_rows(folder: Path) -> list[list[object]]:
    """Uses only what every release has, so that it can be run on an older one too."""
    stamps = CLOCKS["`2030-01-01 00:00:01`"]
    cases = {
        "1,000,000 rows of 2 numbers": (1_000_000, 2, None),
        "300,000 rows of 8 numbers": (300_000, 8, None),
        "the same after a date and time": (300_000, 8, stamps),
        "20,000 rows of 128 numbers": (20_000, 128, None),
    }
    rows: list[list[object]] = []
    for name, (length, columns, clock) in cases.items():
        path = write_table(folder / "read.csv", length, columns, clock)
        names = [f"c{i}" for i in range(columns)]
        seconds = best_seconds(lambda p=path, n=names: read_sequences(p, columns=n), 3)
        rows.append([name, f"{seconds:.2f}", round(path.stat().st_size / seconds / 1e6)])
    return rows


def growth_rows(folder: Path, model: CodebookVQ) -> list[list[object]]:
    def seconds(source: Path) -> list[float]:
        packed, copy = folder / f"{source.stem}.nnvq", folder / f"{source.stem}-copy{source.suffix}"
        options = {"force": True, "columns": ["c0", "c1"]}
        return [
            best_seconds(lambda: compress_file(model, source, packed, **options), 1),
            best_seconds(lambda: decompress_file(model, packed, copy, force=True), 1),
        ]

    def files(count: int) -> Path:
        paths = [write_table(folder / f"n{count}" / f"{i}.csv", 500, 2) for i in range(count)]
        return paths[0].parent

    cases = {
        "200,000 rows, and 2,000,000": lambda n: write_table(folder / "r.csv", 200_000 * n, 2),
        "4,000 columns, and 40,000": lambda n: write_table(folder / "c.csv", 100, 4000 * n),
        "20 files, and 200": lambda n: files(20 * n),
    }
    rows: list[list[object]] = []
    for name, make in cases.items():
        small, large = seconds(make(1)), seconds(make(10))
        rows.append([name, *(f"{b / a:.1f}" for a, b in zip(small, large, strict=True))])
    return rows


def memory_rows(folder: Path, model: CodebookVQ) -> list[list[object]]:
    save(model, folder / "model.safetensors")
    rows: list[list[object]] = []
    for count in (500_000, 5_000_000):
        write_table(folder / "x.csv", count, 2, CLOCKS["row number"])
        commands = "compress x.csv x.nnvq", "decompress x.nnvq y.csv"
        options = " --model model.safetensors --force"
        rows.append(
            [f"{count:,}", *(round(run_command(c + options, str(folder))[1]) for c in commands)]
        )
    return rows


def clock_rows(folder: Path, model: CodebookVQ) -> list[list[object]]:
    def bits(clock: Callable[[int], object] | None) -> float:
        path = write_table(folder / "clock.csv", 100_000, 2, clock)
        report = compress_file(model, path, folder / "clock.nnvq", force=True)
        return 8 * report.files[0].target_bytes / 100_000

    without = bits(None)
    return [[name, f"{bits(clock) - without:.3f}"] for name, clock in CLOCKS.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="reading, growth, memory or clocks (default: all)")
    parts = parser.parse_args().parts or ["reading", "growth", "memory", "clocks"]
    model = CodebookVQ(2, 256).fit(np.random.default_rng(1).normal(20, 3, (20_000, 2)))
    commands = ["compress", "decompress"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if "reading" in parts:
            print_table("read_sequences", ["", "seconds", "MB/s"], reading_rows(folder))
        if "growth" in parts:
            print_table("Time for ten times as much", ["", *commands], growth_rows(folder, model))
        if "memory" in parts:
            print_table("Peak MB", ["rows", *commands], memory_rows(folder, model))
        if "clocks" in parts:
            print_table("A kept clock", ["", "bits a row"], clock_rows(folder, model))


if __name__ == "__main__":
    main()

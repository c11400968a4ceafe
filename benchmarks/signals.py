"""The signal codec beside SZ3, zfp and a wavelet coder, by the sizes of real files.

python -m benchmarks.signals DATA [sizes] [errors] [fitted] [speed] [memory]
"""

import argparse
import functools
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import soundfile
from pysz import sz
from scipy.stats import gmean

from benchmarks import datasets, synthetic
from benchmarks.common import best_seconds, print_table, run_command, run_jobs
from benchmarks.signal_peers import PEERS, bytes_at_error, bytes_at_snr, sz3_config
from nnvq_torch import (
    SignalCodec,
    compress,
    compress_file,
    decompress,
    decompress_file,
    read_sequences,
    snr_db,
)

SNRS = (20, 25, 30, 35, 40)
ERRORS = (0.2, 0.05, 0.0125, 0.003)  # as shares of a recording's standard deviation
FITTED = {"ecg": 2, "mocap": 8, "mel": 32, "mel, joined": 32}  # bits a row
REAL, MADE_UP = ("ecg", "mocap", "audio"), ("eeg", "sensors", "vibration")


@functools.cache
def recordings(folder: Path, name: str, split: str = "test") -> list[np.ndarray]:
    """Each is float32 `[T, channels]`. The made-up ones have seeds that training did not."""
    if name in MADE_UP:
        rng = np.random.default_rng([1, MADE_UP.index(name)])
        return [synthetic.KINDS[name](rng, 20_000).astype(np.float32) for _ in range(4)]
    if name == "mel":
        return [x.numpy() for x in datasets.load(folder, "speech", split)]
    if name == "mel, joined":
        return [datasets.mel_frames(folder, split, 40).numpy()]
    found = read_sequences(folder / ("speech" if name == "audio" else name) / split)
    return [x.numpy() for x in (found[:4] if name == "audio" else found)]


def size_ratios(job: tuple[Path, str, int]) -> list[float]:
    """Our bits a value and our share of each peer's bytes, in geometric mean."""
    folder, name, snr = job
    rows = []
    for x in recordings(folder, name):
        data = compress(None, x, snr=snr)
        assert snr_db(x, decompress(None, data)) >= snr
        rows.append([8 * len(data) / x.size, *(len(data) / bytes_at_snr(p, x, snr) for p in PEERS)])
    return gmean(rows).tolist()


def sizes(folder: Path) -> None:
    jobs = [(folder, name, snr) for name in REAL + MADE_UP for snr in SNRS]
    found = np.reshape(run_jobs(size_ratios, jobs, None), (-1, len(SNRS), 1 + len(PEERS)))
    header = ["", "bits a value at 30 dB", *(f"SZ3, {snr} dB" for snr in SNRS), *PEERS]
    rows = [
        [name, each[SNRS.index(30), 0], *each[:, 1], *gmean(each[:, 1:])]
        for name, each in zip(REAL + MADE_UP, found, strict=True)
    ]
    print_table("Our share of each peer's bytes, at equal SNR", header, rows)


def error_ratios(job: tuple[Path, str, float]) -> list[float]:
    folder, name, share = job
    rows = []
    for x in recordings(folder, name):
        largest = share * float(np.sqrt(x.var(0).mean()))
        data = compress(None, x, max_error=largest)
        assert np.abs(decompress(None, data).double().numpy() - x).max() <= largest
        rows.append([len(data) / bytes_at_error(peer, x, largest) for peer in ("SZ3", "zfp")])
    return gmean(rows).tolist()


def errors(folder: Path) -> None:
    jobs = [(folder, name, share) for name in REAL + MADE_UP for share in ERRORS]
    found = np.reshape(run_jobs(error_ratios, jobs, None), (-1, len(ERRORS), 2))
    header = ["", *(f"SZ3, {share:.2%}" for share in ERRORS), "SZ3", "zfp"]
    rows = [[n, *each[:, 0], *gmean(each)] for n, each in zip(REAL + MADE_UP, found, strict=True)]
    print_table("Our share of each peer's bytes, at equal largest error", header, rows)


def fitted_row(job: tuple[Path, str]) -> list[object]:
    """Each test recording is a file of at most so many bits a row."""
    folder, name = job
    train, test = (recordings(folder, name, split) for split in ("train", "test"))
    row: list[object] = [name, FITTED[name]]
    for model in (None, SignalCodec(test[0].shape[1]).fit(train)):
        copies = [decompress(model, compress(model, x, bits=FITTED[name])) for x in test]
        row.append(snr_db(np.concatenate(test), np.concatenate(copies)))
    return row


def fitted(folder: Path) -> None:
    rows = run_jobs(fitted_row, [(folder, name) for name in FITTED], None)
    print_table("SNR in dB of the test split", ["", "bits a row", "no model", "fitted"], rows)


def speed(folder: Path) -> None:
    rows = []
    for name in REAL + MADE_UP:
        data = recordings(folder, name)
        bounds = [0.05 * float(x.std()) for x in data]
        targets = [[{"snr": snr}] * len(data) for snr in (20, 30, 40)]
        targets += [[{"bits": x.shape[1]} for x in data], [{"max_error": e} for e in bounds]]
        files = [compress(None, x, snr=40) for x in data]
        flat = [np.ascontiguousarray(x.T).ravel() for x in data]
        packed = [sz.compress(x, sz3_config(e))[0] for x, e in zip(flat, bounds, strict=True)]
        works = [(lambda x, t: compress(None, x, **t), data, each) for each in targets]
        works.append((lambda file, _: decompress(None, file), files, data))
        works.append((lambda x, e: sz.compress(x, sz3_config(e)), flat, bounds))
        works.append((lambda p, x: sz.decompress(p, x.dtype, x.shape), packed, flat))
        seconds = [best_seconds(lambda work=work: list(map(*work)), 3) for work in works]
        rows.append([name, *(f"{sum(x.size for x in data) / s / 1e6:.1f}" for s in seconds)])
    header = ["", "20 dB", "30 dB", "40 dB", "1 bit", "5% error", "decompress", "SZ3", "SZ3 back"]
    print_table("Millions of values a second", header, rows)
    file_speed(np.concatenate(recordings(folder, "ecg")))


def file_speed(x: np.ndarray) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        path, packed = Path(scratch, "x"), Path(scratch, "x.nnvq")
        np.save(path, x)
        table = pa.table(list(x.T.astype(np.float64).round(3)), ["first", "second"])
        pyarrow.csv.write_csv(table, path.with_suffix(".csv"))
        soundfile.write(path.with_suffix(".wav"), x / 8, 8000)
        for suffix in (".npy", ".csv", ".wav"):
            source, copy = path.with_suffix(suffix), Path(scratch, f"copy{suffix}")
            works = (
                functools.partial(compress_file, None, source, packed, snr=30, force=True),
                functools.partial(decompress_file, None, packed, copy, force=True),
            )
            rows.append(
                [suffix, *(f"{x.size / best_seconds(work, 3) / 1e6:.1f}" for work in works)]
            )
    print_table("The same for the ECG as one file, at 30 dB", ["", "compress", "decompress"], rows)


def memory(folder: Path) -> None:
    x, rows = np.concatenate(recordings(folder, "ecg")), []
    with tempfile.TemporaryDirectory() as scratch:
        for copies in (2, 20, 60):
            np.save(Path(scratch, "x.npy"), np.tile(x, (copies, 1)))
            commands = "compress x.npy x.nnvq --force", "decompress x.nnvq y.npy --force"
            found = [run_command(command, scratch) for command in commands]
            rows.append([f"{copies * x.size:,}", *(f"{v:.0f}" for pair in found for v in pair)])
    header = ["values", "compress s", "compress MB", "decompress s", "decompress MB"]
    print_table("The commands, with start-up", header, rows)


def main() -> None:
    parts = {part.__name__: part for part in (sizes, errors, fitted, speed, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    options = parser.parse_args()
    for name in options.parts:
        parts[name](options.data)


if __name__ == "__main__":
    main()

"""The shipped speech models beside AMR-NB, Speex and Opus: rate, quality and speed.

Needs sox with libsox-fmt-all, speex and ffmpeg. Rates are from file sizes, except that Speex and
Opus are not charged for their Ogg pages.
"""

import argparse
import functools
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import soundfile
import torch
from pystoi import stoi
from scipy.signal import correlate, resample_poly
from torch import Tensor

from benchmarks.common import best_seconds, print_table, run_command, run_jobs
from nnvq_torch import compress, decompress, load, read_sequences
from nnvq_torch.shipped import NAMES, SIGNAL
from nnvq_torch.speech.quality import quality

RATE = 8000
MODELS = [name for name in NAMES.values() if name != SIGNAL]
_MAX_DELAY = 400
_FFMPEG = "ffmpeg -loglevel error -y"


def _amr(mode: int) -> tuple[str, str, str]:
    rate = [4750, 5150, 5900, 6700, 7400, 7950, 10200, 12200][mode]
    return f"AMR-NB {rate / 1000:g}", f"sox in.wav -C {mode} x.amr-nb", "sox x.amr-nb out.wav"


def _speex(name: str, options: str) -> tuple[str, str, str]:
    return (
        f"Speex {name}",
        f"speexenc -n --comp 10 {options} in.wav x.ogg",
        "speexdec x.ogg out.wav",
    )


def _opus(rate: int, vbr: str) -> tuple[str, str, str]:
    options = f"-c:a libopus -b:a {rate} -vbr {vbr} -frame_duration 60 -application audio"
    name = f"Opus {rate / 1000:g}" + ", variable" * (vbr == "on")
    return name, f"{_FFMPEG} -i in.wav {options} x.ogg", f"{_FFMPEG} -i x.ogg -ar {RATE} out.wav"


PEERS = {
    name: commands
    for name, *commands in [
        *(_amr(mode) for mode in (0, 2, 5, 7)),
        *(_speex(f"{rate / 1000:g}", f"--bitrate {rate}") for rate in (3950, 5950, 8000)),
        *(_speex(f"variable, quality {q}", f"--vbr --dtx --quality {q}") for q in (1, 2, 4)),
        *(_opus(rate, "off") for rate in (6000, 8000)),
        *(_opus(rate, "on") for rate in (6000, 8000, 9300)),
    ]
}


def run(command: str, folder: Path) -> None:
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)


def payload_bytes(file: Path) -> int:
    """A file's size; for Ogg, that of its audio packets alone."""
    content = file.read_bytes()
    if file.suffix != ".ogg":
        return len(content)
    position = total = 0
    while position < len(content):
        count = content[position + 26]
        size = sum(content[position + 27 : position + 27 + count])
        total += size * any(content[position + 6 : position + 14])  # headers have no time
        position += 27 + count + size
    return total


def through_peer(name: str, x: Tensor) -> tuple[Tensor, int]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        soundfile.write(folder / "in.wav", x.numpy(), RATE)
        for command in PEERS[name]:
            run(command, folder)
        y = soundfile.read(folder / "out.wav", dtype="float32")[0]
        return torch.from_numpy(y), payload_bytes(next(folder.glob("x.*")))


def through_ours(name: str, x: Tensor) -> tuple[Tensor, int]:
    data = compress(load(name), x)
    return decompress(None, data), len(data)


def aligned(x: Tensor, y: Tensor) -> Tensor:
    y = torch.nn.functional.pad(y, (_MAX_DELAY, len(x) + _MAX_DELAY))[: len(x) + 2 * _MAX_DELAY]
    delay = int(correlate(y.numpy(), x.numpy(), "valid").argmax())
    return y[delay : delay + len(x)]


def recordings(folder: Path) -> list[Tensor]:
    return [x[:, 0] for x in read_sequences(folder, sample_rate=RATE)]


def quality_row(job: tuple[str, Path]) -> list[object]:
    name, folder = job
    xs = recordings(folder)
    results = [(through_peer if name in PEERS else through_ours)(name, x) for x in xs]
    ys = [aligned(x, y) for x, (y, _) in zip(xs, results, strict=True)]
    scores = [stoi(x.numpy(), y.numpy(), RATE) for x, y in zip(xs, ys, strict=True)]
    rate = 8 * sum(size for _, size in results) * RATE / sum(map(len, xs)) / 1000
    figures = quality(zip(xs, ys, strict=True))
    return [name, rate, f"{np.mean(scores):.3f}", f"{min(scores):.3f}", *figures[1:]]


def report_speed(folder: Path) -> None:
    speech = torch.cat(recordings(folder))
    clips = [speech.repeat(1 + n * RATE // len(speech))[: n * RATE] for n in (5, 60, 600)]

    def times_real_time(x: Tensor, *works: Callable[[], object]) -> str:
        return " / ".join(f"{len(x) / RATE / best_seconds(work, 3):.0f}" for work in works)

    def ours(name: str, x: Tensor) -> str:
        model = load(name)
        data = compress(model, x)
        return times_real_time(x, lambda: compress(model, x), lambda: decompress(model, data))

    def peer(name: str, x: Tensor) -> str:
        with tempfile.TemporaryDirectory() as scratch:
            soundfile.write(Path(scratch, "in.wav"), x.numpy(), RATE)
            return times_real_time(
                x, *(functools.partial(run, c, Path(scratch)) for c in PEERS[name])
            )

    rows: list[list[object]] = [[name, *(ours(name, x) for x in clips)] for name in MODELS]
    peers = ("AMR-NB 4.75", "Speex 5.95", "Opus 8, variable")
    rows += [[name, *(peer(name, x) for x in clips)] for name in peers]
    print_table("Encoding / decoding, times real time", ["codec", "5 s", "1 min", "10 min"], rows)
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for minutes in (0.1, 10, 30, 90):
            x = resample_poly(np.resize(speech.numpy(), int(minutes * 60 * RATE)), 2, 1)
            soundfile.write(Path(scratch, "x.wav"), x, 2 * RATE)
            commands = "compress x.wav x.nnvq --model speech-high", "decompress x.nnvq y.wav"
            runs = (run_command(f"{c} --force --device cpu", scratch) for c in commands)
            rows.append([f"{minutes:g}", *("{:.1f} s, {:.0f} MB".format(*run) for run in runs)])
    print_table(
        "The commands on 16 kHz WAV, with start-up", ["minutes", "compress", "decompress"], rows
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", type=Path, help="a folder of test recordings")
    folder = parser.parse_args().speech
    rows = run_jobs(quality_row, [(name, folder) for name in [*MODELS, *PEERS]], None)
    header = ["codec", "kbit/s", "STOI", "worst STOI", "segmental SNR", "spectral distortion"]
    print_table("Quality", header, rows)


if __name__ == "__main__":
    main()

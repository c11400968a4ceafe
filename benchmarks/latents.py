"""The quantizers on the latents of Mimi and Whisper, beside faiss's residual quantizer."""

import argparse
import functools
import time
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks import peers, pretrained
from benchmarks.common import print_table
from nnvq_torch import CodebookVQ, PredictiveNNVQ, Quantizer, frame_correlation, snr_db

STAGES = (1, 4, 16)
PEER_STAGES = (1, 2, 4, 6, 8, 12, 16)
_TEST_FRAMES = 8000


def snr_on(model: Quantizer, test: list[Tensor], beam: int) -> float:
    x = pad_sequence(test, batch_first=True)
    mask = torch.arange(x.shape[1]) < torch.tensor([len(sequence) for sequence in test])[:, None]
    return snr_db(x[mask], model.decode(model.encode(x, mask, beam, lookahead=0))[mask])


def peers_bits(snr: float, peer_snrs: list[float]) -> str:
    """What faiss needs for this SNR, interpolated in the log of the rate."""
    if snr > peer_snrs[-1]:
        return f"over {8 * PEER_STAGES[-1]}"
    return f"{8 * 2 ** np.interp(snr, peer_snrs, np.log2(PEER_STAGES)):.0f}"


def report(folder: Path, cache: Path, name: str) -> None:
    train, test = (pretrained.load(folder, name, split, cache) for split in ("train", "test"))
    test = [sequence[: _TEST_FRAMES // len(test)] for sequence in test]
    frames, dim = torch.cat(test), test[0].shape[1]
    decoded = peers.faiss_residual(torch.cat(train), frames, list(PEER_STAGES))
    peer_snrs = list(map(functools.partial(snr_db, frames), decoded))

    def row(stages: int) -> list[object]:
        plain = CodebookVQ(dim, 256, stages=stages).fit(train)
        started = time.perf_counter()
        model = PredictiveNNVQ(dim, 256, stages=stages).fit(train)
        seconds, snr = time.perf_counter() - started, snr_on(model, test, 32)
        others = snr_on(plain, test, 32), peer_snrs[PEER_STAGES.index(stages)]
        figures = snr_on(model, test, 1), snr, *others, peers_bits(snr, peer_snrs)
        return [8 * stages, *figures, f"{seconds:.0f}"]

    header = ["bits", "`PredictiveNNVQ`, beam 1", "beam 32", "`CodebookVQ`", "faiss"]
    header += ["faiss's bits for our SNR", "`fit` seconds"]
    title = f"{name}: {dim} dimensions, frame correlation {frame_correlation(train):.2f}"
    print_table(title, header, map(row, STAGES))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data sets")
    parser.add_argument("--cache", type=Path, default=Path("runs/benchmarks/latents"))
    parser.add_argument("--only", nargs="+", choices=["whisper", "mimi"])
    options = parser.parse_args()
    print(f"{torch.get_num_threads()} threads; faiss on OpenBLAS: {peers.choose_faiss_blas()}")
    for name in options.only or ["whisper", "mimi"]:
        report(options.data, options.cache, name)


if __name__ == "__main__":
    main()

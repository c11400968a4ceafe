"""Each way to code with each quantizer, beside the fastest peer that is as accurate."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks import peers
from benchmarks.common import best_seconds, milliseconds, print_table
from benchmarks.datasets import mel_frames
from nnvq_torch import (
    NNVQ,
    BinaryTreeVQ,
    CodebookVQ,
    GeneticTreeVQ,
    PredictiveNNVQ,
    Quantizer,
    compress,
    decompress,
    snr_db,
)

DIM = 24
_VECTORS, _SAMPLE = 300_000, 30_000
_ROW = 300  # frames of each sequence in a batch


class Peer(NamedTuple):
    """`prepare` turns frames into the peer's own kind of input."""

    snr: float
    prepare: Callable[[Tensor], Any]
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


def rivals(train: Tensor, test: Tensor) -> list[Peer]:
    """Residual quantizers of 1 to 4 stages: `ResidualVQ`, and faiss at two beams."""
    import faiss

    found = []

    def add(*functions: Callable[[Any], Any]) -> None:
        prepare, encode, decode = functions
        output = torch.as_tensor(decode(encode(prepare(test)))).reshape(test.shape)
        found.append(Peer(snr_db(test, output), *functions))

    for layer in peers.trained_residual_vqs(train, [1, 2, 3, 4]):
        add(
            lambda x: x[None].split(4096, 1),
            lambda blocks, layer=layer: torch.cat([layer(block)[1] for block in blocks], 1),
            layer.get_output_from_indices,
        )
    longest = faiss.ResidualQuantizer(DIM, 4, 8)
    longest.train(train[::3].contiguous().numpy())
    for stages, beam in [(1, 1), *((n, beam) for n in (2, 3, 4) for beam in (1, 5))]:
        quantizer = faiss.ResidualQuantizer(DIM, stages, 8)
        quantizer.initialize_from(longest)
        quantizer.max_beam_size = beam
        add(Tensor.numpy, quantizer.compute_codes, quantizer.decode)
    words = faiss.vector_to_array(longest.codebooks).reshape(4, 256, DIM)[0]
    index = faiss.IndexFlatL2(DIM)
    index.add(words)
    add(Tensor.numpy, lambda x: index.search(x, 1)[1][:, 0], lambda codes: words.take(codes, 0))
    return found


def peer_seconds(candidates: list[Peer], x: Tensor) -> tuple[float, float]:
    """The best times to encode and to decode."""
    times = []
    for peer in candidates:
        given = peer.prepare(x)
        codes = peer.encode(given)
        works = functools.partial(peer.encode, given), functools.partial(peer.decode, codes)
        times.append([best_seconds(work, 2, 1) for work in works])
    return min(time[0] for time in times), min(time[1] for time in times)


def model_rows(
    name: str, model: Quantizer, frames: Tensor, others: list[Peer]
) -> tuple[list[object], list[object]]:
    """Its rows of the two tables: for many vectors, and for one."""
    x, batch = frames[:_VECTORS], frames[:_VECTORS].view(-1, _ROW, DIM)
    codes, packed = model.encode(batch), compress(model, x)
    sample = slice(_SAMPLE // _ROW)  # the frames on which the peers were measured
    snr = snr_db(batch[sample], model.decode(codes[sample]))
    adequate = [peer for peer in others if peer.snr >= min(snr - 0.2, max(p.snr for p in others))]
    candidates = [peer for peer in adequate if peer.snr < min(p.snr for p in adequate) + 2]
    works = (
        lambda: model.encode(batch),
        lambda: compress(model, x),
        lambda: model.decode(codes),
        lambda: decompress(model, packed),
    )
    encoding, compressing, decoding, decompressing = (best_seconds(work, 3, 1) for work in works)
    peer_encoding, peer_decoding = peer_seconds(candidates, x)
    many = encoding, compressing, peer_encoding, decoding, decompressing, peer_decoding
    frame, code = x[:1], codes[0, :1]
    encoding, decoding = map(
        best_seconds, (lambda: model.encode_chunk(frame), lambda: model.decode_chunk(code))
    )
    peer_encoding, peer_decoding = peer_seconds(candidates, frame)
    one = (f"{1e6 * time:.1f}" for time in (encoding, peer_encoding, decoding, peer_decoding))
    return [name, f"{snr:.1f}", *map(milliseconds, many)], [name, *one]


@torch.no_grad()
def report(folder: Path) -> None:
    train, test = (mel_frames(folder, split, DIM) for split in ("train", "test"))
    train, test = train - train.mean(0), (test - train.mean(0)).repeat(6, 1)
    others = rivals(train, test[:_SAMPLE])
    models = {
        "`CodebookVQ`, 1 stage": (CodebookVQ(DIM, 256), {}),
        "`CodebookVQ`, 3 stages": (CodebookVQ(DIM, 256, stages=3), {}),
        "`GeneticTreeVQ`": (GeneticTreeVQ(DIM, max_leaves=2000), {}),
        "`BinaryTreeVQ`": (BinaryTreeVQ(DIM, max_leaves=2000), {}),
        "`PredictiveNNVQ`": (PredictiveNNVQ(DIM, 256), {"steps": 500}),
        "`NNVQ`": (NNVQ(DIM, 64), {"steps": 300}),
    }
    rows = [
        model_rows(name, model.fit(train, **settings), test, others)
        for name, (model, settings) in models.items()
    ]
    many, one = zip(*rows, strict=True)
    header = ["`encode`", "`compress`", "peer encodes", "`decode`", "`decompress`", "peer decodes"]
    print_table(f"ms for {_VECTORS:,} vectors", ["model", "SNR dB", *header], many)
    header = ["`encode_chunk`", "peer encodes", "`decode_chunk`", "peer decodes"]
    print_table("µs for one vector", ["model", *header], one)

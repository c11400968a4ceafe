"""Large trees beside faiss and scikit-learn, and how their design scales."""

import argparse
import functools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from sklearn.cluster import BisectingKMeans
from torch import Tensor

from benchmarks import datasets
from benchmarks.common import best_seconds, peak_megabytes, print_table, run_jobs
from benchmarks.peers import choose_faiss_blas
from nnvq_torch import CodebookVQ, GeneticTreeVQ, gauss_markov, nearest, snr_db


def seconds_for(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def compare(train: Tensor, test: Tensor, leaves: int) -> Iterator[list[Any]]:
    import faiss

    def row(name: str, design: float | str, search: Callable[[], Any], words: Any) -> list[Any]:
        decoded = torch.as_tensor(words)[torch.as_tensor(search()).flatten().long()]
        return [name, design, snr_db(test, decoded), f"{1e3 * best_seconds(search, 9):.1f}"]

    dim, queries = train.shape[1], test.numpy()
    GeneticTreeVQ(dim, max_leaves=64).fit(train[:5000])  # loads the kernels
    tree = GeneticTreeVQ(dim, max_leaves=leaves)
    design, words = seconds_for(lambda: tree.fit(train)), tree.tree.codebook
    default = row("`GeneticTreeVQ`", design, lambda: tree.encode(test), words)
    yield default
    for beam in (1, 4):
        yield row(f"at beam {beam}", "", functools.partial(tree.encode, test, beam=beam), words)
    means = faiss.Kmeans(dim, leaves, niter=20, min_points_per_centroid=1)
    design, words = seconds_for(lambda: means.train(train.numpy())), means.centroids
    yield row("faiss k-means, flat", design, lambda: means.index.search(queries, 1)[1], words)
    graphs = []
    for links in (8, 16, 32):
        graph = faiss.IndexHNSWFlat(dim, links)
        graph.hnsw.efConstruction = 200
        graph.add(words)
        for graph.hnsw.efSearch in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64):
            if snr_db(test, words[graph.search(queries, 1)[1][:, 0]]) >= default[2] - 0.005:
                break
        name = f"faiss HNSW, M={links}, efSearch={graph.hnsw.efSearch}"
        graphs.append(row(name, "", lambda graph=graph: graph.search(queries, 1)[1], words))
    yield min(graphs, key=lambda cells: float(cells[-1]))
    peer = BisectingKMeans(leaves, random_state=0)
    design = seconds_for(lambda: peer.fit(train.numpy()))
    yield row("`BisectingKMeans`", design, lambda: peer.predict(queries), peer.cluster_centers_)


def as_an_index(train: Tensor, test: Tensor) -> Iterator[list[Any]]:
    """A tree over 4,096 given codewords, beside faiss's flat search of them."""
    import faiss

    codebook, queries = CodebookVQ(train.shape[1], 4096).fit(train).codebooks[0], test.numpy()
    flat, tree = faiss.IndexFlatL2(train.shape[1]), GeneticTreeVQ.from_codebook(codebook)
    flat.add(codebook.numpy())
    exact, theirs = nearest(test, codebook), best_seconds(lambda: flat.search(queries, 1), 9)
    for beam in (2, 4, tree.beam, 12):
        search = functools.partial(tree.encode, test, beam=beam)
        found, ours = (search()[:, 0] == exact).float().mean(), best_seconds(search, 9)
        yield [beam, f"{found:.1%}", f"{theirs / ours:.1f}x"]


def wide_row(dim: int) -> list[Any]:
    train, test = gauss_markov(110_000, dim).split([100_000, 10_000])
    models = GeneticTreeVQ(dim, max_leaves=1024), CodebookVQ(dim, 1024)
    return [dim, models[0].beam, *(snr_db(test, m.fit(train)(test).quantized) for m in models)]


def scaling(folder: Path, job: tuple[int, int]) -> list[Any]:
    """The speech frames, repeated with a little noise."""
    copies, leaves = job
    frames = torch.cat(datasets.load(folder, "speech", "train"))
    x = torch.empty(copies, *frames.shape).normal_(0, 0.3, generator=torch.manual_seed(0))
    x += frames
    GeneticTreeVQ(x.shape[2], max_leaves=64).fit(frames[:5000])
    before, tree = peak_megabytes(), GeneticTreeVQ(x.shape[2], max_leaves=leaves)
    seconds = seconds_for(lambda: tree.fit(x))
    sizes = (f"{size:.0f}" for size in (x.nbytes / 1e6, peak_megabytes() - before))
    return [f"{x[..., 0].numel():,}", tree.codebook_size, seconds, *sizes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data sets")
    folder = parser.parse_args().data
    work, jobs = functools.partial(scaling, folder), [(1, 4096), (10, 4096), (10, 65_536)]
    header = ["vectors", "leaves", "seconds", "data MB", "extra peak MB"]
    print_table("Design on one core", header, (run_jobs(work, [job], 1)[0] for job in jobs))
    print(f"\n{torch.get_num_threads()} threads; faiss on OpenBLAS kernels: {choose_faiss_blas()}")
    for name, leaves in (("speech", 4096), ("sift", 512)):
        train, test = (torch.cat(datasets.load(folder, name, s)) for s in ("train", "test"))
        title = f"{name}: {leaves} leaves, {len(train):,} training and {len(test):,} test vectors"
        print_table(
            title, ["", "design s", "test SNR dB", "encode ms"], compare(train, test, leaves)
        )
        if name == "speech":
            header = ["beam", "finds the nearest", "times as fast as faiss"]
            print_table("`from_codebook`", header, as_an_index(train, test))
    header = ["dim", "beam", "tree's SNR dB", "k-means' SNR dB"]
    print_table("1,024 codewords of a Gauss-Markov source", header, map(wide_row, (64, 256)))


if __name__ == "__main__":
    main()

import tracemalloc

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from nnvq_torch import PredictiveNNVQ
from nnvq_torch.data.sequences import Sequences

lengths = st.lists(st.integers(0, 60), min_size=1, max_size=50).filter(any)


def numbered(lengths):
    return Sequences.of(torch.arange(float(sum(lengths)))[:, None].split(lengths), 1)


def numbers(data):
    return sorted(data.vectors(torch.empty(0)).flatten().tolist()) if len(data) else []


@given(lengths, st.integers(1, 20))
def test_segments_cover_every_vector_once_and_in_order(lengths, length):
    pieces = numbered(lengths).segments(length)
    x, mask = pieces.padded(torch.empty(0))
    assert pieces.lengths.max() <= length
    assert x[mask].flatten().tolist() == list(range(sum(lengths)))


@given(lengths, st.floats(0.05, 0.9))
def test_a_split_shares_no_vector_and_loses_none(lengths, share):
    rest, held = numbered(lengths).split(share, np.random.default_rng(0))
    assert sorted(numbers(rest) + numbers(held)) == list(range(sum(lengths)))
    assert rest.total and held.total <= 1.5 * share * sum(lengths)


@given(lengths, st.integers(1, 100), st.integers(1, 8))
def test_a_subset_is_about_the_size_asked_for(lengths, vectors, length):
    subset = numbered(lengths).subset(vectors, length, np.random.default_rng(0))
    assert min(vectors, sum(lengths)) <= subset.total < vectors + length
    assert set(numbers(subset)) <= set(range(sum(lengths)))


def test_fit_reads_a_mapped_file_in_place(tmp_path):
    mapped = np.lib.format.open_memmap(tmp_path / "big.npy", "w+", "f4", (8_000_000, 8))
    PredictiveNNVQ(8, 4, hidden=4).fit(mapped[:99], steps=1)  # loads code, which is not the data
    tracemalloc.start()
    PredictiveNNVQ(8, 4, hidden=4).fit(mapped, steps=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < mapped.nbytes / 8

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import resample_poly

from nnvq_torch.data.blocks import regrouped, resampled


@given(st.lists(st.integers(0, 9)), st.integers(1, 7), st.integers(0, 9))
def test_regrouped_blocks_tile_the_stream(sizes, rows, overlap):
    whole = np.arange(sum(sizes))
    starts = range(0, len(whole) and max(1, len(whole) - overlap), rows)
    found = regrouped(np.split(whole, np.cumsum(sizes, dtype=int)), rows, overlap)
    assert [list(b) for b in found] == [list(whole[i : i + rows + overlap]) for i in starts]


@pytest.mark.parametrize("rates", [(16000, 8000), (8000, 44100), (44100, 8000), (8001, 8000)])
@pytest.mark.parametrize("length", [1, 50, 3000, 60_000])
def test_resampling_in_blocks_equals_resampling_the_whole(rates, length, monkeypatch):
    monkeypatch.setattr("nnvq_torch.data.blocks._RESAMPLED_AT_ONCE", 500)
    x = np.random.default_rng(0).standard_normal((length, 2)).astype(np.float32)
    found = np.concatenate(list(resampled(np.array_split(x, 7), *rates)))
    np.testing.assert_allclose(found, resample_poly(x, *rates[::-1]), atol=1e-5)

import numpy as np
import pytest

from nnvq_torch.data.gauss_markov import (
    block_bound_db,
    gauss_markov,
    rate_distortion_db,
    shannon_lower_bound_db,
)


def test_the_source_has_unit_innovations_and_the_stated_correlation():
    x = gauss_markov(100_000).flatten().numpy()
    innovations = x[1:] - 0.9 * x[:-1]
    assert innovations.var() == pytest.approx(1, abs=0.01)
    assert np.corrcoef(innovations, x[:-1])[0, 1] == pytest.approx(0, abs=0.005)


def test_the_bounds_have_their_known_values():
    assert shannon_lower_bound_db(0.9, 1) == pytest.approx(13.23, abs=0.005)
    blocks = [block_bound_db(0.9, 1, dim) for dim in (1, 4, 8)]
    assert blocks == pytest.approx([11.70, 12.16, 12.43], abs=0.01)
    limits = [rate_distortion_db(0.9, bits / 4) for bits in (0, 1, 2, 3, 4)]
    assert limits == pytest.approx([0, 7.26, 9.89, 11.70, 13.23], abs=0.01)

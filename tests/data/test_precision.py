from decimal import Decimal

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from nnvq_torch.data.precision import Precision


def digits(values):
    parts = [Decimal(repr(value)).normalize().as_tuple() for value in values.tolist()]
    return max(max(0, -part.exponent) for part in parts), max(len(part.digits) for part in parts)


@given(st.sampled_from([".0f", ".2f", ".6f", ".3g", ".9g"]), st.integers(-9, 6), st.integers(0, 9))
def test_decoded_values_have_no_more_digits_than_their_column(form, exponent, seed):
    exact, decoded = np.random.default_rng(seed).normal(0, 10.0**exponent, (2, 200, 1))
    column = np.array([[float(format(value, form))] for value in exact[:, 0]])
    column[:100] = 0  # so that the first rows do not show the digits
    precision = Precision.of(column)
    assert np.array_equal(precision.apply(column), column)
    found = precision.apply(decoded)
    assert np.less_equal(digits(found[:, 0]), digits(column[:, 0])).all()
    assert column.min() <= found.min() and found.max() <= column.max()


def test_a_constant_is_exact_whatever_its_digits():
    values = np.array([[0.1 + 0.2, np.nan], [np.nan, np.nan]])
    assert Precision.of(values).apply(np.ones((1, 2)))[0, 0] == 0.1 + 0.2

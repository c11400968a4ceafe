import numpy as np
import pytest
import torch

from nnvq_torch import code_usage, snr_db
from nnvq_torch.metrics import RunningError


def test_snr_is_about_the_mean_of_each_dimension():
    x = torch.tensor([[1001.0, -1], [999, 1]])
    assert snr_db(x, x + 0.125) == pytest.approx(18.062, abs=1e-3)
    assert snr_db(x, x) == 200
    with pytest.raises(ValueError, match=r"\(2, 2\) and \(2,\)"):
        snr_db(x, x[0])


def test_one_axis_is_time_and_gaps_are_left_out():
    x = torch.tensor([1.0, -1, torch.nan, 1, -1])
    assert snr_db(x, x + 0.01) == pytest.approx(40, abs=1e-3)


def test_a_column_in_small_units_is_not_hidden_by_the_others():
    x = torch.randn(4000, 2, dtype=torch.float64) * torch.tensor([1e3, 1e-3]) + 1e7
    copy, error = x + torch.tensor([10, 1e-3]), RunningError()
    for rows in torch.arange(4000).split(700):
        error.add(x[rows], copy[rows])
    found = error.fidelity(["lux", "tilt"], by_column=True)
    assert error.snr_db == pytest.approx(40, abs=0.2)
    assert found == pytest.approx((3, "tilt", 0, 10, "lux"), abs=0.2)


def test_usage_takes_any_integers_and_names_others():
    assert code_usage(np.array([[255], [0]], np.uint8), 256).perplexity.item() == pytest.approx(2)
    for codes, message in [([[4]], "from -1 .* to 3, got 4"), ([[0.5]], "must be integers")]:
        with pytest.raises(ValueError, match=message):
            code_usage(codes, 4)


def test_usage_leaves_out_absent_codes():
    used, perplexity = code_usage(torch.tensor([[0, 3], [1, -1], [0, 3], [1, -1], [-1, -1]]), 4)
    assert used.tolist() == [0.5, 0.25] and perplexity.tolist() == pytest.approx([2, 1])

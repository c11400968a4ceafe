import pytest
import torch

from nnvq_torch import code_usage, snr_db


def test_snr_is_about_the_mean_of_each_dimension():
    x = torch.tensor([[1001.0, -1], [999, 1]])
    assert snr_db(x, x + 0.125) == pytest.approx(18.062, abs=1e-3)
    assert snr_db(x, x) == 200
    with pytest.raises(ValueError, match=r"\(2, 2\) and \(2,\)"):
        snr_db(x, x[0])


def test_usage_leaves_out_absent_codes():
    used, perplexity = code_usage(torch.tensor([[0, 3], [1, -1], [0, 3], [1, -1], [-1, -1]]), 4)
    assert used.tolist() == [0.5, 0.25] and perplexity.tolist() == pytest.approx([2, 1])

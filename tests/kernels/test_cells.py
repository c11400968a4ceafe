import torch
from hypothesis import given
from hypothesis import strategies as st

from nnvq_torch.kernels.cells import Cells, add_up_in_torch


@given(st.integers(1, 200), st.integers(1, 40), st.integers(1, 30))
def test_the_fused_form_equals_the_torch_form(rows, dim, size):
    x, centres = torch.randn(rows, dim), torch.randn(size, dim)
    cells = Cells.of(x, centres)
    torch.testing.assert_close(
        cells[2:], add_up_in_torch(x, cells.labels, centres), atol=1e-4, rtol=1e-5
    )
    fullest = cells.counts.argmax()
    torch.testing.assert_close(cells.centroids()[fullest], x[cells.labels == fullest].mean(0))

import torch
from hypothesis import strategies as st

from nnvq_torch.kernels.cells import add_up_cells, cell_sums, look_up, sum_codewords
from tests.kernels.forms import assert_as_torch, for_each_form, needs_triton

SIZES = st.integers(1, 200), st.integers(1, 300), st.integers(1, 9)


def check_sums(form, rows, dim, size):
    x = torch.randn(rows, dim)
    codebooks = torch.randn(2, size, dim)
    codes = torch.randint(-1, size, (rows, 2))
    assert_as_torch(form, sum_codewords, codebooks, codes * 2)  # some are past the last codeword
    sums, counts = assert_as_torch(form, cell_sums, x, codes, size)
    torch.testing.assert_close(sums[1, 0], x[codes[:, 1] == 0].sum(0), atol=1e-4, rtol=1e-4)
    assert counts[1, 0] == (codes[:, 1] == 0).sum()
    labels = codes[:, 0].clamp(min=0)
    counts, offset_sums, errors, _ = assert_as_torch(form, add_up_cells, x, labels, codebooks[0])
    torch.testing.assert_close(errors, (x - codebooks[0, labels]).square().sum(1))
    torch.testing.assert_close(
        offset_sums.sum(0) + counts.float() @ codebooks[0], x.sum(0), atol=1e-3, rtol=0
    )


@for_each_form(*SIZES, triton_examples=5)
def test_every_form_equals_the_torch_form(form, rows, dim, size):
    check_sums(form, rows, dim, size)


@needs_triton
def test_triton_sorts_many_rows_first(monkeypatch):
    monkeypatch.setattr("nnvq_torch.kernels.triton.cells._FEW_ROWS", 0)
    check_sums("triton", 500, 70, 5)
    check_sums("triton", 4, 3, 9)


def test_looking_up_has_the_gradient_of_indexing(device):
    codebooks = torch.randn(2, 7, 5, device=device, requires_grad=True)
    codes = torch.randint(7, (3, 9, 2), device=device)
    upstream = torch.randn(3, 9, 5, device=device)
    outputs = look_up(codebooks, codes), codebooks[0, codes[..., 0]] + codebooks[1, codes[..., 1]]
    torch.testing.assert_close(*((y, torch.autograd.grad(y, codebooks, upstream)) for y in outputs))

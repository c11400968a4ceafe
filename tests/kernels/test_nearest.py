import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nnvq_torch import nearest
from nnvq_torch.kernels.nearest import nearest_codewords
from tests.kernels.forms import each_form, for_each_form, in_form, in_torch


def plain_nearest(x, codebook):
    return (x.double()[:, None] - codebook.double()).square().sum(-1).argmin(1)


@for_each_form(
    st.integers(1, 150),
    st.integers(1, 70),
    st.integers(1, 70),
    st.sampled_from([0.0, 1e3, -1e5]),
    st.sampled_from([1e-25, 1e-3, 1.0, 1e4, 1e19, 1e25]),
    st.sampled_from([0.0, 1e4]),
    triton_examples=12,
)
def test_every_form_is_exact(form, rows, dim, size, offset, scale, gap):
    x, codebook = (
        (torch.randn(n, dim) + offset + gap * torch.randint(2, (n, 1))) * scale
        for n in (rows, size)
    )
    expected = plain_nearest(x, codebook)
    assert torch.equal(in_form(form, nearest_codewords, x, codebook), expected)
    assert torch.equal(in_torch(nearest, x, codebook), expected)


@for_each_form(
    st.integers(24, 200), st.integers(48, 300), st.sampled_from([1e-6, 1e-4, 1e-2]), st.booleans()
)
def test_calls_too_close_for_the_ranking_are_exact(form, dim, size, closeness, spiked):
    codebook = torch.randn(size, dim)
    codebook[0, 0] = 1e3 if spiked else 0  # this makes the others' unit coarse
    first, second = codebook[torch.randint(size, (2, 70))]
    x = torch.lerp(first, second, 0.5 + closeness * torch.randn(70, 1))
    x[0], x[1] = 0, 1e15
    found, expected = in_form(form, nearest_codewords, x, codebook), plain_nearest(x, codebook)
    assert torch.equal(found[2:], expected[2:]) and found[0] == expected[0]


def test_numba_ranks_long_vectors_in_int16(monkeypatch):
    from nnvq_torch.kernels.numba import nearest as kernels

    if not kernels.PAIRED_PRODUCTS:
        pytest.skip("this processor has no fast int16 products, so the tests here miss that path")
    x, codebook, calls, to_pairs = torch.randn(70, 40), torch.randn(64, 40), [], kernels._to_pairs
    monkeypatch.setattr(kernels, "_to_pairs", lambda *args: calls.append(1) or to_pairs(*args))
    assert torch.equal(nearest(x, codebook), plain_nearest(x, codebook)) and calls


@each_form
@pytest.mark.parametrize("copies", [2, 3])
def test_the_first_of_equal_codewords_wins(form, copies):
    codebook = torch.randn(45, 20).repeat(copies, 1)[torch.randperm(45 * copies)]
    x = torch.randn(40, 20)
    assert torch.equal(in_form(form, nearest_codewords, x, codebook), plain_nearest(x, codebook))


@each_form
@pytest.mark.parametrize("rows", [3, 20])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_what_is_not_finite_has_no_nearest(form, rows, bad):
    x, codebook = torch.randn(rows, 30), torch.randn(70, 30)
    expected = plain_nearest(x, codebook)
    x[1, 5], expected[1] = bad, -1
    assert torch.equal(in_form(form, nearest_codewords, x, codebook), expected)
    codebook[66, 2] = bad
    assert (in_form(form, nearest_codewords, x, codebook) == -1).all()


@given(st.integers(1, 9), st.integers(2048, 2200), st.sampled_from([1e-25, 1.0, 1e19, 1e25]))
def test_many_short_codewords_are_exact(dim, size, scale):
    torch.manual_seed(size)
    x, codebook = ((torch.randn(n, dim) * 9).round() * scale / 9 for n in (50, size))
    expected = (x.double()[:, None] - codebook).square().sum(-1)
    found = expected.gather(1, nearest(x, codebook)[:, None])[:, 0]
    torch.testing.assert_close(found, expected.amin(1), rtol=1e-12, atol=0)


def test_the_lowest_index_wins_a_tie(device):
    codebook = torch.tensor([[5.0], [1.0], [1.0], [-1.0]], device=device)
    x = torch.tensor([[0.0], [1.0]], device=device).repeat(20, 1)
    assert nearest(x, codebook).unique().tolist() == [1]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16, torch.uint8])
def test_other_dtypes(dtype, device):
    x, codebook = ((torch.rand(n, 9, device=device) * 200).to(dtype) for n in (300, 40))
    with torch.autocast(device.type, torch.bfloat16):
        assert torch.equal(nearest(x, codebook), plain_nearest(x, codebook))


def test_threads_and_blocks(two_threads, monkeypatch, device):
    monkeypatch.setattr("nnvq_torch.kernels.nearest.block_elements", lambda _: 4000)
    x, codebook = torch.randn(7, 9001, device=device).T, torch.randn(300, 7, device=device)
    expected = plain_nearest(x, codebook)
    assert torch.equal(nearest(x, codebook), expected)
    assert torch.equal(in_torch(nearest, x, codebook), expected)
    assert torch.get_num_threads() == 2


@pytest.mark.parametrize("shape", [(3,), (0, 3), (2, 0, 3), (2, 5, 1, 3)])
def test_leading_dimensions_are_kept(shape):
    found = nearest(torch.randn(shape), torch.randn(4, 3))
    assert found.shape == shape[:-1] and found.dtype == torch.int64


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("size", [1, 64])
def test_values_that_are_not_finite_are_refused(dtype, bad, size):
    x = torch.randn(50, 30, dtype=dtype)
    x[17, 1] = bad
    with pytest.raises(ValueError, match="vector 17"):
        nearest(x, torch.randn(size, 30))
    with pytest.raises(ValueError, match="vector 1"):
        nearest(x[16:19], torch.randn(size, 30))
    for rows in (1, 9):
        with pytest.raises(ValueError, match="codebook holds NaN"):
            nearest(torch.randn(rows, 30), x)


def test_wrong_shapes_are_refused():
    with pytest.raises(ValueError, match=r"\[\.\.\., 3\], got shape \(5, 2\)"):
        nearest(torch.randn(5, 2), torch.randn(4, 3))
    with pytest.raises(ValueError, match=r"got shape \(0, 3\)"):
        nearest(torch.randn(5, 3), torch.randn(0, 3))

import itertools

import pytest
import torch
from hypothesis import strategies as st

from nnvq_torch.kernels.beam import Extensions, follow
from nnvq_torch.kernels.stage_search import extend_paths
from tests.kernels.forms import each_form, for_each_form, in_form


def problem(rows, paths, dim, size, stages):
    target, scale = torch.randn(rows, paths, dim), torch.rand(rows, paths, dim) + 0.5
    return target, scale, torch.rand(rows, paths), torch.randn(stages, size, dim)


def true_cost(found, target, scale, cost, codebooks):
    words = sum(
        codebook[column] for codebook, column in zip(codebooks, found.codes.unbind(-1), strict=True)
    )
    error = follow(target, found.parent) - follow(scale, found.parent) * words
    return follow(cost, found.parent) + error.square().sum(-1)


def search(form, parts, width, kept=None, depth=None):
    """In float64, the torch form is the reference."""
    if form == "torch":
        parts = [part if part is None else part.double() for part in parts]
        cost, *rest = extend_paths(*parts, width, kept or width, depth)
        return Extensions(cost.float(), *rest)
    return Extensions(*in_form(form, extend_paths, *parts, width, kept or width, depth))


def sizes(*most):
    return st.tuples(*(st.integers(1, limit) for limit in most))


@for_each_form(sizes(9, 24, 20, 140, 3), st.integers(1, 80), st.integers(1, 80), triton_examples=5)
def test_every_form_equals_the_torch_form(form, shape, width, kept):
    parts = problem(*shape)
    found, plain = (search(f, parts, width, min(kept, width)) for f in (form, "torch"))
    torch.testing.assert_close(found.cost, plain.cost, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(found.cost, true_cost(found, *parts), atol=1e-4, rtol=1e-5)


@for_each_form(sizes(40, 1, 40, 70, 3), st.integers(1, 9), triton_examples=5)
def test_one_path_with_no_scale(form, shape, width):
    target, _, cost, codebooks = problem(*shape)
    found, plain = (search(f, (target, None, cost, codebooks), width, 1) for f in (form, "torch"))
    torch.testing.assert_close(found, plain, atol=1e-4, rtol=1e-5)


@each_form
def test_a_wide_beam_finds_the_best_combination(form):
    target, scale, cost, codebooks = parts = problem(5, 2, 3, 4, 3)
    sums = torch.stack([sum(words) for words in itertools.product(*codebooks)])
    totals = cost[..., None] + (target[:, :, None] - scale[:, :, None] * sums).square().sum(-1)
    torch.testing.assert_close(search(form, parts, 32).cost[:, 0], totals.flatten(1).amin(1))


@each_form
def test_dropped_paths_stay_dropped(form, two_threads):
    parts = problem(9000 if form == "numba" else 20, 3, 16, 2, 2)
    parts[2][:, 1:] = torch.inf
    found = search(form, parts, 8)
    assert found.cost[:, :4].isfinite().all() and found.cost[:, 4:].isinf().all()
    assert (found.parent[:, :4] == 0).all()


@each_form
@pytest.mark.parametrize("width", [1, 4, 20])
def test_ties_go_to_the_first_and_nan_gives_valid_codes(form, width):
    target, scale, cost, codebooks = problem(2, 1, 5, 300, 1)
    target[1] = torch.nan
    found = search(form, (target, scale, cost, codebooks[:, :1].expand(1, 300, 5)), width)
    assert found.codes[0, :, 0].tolist() == list(range(width))
    assert ((found.codes >= 0) & (found.codes < 300)).all()


@for_each_form(sizes(6, 4, 20, 70, 4), st.integers(1, 9), triton_examples=5)
def test_each_row_may_use_fewer_stages(form, shape, width):
    parts = problem(*shape)
    depth = torch.randint(shape[4] + 1, (shape[0],))
    found, plain = (search(f, parts, width, depth=depth) for f in (form, "torch"))
    torch.testing.assert_close(found.cost, plain.cost, atol=1e-4, rtol=1e-4)
    for paths in (found, plain):
        assert ((paths.codes >= 0).sum(-1) == depth[:, None]).all()


def test_numba_reads_a_table_of_products_for_many_rows(two_threads):
    target, _, cost, codebooks = problem(900, 2, 40, 70, 4)
    found, plain = (search(f, (target, None, cost, codebooks), 8, 2) for f in ("numba", "torch"))
    torch.testing.assert_close(found.cost, plain.cost, atol=1e-4, rtol=1e-5)
    assert torch.equal(found.codes[:, 0], plain.codes[:, 0])

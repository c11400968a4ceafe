import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st

from nnvq_torch.kernels.paths import StageSearch, extend_in_torch, follow


def problem(rows, paths, dim, size, stages):
    target, scale = torch.randn(rows, paths, dim), torch.rand(rows, paths, dim) + 0.5
    return target, scale, torch.rand(rows, paths), torch.randn(stages, size, dim)


def true_cost(found, target, scale, cost, codebooks):
    words = sum(
        codebook[column] for codebook, column in zip(codebooks, found.codes.unbind(-1), strict=True)
    )
    error = follow(target, found.parent) - follow(scale, found.parent) * words
    return follow(cost, found.parent) + error.square().sum(-1)


@given(
    sizes=st.tuples(*(st.integers(1, most) for most in (4, 40, 20, 300, 3))),
    width=st.integers(1, 80),
    seed=st.integers(0, 1000),
)
def test_the_fused_form_equals_the_torch_form(sizes, width, seed):
    torch.manual_seed(seed)
    *paths, codebooks = problem(*sizes)
    fused = StageSearch(codebooks)(*paths, width)
    plain = extend_in_torch(*(part.double() for part in (*paths, codebooks)), width)
    torch.testing.assert_close(fused.cost, plain.cost.float(), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(fused.cost, true_cost(fused, *paths, codebooks))


@given(st.integers(1, 9), st.integers(1, 40))
def test_one_path_through_a_small_codebook(dim, size):
    *paths, codebooks = problem(50, 1, dim, size, 1)
    found = StageSearch(codebooks)(*paths, 1)
    torch.testing.assert_close(found.cost, extend_in_torch(*paths, codebooks, 1).cost)
    torch.testing.assert_close(found.cost, true_cost(found, *paths, codebooks))


def test_a_wide_beam_finds_the_best_combination(device):
    target, scale, cost, codebooks = (part.to(device) for part in problem(20, 2, 3, 4, 3))
    sums = torch.stack([sum(words) for words in itertools.product(*codebooks)])
    totals = cost[..., None] + (target[:, :, None] - scale[:, :, None] * sums).square().sum(-1)
    found = StageSearch(codebooks)(target, scale, cost, 32)
    torch.testing.assert_close(found.cost[:, 0], totals.flatten(1).amin(1))


def test_dropped_paths_stay_dropped(two_threads):
    target, scale, cost, codebooks = problem(300, 3, 16, 2, 2)
    cost[:, 1:] = torch.inf
    found = StageSearch(codebooks)(target, scale, cost, 8)
    assert found.cost[:, :4].isfinite().all() and found.cost[:, 4:].isinf().all()
    assert (found.parent[:, :4] == 0).all()


@given(st.tuples(*(st.integers(1, most) for most in (6, 4, 20, 70, 4))), st.integers(1, 9))
def test_each_row_may_use_fewer_stages(sizes, width):
    *paths, codebooks = problem(*sizes)
    depth = torch.randint(len(codebooks) + 1, (sizes[0],))
    fused = StageSearch(codebooks)(*paths, width, depth)
    plain = StageSearch(codebooks.double())(*(part.double() for part in paths), width, depth)
    torch.testing.assert_close(fused.cost, plain.cost.float(), atol=1e-4, rtol=1e-4)
    for found in (fused, plain):
        assert ((found.codes >= 0).sum(-1) == depth[:, None]).all()

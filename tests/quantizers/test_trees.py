import functools
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nnvq_torch import BinaryTreeVQ, GeneticTreeVQ, InputError, nearest, snr_db
from tests.support import fitted, same, signal, weights

DESIGNS = [
    GeneticTreeVQ,
    functools.partial(GeneticTreeVQ, fitness="paper"),
    functools.partial(GeneticTreeVQ, fitness="none", beam=3),
    BinaryTreeVQ,
    functools.partial(BinaryTreeVQ, prune=True),
]


@st.composite
def data_sets(draw):
    torch.manual_seed(draw(st.integers(0, 1000)))
    x = torch.randn(draw(st.integers(1, 150)), draw(st.integers(1, 5)))
    shape = draw(st.sampled_from([torch.clone, torch.round, torch.zeros_like, lambda x: x**3]))
    return shape(x) + draw(st.sampled_from([0, 1000]))


@settings(max_examples=40)
@given(data_sets(), st.sampled_from(DESIGNS), st.sampled_from([0, 0.01, 0.3, 5]))
def test_every_leaf_is_within_max_distortion(x, design, threshold):
    model = design(x.shape[1], max_distortion=threshold).fit(x, steps=2)
    model.tree.check()
    quantized, codes, _ = model(x)
    errors = (quantized.double() - x).square().mean(1)
    assert all(errors[codes[:, 0] == code].mean() <= threshold for code in codes.unique())


@settings(max_examples=40)
@given(data_sets(), st.sampled_from(DESIGNS), st.integers(1, 90))
def test_there_are_max_leaves_if_the_data_allows(x, design, leaves):
    model = design(x.shape[1], max_leaves=leaves).fit(x, steps=2)
    model.tree.check()
    assert model.codebook_size == min(leaves, len(x.unique(dim=0)))


def test_one_odd_vector_among_many_duplicates_gets_its_leaf():
    x = torch.zeros(20_000, 2)
    x[777] = 1
    assert torch.equal(GeneticTreeVQ(2, max_distortion=0).fit(x)(x).quantized, x)


def test_the_first_limit_reached_stops_the_growth():
    x = signal(1, 500)
    assert GeneticTreeVQ(4, max_distortion=0.01, max_leaves=40).fit(x).codebook_size == 40
    assert BinaryTreeVQ(4, max_distortion=3, max_leaves=40).fit(x).codebook_size < 8


def test_the_general_tree_beats_the_binary_ones(device):
    train, test = signal(1, 6000, 12), signal(1, 6000, 12, seed=1).to(device)
    models = [design(12, max_leaves=100).to(device).fit(train) for design in DESIGNS[::4]]
    general, binary = (snr_db(test, model(test).quantized) for model in models)
    assert general > binary + 0.1 and models[0].tree.child_counts.max() > 2


def test_the_rate_is_that_of_real_bits():
    model = GeneticTreeVQ(4, max_leaves=64).fit(signal(1, 3000) ** 3)
    codes = model.encode(signal(1, 500, seed=1) ** 3)
    bits = model.huffman_code().encode(codes)
    assert model.bits_per_vector(codes) == len(bits) / 500 < 5.5
    assert model.huffman_code().decode(bits, 500) == codes.flatten().tolist()
    assert fitted("codebook-stages").bits_per_vector([[0, 1, -1], [-1, -1, -1], [1, 1, 1]]) == 7.5


def test_use_before_fit_is_refused():
    model, x = GeneticTreeVQ(4), signal(1, 5)
    for call in (model, model.encode, lambda _: model.decode([[0]])):
        with pytest.raises(InputError, match="call fit first"):
            call(x)
    model.load_state_dict(GeneticTreeVQ(4).state_dict())
    assert model.codebook_size == 0


DAMAGE = {
    "parents": [lambda t: t.flip(0), lambda t: t + 1, lambda t: t[:-1], torch.Tensor.float],
    "centres": [lambda t: t * torch.nan, lambda t: t[:, :3]],
    "code_lengths": [lambda t: t + 1, lambda t: t[1:]],
    "leaf_counts": [torch.neg],
}


@pytest.mark.parametrize(
    ("name", "damage"),
    list(itertools.chain(*([(name, d) for d in ways] for name, ways in DAMAGE.items()))),
)
def test_a_damaged_tree_is_refused_and_changes_nothing(name, damage):
    host = torch.nn.Sequential(fitted("genetic-tree"))
    before, stored = weights(host), torch.nn.Sequential(fitted("binary-tree")).state_dict()
    stored[f"0.{name}"] = damage(stored[f"0.{name}"])
    with pytest.raises(InputError, match="stored tree is damaged"):
        host.load_state_dict(stored)
    assert same(before, weights(host))


def test_only_a_charge_for_bits_keeps_a_vector_from_its_nearest_leaf():
    x = signal(1, 3000)[0] ** 3
    plain, charged = (
        GeneticTreeVQ(4, max_leaves=40, charge_for_bits=c).fit(x) for c in (False, True)
    )
    codes = [model.encode(x, beam=40) for model in (plain, charged)]
    assert torch.equal(codes[0][:, 0], nearest(x, plain.codebooks[0]))
    assert not torch.equal(codes[1][:, 0], nearest(x, charged.codebooks[0]))
    assert charged.bits_per_vector(codes[1]) < plain.bits_per_vector(codes[0])

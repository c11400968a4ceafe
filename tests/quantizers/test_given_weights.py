"""Starting from codebooks that a user owns, and from weights that are already trained."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nnvq_torch import CodebookVQ, GeneticTreeVQ, InputError, load, nearest, save, snr_db
from tests.support import EVERY_KIND, fitted, quick_fit, same, signal, train_in_host, weights


def test_given_codebooks_keep_their_rows_and_their_bits(device):
    codebooks = 300 + torch.randn(3, 20, 5, device=device) * 0.01
    model = CodebookVQ.from_codebooks(list(codebooks))
    codes = torch.randint(20, (50, 3), device=device)
    words = codebooks[torch.arange(3), codes]
    assert torch.equal(model.codebooks, codebooks)
    assert torch.equal(model.decode(codes), words[:, 0] + words[:, 1] + words[:, 2])
    x = 300 + torch.randn(200, 5, device=device) * 0.01
    single = CodebookVQ.from_codebooks(codebooks[0].cpu().numpy()).to(device)
    assert torch.equal(single.encode(x)[:, 0], nearest(x, codebooks[0]))


def test_the_beam_is_no_worse_than_the_greedy_search_of_given_codebooks():
    codebooks, x = torch.randn(3, 32, 6) * 0.6, torch.randn(2000, 6) + 0.1
    model = CodebookVQ.from_codebooks(codebooks + 1)
    residual = x + 3
    for codebook in codebooks + 1:
        residual = residual - codebook[nearest(residual, codebook)]
    assert (model(x + 3).quantized - (x + 3)).square().mean() < residual.square().mean()


@pytest.mark.parametrize("offset", [0, 100])
def test_training_goes_on_from_given_codebooks(offset):
    x = offset + signal(60 * 16, 16)
    codebooks = CodebookVQ(4, 16, stages=2).fit(x).codebooks
    model = CodebookVQ.from_codebooks(codebooks)
    codes, before = model.encode(x), snr_db(x, model(x).quantized)
    train_in_host(model, x.split(16), torch.optim.Adam(model.parameters(), 1e-4))
    assert snr_db(x, model.decode(codes)) > before - 1 and snr_db(x, model(x).quantized) > before


@settings(max_examples=25)
@given(
    st.integers(1, 700), st.integers(1, 9), st.sampled_from([torch.clone, torch.round, torch.exp])
)
def test_a_tree_over_a_codebook_keeps_its_rows(size, dim, shape):
    torch.manual_seed(size)
    codebook, x = shape(2 * torch.randn(size, dim)), shape(torch.randn(50, dim))
    model = GeneticTreeVQ.from_codebook(codebook)
    assert torch.equal(model.codebooks[0], codebook)
    assert torch.equal(model.decode(torch.arange(size)[:, None]), codebook)
    exact = (x[:, None] - codebook).square().sum(-1).sort().values
    found = model.decode(model.encode(x, beam=size))
    torch.testing.assert_close((found - x).square().sum(1), exact[:, 0])
    distances, codes = model.nearest_leaves(x, min(size, 3), beam=size)
    torch.testing.assert_close(distances, exact[:, :3])
    torch.testing.assert_close(distances, (codebook[codes] - x[:, None]).square().sum(-1))


def test_such_a_tree_mostly_finds_the_nearest_and_survives_a_file(tmp_path, device):
    codebook, x = signal(1, 2000, 12)[0].to(device), signal(1, 2000, 12, seed=1)[0].to(device)
    save(GeneticTreeVQ.from_codebook(codebook), tmp_path / "tree")
    model = load(tmp_path / "tree").to(device)
    assert (model.encode(x)[:, 0] == nearest(x, codebook)).float().mean() > 0.95
    assert (model.nearest_leaves(x, 5)[1][:, 0] == nearest(x, codebook)).float().mean() > 0.95


@pytest.mark.parametrize("build", [CodebookVQ.from_codebooks, GeneticTreeVQ.from_codebook])
def test_bad_codebooks_are_named(build):
    holed = torch.zeros(4, 3)
    holed[2, 1] = torch.nan
    for codebook, message in (
        (holed, r"holds NaN at index \[2, 1\]"),
        (torch.zeros(5), r"must be \[size, dim\].*got shape \(5,\)"),
        (torch.zeros(0, 3), r"got shape \(0, 3\)"),
        ([torch.zeros(4, 3), torch.zeros(5, 3)], "must be a tensor or an array"),
    ):
        with pytest.raises(InputError, match=message):
            build(codebook)


@pytest.mark.parametrize(
    "kind", ["codebook-stages", "nnvq", "predictive", "genetic-tree", "codebook-projected"]
)
def test_a_warm_start_goes_on_from_the_present_weights(kind):
    def snr(x):
        return snr_db(x, model(x).quantized)

    model, usual, new = fitted(kind), signal(20, 50), 1.6 * signal(60, 50, seed=5) + 1
    codes, before = model.encode(usual), snr(new)
    quick_fit(model, new, 40, warm_start=True)
    assert snr(new) > before + 0.3
    decoded = torch.stack([usual.flatten(), model.decode(codes).flatten()])
    assert decoded.corrcoef()[0, 1] > 0.8  # codes keep their meaning


@pytest.mark.parametrize("kind", ["codebook", "predictive", "genetic-tree"])
def test_an_untrained_model_has_nothing_to_start_warm_from(kind):
    warm, cold = (
        quick_fit(EVERY_KIND[kind](4, 8), signal(9, 30), 5, warm_start=flag)
        for flag in (True, False)
    )
    assert same(weights(warm), weights(cold))


@pytest.mark.parametrize("kind", ["nnvq", "predictive-stages"])
@pytest.mark.parametrize("stored_count", [None, 1000])
def test_training_calls_keep_the_codewords_that_fit_has_in_reserve(kind, stored_count):
    model, loud = fitted(kind), 3 * signal(20, 50)
    if stored_count and kind != "nnvq":  # as an earlier release stored it
        model.load_state_dict(model.state_dict() | {"batches_seen": torch.tensor(stored_count)})
    before, words = snr_db(loud, model(loud).quantized), model.codewords.weight.clone()
    for x in signal(10 * 16, 50, seed=3).clamp(-2, 2).split(16):
        model.train()(x)
    assert torch.equal(model.codewords.weight, words)
    assert snr_db(loud, model.eval()(loud).quantized) > before - 0.5

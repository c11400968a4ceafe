"""`groups`, `codebook_dim` and `ChannelsFirst`."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from nnvq_torch import ChannelsFirst, CodebookVQ, InputError, PredictiveNNVQ, snr_db
from tests.support import fitted, quick_fit, same, signal, train_in_host, weights
from tests.training.test_fit import Shelf

both = pytest.mark.parametrize("cls", [CodebookVQ, PredictiveNNVQ])


def low_rank(rows, frames, seed=0):
    """Wide vectors, far from zero, that vary in only four dimensions."""
    mixing = torch.randn(4, 24, generator=torch.Generator().manual_seed(0))
    return 50 + signal(rows, frames, seed=seed) @ mixing


@both
def test_each_group_is_a_quantizer_of_its_own_slice(cls, device):
    x = signal(10, 50, 6).to(device) * torch.tensor([1, 1, 1, 9, 9, 9], device=device)
    model = quick_fit(cls(6, 8, stages=2, groups=2).to(device), x, 10)
    codes = model.encode(x)
    for group, part in enumerate(x.split(3, -1)):
        alone = quick_fit(cls(3, 8, stages=2).to(device), part.contiguous(), 10)
        assert torch.equal(codes[..., group::2], alone.encode(part))
    assert model.bits_per_vector(codes) == 12 and model.usage().used.shape == (4,)
    first_stage = model.encode(x, stages=1)
    assert torch.equal(model.decode(first_stage[..., :2]), model.decode(first_stage))


@both
@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("in_a_host", [False, True])
def test_a_projection_finds_the_dimensions_that_vary(cls, groups, in_a_host):
    model, test = cls(24, 16, stages=3, groups=groups, codebook_dim=4), low_rank(10, 50, seed=1)
    if in_a_host:
        optimizer = torch.optim.Adam(model.parameters(), 1e-3)
        train_in_host(model, low_rank(20 * 16, 20).split(16), optimizer)
    else:
        quick_fit(model, low_rank(20, 100), 30)
    assert snr_db(test, model(test).quantized) > 15


def test_a_projection_learns_from_the_host_and_from_its_own_error():
    model = CodebookVQ(24, 64, stages=3, codebook_dim=4)
    model(torch.randn(8, 20, 24))  # axes that have nothing to do with the later input
    x = low_rank(150 * 8, 20) - 50
    before = snr_db(x[:8], model.eval()(x[:8]).quantized)
    assert snr_db(x[:8], train_in_host(model, x.split(8))(x[:8]).quantized) > before + 10
    model.zero_grad()
    model(x[:8]).quantized.square().sum().backward()
    assert all(weight.grad.any() for weight in model.inner.projection.parameters())


def test_one_bad_slice_changes_no_group():
    model, x = fitted("predictive-groups").train(), signal(3, 21)
    before = weights(model)
    x[1, 2, 3] = torch.inf
    assert not model(x).loss.isfinite() and same(before, weights(model))


@both
def test_a_fit_of_groups_counts_on_and_resumes_exactly(cls):
    def fit(**options):
        return weights(
            quick_fit(cls(8, 8, groups=2, codebook_dim=3), signal(9, 30, 8), 20, **options)
        )

    shelf, calls = Shelf(), []
    expected = fit(checkpoints=shelf, callback=lambda n, m: calls.append((n, m["total_steps"])))
    steps, totals = zip(*calls, strict=True)
    assert list(steps) == sorted(set(steps)) and set(totals) == {steps[-1]}
    assert len(shelf) >= 2 and all(same(fit(checkpoints=Shelf(s)), expected) for s in shelf)


def test_settings_reach_the_groups():
    model, x = fitted("predictive-groups"), signal(3, 21)
    model.beam = 6
    assert torch.equal(model(x).codes, model.encode(x, beam=6))
    assert not torch.equal(model(x).codes, model.encode(x, beam=1))


@both
def test_bad_sizes_are_named(cls):
    for options, message in (
        ({"groups": 3}, "3 does not divide 8"),
        ({"groups": 0}, "groups must be"),
        ({"codebook_dim": 9}, "codebook_dim must be a whole number from 1 to 8"),
    ):
        with pytest.raises(InputError, match=message):
            cls(8, 4, **options)


@pytest.mark.parametrize("positions", [(), (7,), (3, 5), (2, 3, 4)])
def test_channels_first_reads_positions_in_row_order(positions):
    quantizer, x = fitted("predictive-groups"), torch.randn(2, 4, *positions, requires_grad=True)
    layer, mask = ChannelsFirst(quantizer), torch.rand(2, *positions) < 0.8
    quantized, codes, loss = layer(x, mask)
    expected = quantizer(x.reshape(2, 4, -1).mT, mask.reshape(2, -1))
    assert quantized.shape == x.shape and codes.shape == (2, 4, *positions)
    assert_close(
        (quantized.reshape(2, 4, -1).mT, codes.reshape(2, 4, -1).mT, loss), tuple(expected)
    )
    assert torch.equal(layer.encode(x, mask), codes) and torch.equal(layer.decode(codes), quantized)
    assert torch.autograd.grad(quantized.sum(), x)[0].sum() == 4 * mask.sum()


def test_channels_first_names_a_wrong_layout():
    layer = ChannelsFirst(fitted("codebook"))
    with pytest.raises(InputError, match=r"\[batch, 4, \*positions\], got shape \(2, 9, 4\)"):
        layer(torch.randn(2, 9, 4))
    with pytest.raises(InputError, match=r"codes must be \[batch, 1, \*positions\]"):
        layer.decode(torch.zeros(2, 9, 1).long())
    with pytest.raises(InputError, match="must be a Quantizer"):
        ChannelsFirst(nn.Identity())

"""Training inside another model, for every quantizer."""

import copy

import pytest
import torch
from torch import nn

from nnvq_torch import CodebookVQ, PredictiveNNVQ, code_usage, snr_db
from tests.support import ADAPTIVE_KINDS, DIM, SIZE, fitted, same, signal, train_in_host, weights

# A tree is fixed once fitted, so the tests of learning leave it out.
adaptive = pytest.mark.parametrize("kind", ADAPTIVE_KINDS)


def batches(count, device, rows=16, frames=16):
    return signal(count * rows, frames, seed=7).to(device).split(rows)


@pytest.mark.parametrize("mode", ["train", "eval", "frozen"])
def test_gradients_pass_straight_through_and_the_loss_pulls_the_input(model, x, mode):
    model.train(mode != "eval").freeze(mode == "frozen").rate_penalty = 0
    quantized, _, loss = model(x.requires_grad_())
    upstream = torch.randn_like(x)
    assert torch.equal(torch.autograd.grad(quantized, x, upstream)[0], upstream)
    pull = 2 * model.commitment * (x - quantized) / x.numel()
    torch.testing.assert_close(torch.autograd.grad(loss, x)[0], pull)


def test_the_rate_penalty_is_on_what_cannot_be_predicted(kind, model, x):
    model.rate_penalty = 0
    without = model(x).loss
    model.rate_penalty = 1
    centred = x - model.input_mean
    if "predictive" in kind:
        centred[:, 1:] -= 0.3 * centred[:, :-1] @ model.predictor.matrices[0]
        assert centred.square().mean() < 0.85 * (x - model.input_mean).square().mean()
    torch.testing.assert_close(model(x).loss - without, centred.square().mean())


@adaptive
def test_the_loss_reaches_every_weight_and_stage(model, x):
    model.train()(x).loss.backward()
    assert all(parameter.grad.any() for parameter in model.parameters())
    assert model.codewords.weight.grad.flatten(1).any(1).all()


def test_the_gradient_is_finite_where_the_input_is_a_codeword(model, x):
    exact = model(x).quantized.detach().requires_grad_()
    model(exact).loss.backward()
    assert all(tensor.grad.isfinite().all() for tensor in (exact, *model.parameters()))


@pytest.mark.parametrize("mode", ["eval", "frozen"])
@adaptive
def test_eval_and_freezing_change_no_state(fresh, x, mode):
    before = weights(fresh)
    (fresh.eval() if mode == "eval" else fresh.train().freeze())(x)
    assert same(before, weights(fresh))
    fresh.train().freeze(False)(x)
    assert not same(before, weights(fresh))


@adaptive
def test_a_fully_masked_batch_teaches_nothing(fresh, x):
    before = weights(fresh)
    loss = fresh(x * torch.nan, torch.zeros(3, 21, dtype=torch.bool, device=x.device)).loss
    loss.backward()
    assert loss == 0 and same(before, weights(fresh))
    assert not any(parameter.grad.any() for parameter in fresh.parameters())


@adaptive
def test_padding_does_not_reach_the_weights(fresh, device):
    padded = copy.deepcopy(fresh)
    for x in batches(3, device):
        mask = (torch.arange(20, device=device) < 16).expand(16, 20)
        fresh(x)
        padded(nn.functional.pad(x, (0, 0, 0, 4), value=torch.nan), mask)
    torch.testing.assert_close(weights(padded), weights(fresh), atol=1e-4, rtol=1e-4)


@adaptive
def test_two_calls_can_share_one_backward(fresh, device):
    sum(fresh(x).loss for x in batches(3, device)).backward()
    assert fresh.codewords.weight.grad.any()


@pytest.mark.parametrize(("optimizer", "rate"), [(torch.optim.Adam, 1e-2), (torch.optim.SGD, 0.3)])
@adaptive
def test_it_learns_from_random_weights(kind, fresh, device, optimizer, rate):
    before = torch.get_rng_state()
    stream = [300 + 50 * x for x in batches(150, device)]
    train_in_host(fresh, stream, optimizer(fresh.parameters(), rate))
    test = signal(20, 50).to(device)
    quantized, codes, _ = fresh(300 + 50 * test)
    offline = snr_db(test, fitted(kind).to(device)(test).quantized)
    assert snr_db(300 + 50 * test, quantized) > offline - (2.5 if "nnvq" in kind else 1)
    if kind != "nnvq-encoder":  # the encoder network is free to ignore a codeword
        assert code_usage(codes, SIZE).used.min() == fresh.usage().used.min() == 1
    assert torch.equal(before, torch.get_rng_state())


@adaptive
def test_training_resumes_exactly_from_a_state_dict(kind, fresh, device):
    data = batches(6, device)
    other = copy.deepcopy(fresh)

    def train(model, part):
        return train_in_host(model, part, torch.optim.SGD(model.parameters(), 0.1))

    other.load_state_dict(train(fresh, data[:3]).state_dict())
    assert same(weights(train(fresh, data[3:])), weights(train(other, data[3:])))


@pytest.mark.parametrize("cls", [CodebookVQ, PredictiveNNVQ])
@pytest.mark.parametrize("rows", [1, 32])
def test_dead_codes_come_back_at_any_batch_size(cls, rows):
    model = cls(DIM, 32, stages=2)
    model(torch.zeros(1, 2, DIM))
    train_in_host(model, batches(320 // rows + 30, "cpu", rows))
    assert code_usage(model.encode(signal(40, 50)), 32).used.min() >= 0.9


@pytest.mark.parametrize("cls", [CodebookVQ, PredictiveNNVQ])
def test_it_follows_latents_that_move(cls):
    model, data = cls(DIM, 16), batches(120, "cpu")
    train_in_host(model, [1e-3 * x for x in data[:10]] + [40 + 5 * x for x in data[10:]])
    test = 40 + 5 * signal(20, 50)
    assert snr_db(test, model(test).quantized) > 9


@pytest.mark.parametrize("cls", [CodebookVQ, PredictiveNNVQ])
def test_stage_dropout_acts_in_training_alone(cls, x):
    model = cls(DIM, SIZE, stages=3, stage_dropout=0.7).to(x.device)
    used = set()
    for _ in range(25):
        quantized, codes, _ = model(x)
        assert torch.equal(model.decode(codes), quantized)
        used.add(int((codes[0, 0] >= 0).sum()))
    assert used == {1, 2, 3} and (model.eval()(x).codes >= 0).all()


@pytest.mark.parametrize("dim", [8, 512])
def test_an_autoencoder_learns_and_its_latents_stay_bounded(dim):
    encoder, decoder = nn.Linear(DIM, dim), nn.Linear(dim, DIM)
    quantizer = PredictiveNNVQ(dim, 32, stages=2, hidden=8)
    host = nn.ModuleList([encoder, quantizer, decoder])
    optimizer, sizes = torch.optim.Adam(host.parameters(), 0.1 / dim), []
    for x in batches(200, "cpu", rows=8):
        latents = encoder(x)
        quantized, _, loss = quantizer(latents)
        optimizer.zero_grad()
        (nn.functional.mse_loss(decoder(quantized), x) + loss).backward()
        optimizer.step()
        sizes.append(float(latents.detach().std()))
    test = signal(20, 16)
    assert snr_db(test, decoder(quantizer.eval()(encoder(test)).quantized)) > 12
    assert 0.1 * sizes[0] < sizes[-1] < 2 * sizes[0]

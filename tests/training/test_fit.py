"""`fit`, for every quantizer."""

import copy

import pytest
import torch

from nnvq_torch import NNVQ, CodebookVQ, PredictiveNNVQ, snr_db
from nnvq_torch.clustering import residual
from tests.support import DIM, KINDS, SIZE, fitted, quick_fit, same, signal, weights


def snr(model, x, **options):
    return snr_db(x, model.decode(model.encode(x, **options)))


def test_any_offset_and_scale_do_equally_well(kind, fresh, device):
    train, test = signal(40, 50, seed=99), signal(20, 50).to(device)
    plain = snr(fitted(kind).to(device), test)
    assert plain > 6
    quick_fit(fresh, (train + 1000) * 1e-12)
    assert snr(fresh, (test + 1000) * 1e-12) == pytest.approx(plain, abs=0.6)


@pytest.mark.parametrize("kind", ["codebook", "nnvq", "predictive"])
def test_one_wild_value_does_not_spoil_the_model(kind):
    train, test = signal(40, 50, seed=99), signal(20, 50)
    train[3, 7, 1] = 1e9
    assert snr(quick_fit(KINDS[kind](DIM, SIZE), train), test) > snr(fitted(kind), test) - 1


def test_a_seed_repeats_by_itself(kind, fresh, device):
    data, other = signal(10, 30), KINDS[kind](DIM, SIZE).to(device)
    quick_fit(other, signal(2, 9), 1).train()(signal(2, 9).to(device))
    before = torch.get_rng_state()
    assert quick_fit(fresh, data, 6, seed=1, temperature=0.1) is fresh and not fresh.training
    with torch.no_grad():
        quick_fit(other, list(data.numpy()), 6, seed=1, temperature=0.1)
    assert same(weights(fresh), weights(other))
    assert not same(weights(fresh), weights(quick_fit(other, data, 6, seed=2, temperature=0.1)))
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    "data",
    [
        torch.full((30, DIM), 7.0),
        torch.tensor([[1.0, 2, 3, 4]]),
        signal(3, 1),
        [signal(1, 5)[0], torch.empty(0, DIM), signal(1, 1)[0]],
    ],
    ids=["constant", "one vector", "fewer than codewords", "ragged"],
)
def test_degenerate_data_gives_a_usable_model(fresh, data, device):
    quick_fit(fresh, data, 3)
    x = (data[0] if isinstance(data, list) else data).to(device)
    varies = len(x.view(-1, DIM).unique(dim=0)) > 1  # three steps cannot train a network
    assert (fresh(x).quantized - x).abs().max() < (
        6 if isinstance(fresh, NNVQ) and varies else 1e-2
    )


@pytest.mark.parametrize(("dim", "size"), [(1, 1), (1, 4), (3, 1)])
def test_sizes_of_one(kind, dim, size):
    x = signal(2, 20, dim)
    quantized, codes, loss = quick_fit(KINDS[kind](dim, size), x, 3).train()(x)
    assert quantized.shape == x.shape and codes.max() < size and loss.isfinite()


def test_the_callback_gets_rising_steps_and_nothing_is_printed(fresh, capfd):
    calls = []
    quick_fit(fresh, signal(10, 30), 20, callback=lambda *call: calls.append(call))
    steps = [step for step, _ in calls]
    assert steps == sorted(set(steps)) and steps[-1] == calls[-1][1]["total_steps"]
    assert {"loss", "train_snr_db", "code_usage", "perplexity"} <= set().union(
        *(m for _, m in calls)
    )
    assert capfd.readouterr() == ("", "")


class Shelf(list):
    def __init__(self, start=None):
        self.start = start

    def __bool__(self):
        return True

    def read(self):
        return self.start

    def write(self, snapshot):
        self.append(copy.deepcopy(snapshot))


def test_every_snapshot_resumes_exactly(kind, fresh, device):
    data, shelf = signal(10, 30), Shelf()
    quick_fit(fresh, data, 25, temperature=0.05, checkpoints=shelf)
    assert len(shelf) >= 1
    for snapshot in shelf:
        resumed, steps = KINDS[kind](DIM, SIZE).to(device), []
        options = {"checkpoints": Shelf(snapshot), "callback": lambda n, _, s=steps: s.append(n)}
        quick_fit(resumed, data, 25, temperature=0.05, **options)
        assert same(weights(resumed), weights(fresh))
        assert all(step > snapshot.notes["step"] for step in steps)


def test_a_frozen_model_refuses_to_fit(fresh):
    with pytest.raises(ValueError, match="frozen"):
        fresh.freeze().fit(signal(2, 9))


@pytest.mark.parametrize("kind", ["nnvq", "predictive"])
def test_memory_beats_lbg_and_a_beam_beats_greedy(kind):
    model, test = quick_fit(KINDS[kind](DIM, SIZE), signal(20, 500, seed=9), 300), signal(10, 500)
    assert snr(model, test) > snr(fitted("codebook"), test) + 1
    assert snr(model, test, beam=8) > snr(model, test) + 0.05


@pytest.mark.parametrize("kind", ["nnvq", "predictive"])
def test_a_wide_beam_finds_the_best_sequence(kind):
    model, x = fitted(kind), signal(5, 3)
    every = torch.cartesian_prod(*[torch.arange(SIZE)] * 3)[..., None]
    best = (model.decode(every) - x[:, None]).square().sum((2, 3)).argmin(1)
    assert torch.equal(model.encode(x, beam=SIZE**2), every[best])


def test_memory_costs_little_on_unordered_vectors():
    train, test = torch.randn(4000, 8), torch.randn(4000, 8)
    model = quick_fit(PredictiveNNVQ(8, 16, hidden=8), train)
    assert not model.predictor.matrices.any()
    assert snr(model, test) > snr(CodebookVQ(8, 16).fit(train), test) - 0.1


@pytest.mark.parametrize("kind", ["codebook-stages", "predictive-stages"])
def test_fewer_stages_degrade_gracefully(kind):
    model, x = fitted(kind), signal(4, 1000)
    codes = model.encode(x)
    chosen = [snr(model, x, stages=n) for n in (1, 2, 3)]
    cut = [snr_db(x, model.decode(codes[..., :n])) for n in (1, 2, 3)]
    assert chosen[0] + 2 < chosen[1] < chosen[2] - 2 and cut == sorted(cut)
    assert all(after > before - 4 for after, before in zip(cut, chosen, strict=True))
    assert (model.encode(x, stages=1)[..., 1:] == -1).all()
    blanked = codes.index_fill(-1, torch.tensor([2]), -1)
    assert torch.equal(model.decode(blanked), model.decode(codes[..., :2]))


def test_a_frozen_excitation_codebook_stays_as_drawn():
    short, long = (
        quick_fit(NNVQ(DIM, SIZE, learn_codebook=False), signal(10, 50), steps, temperature=0.1)
        for steps in (2, 30)
    )
    assert torch.equal(short.codewords.weight, long.codewords.weight)
    assert not torch.equal(short.decoder.input.weight, long.decoder.input.weight)


def test_the_work_of_a_fit_grows_with_the_stages_and_not_their_square(monkeypatch):
    searched, search = [], residual.search_stages
    monkeypatch.setattr(
        residual, "search_stages", lambda *args: searched.append(len(args[1])) or search(*args)
    )
    x = torch.randn(600, 24)
    model = CodebookVQ(24, 4, stages=40).fit(x)
    assert sum(searched) < 7 * 40
    assert snr(model, x) > snr(model, x, stages=20) + 4

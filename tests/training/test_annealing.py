import copy
import io

import pytest
import torch
from torch.optim import LBFGS, SGD, Adam, lr_scheduler

from nnvq_torch import AnnealedOptimizer

both_forms = pytest.mark.parametrize("transient", [False, True])


def annealed(parameters, inner=SGD, lr=0.1, **options):
    options = {"total_steps": 10, "temperature": 1e-2, **options}
    return AnnealedOptimizer(inner(parameters, lr=lr), **options)


def descend(weight, optimizer, steps, scheduler=None):
    for _ in range(steps):
        optimizer.zero_grad()
        (weight - 1).square().sum().backward()
        optimizer.step()
        if scheduler:
            scheduler.step()


@both_forms
def test_the_noise_follows_the_cubic_schedule(transient, device):
    weight = torch.zeros(100_000, requires_grad=True, device=device)
    optimizer = annealed([weight], temperature=4.0, transient=transient)
    for step in range(1, 13):
        before = 0 if transient else weight.detach().clone()
        optimizer.step()
        expected = 4 * max(0, 1 - step / 10) ** 3
        assert float((weight.detach() - before).var()) == pytest.approx(expected, 0.03, 1e-10)
        assert optimizer.temperature == pytest.approx(expected)


def test_a_temperature_of_zero_is_the_inner_optimizer():
    plain, wrapped = (torch.zeros(5, requires_grad=True) for _ in range(2))
    descend(plain, Adam([plain], lr=0.1), 5)
    descend(wrapped, annealed([wrapped], Adam, temperature=0), 5)
    assert torch.equal(plain, wrapped)


def test_frozen_parameters_and_idle_groups_get_no_noise():
    frozen = torch.zeros(5)
    idle, cold, live = (torch.zeros(5, requires_grad=True) for _ in range(3))
    groups = [{"params": [frozen, live]}, {"params": [idle], "lr": 0}]
    optimizer = annealed(groups)
    optimizer.add_param_group({"params": [cold], "temperature": 0})
    optimizer.step()
    assert live.all() and not (frozen.any() or idle.any() or cold.any())


def test_the_noise_is_private_and_seeded():
    def noise(seed):
        weight = torch.zeros(5, requires_grad=True)
        annealed([weight], seed=seed).step()
        return weight

    before = torch.get_rng_state()
    assert torch.equal(noise(1), noise(1)) and not torch.equal(noise(1), noise(2))
    assert torch.equal(before, torch.get_rng_state())


@both_forms
def test_resuming_is_exact_and_schedulers_still_reach_the_inner_optimizer(transient):
    def start(values, **options):
        weight = values.detach().clone().requires_grad_()
        optimizer = annealed([weight], Adam, **options)
        return weight, optimizer, lr_scheduler.StepLR(optimizer, 2, 0.5)

    weight, optimizer, scheduler = start(torch.zeros(6), seed=3, transient=transient)
    descend(weight, optimizer, 3, scheduler)
    stored = io.BytesIO()
    torch.save([optimizer.state_dict(), scheduler.state_dict()], stored)
    resumed, new_optimizer, new_scheduler = start(weight, seed=9, temperature=5)
    states = torch.load(io.BytesIO(stored.getvalue()), weights_only=True)
    new_optimizer.load_state_dict(states[0])
    new_scheduler.load_state_dict(states[1])
    descend(weight, optimizer, 5, scheduler)
    descend(resumed, new_optimizer, 5, new_scheduler)
    assert torch.equal(weight, resumed)
    assert new_optimizer.inner.param_groups[0]["lr"] == pytest.approx(0.1 / 16)


def test_a_plain_optimizers_state_can_be_loaded():
    weight = torch.zeros(3, requires_grad=True)
    plain = Adam([weight], lr=0.3)
    descend(weight, plain, 2)
    optimizer = annealed([weight], Adam)
    optimizer.load_state_dict(plain.state_dict())
    descend(weight, optimizer, 1)
    assert optimizer.state[weight]["step"] == 3 and optimizer.param_groups[0]["anneal_step"] == 1


def test_a_copy_steps_itself_alone():
    weight = torch.zeros(3, requires_grad=True)
    optimizer = annealed([weight])
    lr_scheduler.StepLR(optimizer, 1)  # this patches `step` on the instance
    twin = copy.deepcopy(optimizer)
    twin.step()
    assert twin.param_groups[0]["params"][0].all() and not weight.any()


def test_grad_scaler_unscales_for_a_fused_optimizer_and_skips_overflow(device):
    weight = torch.zeros(3, requires_grad=True, device=device)
    inner = SGD([weight], lr=0.1, fused=True)
    optimizer = AnnealedOptimizer(inner, total_steps=9, temperature=1e-12)
    scaler = torch.amp.GradScaler(device.type)
    for factor in (1, torch.inf):
        optimizer.zero_grad()
        scaler.scale(weight.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert weight.tolist() == pytest.approx([-0.1] * 3, abs=1e-4)
    assert optimizer.param_groups[0]["anneal_step"] == 1


@both_forms
def test_closures_are_passed_on(transient):
    weight = torch.zeros(3, requires_grad=True)
    optimizer = annealed([weight], LBFGS, lr=1, total_steps=3, transient=transient)

    def closure():
        optimizer.zero_grad()
        loss = (weight - 1).square().sum()
        loss.backward()
        return loss.detach()

    assert optimizer.step(closure) == 3
    for _ in range(3):
        optimizer.step(closure)
    assert weight.tolist() == pytest.approx([1, 1, 1], abs=1e-3)


@pytest.mark.parametrize("bad", [{"total_steps": 0}, {"temperature": -1}, {"seed": 0.5}])
def test_bad_arguments_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        annealed([torch.zeros(1, requires_grad=True)], **bad)


def test_transient_noise_is_removed_after_resuming_on_another_device(device, monkeypatch):
    def annealed(weight):
        inner = torch.optim.SGD([weight], 0.1)
        return AnnealedOptimizer(inner, total_steps=3, temperature=1.0, transient=True)

    weight = torch.zeros(50, device=device, requires_grad=True)
    optimizer = annealed(weight)
    optimizer.step()
    moved = weight.detach().cpu().clone().requires_grad_()
    assert moved.std() > 0.3
    # Another device draws other numbers from the same seed.
    monkeypatch.setattr(
        "nnvq_torch.training.annealing.seeded_generator", lambda *_, **__: torch.Generator()
    )
    resumed = annealed(moved)
    resumed.load_state_dict(optimizer.state_dict())
    resumed.step(), resumed.step()
    assert moved.abs().max() < 1e-5

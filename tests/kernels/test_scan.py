import torch
from hypothesis import given
from hypothesis import strategies as st

from nnvq_torch.kernels.scan import gated_scan, gated_scan_gradient, matrix_scan, memories
from tests.kernels.forms import assert_as_torch, for_each_form


def step_by_step(step, frames, state):
    return torch.stack([state, *(state := step(time, state) for time in range(frames))], 1)


def problem(rows, frames, size):
    gates, start = torch.rand(rows, frames, 2, size) * 2 - 1, torch.randn(rows, size)
    return gates, start, torch.randn(size, size) / (2 * size)


@given(st.integers(1, 3), st.integers(1, 70), st.integers(1, 5))
def test_the_torch_forms_and_the_gradient_equal_their_loops(rows, frames, size):
    torch.manual_seed(frames)
    gates, start, matrix = (part.double().requires_grad_() for part in problem(rows, frames, size))
    decay, drive = gates.unbind(2)
    linear = step_by_step(lambda t, y: y @ matrix + drive[:, t], frames, start)
    torch.testing.assert_close(matrix_scan(drive, matrix, start), linear[:, 1:])
    gated = step_by_step(lambda t, h: decay[:, t] * h + drive[:, t], frames, start)[:, :-1]
    upstream = torch.randn_like(gated)
    results = [
        (y, torch.autograd.grad(y, (gates, start), upstream))
        for y in (memories(gates, start), gated)
    ]
    torch.testing.assert_close(*results)


@for_each_form(
    st.integers(1, 2), st.sampled_from([1, 2, 9, 64, 70]), st.integers(1, 20), triton_examples=4
)
def test_the_gated_scan_equals_its_torch_form(form, rows, frames, size):
    gates, start, _ = problem(rows, frames, size)
    states = assert_as_torch(form, gated_scan, gates, start)
    assert_as_torch(form, gated_scan_gradient, gates, states, torch.randn_like(states))


@for_each_form(st.integers(1, 20), st.integers(1, 5), st.integers(1, 150), triton_examples=6)
def test_the_matrix_scan_equals_its_torch_form(form, rows, frames, size):
    gates, start, matrix = problem(rows, frames, size)
    assert_as_torch(form, matrix_scan, gates[:, :, 1], matrix, start)

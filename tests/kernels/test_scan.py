import torch
from hypothesis import given
from hypothesis import strategies as st

from nnvq_torch.kernels.scan import gated_scan, matrix_scan


def step_by_step(step, frames, state):
    return torch.stack([state := step(time, state) for time in range(frames)])


@given(frames=st.integers(1, 70), rows=st.integers(1, 3), size=st.integers(1, 5))
def test_scans_equal_their_loops(frames, rows, size):
    torch.manual_seed(frames)
    keep, drive = torch.rand(2, frames, rows, size) * 2 - 1
    start, matrix = torch.randn(rows, size), torch.randn(size, size) / (2 * size)
    gated = step_by_step(lambda t, h: keep[t] * h + drive[t], frames, start)
    linear = step_by_step(lambda t, y: y @ matrix + drive[t], frames, start)
    torch.testing.assert_close(gated_scan(keep, drive, start), gated)
    torch.testing.assert_close(matrix_scan(matrix, drive, start), linear)


def test_a_wide_batch_gives_the_same_values_and_gradients():
    keep, drive = torch.rand(2, 9, 40, 32, requires_grad=True)
    start, pull = torch.randn(40, 32, requires_grad=True), torch.randn(9, 40, 32)
    wide = gated_scan(keep, drive, start)
    narrow = torch.cat(
        [gated_scan(keep[:, i], drive[:, i], start[i]) for i in torch.arange(40).split(4)], 1
    )
    results = [(y, torch.autograd.grad(y, (keep, drive, start), pull)) for y in (wide, narrow)]
    torch.testing.assert_close(*results)
    matrix = torch.randn(32, 32) / 10
    with torch.no_grad():
        torch.testing.assert_close(
            matrix_scan(matrix, drive, start)[:, :2], matrix_scan(matrix, drive[:, :2], start[:2])
        )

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

import torch
from hypothesis import given
from hypothesis import strategies as st

from nnvq_torch import (
    PredictiveNNVQ,
    compress,
    decompress,
    snr_db,
)
from nnvq_torch.compression.coders.segments import Segments, plan_segments
from tests.support import fitted, quick_fit, signal


def test_a_smooth_signal_is_not_hurt_by_restarts():
    x = (torch.arange(9000)[:, None] * torch.tensor([0.011, 0.017])).sin()
    model = quick_fit(PredictiveNNVQ(2, 16, hidden=8), x)
    whole = snr_db(x, model.decode(model.encode(x)))
    cut = snr_db(x, model.decode(model.encode(x.view(-1, 250, 2))).view_as(x))
    assert cut < whole - 1 and snr_db(x, decompress(model, compress(model, x))) > whole - 0.1
    assert plan_segments(fitted("predictive"), signal(1, 9000)).count > 8


@given(st.integers(1, 60), st.data())
def test_segments_join_to_the_sequence(frames, data):
    step = data.draw(st.integers(1, frames))
    segments = Segments(frames, step, data.draw(st.integers(0, min(step, frames - step))))
    first = data.draw(st.integers(0, frames - 1))
    stop = data.draw(st.integers(first + 1, frames))
    wanted = segments.covering(first, stop)
    joined = segments.join(segments.cut(torch.arange(frames)[None, :, None])[:, wanted]).flatten()
    skipped = wanted.start * step
    assert joined[first - skipped : stop - skipped].tolist() == list(range(first, stop))

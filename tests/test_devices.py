"""Meta tensors hold no values, so code that runs on them cannot make a GPU wait for the host."""

import pytest
import torch

from nnvq_torch import SpeechCodec
from nnvq_torch.speech.paper import PaperCelp
from tests.support import DIM, fitted


@pytest.mark.parametrize("kind", ["nnvq", "nnvq-beam", "predictive", "predictive-beam"])
@pytest.mark.parametrize("masked", [False, True])
def test_the_recurrent_search_and_decoder_never_read_a_value(kind, masked):
    model = fitted(kind).to("meta")
    z, state = (
        torch.empty(3, 9, DIM, device="meta"),
        torch.empty(3, model.state_size, device="meta"),
    )
    mask = z[..., 0] > 0 if masked else None
    codes, decoded = model._quantize(z, mask, state, model.search_settings())
    assert codes.shape == (3, 9, model.stages) and decoded.output.shape == z.shape


def test_nor_do_the_loops_of_celp():
    x, paper, codec = (
        torch.empty(2, 320, device="meta"),
        PaperCelp(4).to("meta"),
        SpeechCodec().to("meta"),
    )
    assert paper.celp.search(*paper._prepare(x)[1:], 1).excitation.shape == (8, 2, 40)
    envelopes = x.new_empty((2, 4, 16))
    _, side = codec._side(envelopes, codec._allot(envelopes, 500))
    found = codec.celp.search(x.view(2, 4, 80), side.stages, side, 2)
    lags, taps, *choice = (
        t.transpose(0, 1) for t in (found.pitch.lag, found.pitch.taps, *found.choice)
    )
    excitation = codec.celp.excite(lags, taps, found.choice._make(choice), side)
    assert codec.postfilter(x, excitation.flatten(1), envelopes, side.cues).shape == x.shape

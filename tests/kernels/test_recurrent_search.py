import itertools

import pytest
import torch
from hypothesis import strategies as st

from nnvq_torch import PredictiveNNVQ
from nnvq_torch.kernels.recurrent_search import recurrent_search
from tests.kernels.forms import convert, each_form, for_each_form, in_form, in_torch


@torch.no_grad()
def random_model(dim, size, stages, hidden):
    model = PredictiveNNVQ(dim, size, stages=stages, hidden=hidden).eval()
    model.head.reset_parameters(None)
    model.predictor.matrices.normal_(std=0.4 / dim**0.5)
    model.predictor.emphasis.uniform_(1, 1.5)
    model.predictor.innovation.fill_(0.6)
    return model.freeze()


def arguments(model, z, mask, state, stages, paths, width, lookahead):
    predictor, networks = model.predictor, (model.head.weights(), model.cell.weights())
    linear = predictor.matrices, predictor.innovation, predictor.emphasis
    return (
        z,
        mask,
        state,
        model.codewords.weight[:stages],
        *networks,
        *linear,
        paths,
        width,
        lookahead,
    )


def equations(model, codes):
    """The class's docstring, for one stream: its outputs, and its last state."""

    def block(net, x):
        return net.direct(x) + net.output(net.hidden(x).relu())

    h, (first, later), outputs = torch.zeros(model.hidden), torch.zeros(2, model.dim), []
    (a, b), started = model.predictor.matrices, torch.zeros(1)
    for frame in codes:
        c, *rest = (model.codewords.weight[stage, code] for stage, code in enumerate(frame))
        head = block(model.head, 3 * torch.tanh(torch.cat([started, h]) / 3))
        shift, log_scale = (4 * torch.tanh(head / 4)).chunk(2)
        size = model.predictor.innovation if started else 1
        first = first @ a + size * shift + size * log_scale.exp() * c
        later = later @ b + size * log_scale.exp() * sum(rest)
        decay, value = block(model.cell, c).chunk(2)
        decay = 0.999 * decay.tanh()
        h, started = decay * h + (1 - decay**2).sqrt() * value, torch.ones(1)
        outputs.append(first + later)
    return torch.stack(outputs), torch.cat([started, h, first, later])


def test_the_torch_form_and_the_decoder_follow_the_equations():
    model, z = random_model(3, 3, 2, 5), torch.randn(4, 2, 3)
    every = torch.tensor(list(itertools.product(range(3), repeat=4))).view(-1, 2, 2)
    outputs, states = map(
        torch.stack, zip(*(equations(model, codes) for codes in every), strict=True)
    )
    torch.testing.assert_close(model.decode_chunk(every), (outputs, states))
    best = ((outputs - z[:, None]) * model.predictor.emphasis).square().sum((2, 3)).argmin(1)
    given = arguments(model, z, None, torch.zeros(4, model.state_size), 2, 81, 81, 2)
    torch.testing.assert_close(in_torch(recurrent_search, *given), (every[best], states[best]))


def check(form, shape, rows, frames, paths, width, lookahead, masked, used=None):
    model, z = random_model(*shape), torch.randn(rows, frames, shape[0])
    state = model.decode_chunk(torch.randint(shape[1], (rows, 3, shape[2])))[1]
    state[0] = 0
    mask = torch.arange(frames) < torch.randint(frames + 1, (rows, 1)) if masked else None
    given = arguments(model, z, mask, state, used or shape[2], paths, width, lookahead)
    codes, last = in_form(form, recurrent_search, *given)
    wide = convert(given, lambda t: t.double() if t.is_floating_point() else t)
    expected, expected_last = in_torch(recurrent_search, *wide)
    present = ... if mask is None else mask
    assert codes.min() >= 0 and codes.max() < shape[1]
    assert torch.equal(codes[present], expected[present])
    torch.testing.assert_close(last, expected_last.float(), atol=1e-4, rtol=1e-4)


SHAPES = st.tuples(st.integers(2, 40), st.integers(1, 70), st.integers(1, 3), st.integers(1, 20))


@for_each_form(
    SHAPES,
    st.integers(1, 10),
    st.integers(1, 4),
    st.integers(1, 6),
    st.booleans(),
    triton_examples=4,
)
def test_one_path_equals_the_torch_form(form, shape, rows, frames, width, masked):
    check(form, shape, rows, frames, 1, width, 0, masked)


@for_each_form(
    SHAPES,
    st.integers(2, 9),
    st.integers(1, 4),
    st.integers(0, 9),
    st.booleans(),
    triton_examples=3,
)
def test_a_beam_equals_the_torch_form(form, shape, paths, widening, lookahead, masked):
    check(
        form,
        shape,
        *((3, 20) if form == "numba" else (2, 6)),
        paths,
        paths * widening,
        lookahead,
        masked,
    )


@each_form
@pytest.mark.parametrize(
    "case",
    [
        ((512, 37, 2, 64), 2, 2, 1, 4, 0, False),
        ((5, 1500, 3, 4), 2, 3, 1, 4, 0, True, 1),
        ((4, 16, 1, 32), 1, 8, 32, 32, 3, False),
        ((6, 9, 3, 7), 2, 6, 3, 12, 2, True),
        ((6, 9, 1, 7), 301 if torch.cuda.is_available() else 11, 3, 1, 1, 0, True),
    ],
    ids=["wide", "cut stages", "wide beam", "beam and stages", "rows in groups"],
)
def test_the_far_corners_equal_the_torch_form(form, case):
    check(form, *case)


def test_numba_gives_a_row_the_same_bits_in_any_company(two_threads):
    model, z = random_model(24, 64, 2, 16), torch.randn(19, 50, 24)
    model.updater.set_calls(model)
    codes, state = model.encode_chunk(z)
    for row in (0, 18):
        torch.testing.assert_close(
            model.encode_chunk(z[row]), (codes[row], state[row]), atol=0, rtol=0
        )

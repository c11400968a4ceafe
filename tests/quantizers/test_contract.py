"""Encoding, decoding, masks and streams, for every quantizer."""

import copy

import pytest
import torch
from torch.testing import assert_close

from nnvq_torch import load, save, snr_db, torch_kernels
from tests.support import DIM, EVERY_KIND, SIZE, TREE_KINDS, quick_fit, same, signal, weights


@pytest.fixture(params=EVERY_KIND)
def kind(request):
    return request.param


@pytest.mark.parametrize("training", [False, True])
def test_decoding_the_codes_gives_the_output(model, x, training):
    model.train(training)
    for _ in range(3):
        quantized, codes, loss = model(x)
        assert torch.equal(model.decode(codes), quantized)
        assert torch.equal(model.encode(x), codes)
    assert codes.dtype == torch.int64 and codes.shape == (3, 21, model.codes_per_frame)
    assert loss.shape == () and loss > 0


@pytest.mark.parametrize("shape", [(1,), (5,), (4, 1), (2, 3, 5), (0,), (0, 5), (2, 0)])
@pytest.mark.parametrize("training", [False, True])
def test_any_leading_shape_works(model, shape, training, device):
    x = torch.randn(*shape, DIM, device=device)
    quantized, codes, loss = model.train(training)(x)
    assert quantized.shape == model.decode(codes).shape == x.shape
    assert codes.shape == model.encode(x).shape == (*shape, model.codes_per_frame)
    assert model.encode_chunk(x)[1].shape == (*shape[:-1], model.state_size)
    assert loss.isfinite()


def test_a_padded_batch_equals_its_items(model, x):
    mask = torch.ones(3, 21, dtype=torch.bool, device=x.device)
    mask[0, 11:], mask[1, :5], mask[1, 9:12], mask[2] = False, False, False, False
    quantized, codes, loss = model(x.masked_fill(~mask[..., None], torch.nan), mask)
    items = [model(x[row, mask[row]]) for row in range(2)]
    for row, item in enumerate(items):
        assert torch.equal(codes[row, mask[row]], item.codes)
        assert_close(quantized[row, mask[row]], item.quantized)
    if not model.codebook_dim:  # a projection's error is a share of each batch's own variance
        assert_close(loss, sum(item.loss * len(item.codes) for item in items) / mask.sum())
    assert (codes[~mask] == -1).all() and not quantized[~mask].any()
    assert torch.equal(model.decode(codes), quantized)
    assert torch.equal(model.encode(x, mask.long()), codes)


@pytest.mark.parametrize("beam", [1, 5])
def test_chunks_equal_the_whole(model, x, beam):
    whole = model.encode(x, beam=beam, lookahead=0)
    encoder = decoder = None
    codes, outputs = [], []
    for chunk in x.split([1, 7, 0, 2, 11], 1):
        chunk_codes, encoder = model.encode_chunk(chunk, encoder, beam=beam)
        output, decoder = model.decode_chunk(chunk_codes, decoder)
        codes.append(chunk_codes)
        outputs.append(output)
    assert torch.equal(torch.cat(codes, 1), whole)
    assert_close(torch.cat(outputs, 1), model.decode(whole))
    assert encoder.grad_fn is None and decoder.grad_fn is None


def test_streams_default_to_beam_one(model, x):
    assert torch.equal(model.encode_chunk(x)[0], model.encode(x, beam=1))


def test_masked_frames_leave_a_stream_where_it_was(model, x):
    lengths = [10, 4, 0]
    mask = torch.arange(10, device=x.device) < torch.tensor(lengths, device=x.device)[:, None]
    first, encoder = model.encode_chunk(x[:, :10], mask=mask)
    second, _ = model.encode_chunk(x[:, 10:], encoder)
    output, _ = model.decode_chunk(second, model.decode_chunk(first)[1])
    for row, length in enumerate(lengths):
        whole = model.encode(torch.cat([x[row, :length], x[row, 10:]]), beam=1)
        assert torch.equal(second[row], whole[length:])
        assert_close(output[row], model.decode(whole)[length:])


def test_single_rows_can_start_again(model, x):
    _, state = model.encode_chunk(x[:, :10])
    codes, _ = model.encode_chunk(x[:, 10:], model.reset_state(state, [1]))
    assert torch.equal(codes[1], model.encode(x[1, 10:], beam=1))
    assert torch.equal(codes[0], model.encode(x[0], beam=1)[10:])


@pytest.mark.parametrize("lookahead", [0, 1, 2, 5])
def test_no_code_depends_on_more_than_the_lookahead(model, lookahead, device):
    x = signal(40, 24).to(device)
    codes = model.encode(x, beam=6, lookahead=lookahead)
    for changed_from in (12, 13, 14):
        other = torch.cat([x[:, :changed_from], -3 * x[:, changed_from:]], 1)
        safe = slice(changed_from - lookahead)
        assert torch.equal(
            model.encode(other, beam=6, lookahead=lookahead)[:, safe], codes[:, safe]
        )


@pytest.mark.parametrize("frames", [2, 12])
def test_long_input_is_worked_on_in_blocks(model, x, frames, monkeypatch):
    mask = torch.rand(3, 21, device=x.device) < 0.8
    codes = model.encode(x, mask)
    output = model.decode(codes)
    monkeypatch.setattr("nnvq_torch.layers.frames.block_elements", lambda _: frames)
    monkeypatch.setattr("nnvq_torch.kernels.beam._MAX_PIECES", frames)
    for module in ("stage_search", "recurrent_search", "descent"):
        monkeypatch.setattr(f"nnvq_torch.kernels.{module}.block_elements", lambda _: 1)
    monkeypatch.setattr("nnvq_torch.quantizers.nnvq.block_elements", lambda _: 1)
    with torch_kernels():
        assert torch.equal(model.encode(x, mask), codes)
    assert_close(model.decode(codes), output)


def test_the_torch_forms_give_the_same_codes(model, x, request):
    codes = model.encode(x)
    request.getfixturevalue("without_kernels")
    assert torch.equal(model.encode(x), codes)


def test_a_stream_recovers_from_silence_jumps_and_outliers(model, device):
    clean = signal(4, 1500).to(device)
    rough = clean.clone()
    rough[0, 100:600], rough[1, 100:600] = 0, clean[1, 100:600] + 500
    rough[2, 590:600:3], rough[3, 100:600] = 1e29, clean[3, 100:600] * 100
    outputs = [model.decode(model.encode(x)) for x in (clean, rough)]
    assert outputs[1].abs().max() < 1e4
    for row in range(4):
        usual, after = (snr_db(clean[row, 700:], output[row, 700:]) for output in outputs)
        assert after > usual - 0.5


def test_the_decoder_forgets_a_difference_in_its_state(model, device):
    codes = torch.randint(SIZE, (2, 3000, model.codes_per_frame), device=device)
    disturbed, _ = model.decode_chunk(codes, torch.rand(2, model.state_size, device=device))
    assert_close(disturbed[:, -50:], model.decode(codes)[:, -50:], atol=1e-3, rtol=1e-3)


def test_arrays_are_taken_too(model, x):
    codes = model.encode(x.cpu().double().numpy())
    assert torch.equal(codes, model.encode(x))
    assert torch.equal(model.decode(codes.cpu().numpy().astype("uint8")), model.decode(codes))


def test_autocast_changes_nothing(model, x):
    x = x.bfloat16()
    expected = model(x.float())
    with torch.autocast(x.device.type, torch.bfloat16):
        assert_close(tuple(model(x)), tuple(expected), atol=0, rtol=0)
        assert torch.equal(model.decode(model.encode(x)), expected.quantized)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_a_converted_model_keeps_its_codes(model, x, dtype):
    x = x.to(dtype)
    expected = model(x)
    quantized, codes, _ = model.to(dtype)(x)
    assert quantized.dtype == dtype and torch.equal(model.decode(codes), quantized)
    assert torch.equal(codes, expected.codes)
    assert_close(quantized.float(), expected.quantized.to(dtype).float(), atol=1e-4, rtol=1e-4)


def test_copies_and_nested_loading_give_the_same_model(model, fresh, x):
    quick_fit(fresh, -x, 1).encode(x)  # anything derived from the old weights must not outlive them
    torch.nn.Sequential(fresh).load_state_dict(torch.nn.Sequential(model).state_dict())
    for other in (fresh, copy.deepcopy(model)):
        assert torch.equal(other(x).quantized, model(x).quantized)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_saved_model_comes_back_whole(model, x, dtype, tmp_path):
    save(model.to(dtype), tmp_path / "model.safetensors")
    before = torch.get_rng_state()
    loaded = load(tmp_path / "model.safetensors").to(x.device)
    assert torch.equal(before, torch.get_rng_state())
    assert type(loaded) is type(model) and loaded.arguments() == model.arguments()
    assert not loaded.training and not loaded.frozen and same(weights(loaded), weights(model))
    assert_close(tuple(loaded(x)), tuple(model(x)), atol=0, rtol=0)


def test_constructors_draw_from_the_global_generator(kind):
    def build(seed):
        torch.manual_seed(seed)
        return weights(EVERY_KIND[kind](DIM, SIZE))

    assert same(build(1), build(1)) and same(build(1), build(2)) == (kind in TREE_KINDS)


@pytest.mark.parametrize("start", ["model", "fresh"])
def test_bad_input_is_named_and_changes_nothing(start, request, kind, x):
    model = request.getfixturevalue("model" if kind in TREE_KINDS else start).train()
    trained = request.getfixturevalue("model")
    before = weights(model)
    holed, codes = x.clone(), torch.zeros_like(x[..., :1]).long()
    holed[1, 4, 2] = torch.nan
    calls = {
        r"NaN at index \[1, 4, 2\]": lambda: copy.deepcopy(model).eval()(holed),
        r"data holds NaN at index \[1, 4, 2\]": lambda: model.fit(holed),
        r"x holds inf": lambda: trained.encode(x / 0 * x),
        r"\[\.\.\., T, 4\], got shape \(3, 21, 3\)": lambda: model(x[..., :3]),
        r"T, 4\], got shape \(4,\)": lambda: trained.encode(x[0, 0]),
        r"data must be .* got shape \(3, 21, 3\)": lambda: model.fit(x[..., :3]),
        r"no vectors": lambda: model.fit([]),
        r"mask must have shape \(3, 21\), got \(3,\)": lambda: model(x, x[:, 0, 0] > 0),
        r"mask must hold only 0 and 1": lambda: model(x, x[..., 0]),
        r"from -1 \(absent\) to 7, got 8": lambda: model.decode(codes * 0 + 8),
        r"to 7, got -2": lambda: model.decode(codes * 0 - 2),
        r"codes must be integers": lambda: model.decode(codes.float()),
        r"codes must be .* got shape \(3, 21\)": lambda: model.decode(codes[..., 0]),
        r"state must have shape": lambda: trained.encode_chunk(x, x[0]),
        r"beam must be .* got 0": lambda: model.encode(x, beam=0),
        r"stages must be .* got 9": lambda: model.encode(x, stages=9),
        r"steps must be .* got 0": lambda: model.fit(x, steps=0),
        r"(codebook_size|max_leaves) must be .* got 0": lambda: EVERY_KIND[kind](DIM, 0),
        r"dim must be .* got 2.5": lambda: EVERY_KIND[kind](2.5, SIZE),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()
    assert same(before, weights(model))


@pytest.mark.parametrize("kind", ["codebook", "genetic-tree"])
def test_fit_refuses_a_setting_that_the_model_has_no_use_for(fresh, x):
    with pytest.raises(ValueError, match=r"trains with steps.* but not window"):
        fresh.fit(x, window=5)


def test_an_untrained_model_refuses_to_encode(fresh, x):
    for encode in (fresh.eval().encode, fresh.encode_chunk):
        with pytest.raises(ValueError, match="untrained: call fit first"):
            encode(x)


def test_resetting_forgets_all_training(model, fresh, x):
    for each in (model, fresh):
        each.reset_parameters(torch.Generator().manual_seed(1))
    assert same(weights(model), weights(fresh)) and not model.is_trained


def test_decoder_states_are_those_of_a_stream(model, x):
    mask = torch.rand(3, 21, device=x.device) < 0.8
    mask[:, :10] = True
    codes = model.encode(x, mask)
    states, predictions = model.decoder_states(codes)
    state = None
    for time, frame in enumerate(codes.split(1, 1)):
        state = model.decode_chunk(frame, state)[1]
        assert_close(states[:, time], state * mask[:, time, None], atol=1e-4, rtol=1e-4)
    assert predictions.shape == x.shape and not predictions[~mask].any()
    assert_close(model.decoder_states(codes[:, :7]).prediction, predictions[:, :7])


@pytest.mark.parametrize("kind", ["predictive", "predictive-stages", "predictive-groups"])
def test_the_prediction_is_of_the_next_frame(model, device):
    x = signal(4, 300).to(device)
    prediction = model.decoder_states(model.encode(x)).prediction
    assert snr_db(x[:, 1:], prediction[:, :-1]) > 1.2

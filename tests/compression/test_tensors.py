import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from nnvq_torch import (
    CodebookVQ,
    compress,
    decompress,
    decompress_file,
    load,
    save,
    snr_db,
)
from tests.support import DIM, KINDS, fitted, signal

GOLDEN = Path(__file__).parents[1] / "golden"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("length", [0, 1, 77])
def test_a_short_sequence_comes_back_as_its_codes_decode(kind, length, device):
    model, x = fitted(kind).to(device), signal(1, 100)[0, :length].to(device)
    data = compress(model, x)
    assert torch.equal(decompress(model, data), model.decode(model.encode(x)))
    torch.testing.assert_close(decompress(fitted(kind), data), decompress(model, data).cpu())


@pytest.mark.parametrize("kind", ["codebook-stages", "nnvq", "predictive-beam", "genetic-tree"])
def test_a_long_one_keeps_its_rate_and_its_snr(kind):
    model, x = fitted(kind), signal(1, 100_000)[0]
    data = compress(model, x)
    decoded, codes = decompress(model, data), model.encode(x.view(-1, 2500, DIM))
    assert 8 * len(data) <= 1.01 * len(x) * model.bits_per_vector(codes)
    assert snr_db(x, decoded) > snr_db(x, model.decode(codes).view_as(x)) - 0.1
    for start, stop in [(0, 1), (255, 700), (54_321, 54_322), (99_000, 200_000), (5, 5)]:
        part = decompress(model, data, start=start, stop=stop)
        torch.testing.assert_close(part, decoded[start:stop], atol=1e-4, rtol=0)


def test_a_range_needs_only_its_own_blocks(small_blocks):
    model, x = fitted("predictive"), signal(1, 300)[0]
    data = bytearray(compress(model, x))
    whole = decompress(model, data)
    data[-6] ^= 1
    torch.testing.assert_close(decompress(model, data, start=60, stop=200), whole[60:200])
    with pytest.raises(ValueError, match="checksum of block 4"):
        decompress(model, data, start=290)


def test_settings_and_a_saved_copy_are_the_same_model():
    model, x = fitted("predictive"), signal(1, 200)[0]
    data = compress(model, x, beam=8)
    expected = decompress(model, data)
    assert snr_db(x, expected) > snr_db(x, decompress(model, compress(model, x)))
    model.beam = 3
    save(model.train(), "model.safetensors")
    torch.testing.assert_close(decompress(load("model.safetensors").double(), data), expected)


def test_any_array_gives_the_same_bytes():
    model, x = fitted("codebook"), signal(1, 50)[0].round()
    forms = [
        x.numpy().astype(">i2"),
        np.asfortranarray(x),
        x.bfloat16(),
        x.clone().requires_grad_(),
    ]
    assert {compress(model, form) for form in forms} == {compress(model, x)}
    assert decompress(model, compress(model, x.double())).dtype == torch.float64


def test_gaps_and_constants_come_back_as_they_were():
    model, x = fitted("predictive"), signal(1, 200)[0]
    x[50:60], x[99, 1], x[120, 2], x[:, 3] = torch.nan, -torch.inf, 3e38, 0.25
    data = compress(model, x)
    y, is_coded = decompress(model, data), x.abs() < 1e30
    torch.testing.assert_close(y[~is_coded], x[~is_coded], equal_nan=True, rtol=0, atol=0)
    assert y[is_coded].isfinite().all() and (y[:, 3] == 0.25).all() and snr_db(x[:, 0], y[:, 0]) > 4
    torch.testing.assert_close(
        decompress(model, data, start=55, stop=121), y[55:121], equal_nan=True
    )
    assert decompress(model, compress(model, x * 100, allow_poor=True)).shape == x.shape


def test_one_codeword_is_a_model_too():
    model = CodebookVQ(DIM, 1).fit(signal(1, 50))
    assert torch.equal(
        decompress(model, compress(model, signal(1, 9)[0]))[8], model.codebooks[0, 0]
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, d: compress(m, torch.zeros(9)), r"\[T, 4\], got shape \(9,\)"),
        (lambda m, d: compress(m, torch.zeros(2, 9, 4)), r"\[T, 4\]"),
        (lambda m, d: compress(m, signal(1, 99)[0] + 100), "no better than its mean.*offset"),
        (lambda m, d: compress(m, signal(1, 99)[0] * 100), "no better than its mean.*scale"),
        (lambda m, d: compress(load("speech-low"), torch.full((9,), torch.nan)), "holds NaN"),
        (lambda m, d: compress(m, torch.zeros(9, 4), beam=0), "beam"),
        (lambda m, d: compress("model", torch.zeros(9, 4)), "model must be"),
        (lambda m, d: decompress(m, "file.nnvq"), "must be bytes"),
        (lambda m, d: decompress(m, d, start=10), "start must be .* to 9"),
        (lambda m, d: decompress(fitted("codebook"), d), "wrong model"),
        (lambda m, d: decompress(None, d), "needs the model"),
    ],
)
def test_bad_arguments(call, message):
    model = fitted("predictive")
    with pytest.raises(ValueError, match=message):
        call(model, compress(model, torch.zeros(9, 4)))


@pytest.mark.parametrize("name", ["v1-text", "v2-text"])
def test_golden_tables_are_written_as_they_were(name):
    model = load(
        GOLDEN / ("v1-predictive.safetensors" if name == "v1-text" else "v2-table.safetensors")
    )
    decompress_file(model, GOLDEN / f"{name}.nnvq", "y.csv")
    found, expected = (
        re.split(rb"(-?[\d.]+)", p.read_bytes()) for p in (Path("y.csv"), GOLDEN / f"{name}.csv")
    )
    assert found[::2] == expected[::2]
    np.testing.assert_allclose(
        np.array(found[1::2], float), np.array(expected[1::2], float), atol=1e-4
    )


@pytest.mark.parametrize(
    ("name", "case"), json.loads((GOLDEN / "compressed.json").read_text()).items()
)
def test_golden_files_decode_as_they_did(name, case, device):
    model = case["model"] and load(GOLDEN / case["model"]).to(device)
    decoded = decompress(model, (GOLDEN / name).read_bytes()).cpu()
    assert list(decoded.shape) == case["shape"]
    found = decoded.flatten()[:: case["every"]]
    torch.testing.assert_close(
        found, found.new_tensor(case["values"]), atol=1e-4, rtol=0, equal_nan=True
    )

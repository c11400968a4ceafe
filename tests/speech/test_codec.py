import contextlib
import functools
import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given, settings
from scipy.signal import resample_poly

from nnvq_torch import InputError, SpeechCodec, compress, decompress, load, shipped, snr_db
from nnvq_torch.cli import main
from nnvq_torch.model_file import fingerprint
from nnvq_torch.speech.level import normalize
from nnvq_torch.speech.quality import quality
from tests.compression.test_damage import EDITS, edited, opened, sealed
from tests.support import voice

model = functools.cache(load)
TIME = torch.arange(12_000) / 8000


def round_trip(x, name="speech-default"):
    return decompress(None, compress(model(name), x))


@pytest.fixture
def short_segments(monkeypatch):
    monkeypatch.setattr("nnvq_torch.compression.coders.speech.SEGMENT_FRAMES", 20)
    monkeypatch.setattr("nnvq_torch.compression.coders.speech.SEGMENTS_AT_ONCE", 3)


@pytest.mark.parametrize(("wanted", "name"), shipped.NAMES.items())
def test_the_shipped_weights_are_as_released(wanted, name):
    assert fingerprint(model(name)).hex() == wanted and shipped.path(name).stat().st_size <= 2e6


def test_each_model_keeps_its_rate_and_more_bits_sound_better(device):
    x, figures = voice(3), []
    for name, rate in [("speech-low", 3200), ("speech-default", 4800), ("speech-high", 8000)]:
        data = compress(load(name).to(device), x)
        assert 0.9 * rate < 8 * len(data) / 3 <= rate
        figures.append(quality([(x, decompress(None, data))]))
    low, default, high = figures
    assert 4 < low.segmental_snr_db < default.segmental_snr_db < high.segmental_snr_db
    assert high.spectral_distortion_db < low.spectral_distortion_db < 5


def test_the_decoder_rebuilds_the_encoders_excitation(device):
    codec = load("speech-high").to(device)
    x = voice(2).view(2, -1).to(device)
    _, _, residual, estimates, side = codec._prepare(normalize(x)[1], None, codec.beam)
    found = codec.celp.search(residual, estimates, side, codec.beam).excitation.transpose(0, 1)
    with torch.no_grad():
        rebuilt = codec._synthesise(codec.encode(x))[1]
    torch.testing.assert_close(rebuilt, found.flatten(1), atol=1e-3, rtol=0)


def test_the_file_holds_the_codes_and_rounding_does_not_grow():
    codec, x = model("speech-low"), voice(2)
    data = compress(codec, x)
    decoded = decompress(codec, data)
    assert torch.equal(decoded, codec.decode(codec.encode(x[None], 2 * 3200 - 8 * 56))[0])
    torch.testing.assert_close(
        decompress(load("speech-low").double(), data), decoded, atol=1e-4, rtol=0
    )


def test_the_torch_kernels_code_as_well(without_kernels):
    x = voice(0.6)
    assert quality([(x, round_trip(x, "speech-high"))]).segmental_snr_db > 8


def test_the_level_and_an_offset_make_no_difference():
    x = voice(2)
    usual = quality([(x, round_trip(x))])
    for gain, offset in [(1e-4, 0), (3e4, 0), (1, 0.4)]:
        found = quality([(x, round_trip(gain * x + offset) / gain)])
        assert found[1:] == pytest.approx(usual[1:], abs=0.6)


@pytest.mark.parametrize(
    "x",
    [
        *(0.5 * (2 * torch.pi * hertz * TIME).sin() for hertz in (100, 1000, 3500)),
        (2 * torch.pi * 1300 * TIME**2).sin(),
        (voice(1.5) * 100).clamp(-1, 1),
        torch.randn(12_000, generator=torch.Generator().manual_seed(0)),
    ],
)
def test_other_sounds_come_back_at_their_own_size(x):
    y = round_trip(x, "speech-low")
    assert (
        y.shape == x.shape and 0.5 < y.std() / x.std() < 1.5 and y.abs().max() < 1.6 * x.abs().max()
    )


@pytest.mark.parametrize("length", [0, 1, 161, 480, 3000])
def test_silence_and_any_length(length):
    assert torch.equal(round_trip(torch.full((length,), 0.25)), torch.zeros(length))
    y = round_trip(voice(1)[900 : 900 + length])
    assert y.shape == (length,) and y.isfinite().all()


def test_joins_do_not_click_and_a_range_equals_the_whole(short_segments):
    x = 0.3 * (2 * torch.pi * 173 * torch.arange(25_000) / 8000).sin()
    data = compress(model("speech-high"), x)
    y = decompress(None, data)
    assert opened(data)[0].block_count == 3
    assert y.diff()[400:-400].abs().max() < 1.5 * x.diff().abs().max()
    assert (x - y)[400:-400].abs().max() < 0.1
    for start, stop in [(3300, 3400), (9500, 9700), (9700, 9800), (9800, 20_000), (24_999, 25_000)]:
        torch.testing.assert_close(
            decompress(None, data, start=start, stop=stop), y[start:stop], atol=1e-4, rtol=0
        )


def test_any_content_under_right_checksums_decodes_or_is_refused():
    header, (payload,) = opened(compress(model("speech-low"), voice(0.2)))
    decoded = []

    @settings(max_examples=100)
    @given(EDITS)
    def fuzz(edits):
        content = edited(payload, edits)
        with contextlib.suppress(InputError):
            data = sealed(header.to_bytes(), [content])
            assert decompress(model("speech-low"), data).isfinite().all()
            decoded.append(content != payload)

    fuzz()
    assert set(decoded) == {False, True}  # or no edit got as far as the decoder


def test_the_commands_need_no_model(capsys):
    x = resample_poly(voice(1).numpy(), 441, 80)[:44_001]
    soundfile.write("talk.FLAC", np.outer(x, [1.2, 0.8]), 44100, format="FLAC")
    assert (
        main(["compress", "talk.FLAC", "talk.nnvq"])
        == 0
        == main(["decompress", "talk.nnvq", "out.wav"])
    )
    out, err = capsys.readouterr()
    assert "mixed down" in err and "resampled to 8000 Hz" in err and "kbit/s" in out
    y, rate = soundfile.read("out.wav")
    assert (rate, y.shape) == (44100, x.shape) and snr_db(x[:, None], y[:, None]) > 5
    assert main(["info", "talk.nnvq", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["model"] == "speech-default"
    soundfile.write("empty.wav", [], 16000)
    assert main(["compress", "empty.wav", "e.nnvq"]) == 0 == main(["decompress", "e.nnvq", "e.wav"])
    assert soundfile.info("e.wav").frames == 0
    Path("cut.wav").write_bytes(Path("out.wav").read_bytes()[:9000])
    np.save("x.npy", np.zeros((9, 4)))
    for arguments, message in [
        ("compress cut.wav y", "damaged"),
        ("compress x.npy y --model speech-low", "not audio"),
        ("compress out.wav y --model speech-best", "speech-low"),
        ("decompress talk.nnvq y.wav --model speech-low", "compressed with speech-default"),
    ]:
        assert main(arguments.split()) == 2 and message in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments", [{"bit_rate": 1000}, {"stage_choices": [1, 2]}, {"stage_choices": [0, 2, 2]}]
)
def test_bad_arguments(arguments):
    with pytest.raises(InputError, match=next(iter(arguments))):
        SpeechCodec(**arguments)


@pytest.mark.parametrize("shape", [(1600,), (1, 1601), (1, 0), (1, 1, 160)])
def test_encode_names_a_wrong_shape(shape):
    with pytest.raises(ValueError, match="in whole frames of 160 samples, got shape"):
        load("speech-low").encode(torch.zeros(shape))

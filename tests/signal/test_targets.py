import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from nnvq_torch import InputError, SignalCodec, compress, decompress, snr_db
from nnvq_torch.compression.finish import Finish
from nnvq_torch.signal.plan import Plan
from tests.signal.signals import beats, levels, mixed, noise, tones, walk
from tests.support import fitted

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def with_value(x, place, value):
    x[place] = value
    return x


HARD = {
    "noise": noise(900, 3),
    "one row": noise(1, 3),
    "three values": noise(3)[:, 0],
    "constant": np.full((500, 2), 0.1),
    "short constant": np.full((5, 2), 0.1),
    "spike": with_value(np.zeros((900, 2)), (100, 0), 1e6),
    "huge spike": with_value(walk(900), (9, 1), 1e29),
    "huge": 1e27 * walk(900),
    "tiny": 1e-30 * walk(900),
    "offset": 1e9 + 1e-3 * walk(900),
    "unlike scales": walk(900, 3) * [1e-6, 1, 1e6],
    "levels": levels(900),
    "flags": walk(900) > 0,
    "gaps": np.where(noise(900, 2, 1) > 1, np.nan, walk(900)),
    "empty column": with_value(walk(900), (slice(None), 1), np.nan),
    "counts": (10 * walk(900)).astype(np.int16),
    "long counts": (1000 * walk(900)).astype(np.int64) + 10**12,
    "half": walk(900).astype(np.float16),
    "wide": noise(3, 1100).astype(np.float32),
    "sequences": walk(900, 3).reshape(4, 9, 25, 3).astype(np.float32),
    "beats": beats(2000).astype(np.float32),
    "tones": tones(2000).astype(np.float32),
}


def round_trip(x, **target):
    """The file, and the input and its copy in float64."""
    data = compress(None, x, **target)
    copy = decompress(None, data).numpy().astype(np.float64)
    assert copy.shape == x.shape and np.array_equal(np.isnan(copy), np.isnan(x))
    return data, x.astype(np.float64), copy


@pytest.mark.parametrize("name", HARD)
def test_the_targets_hold_on_hard_input(name):
    x = HARD[name]
    for snr in (3, 35, 120):
        assert snr_db(*round_trip(x, snr=snr)[1:]) >= snr
    for share in (1e-10, 0.03, 50):
        largest = share * (float(np.nanstd(x.astype(np.float64))) or 1)
        _, wanted, copy = round_trip(x, max_error=largest)
        assert np.nanmax(np.abs(copy - wanted)) <= largest
    columns = x.shape[-1] if x.ndim > 1 else 1
    bits = 3 * columns + 1600 * columns / x.size
    assert 8 * len(round_trip(x, bits=bits)[0]) <= bits * x.size / columns


@settings(max_examples=80)
@given(
    st.sampled_from([32, 64]).flatmap(
        lambda width: arrays(
            f"float{width}",
            array_shapes(max_dims=3, max_side=24),
            elements=st.floats(-(2.0**99), 2.0**99, width=width) | st.integers(-3, 3).map(float),
        )
    ),
    st.floats(1, 150),
    st.floats(-12, 12),
)
def test_the_targets_hold_on_any_finite_input(x, snr, exponent):
    assert snr_db(*round_trip(x, snr=snr)[1:]) >= snr
    _, wanted, copy = round_trip(x, max_error=10**exponent)
    assert np.abs(copy - wanted).max() <= 10**exponent


def test_little_of_a_target_is_wasted():
    x = mixed(20_000)
    assert 40 <= snr_db(*round_trip(x)[1:]) < 40.15
    assert 0.985 * 5000 < len(compress(None, x, bits=2)) <= 5000


def test_by_default_a_loud_column_does_not_drown_the_others():
    x = np.hstack([1e6 * np.arange(900)[:, None], walk(900)])
    assert min(map(snr_db, x.T, round_trip(x)[2].T)) >= 40
    assert snr_db(x[:, 1], round_trip(x, snr=40)[2][:, 1]) < 10
    assert compress(None, x[:, 1:]) == compress(None, x[:, 1:], snr=40)


def test_blocks_share_the_whole_files_target(monkeypatch):
    monkeypatch.setattr("nnvq_torch.compression.coders.signal._MAX_BLOCK_ROWS", 1000)
    x = noise(4500, 2) + 10 * (np.arange(4500) // 1000)[:, None]  # most variance is between blocks
    data, _, copy = round_trip(x, snr=35)
    assert 35 <= snr_db(x, copy) < 35.15
    assert np.array_equal(decompress(None, data, start=990, stop=2010), copy[990:2010])
    assert 0.97 * 2250 < len(compress(None, x, bits=4)) <= 2250


def test_most_blocks_take_one_try_and_have_a_level_noise(monkeypatch):
    monkeypatch.setattr("nnvq_torch.compression.coders.signal._MAX_BLOCK_ROWS", 2000)
    tries, encode = [], Plan.encode
    monkeypatch.setattr(Plan, "encode", lambda *arguments: tries.append(1) or encode(*arguments))
    _, x, copy = round_trip(walk(40_000), snr=45)
    levels_db = 10 * np.log10(np.square(copy - x).reshape(20, -1).mean(1))
    assert len(tries) < 26 and np.ptp(levels_db) < 1.3 and 45 <= snr_db(x, copy) < 45.05


@pytest.mark.parametrize(
    ("x", "name", "without", "share"),
    [
        (beats(8000), "plan.encode_pulses", lambda *_: None, 0.5),
        (tones(8000), "estimates.best_frame", lambda *_: 0, 0.5),
        (mixed(4000), "rotations.MAX_CHANNELS", 1, 0.6),
        (levels(8000), "stepped.adaptive_bytes", lambda x: np.full(len(x), np.inf), 0.6),
    ],
    ids=["pulses", "cosine", "rotation", "stepped"],
)
def test_each_layer_pays_where_it_should(x, name, without, share, monkeypatch):
    size = len(compress(None, x, snr=32))
    monkeypatch.setattr(f"nnvq_torch.signal.{name}", without)
    assert size < share * len(compress(None, x, snr=32))


def test_whole_numbers_use_all_of_a_whole_error():
    x = (2 * walk(5000)).round()
    data, _, copy = round_trip(x, max_error=1)
    assert np.array_equal(copy, copy.round()) and np.abs(copy - x).max() == 1
    assert len(data) < 0.85 * len(compress(None, x + 1e-3 * noise(5000, 2), max_error=1))


def test_the_result_does_not_depend_on_the_threads(two_threads):
    x = walk(70_000)
    data = compress(None, x, snr=60)
    torch.set_num_threads(1)
    assert compress(None, x, snr=60) == data


def test_a_missed_target_is_never_written(monkeypatch):
    errors = Finish.errors
    monkeypatch.setattr(Finish, "errors", lambda *arguments: errors(*arguments) / 2)
    with pytest.raises(InputError, match="would come back with an SNR"):
        compress(None, walk(900), snr=30)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (None, {"snr": 30, "bits": 8}, "one target, not snr and bits"),
        (None, {"snr": float("nan")}, "snr must be"),
        (None, {"snr": "30"}, "snr must be"),
        (None, {"max_error": 0}, "above 0"),
        (None, {"bits": -1}, "bits must be"),
        (None, {"bits": 1}, "too few: its 100 row.* 12 bytes"),
        (None, {"bits": 4.2}, "too few"),
        (None, {"beam": 2}, "beam does not apply"),
        (lambda: SignalCodec(3), {}, "4 column.*takes 3"),
        (lambda: fitted("codebook"), {"snr": 30}, "fixed rate"),
    ],
)
def test_wrong_arguments_are_named(model, options, message):
    with pytest.raises(InputError, match=message):
        compress(model and model(), noise(100, 4), **options)

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nnvq_torch import SignalCodec, torch_kernels
from nnvq_torch.kernels import adaptive, range_coder
from nnvq_torch.kernels.range_coder import Stream
from nnvq_torch.kernels.subbands import MAX_WEIGHT, Layout, decode_bands, encode_bands
from nnvq_torch.kernels.trellis import STEP
from nnvq_torch.kernels.wavelet import wavelet
from nnvq_torch.signal.transforms import band_edges

SEEDS = st.integers(0, 1 << 30)
SKEWED = np.array([[0, 65533, 65534, 65536]], np.int32)


def coded(stream, kind, value):
    if kind == "symbol":
        return range_coder.code_symbol(stream, SKEWED, 0, value % 3)
    if kind == "bit":
        return int(range_coder.code_bit(stream, 65535, value % 3 > 0))
    if kind == "bits":
        return range_coder.code_bits(stream, 37, value)
    return range_coder.code_golomb(stream, value)


# Runs of ones make the carries that ripple back through many bytes.
VALUES = st.integers(0, 1 << 40) | st.sampled_from([0, (1 << 37) - 1])


@given(st.lists(st.tuples(st.sampled_from(["symbol", "bit", "bits", "golomb"]), VALUES)))
def test_the_range_coder_reads_what_it_wrote(fields):
    writer = Stream.for_writing(16 * len(fields))
    written = [coded(writer, *field) for field in fields]
    reader = Stream.for_reading(writer.finish())
    assert [coded(reader, kind, 0) for kind, _ in fields] == written


def test_the_range_coder_spends_the_entropy():
    writer = Stream.for_writing(4000)
    for bit in np.arange(4000) % 8 == 0:
        range_coder.code_bit(writer, 1 << 13, bit)
    assert len(writer.finish()) == pytest.approx((500 * 3 + 3500 * np.log2(8 / 7)) / 8, abs=1.5)


def random_bands(rng, frame):
    edges = band_edges(int(rng.integers(1, 90)), frame)
    counts = rng.integers(len(edges), size=rng.integers(1, 8))
    sizes = 10.0 ** rng.uniform(-1, rng.choice([1, 5, 13]), (len(counts), edges[-1]))
    return sizes * rng.standard_normal(sizes.shape), Layout(int(not frame), edges, counts)


def network_and_tables(rng, is_extreme):
    """The package's; or weights at their limits, where a sum would overflow if one could."""
    engine = SignalCodec(3).engine()
    network = engine.network._replace(first_bias=rng.integers(-9999, 9999, (3, 64), np.int32))
    for part in network[::2] if is_extreme else ():
        part[:] = rng.choice([-MAX_WEIGHT, MAX_WEIGHT, MAX_WEIGHT], part.shape)
    return network, engine.tables


@settings(max_examples=12)
@given(SEEDS, st.sampled_from([0, 4]), st.booleans())
def test_both_forms_write_and_read_the_same_bands(seed, frame, is_extreme):
    rng = np.random.default_rng(seed)
    (targets, layout), model = random_bands(rng, frame), network_and_tables(rng, is_extreme)
    content, values, record = encode_bands(targets, layout, *model, True)
    noise = rng.bytes(50)
    from_noise = decode_bands(noise, layout, *model)
    assert np.array_equal(decode_bands(content, layout, *model), values)
    with torch_kernels():
        own_content, _, own_record = encode_bands(targets, layout, *model, True)
        assert np.array_equal(own_record.features, record.features)
        assert own_content == content
        assert np.array_equal(decode_bands(noise, layout, *model), from_noise)


def test_the_trellis_beats_any_scalar_quantizer():
    x, engine = 6 * np.random.default_rng(0).standard_normal((1, 1 << 14)), SignalCodec(1).engine()
    edges = band_edges(x.size, 0)
    content, values = engine.encode(x, Layout(1, edges, np.array([len(edges) - 1])))
    snr = 10 * np.log10(x.var() / np.square(values / STEP - x).mean())
    assert 6.02 * 8 * len(content) / x.size - snr < 0.8  # a scalar one is 1.53 dB from the bound


@settings(max_examples=15)
@given(SEEDS, st.booleans())
def test_both_forms_write_and_read_the_same_whole_numbers(seed, are_changes):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, [11, 30])
    sizes = 2 ** rng.uniform(-2, rng.choice([3, 12, 40]), shape) * (rng.random(shape) < 0.7)
    values = (sizes * rng.standard_normal(shape)).clip(-adaptive.MAX_VALUE, adaptive.MAX_VALUE)
    values, noise = values.astype(np.int64), rng.bytes(40)
    content = adaptive.encode_adaptive(values, are_changes)
    from_noise = adaptive.decode_adaptive(noise, shape, are_changes)
    assert np.array_equal(adaptive.decode_adaptive(content, shape, are_changes), values)
    with torch_kernels():
        assert adaptive.encode_adaptive(values, are_changes) == content
        assert np.array_equal(adaptive.decode_adaptive(noise, shape, are_changes), from_noise)


def test_the_adaptive_coder_learns_skipped_readings_and_related_channels():
    rng = np.random.default_rng(0)
    skipping, other = rng.choice([-6, -3, 3, 6], 8000), rng.integers(-8, 8, 8000)
    values = np.stack([skipping, other, skipping - other])
    first_half, both = (adaptive.adaptive_bytes(values[:, :n].copy()) for n in (4000, 8000))
    once_learned = 8 * (both - first_half) / 4000
    assert once_learned == pytest.approx([2, 4, 0], abs=0.2)  # their entropies


@given(st.integers(1, 70), SEEDS)
def test_the_wavelet_is_undone_exactly_alike_in_both_forms(length, seed):
    x = np.random.default_rng(seed).standard_normal((2, length))
    bands = wavelet(x.copy(), False)
    with torch_kernels():
        assert np.array_equal(wavelet(x.copy(), False), bands)
    assert np.allclose(wavelet(bands, True), x, atol=1e-12)


def test_the_wavelet_has_four_vanishing_moments_and_keeps_energy():
    finest = wavelet(np.linspace(-1, 1, 256)[None] ** 3, False)[0, 128:]
    assert np.abs(finest[2:-2]).max() < 1e-9
    noise = np.random.default_rng(0).standard_normal((1, 1 << 14))
    assert wavelet(noise.copy(), False).var() == pytest.approx(1, abs=0.06)

import contextlib
import io
import tracemalloc
import zlib
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nnvq_torch import InputError, compress, compress_file, decompress, decompress_file, load, save
from nnvq_torch.compression.container import ContainerReader, ContainerWriter
from nnvq_torch.compression.header import Header
from nnvq_torch.entropy.bits import Cursor, number_bytes
from tests.support import fitted, signal


def opened(data):
    reader = ContainerReader(io.BytesIO(data))
    return reader.header, [payload for _, payload in reader.blocks()]


def sealed(fields, payloads):
    """A file with right checksums around any header bytes and blocks."""
    writer, target = ContainerWriter(io.BytesIO()), io.BytesIO()
    for payload in payloads:
        writer.add(payload)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Header, "parse", lambda content, version: None)
        patch.setattr(Header, "to_bytes", lambda self: fields)
        writer.finish(Header(0, ()), target)
    return target.getvalue()


def flipped(data, bit):
    data = bytearray(data)
    data[bit // 8] ^= 1 << bit % 8
    return bytes(data)


def test_every_truncation_and_every_flipped_bit_is_named(small_blocks):
    model = fitted("codebook")
    data = compress(model, signal(1, 140)[0])
    for size in range(len(data)):
        with pytest.raises(InputError, match="truncated"):
            decompress(model, data[:size])
    for bit in range(8 * len(data)):
        with pytest.raises(InputError, match="damaged"):
            decompress(model, flipped(data, bit))
    with pytest.raises(InputError, match="1 bytes follow its end"):
        decompress(model, data + b"\0")


def test_blocks_cannot_change_places(small_blocks):
    model = fitted("codebook")
    data = compress(model, signal(1, 128)[0])
    size = len(opened(data)[1][0]) + 8
    with pytest.raises(InputError, match="checksum of block 0"):
        decompress(model, data[: -2 * size] + data[-size:] + data[-2 * size : -size])


def test_a_newer_version_asks_for_an_upgrade():
    start = b"NNVQ\3" + (23).to_bytes(6, "little") + (5).to_bytes(3, "little") + b"later"
    with pytest.raises(InputError, match=r"newer format version 3.*upgrade"):
        decompress(fitted("codebook"), start + zlib.crc32(start).to_bytes(4, "little"))


@pytest.mark.parametrize(
    ("claims", "message"),
    [
        ({"shape": (1 << 50, 4)}, "length must be"),
        ({"shape": (1 << 40, 1 << 10, 4)}, "past the limit"),
        ({"shape": (1 << 40, 4)}, "cannot hold"),
        ({"shape": (9, 1 << 20)}, "columns"),
        ({"shape": (1 << 25, 4), "block_rows": 1 << 25}, "past the limit"),
        ({"shape": (1 << 24, 4), "block_rows": 1 << 24}, "claims .* bytes"),
        ({"shape": (9, 3)}, "do not make vectors"),
        ({"order": [0, 0]}, "contradict"),
        ({"names": ["a"]}, "contradict"),
        ({"overlap": 3}, "not those of its model"),
    ],
)
def test_false_claims_are_refused_before_anything_is_allocated(claims, message):
    model = fitted("codebook")
    header, payloads = opened(compress(model, signal(1, 9)[0]))
    data = sealed(replace(header, **claims).to_bytes(), payloads)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            decompress(model, data)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


# Most edits that change the length are refused at once, so half of them only swap a byte.
_SWAP = st.tuples(st.integers(0, 400), st.just(1), st.binary(min_size=1, max_size=1))
_SPLICE = st.tuples(st.integers(0, 400), st.integers(0, 2), st.binary(max_size=3))
EDITS = st.lists(_SWAP, max_size=2) | st.lists(_SPLICE, max_size=3)


def edited(content, edits, first=0):
    content = bytearray(content)
    for place, removed, added in edits:
        place = first + place % (len(content) - first + 1)
        content[place : place + removed] = added
    return bytes(content)


@pytest.mark.parametrize("kind", ["predictive-stages", "genetic-tree"])
def test_any_content_under_right_checksums_decodes_or_is_refused(kind):
    model, decoded = fitted(kind), []
    header, (payload,) = opened(
        compress(model, signal(1, 20)[0].repeat(3, 1) * 0.1, allow_poor=True)
    )

    @settings(max_examples=150)
    @given(st.just([]) | EDITS, EDITS)
    def fuzz(in_header, in_block):
        content = edited(header.to_bytes(), in_header, 8), [edited(payload, in_block)]
        with contextlib.suppress(InputError):
            assert decompress(model, sealed(*content)).isfinite().all()
            decoded.append(content != (header.to_bytes(), [payload]))

    fuzz()
    assert set(decoded) == {False, True}  # or no edit got as far as the decoder


@pytest.mark.parametrize("suffix", [".csv", ".npy"])
def test_any_extras_under_right_checksums_are_written_or_refused(suffix):
    model, written = fitted("codebook"), []
    lines = [
        f"{i / 8},12:{i:02},{a:.2f},{b:.2f},{c:.2f},{d:.2f}"
        for i, (a, b, c, d) in enumerate(signal(1, 30)[0])
    ]
    lines[5:7] = ["# paused", "0.75,12:06,,1.00"]
    Path("x.csv").write_text(
        "\n".join(line.replace("12:", "12") if suffix == ".npy" else line for line in lines)
    )
    compress_file(model, "x.csv", "x.nnvq", allow_poor=True)
    header, (payload,) = opened(Path("x.nnvq").read_bytes())
    cursor = Cursor(payload)
    size, packed = cursor.number("", 0, 9999), cursor.take(cursor.number("", 0, 9999))
    extras, codes = (
        pa.decompress(packed, size, "zstd", asbytes=True),
        bytes(cursor.take(len(cursor))),
    )

    @settings(max_examples=120)
    @given(EDITS)
    def fuzz(edits):
        content = edited(extras, edits)
        packed = pa.compress(content, "zstd", asbytes=True)
        block = number_bytes(len(content), len(packed)) + packed + codes
        Path("x.nnvq").write_bytes(sealed(header.to_bytes(), [block]))
        with contextlib.suppress(InputError):
            decompress_file(model, "x.nnvq", f"y{suffix}", force=True)
            written.append(content != extras)

    fuzz()
    assert set(written) == {False, True}  # or no edit got as far as the writer


def test_damage_to_a_model_file_is_named(tmp_path):
    path = tmp_path / "model.safetensors"
    save(fitted("binary-tree"), path)
    data = path.read_bytes()
    for size in range(0, len(data), 7):
        path.write_bytes(data[:size])
        with pytest.raises(InputError, match="truncated"):
            load(path)
    for bit in [*range(80), *range(80, 8 * len(data), 5)]:
        path.write_bytes(flipped(data, bit))
        with pytest.raises(InputError, match="damaged"):
            load(path)

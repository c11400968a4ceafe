import numpy as np
import pytest
import soundfile
import torch

from nnvq_torch.data.dataset import Reader
from nnvq_torch.data.framing import Framing
from nnvq_torch.data.mel import mel_filters

ROWS = np.random.default_rng(0).integers(0, 100, (11, 3))


def read(path, skip=None, **framing):
    x, mask = Reader(Framing(**framing)).read(path, skip=skip).sequences.padded(torch.empty(0))
    return [row[present].numpy() for row, present in zip(x, mask, strict=True)]


def tone(rate, hertz=1000):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(rate // 2) / rate)


@pytest.fixture(params=["loaded", "mapped"])
def either_way(request, monkeypatch):
    if request.param == "mapped":
        monkeypatch.setattr("nnvq_torch.data.dataset._MAX_LOADED_BYTES", 0)


@pytest.mark.parametrize("dtype", ["u1", ">i4", "f2", "f8"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_npy_of_any_type_and_order_is_grouped(tmp_path, dtype, order, either_way):
    np.save(tmp_path / "a.npy", ROWS.astype(dtype, order=order))
    (grouped,) = read(tmp_path / "a.npy", group=2, columns=[2, 0])
    assert grouped.tolist() == ROWS[:10, [2, 0]].reshape(5, 4).tolist()


def test_npy_ranks(tmp_path, either_way):
    np.save(tmp_path / "flat.npy", ROWS[:, 0])
    np.save(tmp_path / "stack.npy", np.stack([ROWS, -ROWS]))
    assert np.array_equal(read(tmp_path / "flat.npy"), [ROWS[:, :1]])
    assert np.array_equal(read(tmp_path / "stack.npy"), [ROWS, -ROWS])


def test_a_folder_gives_one_sequence_a_file(tmp_path, either_way):
    (tmp_path / "test").mkdir()
    np.savetxt(tmp_path / "a.CSV", ROWS, "%d", ",", header="x,y,z", comments="")
    np.savetxt(tmp_path / "b.tsv", ROWS[:5, ::-1], "%d", "\t", header="Z\tY\tX", comments="")
    np.save(tmp_path / "test" / "c.npy", ROWS[:3])
    (tmp_path / "README.txt").write_text("notes")
    (tmp_path / "._a.csv").write_bytes(b"\0\5")
    expected = [ROWS.tolist(), ROWS[:5].tolist(), ROWS[:3].tolist()]
    assert [part.tolist() for part in read(tmp_path)] == expected
    assert [part.tolist() for part in read(tmp_path, tmp_path / "test")] == expected[:2]


def test_audio_is_mixed_down_and_resampled_to_the_first_file(tmp_path):
    soundfile.write(tmp_path / "a.flac", tone(8000), 8000)
    soundfile.write(tmp_path / "b.WAV", np.outer(tone(44100), [1.5, 0.5]), 44100, format="WAV")
    (tmp_path / "speakers.csv").write_text("a,Ann")
    reader = Reader(Framing(group=4))
    x, _ = reader.read(tmp_path).sequences.padded(torch.empty(0))
    assert x.shape == (2, 1000, 4) and (x[0] - x[1])[10:-10].abs().max() < 2e-3
    assert reader.framing.sample_rate == 8000
    assert {"1 file(s) mixed down to mono", "1 file(s) resampled to 8000 Hz"} < set(reader.notes())


def test_a_tone_peaks_in_its_mel_band(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.concatenate([tone(48000), np.zeros(24000)]), 48000)
    (frames,) = read(tmp_path, features="log_mel", sample_rate=16000)
    assert frames.shape == (98, 40) and np.isfinite(frames).all()
    assert frames[10].argmax() == mel_filters(16000, 512, 40)[32].argmax() == 13


def _cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.npy", lambda p: None, "no such file"),
        ("a.npy", lambda p: p.touch(), "is empty"),
        ("a.npy", lambda p: p.write_text("text"), "damaged"),
        ("a.npy", lambda p: (np.save(p, ROWS), _cut(p)), "damaged"),
        ("a.npy", lambda p: np.save(p, np.array([{}])), "not a .npy array of numbers"),
        ("a.npy", lambda p: np.save(p, ROWS + 1j), "real numbers"),
        ("a.npy", lambda p: np.save(p, np.zeros((0, 3))), "is empty"),
        ("a.npy", lambda p: np.save(p, 3.0), "a single number"),
        ("a.npy", lambda p: np.save(p, [[1, 2], [3, np.nan]]), r"NaN at index \[1, 1\]"),
        ("a.npy", lambda p: np.save(p, [[1e300]]), "1e.300"),
        ("a.wav", lambda p: p.write_text("text"), "damaged or not audio"),
        ("a.wav", lambda p: (soundfile.write(p, tone(8000), 8000), _cut(p)), "ends after"),
        ("a.flac", lambda p: (soundfile.write(p, tone(48000), 48000), _cut(p)), "damaged"),
        ("a.wav", lambda p: soundfile.write(p, [0, np.nan], 8000, "FLOAT"), "NaN"),
        ("a.wav", lambda p: soundfile.write(p, [], 8000), "too short"),
        ("a.xlsx", lambda p: p.write_text("text"), "is not a .npy"),
        ("folder", lambda p: p.mkdir(), "holds no"),
    ],
)
def test_bad_files_are_named(tmp_path, name, write, message):
    write(tmp_path / name)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(tmp_path / name)


def test_files_must_agree_on_the_dimension(tmp_path):
    np.save(tmp_path / "a.npy", ROWS)
    np.save(tmp_path / "b.npy", ROWS[:, :2])
    with pytest.raises(ValueError, match=r"b\.npy gives vectors of dimension 2, but 3"):
        read(tmp_path)


@pytest.mark.parametrize("suffix", "aiff au caf w64 rf64 ogg mp3 voc".split())
def test_audio_that_was_cut_short_is_refused(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    soundfile.write(path, np.random.default_rng(0).uniform(-0.5, 0.5, 80_000), 16000)
    assert len(read(path)[0]) == 80_000
    _cut(path)
    with pytest.raises(ValueError, match="damaged"):
        read(path)


def test_an_mp3_file_is_never_read_in_part(tmp_path):
    loud_then_silent = np.pad(np.random.default_rng(0).uniform(-0.5, 0.5, 8000), (0, 400_000))
    soundfile.write(
        tmp_path / "a.mp3", loud_then_silent, 16000, bitrate_mode="VARIABLE", compression_level=0.5
    )
    content = (tmp_path / "a.mp3").read_bytes()
    (tmp_path / "a.mp3").write_bytes(content[content.index(content[:2], 100) :])  # no Xing frame
    with pytest.raises(ValueError, match="does not state its length"):
        read(tmp_path / "a.mp3")

from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from nnvq_torch import CodebookVQ, save
from nnvq_torch.data.dataset import Reader
from nnvq_torch.data.framing import Framing
from nnvq_torch.data.mel import mel_filters
from nnvq_torch.data.scaling import training_vectors
from nnvq_torch.data.sequences import Sequences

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
        ("a.npz", lambda p: p.write_text("text"), "damaged"),
        ("a.npz", lambda p: np.savez(p, np.array([{}, {}])), "not a .npz file of numbers"),
        ("a.npz", lambda p: np.savez(p, a=ROWS, b=ROWS), "'a', 'b': name one in data.array"),
        ("a.safetensors", lambda p: p.write_text("text"), "damaged"),
        ("a.parquet", lambda p: p.write_text("text"), "not Parquet"),
        ("a.m4a", lambda p: p.write_bytes(b"\0\0\0\x20ftypM4A " + bytes(99)), "AAC.*convert it"),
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


def test_gaps_keep_their_rows_and_training_leaves_them_out(tmp_path, either_way):
    x = np.tile(ROWS, (5, 1)).astype(float)
    x[2], x[5, 0], x[7, 1] = np.nan, -9999, 1e300
    np.save(tmp_path / "a.npy", x)
    data = Reader(Framing(missing=[-9999])).read(tmp_path)
    assert np.array_equal(data.sequences.tensors()[0].isnan().numpy(), ~(abs(x) < 999))
    (vectors,) = training_vectors(data.sequences, Framing(), data.has_gaps).tensors()
    assert vectors.tolist() == np.delete(x, [2, 5, 7], 0).tolist()


def test_sensors_that_take_turns_are_bridged_for_training():
    x = np.array([[[0, np.nan], [np.nan, 10], [2, np.nan], [np.nan, np.nan], [np.nan, 40]]])
    (vectors,) = training_vectors(Sequences.from_arrays([x], 2), Framing(), True).tensors()
    assert vectors.tolist() == [[0, 10], [1, 10], [2, 20], [2, 40]]


def test_a_fill_value_in_an_array_is_found_but_a_spike_is_not_one(tmp_path):
    x = np.random.default_rng(0).normal(size=(2000, 2))
    x[::100, 0], x[55, 1] = -9999, 500
    np.save(tmp_path / "a.npy", x)
    assert np.array_equal(np.isnan(read(tmp_path)[0]), x == -9999)


def test_every_entry_of_a_folder_is_read_or_counted(tmp_path):
    for name in ("data/~a.npy", "data/.b.npy", "data/~$c.npy", "elsewhere/d.npy"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        np.save(tmp_path / name, ROWS)
    for name, target in [("linked", "elsewhere"), ("loop", "data"), ("broken.npy", "nowhere")]:
        (tmp_path / "data" / name).symlink_to(tmp_path / target)
    save(CodebookVQ(3, 2).fit(ROWS), tmp_path / "data" / "model.safetensors")
    reader = Reader(Framing())
    assert len(reader.read(tmp_path / "data").sequences) == 2
    notes = "".join(reader.notes())
    assert sum(int(note.split()[0]) for note in reader.notes()) == 5
    assert all(word in notes for word in ("hidden", "broken links", "read already", "models"))


def test_an_unreadable_folder_is_counted(tmp_path, monkeypatch):
    def iterdir(folder, usual=Path.iterdir):
        if folder.name == "locked":
            raise PermissionError
        return usual(folder)

    (tmp_path / "locked").mkdir()
    np.save(tmp_path / "a.npy", ROWS)
    monkeypatch.setattr(Path, "iterdir", iterdir)  # a mode would not stop the superuser
    reader = Reader(Framing())
    assert len(reader.read(tmp_path).sequences) == 1 and "unreadable" in reader.notes()[0]


@pytest.mark.parametrize("rate", [16000, 22050])
def test_mp3_in_blocks_is_as_in_one_call(tmp_path, rate, monkeypatch):
    monkeypatch.setattr("nnvq_torch.data.audio._BLOCK_VALUES", 3000)
    soundfile.write(tmp_path / "a.mp3", np.random.default_rng(0).uniform(-0.5, 0.5, 20_000), rate)
    whole = soundfile.read(tmp_path / "a.mp3", dtype="float32", always_2d=True)[0]
    np.testing.assert_allclose(read(tmp_path)[0], whole, atol=1e-6)


def test_flac_need_not_state_its_length(tmp_path):
    soundfile.write(tmp_path / "a.flac", tone(8000), 8000)
    content = bytearray((tmp_path / "a.flac").read_bytes())
    content[22:26] = bytes(4)  # the number of samples, in STREAMINFO
    (tmp_path / "a.flac").write_bytes(content)
    np.testing.assert_allclose(read(tmp_path)[0][:, 0], tone(8000), atol=1e-4)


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

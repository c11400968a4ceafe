import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from nnvq_torch import CodebookVQ, compress, compress_file, decompress, read_sequences, save, snr_db
from nnvq_torch.cli import main
from nnvq_torch.data.framing import Framing
from tests.support import fitted, signal

pytestmark = pytest.mark.usefixtures("small_blocks")

ROWS = signal(1, 301, 2)[0].numpy().round(3)


def saved(kind="predictive", **framing):
    model = fitted(kind)
    model.framing = Framing(**framing)
    save(model, "model.safetensors")
    return model


def nnvq(*arguments):
    # The tests compare bits with a model on the CPU, and another device may round differently.
    return main([*map(str, arguments), "--model", "model.safetensors", "--device", "cpu"])


def round_trip(source, target, *options):
    assert nnvq("compress", source, "x.nnvq", "--force") == 0
    assert nnvq("decompress", "x.nnvq", target, "--force", *options) == 0


def cells(name):
    with Path(name).open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def files():
    return sorted(str(path) for path in Path().rglob("*"))


def refusal(capsys, *arguments):
    before = files()
    capsys.readouterr()
    assert nnvq(*arguments) == 2 and files() == before
    out, err = capsys.readouterr()
    assert out == "" and err.count("\n") == 1
    return err


@pytest.mark.parametrize(
    ("shape", "group"),
    [
        ((301, 2), 2),
        ((1, 2), 2),
        ((601,), 4),
        ((601,), 1),
        ((150, 4), 2),
        ((70, 1, 4), 1),
        ((3, 201, 2), 2),
        ((2, 9, 5, 2), 2),
    ],
)
@pytest.mark.parametrize("order", "CF")
def test_an_array_comes_back_in_its_shape(shape, group, order, capsys):
    saved("predictive-stages", group=group)
    x = signal(1, int(np.prod(shape)), 1).numpy().reshape(shape)
    with Path("x.NPY").open("wb") as file:
        np.save(file, np.asarray(x, order=order))
    round_trip("x.NPY", "y.npy")
    y = np.load("y.npy")
    assert y.shape == shape and np.square(x - y).mean() < 0.1 * 5.3
    width = shape[-1] if len(shape) > 1 else 1
    snr = snr_db(x.reshape(-1, width), y.reshape(-1, width))
    printed = capsys.readouterr().out
    assert printed.count(f"SNR {snr:.2f} dB") == 2 and printed.count("ratio") == 2
    round_trip("x.NPY", "y.npy", "--start", 1, "--stop", 140)
    np.testing.assert_allclose(
        np.load("y.npy"), y[1:140] if y.ndim == 1 else y[..., 1:140, :], atol=1e-4
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: "Recording 7\n\n" + text.replace(",", "\t").replace("\n", "\n\n"),
    ],
)
def test_a_table_in_any_dialect_gives_the_same_file(change):
    model = saved(group=2, header=["höhe", "b"])
    clean = "höhe,b\n" + "".join(f"{a:.3f},{b:.3f}\n" for a, b in ROWS)
    outputs = []
    for text in (clean, change(clean)):
        Path("x.CSV").write_bytes(text.encode())
        round_trip("x.CSV", "y.csv")
        outputs.append(Path("x.nnvq").read_bytes())
    header, *rows = cells("y.csv")
    assert outputs[0] == outputs[1] and header == ["höhe", "b"]
    assert np.array_equal(np.array(rows, np.float32), decompress(model, outputs[0]))


def test_other_columns_come_back_as_they_were(capsys):
    saved("predictive-stages", group=2, header=["a", "b"])
    rows = [
        [f"12:00:{i:03}", f"{b:.3f}", "x, y" * (i % 2), f"{a:.3f}"] for i, (a, b) in enumerate(ROWS)
    ]
    rows[5][2] = "=1+1"
    with Path("x.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["time", "B", "@note", "A"], *rows])
    round_trip("x.csv", "y.csv")
    assert "2 other column(s) stored" in capsys.readouterr().err
    header, *back = cells("y.csv")
    rows[5][2] = "'=1+1"
    assert header == ["time", "B", "'@note", "A"] and [r[::2] for r in back] == [
        r[::2] for r in rows
    ]
    assert snr_db(ROWS, np.array([[row[3], row[1]] for row in back], float)) > 10
    assert "column of text" in refusal(capsys, "decompress", "x.nnvq", "y.npy")


def test_text_in_another_encoding_keeps_its_bytes():
    saved(group=2, columns=[1, 2])
    Path("x.csv").write_bytes("lieu,°C,b\nZürich,1,2\nGenève,3,4\n".encode("cp1252"))
    round_trip("x.csv", "y.csv")
    assert re.match("lieu,°C,b\nZürich,.*\nGenève,", Path("y.csv").read_text("cp1252"))


def test_an_arrays_other_columns_lose_nothing():
    saved(group=2, columns=[2, 1])
    x = np.column_stack([1.7e9 + np.arange(301) / 7, ROWS[:, ::-1]])
    np.save("x.npy", x)
    round_trip("x.npy", "y.npy")
    y = np.load("y.npy")
    assert np.array_equal(y[:, 0], x[:, 0]) and snr_db(x[:, 1:], y[:, 1:]) > 5


def tones(rate, samples):
    return 0.4 * np.sin(np.arange(samples)[:, None] * 2 * np.pi / rate * np.array([200, 310]))


@pytest.mark.parametrize(
    ("rate", "subtype"), [(8000, "PCM_16"), (44100, "PCM_24"), (6000, "FLOAT")]
)
def test_audio_keeps_its_rate_length_and_channels(rate, subtype):
    model = CodebookVQ(4, 64, stages=2).fit(torch.tensor(tones(8000, 4000).T).reshape(-1, 4))
    model.framing = Framing(group=4, sample_rate=8000)
    save(model, "model.safetensors")
    x = tones(rate, 3001)
    soundfile.write("x.wav", x, rate, subtype)
    round_trip("x.wav", "y.wav")
    y, found = soundfile.read("y.wav")
    assert (found, y.shape, soundfile.info("y.wav").subtype) == (rate, x.shape, subtype)
    assert snr_db(x[50:-50], y[50:-50]) > 25
    round_trip("x.wav", "y.flac", "--start", 1234, "--stop", 2000)
    np.testing.assert_allclose(soundfile.read("y.flac")[0], y[1234:2000], atol=1e-4)


def test_features_are_written_in_place_of_audio(capsys, monkeypatch):
    monkeypatch.setattr("nnvq_torch.compression.sources._FEATURE_FRAMES", 7)
    soundfile.write("x.wav", tones(16000, 16000) * np.linspace(0, 1, 16000)[:, None], 16000)
    (frames,) = read_sequences("x.wav", features="log_mel", sample_rate=8000, bands=10)
    model = CodebookVQ(10, 16).fit(frames)
    model.framing = Framing(features="log_mel", sample_rate=8000, bands=10)
    save(model, "model.safetensors")
    round_trip("x.wav", "y.wav")
    assert capsys.readouterr().err.count("cannot be turned back into audio") == 2
    assert not Path("y.wav").exists()
    np.testing.assert_allclose(np.load("y.npy"), model.decode(model.encode(frames)))


def test_a_folder_keeps_its_layout_and_is_all_or_nothing(capsys):
    saved(group=2)
    Path("in/deep").mkdir(parents=True)
    np.save("in/a.npy", ROWS)
    np.savetxt("in/deep/a.TSV", ROWS, "%.3f", "\t")
    for stray in ("notes.txt", ".DS_Store", "deep/z.npy"):
        Path("in", stray).write_text("text")
    assert "z.npy is damaged" in refusal(capsys, "compress", "in", "packed")
    Path("in/deep/z.npy").unlink()
    assert nnvq("compress", "in", "packed") == 0 == nnvq("decompress", "packed", "out")
    out, err = capsys.readouterr()
    assert "2 files:" in out and "1 file(s) of type .txt skipped" in err
    np.testing.assert_allclose(
        np.loadtxt("out/deep/a.TSV", delimiter="\t"), np.load("out/a.npy"), 1e-6
    )
    assert "--force" in refusal(capsys, "decompress", "packed", "out")
    Path("out/mine").write_text("mine")
    assert nnvq("decompress", "packed", "out", "--force") == 0
    assert sorted(path.name for path in Path("out").iterdir()) == ["a.npy", "deep", "mine"]


def test_refusals_leave_everything_as_it_was(capsys):
    model = saved(group=2)
    np.save("x.npy", ROWS)
    np.save("wide.npy", np.zeros((9, 3)))
    np.save("nan.npy", np.concatenate([ROWS, [[0, np.nan]]]))
    Path("clock.csv").write_text("time,a\n" + "".join(f"{i},0.5\n" for i in range(20)))
    Path("old").write_text("old")
    data = compress(model, signal(1, 200)[0])
    Path("late.nnvq").write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    Path("other.nnvq").write_bytes(compress(fitted("codebook"), signal(1, 9)[0]))
    for arguments, message in [
        ("compress x.npy old", "old already exists: add --force"),
        ("compress x.npy x.npy --force", "is the input itself"),
        ("compress wide.npy y", "wide.npy: it has 3 column(s), but the model takes 2"),
        ("compress nan.npy old --force", "NaN at index [301, 1]"),
        ("compress clock.csv y", "time stamp"),
        ("compress absent.npy y", "no such file"),
        ("decompress late.nnvq old --force", "late.nnvq is damaged"),
        ("decompress late.nnvq y.wav", "not as .wav"),
        ("decompress other.nnvq y.npy", "wrong model"),
        ("decompress x.npy y.npy", "not a compressed nnvq file"),
    ]:
        assert message in refusal(capsys, *arguments.split())
    assert Path("old").read_text() == "old"


def test_progress_rises_to_one_and_an_interrupt_leaves_nothing():
    model, shares = fitted("codebook"), []
    np.save("x.npy", signal(1, 200)[0])
    compress_file(model, "x.npy", "x.nnvq", progress=shares.append)
    assert shares == sorted(shares) and shares[0] < 0.5 and shares[-1] == 1

    def interrupt(share):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        compress_file(model, "x.npy", "y.nnvq", progress=interrupt)
    assert files() == ["x.nnvq", "x.npy"]


def test_info_ties_a_file_to_its_model(capsys):
    saved(group=2)
    np.savetxt("x.csv", ROWS, "%.3f", ",", header="a,\x1b[2Jb", comments="")
    round_trip("x.csv", "y.csv")
    facts = []
    for name in ("x.nnvq", "model.safetensors"):
        capsys.readouterr()
        assert main(["info", name, "--json"]) == 0
        facts.append(json.loads(capsys.readouterr().out))
        assert main(["info", name]) == 0 and "\x1b" not in capsys.readouterr().out
    assert facts[0]["fingerprint"] == facts[1]["fingerprint"] and facts[0]["shape"] == [301, 2]
    assert facts[0]["bytes"] == Path("x.nnvq").stat().st_size and facts[1]["framing"]["group"] == 2

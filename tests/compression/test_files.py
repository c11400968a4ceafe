import csv
import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import soundfile
import torch

from nnvq_torch import (
    CodebookVQ,
    InputError,
    compress,
    compress_file,
    decompress,
    decompress_file,
    load,
    read_sequences,
    save,
    snr_db,
)
from nnvq_torch.cli import main
from nnvq_torch.data.framing import Framing
from nnvq_torch.data.scaling import with_scales
from nnvq_torch.data.sequences import Sequences
from tests.support import fitted, signal, voice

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
        lambda text: "Recording 7\n\n" + text.replace(",", "\t").replace("\n", "\n\n") + "End",
    ],
)
def test_a_table_in_any_dialect_gives_the_same_numbers_and_keeps_its_own(change):
    model = saved(group=2, header=["höhe", "b"])
    clean = "höhe,b\n" + "".join(f"{a:.3f},{b:.3f}\n" for a, b in ROWS)
    Path("clean.csv").write_bytes(clean.encode())
    round_trip("clean.csv", "y.csv")
    numbers, restored = (
        decompress(model, Path("x.nnvq").read_bytes()),
        Path("y.csv").read_text("utf-8"),
    )
    assert np.array_equal(np.array(cells("y.csv")[1:], float), numbers)
    Path("x.CSV").write_bytes(change(clean).encode())
    round_trip("x.CSV", "y.csv")
    assert torch.equal(decompress(model, Path("x.nnvq").read_bytes()), numbers)
    assert Path("y.csv").read_bytes() == change(restored).encode()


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
    assert header == ["time", "B", "@note", "A"] and [r[::2] for r in back] == [
        r[::2] for r in rows
    ]
    assert snr_db(ROWS, np.array([[row[3], row[1]] for row in back], float)) > 10
    assert "column of text" in refusal(capsys, "decompress", "x.nnvq", "y.npy")


def test_text_in_another_encoding_keeps_its_bytes():
    saved(group=2, columns=[1, 2])
    lines = [f"{('Zürich', 'Genève')[i % 2]},{a:.2f},{b:.2f}" for i, (a, b) in enumerate(ROWS)]
    Path("x.csv").write_bytes("\n".join(["lieu,°C,b", *lines, ""]).encode("cp1252"))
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
    monkeypatch.setattr("nnvq_torch.data.audio._FEATURE_FRAMES", 7)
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
    assert snr_db(ROWS, np.loadtxt("out/deep/a.TSV", delimiter="\t")) > 8
    assert snr_db(ROWS, np.load("out/a.npy")) > 8
    assert "--force" in refusal(capsys, "decompress", "packed", "out")
    Path("out/mine").write_text("mine")
    assert nnvq("decompress", "packed", "out", "--force") == 0
    assert sorted(path.name for path in Path("out").iterdir()) == ["a.npy", "deep", "mine"]


def test_refusals_leave_everything_as_it_was(capsys):
    model = saved(group=2)
    np.save("x.npy", ROWS)
    np.save("wide.npy", np.zeros((9, 3)))
    np.save("far.npy", ROWS + 100)
    np.save("turned.npy", ROWS.T)
    np.savetxt("small.csv", ROWS * [1, 1e-3], delimiter=",", header="a,tilt", comments="")
    Path("clock.csv").write_text("time,a\n" + "".join(f"{i},0.5\n" for i in range(20)))
    Path("old").write_text("old")
    data = compress(model, signal(1, 200)[0])
    Path("late.nnvq").write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    Path("other.nnvq").write_bytes(compress(fitted("codebook"), signal(1, 9)[0]))
    for arguments, message in [
        ("compress x.npy old", "old already exists: add --force"),
        ("compress x.npy x.npy --force", "is the input itself"),
        ("compress wide.npy y", "wide.npy: it has 3 column(s), but the model takes 2"),
        ("compress far.npy old --force", "no better than its mean"),
        ("compress small.csv y", "column 'tilt' would come back no better than its mean"),
        ("compress turned.npy y", "transpose it"),
        ("compress x.npy far.npy --force", "is a data file"),
        ("compress x.npy far.npy wide.npy", "one path too many"),
        ("compress x.npy model.safetensors --force", "is a model"),
        ("decompress late.nnvq model.safetensors --force", "is a model"),
        ("compress clock.csv y", "1 column(s), but the model takes 2; name the ones to code"),
        ("compress absent.npy y", "no such file"),
        ("decompress late.nnvq old --force", "late.nnvq is damaged"),
        ("decompress late.nnvq y.wav", "not as .wav"),
        ("decompress other.nnvq y.npy", "wrong model"),
        ("decompress x.npy y.npy", "not a compressed nnvq file"),
    ]:
        assert message in refusal(capsys, *arguments.split())
    assert Path("old").read_text() == "old"
    assert nnvq("compress", "far.npy", "y", "--allow-poor") == 0


@pytest.mark.parametrize("name", ["x.npy", "x.csv"])
def test_an_input_that_changes_while_it_is_read_is_refused(name):
    model, rows = saved(group=2), np.tile(ROWS, (20, 1))
    write = np.save if name == "x.npy" else np.savetxt
    write(name, rows)
    with pytest.raises(InputError, match="changed while it was read"):
        compress_file(model, name, "x.nnvq", progress=lambda _: write(name, rows[:99]))
    assert not Path("x.nnvq").exists()


def test_a_table_comes_back_in_its_own_digits_and_its_figures_are_true(capsys):
    x = signal(1, 900)[0].double().numpy()
    columns = np.stack([x[:, 0] * 300, x[:, 1] / 100 + 5.4e6, x[:, 2] > 0, np.full(900, 0.1)], 1)
    lines = [f"{i / 120:.4f};{a:.0f};{b:.3f};{c:.0f};{d}" for i, (a, b, c, d) in enumerate(columns)]
    lines[300:303] = [";;;;", "# paused", "2.5167;n/a;-9999;1;0.1"]
    text = "\r\n".join(["Rate;120", "", "t;lux;north;door;gain", *lines, "Total;1;2;3;4"])
    Path("x.csv").write_bytes(text.replace(".", ",").encode())
    (values,) = read_sequences("x.csv", missing=[-9999])
    framing = with_scales(
        Framing(scale="column"), Sequences.from_arrays([values[None].numpy()], 4), True
    )
    model = CodebookVQ(4, 32).fit(framing.to_model_units(values[:300]))
    model.framing = replace(framing, scales=[*framing.scales[:3], 1.0])
    save(model, "model.safetensors")
    round_trip("x.csv", "y.csv")
    before, after = (Path(name).read_bytes().decode().split("\r\n") for name in ("x.csv", "y.csv"))
    for old, new in zip(before, after, strict=True):
        if re.fullmatch(r"[\d,]+;-?\d+;\d+,\d{3};[01];0,1", old):
            assert re.fullmatch(old.split(";")[0] + r";-?\d+;\d+,\d{3};[01];0,1", new)
        else:
            assert new == old
    (copy,) = read_sequences("y.csv", missing=[-9999])
    snrs = [snr_db(values[:, i], copy[:, i]) for i in range(3)]
    printed, largest = capsys.readouterr().out, (values - copy).nan_to_num().abs().max()
    assert (
        min(snrs) > 5 and f"at {min(snrs):.2f} dB, largest error {largest:.4g} in 'lux'" in printed
    )
    round_trip("x.csv", "part.tsv", "--start", 250, "--stop", 600)
    part = Path("part.tsv").read_bytes().decode().replace("\t", ";").split("\r\n")
    assert part == [*after[:3], *after[253:604], ""]


def test_options_settle_a_file_for_one_command(capsys):
    saved(group=2)
    np.savetxt("x.csv", [[450, 550], *ROWS], "%g", ",")
    assert "data.first_line=2" in refusal(capsys, "compress", "x.csv", "x.nnvq")
    assert nnvq("compress", "x.csv", "x.nnvq", "--force", "data.first_line=2") == 0
    assert nnvq("decompress", "x.nnvq", "y.csv") == 0 and cells("y.csv")[0] == ["450", "550"]


def test_long_integers_beside_the_coded_columns_are_exact():
    saved(group=2, columns=[1, 2])
    x = np.column_stack(
        [1_900_000_000_123_456_789 + 1001 * np.arange(301), ROWS.round().astype(int)]
    )
    np.save("x.npy", x)
    round_trip("x.npy", "y.npy")
    y = np.load("y.npy")
    assert (
        y.dtype == x.dtype and np.array_equal(y[:, 0], x[:, 0]) and snr_db(x[:, 1:], y[:, 1:]) > 5
    )
    np.savetxt("x.csv", x, "%d", ",")
    round_trip("x.csv", "y.csv")
    assert [int(row[0]) for row in cells("y.csv")] == x[:, 0].tolist()
    assert nnvq("decompress", "x.nnvq", "z.npy") == 2


def test_an_archives_other_arrays_are_kept():
    saved(group=2)
    others = {"labels": np.arange(301), "rate": np.array(360.0)}
    np.savez_compressed("x.npz", z=ROWS, **others)
    safetensors.numpy.save_file({"z": ROWS, **others}, "x.safetensors", {"by": "me"})
    for suffix, read in ((".npz", np.load), (".safetensors", safetensors.numpy.load_file)):
        round_trip(f"x{suffix}", f"y{suffix}")
        found = dict(read(f"y{suffix}"))
        assert snr_db(ROWS, found.pop("z")) > 8
        np.testing.assert_equal(found, others)


def test_parquet_keeps_its_types():
    saved(group=2)
    columns = {
        "when": pa.array(np.arange(301) * 10**9 + 7, pa.timestamp("ns", "UTC")),
        "a": pa.array([None, np.nan, *ROWS[2:, 0]], pa.float32()),
        "note": pa.array([None, "", "=1+1", *["ok"] * 298]).dictionary_encode(),
        "b": pa.array(ROWS[:, 1].round(), pa.int16()),
        "lap": pa.array(range(301), pa.duration("ms")),
    }
    pq.write_table(pa.table(columns), "x.parquet")
    round_trip("x.parquet", "y.parquet")
    x, y = pq.read_table("x.parquet"), pq.read_table("y.parquet")
    assert x.schema == y.schema and x.select(["when", "lap"]) == y.select(["when", "lap"])
    assert x["note"].to_pylist() == y["note"].to_pylist()
    assert y["a"][0].as_py() is None and np.isnan(y["a"][1].as_py())
    assert all(snr_db(x[name].to_pylist()[2:], y[name].to_pylist()[2:]) > 6 for name in "ab")
    round_trip("x.parquet", "y.csv")
    assert cells("y.csv")[3][2] == "'=1+1"  # no spreadsheet has seen this text before
    pq.write_table(pa.table({"vector": list(ROWS)}), "x.parquet")
    round_trip("x.parquet", "y.parquet")
    assert snr_db(ROWS, pq.read_table("y.parquet")["vector"].to_pylist()) > 8


def test_the_figure_for_speech_counts_what_mixing_and_resampling_lost():
    model, x = load("speech-low"), voice(0.5).numpy()
    soundfile.write("inverted.wav", np.outer(x, [1, -1]), 8000)
    soundfile.write(
        "high.wav", tones(16000, 8000)[:, 0] / 30 + 0.4 * np.sin(np.arange(8000) * 2.5), 16000
    )
    for name in ("high.wav", "inverted.wav"):
        printed = compress_file(model, name, "x.nnvq", force=True).files[0].header.snr_db
        decompress_file(None, "x.nnvq", "y.wav", force=True)
        original, copy = (soundfile.read(path, always_2d=True)[0] for path in (name, "y.wav"))
        assert printed == pytest.approx(snr_db(original, copy + 0 * original), abs=0.02)
        assert printed < 0.1
    assert snr_db(x, copy[:, 0]) > 3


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

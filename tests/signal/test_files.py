from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
import soundfile

from nnvq_torch import InputError, compress_file, decompress_file, snr_db
from nnvq_torch.cli import main
from nnvq_torch.info import describe
from tests.signal.signals import noise, tones, walk

ROWS = 1200
FORMATS = {"temp": "%.1f", "strain": "%.3e", "count": "%d", "flag": "%d", "fixed": "%.2f"}


def write_table():
    x = walk(ROWS, 5) * [0.05, 1e-5, 3, 1, 0] + [20, 0, 1000, 0, 7.25]
    x[:, 3] = x[:, 3] > 0
    cells = [[form % v for form, v in zip(FORMATS.values(), row, strict=True)] for row in x]
    cells[40][0] = cells[41][0] = ""
    lines = [f"{i},run {i // 500},{','.join(row)}\n" for i, row in enumerate(cells)]
    Path("x.csv").write_text("".join([f"time,label,{','.join(FORMATS)}\n", *lines]))


def round_trip(name, *options):
    copy = Path(name).with_stem("copy")
    assert main(["compress", name, "x.nnvq", "--force", *options]) == 0
    assert main(["decompress", "x.nnvq", str(copy), "--force"]) == 0
    return copy


def numbers(table):
    return np.stack([column.to_numpy().astype(np.float64) for column in table.columns], 1)


def table_round_trip(*options):
    write_table()
    before, after = map(pyarrow.csv.read_csv, ("x.csv", round_trip("x.csv", *options)))
    assert after.select(["time", "label", "fixed"]) == before.select(["time", "label", "fixed"])
    assert after.schema == before.schema and after["temp"].null_count == 2
    return (numbers(table.select(list(FORMATS))) for table in (before, after))


@pytest.mark.parametrize(("options", "least"), [((), 40), (("--snr", "18"), 18)])
def test_every_column_of_a_table_has_the_snr(options, least):
    before, after = table_round_trip(*options)
    snrs = [snr_db(x, y) for x, y in zip(before.T, after.T, strict=True)]
    assert least <= min(snrs) < least + 1


def test_every_column_has_the_snr_over_many_blocks(monkeypatch):
    monkeypatch.setattr("nnvq_torch.compression.coders.signal._MAX_BLOCK_ROWS", 300)
    x = walk(3000, 4) * [1, 1e-3, 50, 1]
    x[900:, 1], x[:1500, 2], x[600:1200, 3] = np.nan, 0, 7  # it ends, starts late, or sticks
    pyarrow.parquet.write_table(pa.table(list(x.T), list("abcd")), "x.parquet")
    copy = numbers(pyarrow.parquet.read_table(round_trip("x.parquet", "--snr=35")))
    assert all(35 <= snr_db(a, b) < 36 for a, b in zip(x.T, copy.T, strict=True))


@pytest.mark.parametrize("largest", [1e-7, 0.1, 0.26, 1, 7])
def test_every_cell_is_within_the_error_as_it_is_written(largest):
    before, after = table_round_trip(f"--max-error={largest}")
    assert np.nanmax(np.abs(after - before)) <= largest


def test_the_bits_count_all_of_a_table(capsys):
    table_round_trip("--bits=8")
    assert 0.95 * ROWS < Path("x.nnvq").stat().st_size <= ROWS
    assert main(["compress", "x.csv", "y.nnvq", "--bits=1"]) == 2
    assert "too few" in capsys.readouterr().err and not Path("y.nnvq").exists()


def test_the_error_holds_in_parquets_own_types():
    x = 300 + walk(ROWS, 3)
    columns = [x[:, 0].astype(np.float16), x[:, 1].astype(np.float32), x[:, 2].astype(np.int32)]
    pyarrow.parquet.write_table(table := pa.table(columns, list("abc")), "x.parquet")
    for largest in (4e-5, 0.3):
        copy = pyarrow.parquet.read_table(round_trip("x.parquet", f"--max-error={largest}"))
        assert np.abs(numbers(copy) - numbers(table)).max() <= largest


def test_a_table_of_one_row_comes_back():
    Path("x.csv").write_text("a,b\n1.5,-20\n")
    assert round_trip("x.csv").read_text() == "a,b\n1.5,-20\n"


def test_kept_columns_and_long_integers_are_safe():
    x = (1e4 * walk(ROWS, 3)).astype(np.int32) + (1 << 30)
    np.save("x.npy", x)
    assert np.abs(np.load(round_trip("x.npy", "--max-error=3")) - x).max() <= 3
    copy = np.load(round_trip("x.npy", "--max-error=3", "data.columns=[2,0]"))
    assert np.array_equal(copy[:, 1], x[:, 1]) and np.abs(copy - x).max() <= 3
    np.save("x.npy", x.astype(np.int64) << 24)
    with pytest.raises(InputError, match="which no float can hold"):
        compress_file(None, "x.npy", "y.nnvq")


@pytest.mark.parametrize(
    ("name", "subtype"),
    [("x.wav", "PCM_16"), ("x.flac", "PCM_24"), ("x.wav", "FLOAT"), ("x.ogg", "VORBIS")],
)
def test_audio_with_a_target_keeps_its_channels_and_bandwidth(name, subtype):
    loud = np.hstack([0.6 * tones(9000), 0.01 * noise(9000)]).clip(-1, 1)
    soundfile.write(name, loud, 44100, subtype)
    x, output = soundfile.read(name)[0], "copy.flac" if name == "x.flac" else "copy.wav"

    def copy(**target):
        compress_file(None, name, "x.nnvq", force=True, **target)
        decompress_file(None, "x.nnvq", output, force=True)
        samples, rate = soundfile.read(output)
        assert rate == 44100 and samples.shape == x.shape
        return samples

    assert 80 <= snr_db(x, copy(snr=80)) < 81
    for largest in (1e-5, 1e-4, 0.02):
        assert np.abs(copy(max_error=largest) - x).max() <= largest
    copy(bits=3)
    assert 8 * Path("x.nnvq").stat().st_size <= 3 * len(x)


def test_a_folder_with_a_target_is_taken_whole_and_speech_without_one_stays_speech():
    Path("in").mkdir()
    soundfile.write("in/a.wav", 0.3 * tones(4000), 8000)
    np.save("in/b.npy", walk(300))
    np.savetxt("in/c.csv", walk(300), "%.3f", ",")
    assert main(["compress", "in", "all", "--snr=20"]) == main(["decompress", "all", "out"]) == 0
    assert sorted(path.name for path in Path("out").iterdir()) == ["a.wav", "b.npy", "c.csv"]
    assert describe("all/a.wav.nnvq")["model"] == "signal-default"
    assert main(["compress", "in", "speech"]) == 0
    assert [describe(str(p))["model"] for p in Path("speech").iterdir()] == ["speech-default"]


def test_an_array_with_time_last_gets_a_hint():
    np.save("x.npy", walk(300).T)
    assert "transpose it" in compress_file(None, "x.npy", "x.nnvq").notes[0]


def test_a_range_of_rows_is_that_of_the_whole():
    np.save("x.npy", walk(ROWS))
    whole = np.load(round_trip("x.npy"))
    assert main(["decompress", "x.nnvq", "part.npy", "--start=70", "--stop=90"]) == 0
    assert np.array_equal(np.load("part.npy"), whole[70:90])

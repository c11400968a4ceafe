import json
import os
import shutil
from pathlib import Path

import filelock
import numpy as np
import pytest
import soundfile
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from nnvq_torch import compress, decompress, load, read_sequences, snr_db
from nnvq_torch.cli import main
from nnvq_torch.experiment.callbacks import ProgressBar
from tests.support import signal

SMALL = [
    "gauss_markov",
    "data.gauss_markov.train_vectors=4000",
    "data.gauss_markov.test_vectors=2000",
    "data.segment=200",
    "model.beam=2",
    "train.steps=30",
    "train.window=8",
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    assert main(["train", *SMALL, f"out={out}"]) == 0
    return out


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def evaluate(capsys, *arguments):
    capsys.readouterr()
    assert main(["evaluate", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def refusal(capsys, *arguments):
    capsys.readouterr()
    assert main(list(map(str, arguments))) == 2
    out, err = capsys.readouterr()
    assert out == "" and err.count("\n") == 1
    return err


def interrupt_at(monkeypatch, step, *arguments):
    def press_ctrl_c(self, now, metrics):
        if now == step:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(ProgressBar, "__call__", press_ctrl_c)
        assert main(["train", *arguments]) == 130


def test_a_run_leaves_its_files_and_evaluate_agrees(run, capsys):
    names = "model.safetensors config.yaml metrics.json reconstruction.png codebook.png usage.png"
    assert set(names.split()) <= {path.name for path in run.iterdir()}
    metrics = json.loads((run / "metrics.json").read_text())
    assert metrics["bits_per_vector"] == 4 and metrics["snr_db"] > metrics["baseline"]["snr_db"] + 1
    assert evaluate(capsys, run) == metrics
    assert evaluate(capsys, run, "--beam=1")["lookahead"] == 0
    main(["evaluate", str(run)])
    table = capsys.readouterr().out
    assert all(text in table for text in (f"{metrics['snr_db']:.2f}", "LBG", "13.23", "12.16"))


def test_tensorboard_gets_curves_pictures_and_hyperparameters(run):
    events = EventAccumulator(str(run)).Reload()
    curves = "snr_db/train snr_db/validation loss/decoder codes/usage codes/perplexity test/snr_db"
    assert set(curves.split()) <= set(events.Tags()["scalars"])
    assert set(events.Tags()["images"]) == {"reconstruction", "codebook", "usage"}
    temperatures = [event.value for event in events.Scalars("schedule/temperature")]
    assert temperatures[0] > 0 == temperatures[-1]
    assert b"model.codebook_size" in b"".join(events.PluginTagToContent("hparams").values())


def test_an_interrupted_run_resumes_to_the_same_bytes(run, tmp_path, monkeypatch, capsys):
    interrupt_at(monkeypatch, 25, *SMALL, "out=again")
    assert "has not finished" in refusal(capsys, "evaluate", "again")
    assert "another seed" in refusal(capsys, "train", *SMALL, "out=again", "seed=1")
    assert main(["train", *SMALL, "out=again"]) == 0
    assert "resuming from step 20" in capsys.readouterr().err
    for name in ("model.safetensors", "metrics.json"):
        assert (tmp_path / "again" / name).read_bytes() == (run / name).read_bytes()


def test_a_run_does_not_resume_on_other_data(monkeypatch, capsys):
    job = *SMALL, "data.train=x.npy"
    np.save("x.npy", signal(1, 500))
    interrupt_at(monkeypatch, 12, *job)
    np.save("x.npy", signal(1, 500, seed=1))
    assert "data has changed" in refusal(capsys, "train", *job)


def test_nothing_is_overwritten_unasked(run, tmp_path, capsys):
    copy = shutil.copytree(run, tmp_path / "copy")
    (copy / "notes.txt").write_text("mine")
    assert "finished run" in refusal(capsys, "train", *SMALL, "out=copy")
    job = "train", *SMALL, "out=copy", "overwrite=true", "seed=1"
    assert "no such file" in refusal(capsys, *job, "data.train=missing")
    with filelock.FileLock(copy / ".lock"):
        assert "in use" in refusal(capsys, *job)
    assert (copy / "model.safetensors").read_bytes() == (run / "model.safetensors").read_bytes()
    assert main(job) == 0
    assert (copy / "model.safetensors").read_bytes() != (run / "model.safetensors").read_bytes()
    assert (copy / "notes.txt").read_text() == "mine" and len(list(copy.glob("events.*"))) == 1


def test_a_model_stays_until_its_replacement_is_complete(run, tmp_path, monkeypatch, capsys):
    copy = shutil.copytree(run, tmp_path / "copy", ignore=shutil.ignore_patterns("*-plots"))
    before = {path.name: path.read_bytes() for path in copy.iterdir()}
    job = *SMALL, "out=copy", "overwrite=true", "seed=1"
    interrupt_at(monkeypatch, 25, *job)
    assert {name: (copy / name).read_bytes() for name in before} == before
    assert main(["train", *job]) == 0 and "resuming from step 20" in capsys.readouterr().err
    assert (copy / "model.safetensors").read_bytes() != before["model.safetensors"]
    assert evaluate(capsys, "copy") == json.loads((copy / "metrics.json").read_text())
    assert not (copy / "replacement.partial").exists() and len(list(copy.glob("events.*"))) == 2


def test_a_run_may_have_the_name_of_a_built_in_model(run, capsys):
    shutil.copytree(run, "speech-low")
    assert evaluate(capsys, "./speech-low")["model"] == "PredictiveNNVQ"
    assert type(load("speech-low")).__name__ == "SpeechCodec" and load("./speech-low").dim == 4


def test_a_table_trains_on_each_columns_own_scale(capsys):
    x = signal(1, 1500, 3)[0].double().numpy() * [1e3, 1e-3, 0.01] + [0, 0, 5.4e6]
    lines = [f"{i},{a:.0f},{b:.5f},{c:.4f},7" for i, (a, b, c) in enumerate(x)]
    for row in range(50, 1500, 100):
        lines[row] = f"{row},-9999999,,{x[row, 2]:.4f},7"
    name = os.fsdecode(b"caf\xe9.csv")  # which is not UTF-8
    Path(name).write_text("\n".join(["frame,lux,tilt,north,site", *lines]))
    job = "train", "vectors", "model.type=lbg", "model.codebook_size=64", f"out={name}.run"
    assert main([*job, f"data.train={name}"]) == 0
    assert "worst column" in capsys.readouterr().out
    metrics = evaluate(capsys, f"{name}.run")
    assert 9 < metrics["worst_column_snr_db"] <= metrics["snr_db"] < 20
    assert metrics["largest_error_column"] == "lux" and 100 < metrics["largest_error"] < 9000

    model = load(f"{name}.run")
    rows = read_sequences(name, missing=[-9999999])[0][:50]
    assert snr_db(rows[:, 1], model.decode(model.encode(rows))[:, 1]) > 9
    assert snr_db(rows[:, 1], model(rows).quantized[:, 1]) > 9
    assert snr_db(rows[:, 2], decompress(model, compress(model, rows))[:, 2]) > 9

    # A column that never varied in training cannot be coded, so it is kept.
    Path(name).write_text(Path(name).read_text().replace(",7\n", ",8.5\n", 700))
    options = "--model", f"{name}.run"
    assert main(["compress", name, "x.nnvq", *options]) == 0
    assert main(["decompress", "x.nnvq", "y.csv", *options]) == 0
    sites = [line.split(",")[-1] for line in Path("y.csv").read_text().splitlines()[1:]]
    assert sites == ["8.5"] * 700 + ["7"] * 800
    Path("loud.csv").write_text(
        "lux,tilt,north,site\n" + "".join(f"{a:.0f},{b * 100:.3f},{c:.4f},7\n" for a, b, c in x)
    )
    assert "has another scale: its standard deviation is 0.2" in refusal(
        capsys, "compress", "loud.csv", "z", *options
    )
    assert model.fit(signal(1, 99)).framing.scales is None


def test_the_figure_for_audio_counts_what_resampling_lost(capsys):
    time = np.arange(16000) / 16000
    tones = 0.3 * np.sin(2 * np.pi * 300 * time) + 0.3 * np.sin(2 * np.pi * 6500 * time)
    soundfile.write("a.wav", tones, 16000)
    assert main(["train", "waveform", "data.train=a.wav", "model.type=lbg"]) == 0
    metrics = evaluate(capsys, "runs/waveform")
    assert metrics["snr_db"] == pytest.approx(3, abs=0.2) and metrics["coded_snr_db"] > 20


def test_a_model_file_reads_new_data_as_it_was_trained_to(capsys):
    samples = signal(1, 8000).flatten().numpy() / 20
    soundfile.write("a.wav", samples, 8000)
    job = "waveform data.train=a.wav model.type=nnvq model.codebook_size=8 train.steps=50"
    assert main(["train", *job.split(), "data.segment=100"]) == 0
    assert evaluate(capsys, "runs/waveform")["test_vectors"] == 800
    shutil.copy("runs/waveform/model.safetensors", "mine.safetensors")
    assert load("mine.safetensors").framing.sample_rate == 8000
    assert "--data" in refusal(capsys, "evaluate", "mine.safetensors")
    soundfile.write("b.flac", samples[:8000].repeat(2), 16000)
    metrics = evaluate(capsys, "mine.safetensors", "--data=b.flac", "--train=a.wav")
    assert metrics["test_vectors"] == 2000 and metrics["snr_db"] > metrics["baseline"]["snr_db"]
    assert metrics["encoder"]["snr_db"] < metrics["snr_db"]


@pytest.mark.parametrize("config", ["genetic_tree", "binary_tree"])
def test_a_tree_trains_and_reports_its_huffman_rate(config, capsys, tmp_path):
    np.save("x.npy", signal(1, 3000) ** 3)
    assert main(["train", config, "data.train=x.npy", "model.max_leaves=32"]) == 0
    metrics, run = evaluate(capsys, f"runs/{config}"), tmp_path / "runs" / config
    assert metrics["bits_per_vector"] < 4.5 and metrics["baseline"]["bits_per_vector"] == 5
    tags = EventAccumulator(str(run)).Reload().Tags()
    assert {"tree/fitness", "tree/leaves", "snr_db/train"} <= set(tags["scalars"])
    assert "tree" in tags["images"] and (run / "tree.png").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.stpes=3", "unknown key train.stpes; did you mean train.steps?"),
        ("train.steps", "must be key=value"),
        ("train.steps=0", "train.steps must be a whole number from 1"),
        ("train.learning_rate=.nan", "train.learning_rate"),
        ("model.codebook_size=many", "model.codebook_size: should be a valid integer"),
        ("model.beam=99999", "model.beam must be a whole number from 1 to 4096, got 99999"),
        ("model.type=tree", "model.type: should be 'predictive', 'nnvq', "),
        ("model.recurrent=false", "model.recurrent does not apply"),
        ("model.type=lbg model.hidden=null model.lookahead=null", "but not batch_size"),
        ("model.dim=5", "model.dim is 5, but the data has dimension 4"),
        ("data.gauss_markov.a=1.5", "data.gauss_markov.a"),
        ("data.train=missing.npy", "missing.npy: no such file"),
        ("data.train=nan.npy", "holds only gaps"),
        ("data.train=wide.npy", "too few"),
        ("data.train=channels.npy", "transpose it"),
        ("data.test=wide.npy", "dimension 5, but 4 is needed"),
        ("out=nan.npy", "not a folder"),
        ("device=tpu", "device must be"),
        (f"device=cuda:{torch.cuda.device_count()}", "CUDA GPU"),
        ("--fast", "unrecognized"),
    ],
)
def test_bad_input_gets_one_line_before_anything_is_written(overrides, message, capsys, tmp_path):
    np.save("nan.npy", np.full((50, 4), np.nan))
    np.save("channels.npy", np.zeros((8, 500)))
    np.save("wide.npy", np.zeros((3, 5)))
    assert message in refusal(capsys, "train", *SMALL, *overrides.split())
    assert not (tmp_path / "runs").exists()

"""Going on from a run, comparing runs, watching each stage, and training a class of one's own."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.projector import projector_plugin

from nnvq_torch import CodebookVQ, InputError, PredictiveNNVQ, load, register, snr_db
from nnvq_torch.cli import main
from tests.support import signal


@pytest.fixture(autouse=True)
def without_pictures(monkeypatch):
    monkeypatch.setattr("nnvq_torch.experiment.vectors.figures", lambda *_: {})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for name, seed, gain in (("first", 0, 1), ("second", 1, 2)):
        rows = gain * signal(1, 3000, seed=seed)[0].numpy() * [1, 10, 100, 0.1] + 50
        np.savetxt(folder / f"{name}.csv", rows, "%.5f", ",", header="a,b,c,d", comments="")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nnvq_torch.experiment.vectors.figures", lambda *_: {})
        assert train(folder, "base", "model.stages=2", "model.groups=2", "model.hidden=8") == 0
    return folder


def train(folder, name, *keys, data="first"):
    usual = [f"data.train={folder / data}.csv", "model.codebook_size=8", "train.steps=20"]
    usual += ["train.batch_size=16", f"out={folder / name}"]
    return main(["train", "vectors", *usual, *keys])


def evaluated(capsys, *arguments):
    capsys.readouterr()
    assert main(["evaluate", *map(str, arguments)]) == 0
    return capsys.readouterr().out


def table(folder, name):
    return torch.tensor(np.loadtxt(folder / f"{name}.csv", "f4", delimiter=",", skiprows=1))


def test_a_model_of_groups_codes_a_table_in_its_own_units(folder, tmp_path):
    x, model = table(folder, "first"), load(folder / "base")
    quantized, codes, _ = model(x)
    assert codes.shape == (3000, 4) and torch.equal(model.decode(codes), quantized)
    assert all(snr_db(x[:, column], quantized[:, column]) > 12 for column in range(4))
    files = folder / "first.csv", tmp_path / "packed.nnvq", tmp_path / "back.csv"
    for command, paths in (("compress", files[:2]), ("decompress", files[1:])):
        assert main([command, *map(str, paths), "--model", str(folder / "base")]) == 0
    assert snr_db(x, table(tmp_path, "back")) > 12


def test_init_goes_on_from_a_run_and_keeps_its_scales(folder):
    keys = f"init={folder / 'base'}", "train.steps=60", "model.beam=2"
    assert train(folder, "further", *keys, data="second") == 0
    before, after, x = load(folder / "base"), load(folder / "further"), table(folder, "second")
    assert after.arguments() == before.arguments() | {"beam": 2} and after.framing == before.framing
    before.beam = 2
    assert snr_db(x, after(x).quantized) > snr_db(x, before(x).quantized) + 0.3


def test_a_warm_fit_in_python_takes_the_tables_units(folder):
    model, x = load(folder / "base"), table(folder, "second")
    before, scales = snr_db(x, model(x).quantized), model.framing.scales
    model.fit(x, steps=40, batch_size=16, warm_start=True)
    assert model.framing.scales == scales and snr_db(x, model(x).quantized) > before + 0.3


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("model.stages=3", "model.stages is 3, but init has 2"),
        ("model.type=nnvq", "init is a PredictiveNNVQ, but model.type is nnvq"),
        ("data.group=2", "data.group is 2, but init has 1"),
        ("data.columns=[a,b]", "dim"),
        ("init=nowhere", "init: .*nowhere: no such file or run"),
    ],
)
def test_an_init_that_does_not_fit_gets_one_line(folder, capsys, key, message):
    assert train(folder, "refused", f"init={folder / 'base'}", key) == 2
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 1 and re.search(message, lines[0]) and not (folder / "refused").exists()


def test_evaluate_takes_fewer_stages(folder, capsys):
    whole = json.loads(evaluated(capsys, folder / "base", "--json"))
    first = json.loads(evaluated(capsys, folder / "base", "--json", "--stages=1"))
    assert (whole["bits_per_vector"], first["bits_per_vector"]) == (12, 6)
    assert first["baseline"]["bits_per_vector"] == 6 and first["snr_db"] < whole["snr_db"] - 3
    assert main(["evaluate", str(folder / "base"), "--stages=3"]) == 2


def test_evaluate_puts_several_runs_in_one_table(folder, capsys):
    runs = folder / "base", folder / "base" / "baseline.safetensors", "--data", folder / "first.csv"
    results, lines = json.loads(evaluated(capsys, *runs, "--json")), evaluated(capsys, *runs)
    assert list(results) == list(map(str, runs[:2])) and lines.count("SNR dB") == 1
    for name, metrics in results.items():
        assert re.search(
            rf"{re.escape(name)}: {metrics['model']} .* {metrics['snr_db']:.2f}", lines
        )


def test_tensorboard_has_each_stage_and_the_projector(folder):
    events = EventAccumulator(str(folder / "base")).Reload()
    for figure in ("snr_db", "usage", "perplexity"):
        assert {f"stage_{figure}/1", f"stage_{figure}/2"} <= set(events.Tags()["scalars"])
    first, second = (events.Scalars(f"stage_snr_db/{stage}")[-1].value for stage in (1, 2))
    assert second > first + 2
    config = projector_plugin.text_format.Parse(
        (folder / "base/projector_config.pbtxt").read_text(), projector_plugin.ProjectorConfig()
    ).embeddings[0]
    words = projector_plugin._read_tensor_tsv_file(str(folder / "base" / config.tensor_path))
    labels = (folder / "base" / config.metadata_path).read_text().splitlines()
    assert words.shape == (16, 2) and len(labels) == 17 and labels[9].startswith("2\t0\t")


def test_the_manuals_own_class_trains_from_a_config(folder, capsys, no_users_classes):
    manual = (Path(__file__).parents[2] / "docs/architecture.md").read_text(encoding="utf-8")
    (folder / "mine.py").write_text(re.search(r"```python\n(.*?)\nx = ", manual, re.DOTALL)[1])
    keys = ["model.type=uniform", "model.codebook_size=null", "model.levels=32"]
    keys += ["train.steps=null", "train.batch_size=null", "--import", str(folder / "mine.py")]
    assert train(folder, "mine", *keys) == 0 and load(folder / "mine").levels == 32
    assert train(folder, "wrong", *keys, "model.steps=3") == 2
    assert "model.steps does not apply" in capsys.readouterr().err
    no_users_classes()
    assert main(["evaluate", str(folder / "mine")]) == 2
    assert "--import" in capsys.readouterr().err
    metrics = json.loads(evaluated(capsys, folder / "mine", "--json", *keys[-2:]))
    assert metrics["model"] == "UniformVQ" and metrics["snr_db"] > 20


def test_a_name_is_registered_once():
    with pytest.raises(InputError, match="CodebookVQ is already registered as codebook"):
        register("Codebook")(type("Mine", (CodebookVQ,), {}))
    with pytest.raises(InputError, match="PredictiveNNVQ is already registered"):
        register("mine")(PredictiveNNVQ)

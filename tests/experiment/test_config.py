from pathlib import Path

import pytest

from nnvq_torch import InputError
from nnvq_torch.experiment.build import build_model
from nnvq_torch.experiment.config import file_options, load_config, shipped_configs


@pytest.mark.parametrize("name", shipped_configs())
def test_shipped_configs_build_and_survive_being_stored(name, tmp_path):
    config = load_config(name, ["data.train=somewhere"])
    arguments = config.model.model_dump(exclude_none=True, exclude={"type", "dim"})
    assert arguments.items() <= build_model(config.model, 1).arguments().items()
    (tmp_path / "stored.yaml").write_text(config.as_yaml())
    assert load_config(tmp_path / "stored.yaml") == config


def test_overrides_are_typed():
    overrides = "train.steps=2e3 train.learning_rate=1e-3 out=007 Model.Type=NNVQ model.beam=null"
    config = load_config("gauss_markov", [*overrides.split(), "data.columns=[a, 2]"])
    assert (config.train.steps, config.train.learning_rate) == (2000, 0.001)
    assert (config.model.type, config.model.beam) == ("nnvq", None)
    assert config.out == Path("007").absolute() and config.data.columns == ["a", 2]


def test_values_are_taken_as_typed(tmp_path):
    overrides = ["data.train=x", "train.steps=0100", "data.columns=[CO, NO, on, null, 1e3, 07, 2]"]
    config = load_config("vectors", [*overrides, "data.missing=-9999", "overwrite=yes"])
    assert (config.train.steps, config.data.missing, config.overwrite) == (100, [-9999], True)
    assert config.data.columns == ["CO", "NO", "on", "null", "1e3", "07", 2]
    (tmp_path / "stored.yaml").write_text(config.as_yaml())
    assert load_config(tmp_path / "stored.yaml").data == config.data


def test_one_command_may_set_only_how_files_are_read():
    options = file_options(["data.first_line=3", "Separator=tab", "data.decimal=,"])
    assert options == {"first_line": 3, "separator": "\t", "decimal": ","}
    with pytest.raises(InputError, match=r"not data\.group"):
        file_options(["data.group=2"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(tmp_path, encoding):
    text = "data:\r\n  train: C:\\données\r\nmodel:\r\ntrain:\r\n  temperature: 1e-3\r\n"
    (tmp_path / "mine.yml").write_bytes(text.encode(encoding))
    config = load_config(tmp_path / "mine.yml")
    assert config.train.temperature == 0.001 and config.out.parts[-2:] == ("runs", "mine")
    assert config.data.train.name.endswith("données")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it is empty"),
        ("- a", "key: value"),
        ("seed: 1\nseed: 2", "'seed' is given twice"),
        ("seed: 1\n\tout: x", "line 2"),
        ("seed: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("seed: &a 1\nout: *a", "aliases"),
        ("model: nnvq", "model"),
        ("model: {hiden: 3}", "unknown key model.hiden; did you mean model.hidden"),
        ("steps: 3", "did you mean train.steps"),
        ("train: {steps: yes}", "train.steps: should be a valid integer"),
        ("seed: 1", "data.train is not set"),
    ],
)
def test_a_bad_config_is_explained(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_config(tmp_path / "bad.yaml")

import doctest
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import nnvq_torch

_EXTRAS = (
    "bitarray numba scipy matplotlib tensorboard pydantic yaml soundfile safetensors torch._dynamo"
    " pyarrow charset_normalizer"
)


def python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, check=True, **options
    ).stdout


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("from nnvq_torch import CodebookVQ, NNVQ, PredictiveNNVQ, GeneticTreeVQ", _EXTRAS),
        ("from nnvq_torch.cli import main; main(['train', 'gauss_markov', 'sede=1'])", "torch"),
    ],
)
def test_imports_stay_light(code, unwanted):
    modules = python("-c", f"import sys; {code}; print(*sys.modules)").split()
    assert not set(modules) & set(unwanted.split())


def test_every_public_name_is_there_and_documented():
    assert all(getattr(nnvq_torch, name).__doc__ for name in nnvq_torch.__all__)


def test_type_checkers_see_the_same_names():
    imports = re.findall(
        r"from nnvq_torch\.(\S+) import (\w+)", Path(nnvq_torch.__file__).read_text()
    )
    assert {name: module for module, name in imports} == nnvq_torch._MODULES


@pytest.mark.parametrize(
    "name", [n for n in nnvq_torch.__all__ if ">>>" in getattr(nnvq_torch, n).__doc__]
)
def test_the_examples_in_docstrings_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    item = getattr(nnvq_torch, name)
    names = dict(vars(sys.modules[item.__module__]))
    example = doctest.DocTestParser().get_doctest(item.__doc__, names, name, None, 0)
    assert doctest.DocTestRunner().run(example).failed == 0


def test_the_wheel_carries_the_configs_and_the_speech_models(tmp_path):
    python("-m", "hatchling", "build", "--target=wheel", f"--directory={tmp_path}")
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    code = "from nnvq_torch.experiment.config import *; print(shipped_configs()['gauss_markov'])"
    assert python("-c", code, cwd=tmp_path / "site").startswith(str(tmp_path.resolve()))
    assert len(list((tmp_path / "site").rglob("speech-*.safetensors"))) == 3

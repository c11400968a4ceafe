import doctest
import inspect
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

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


def public_functions():
    """Each public function, constructor and method, with the docstring that help() gives it."""
    for name in nnvq_torch.__all__:
        item = getattr(nnvq_torch, name)
        if inspect.isclass(item) and (issubclass(item, Exception) or name == "Checkpoints"):
            continue
        yield name, item
        for member, _ in (
            inspect.getmembers(item, inspect.isroutine) if inspect.isclass(item) else ()
        ):
            method = getattr(item, member)
            is_ours = (getattr(method, "__module__", None) or "").startswith("nnvq_torch")
            if is_ours and member[0] != "_" and member not in ("extra_repr", "requires_grad_"):
                yield f"{name}.{member}", method


def test_every_public_docstring_lists_its_arguments_and_result():
    missing = []
    for name, function in public_functions():
        text, signature = inspect.getdoc(function), inspect.signature(function)
        wanted = [f"{argument}:" for argument in signature.parameters if argument != "self"]
        if not inspect.isclass(function) and signature.return_annotation is not None:
            wanted.append("Returns:")
        missing += [f"{name} {word}" for word in wanted if word not in text]
    assert missing == []


def test_every_quantizer_is_one_class_below_the_contract():
    for name in ("BinaryTreeVQ", "CodebookVQ", "GeneticTreeVQ", "NNVQ", "PredictiveNNVQ"):
        assert getattr(nnvq_torch, name).__bases__ == (nnvq_torch.Quantizer,)


def test_type_checkers_see_the_same_names():
    imports = re.findall(
        r"from nnvq_torch\.(\S+) import (\w+)", Path(nnvq_torch.__file__).read_text()
    )
    assert {name: module for module, name in imports} == nnvq_torch._MODULES


EXAMPLES = {item: name for name, item in public_functions() if ">>>" in (item.__doc__ or "")}


@pytest.mark.parametrize("item", EXAMPLES, ids=EXAMPLES.values())
def test_the_examples_in_docstrings_run(item, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = vars(sys.modules[item.__module__]) | {"torch": torch}
    example = doctest.DocTestParser().get_doctest(item.__doc__, names, item.__name__, None, 0)
    assert doctest.DocTestRunner().run(example).failed == 0


def test_the_wheel_carries_the_configs_and_the_models(tmp_path):
    python("-m", "hatchling", "build", "--target=wheel", f"--directory={tmp_path}")
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    code = "from nnvq_torch.experiment.config import *; print(shipped_configs()['gauss_markov'])"
    assert python("-c", code, cwd=tmp_path / "site").startswith(str(tmp_path.resolve()))
    assert len(list((tmp_path / "site").rglob("speech-*.safetensors"))) == 3
    assert len(list((tmp_path / "site").rglob("signal-default.safetensors"))) == 1

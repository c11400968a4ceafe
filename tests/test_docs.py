import re
import runpy
import sys
from pathlib import Path

import pytest

from nnvq_torch.experiment.config import _known_keys

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_and_python_blocks_run(page, tmp_path, monkeypatch):
    text = page.read_text(encoding="utf-8")
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / target).exists()
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})


def test_every_config_key_is_documented():
    text = (ROOT / "docs" / "configs.md").read_text(encoding="utf-8")
    keys = set(_known_keys()) - {"data", "model", "train", "data.gauss_markov"}
    assert [key for key in keys if f"`{key}`" not in text] == []


@pytest.mark.parametrize(
    ("name", "arguments", "least"), [("autoencoder", ["--steps=80"], 5), ("streaming", [], 15)]
)
def test_the_examples_run_and_learn(name, arguments, least, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert float(re.search(r"(-?[\d.]+) dB", capsys.readouterr().out)[1]) > least


def test_the_token_model_example_runs(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["token_model", "--steps=20"])
    runpy.run_path(str(ROOT / "examples/token_model.py"), run_name="__main__")
    bits = [float(figure) for figure in re.findall(r"([\d.]+) bits", capsys.readouterr().out)]
    assert len(bits) == 2 and all(4 < figure < 8.2 for figure in bits)

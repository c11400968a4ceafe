import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import nnvq_torch
from nnvq_torch import nearest, torch_kernels
from nnvq_torch.kernels import forms
from nnvq_torch.kernels.cells import add_up_cells, cell_sums, sum_codewords
from nnvq_torch.kernels.descent import descend
from nnvq_torch.kernels.nearest import nearest_codewords
from nnvq_torch.kernels.recurrent_search import recurrent_search
from nnvq_torch.kernels.scan import gated_scan, gated_scan_gradient, matrix_scan
from nnvq_torch.kernels.stage_search import extend_paths
from tests.kernels.forms import convert
from tests.kernels.test_recurrent_search import arguments, random_model
from tests.support import fitted


def python(code, **environment):
    command = [sys.executable, "-c", code]
    folder = environment.pop("folder", None)
    done = subprocess.run(
        command, env=os.environ | environment, cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


def test_the_form_follows_the_device_and_dtype_unless_torch_is_forced(device):
    x = torch.zeros(1, device=device)
    with torch_kernels():
        assert forms.choose_form(x) == "torch"
    assert forms.choose_form(x) == {"cpu": "numba", "cuda": "triton"}[device.type]
    assert forms.choose_form(x.double()) == forms.choose_form(x.to("meta")) == "torch"


def test_the_environment_can_force_torch():
    code = "import sys, torch, nnvq_torch; nnvq_torch.nearest(torch.eye(9), torch.eye(9))"
    assert (
        python(f"{code}; print('numba' in sys.modules)", NNVQ_KERNELS="torch").stdout == "False\n"
    )


def test_a_numba_that_cannot_be_imported_means_the_torch_form(tmp_path):
    (tmp_path / "numba.py").write_text("raise ImportError('Numba needs an older NumPy')")
    code = "import torch, nnvq_torch as n; print(*n.nearest(torch.eye(3), torch.eye(3)).tolist())"
    done = python(f"{code}; n.PredictiveNNVQ(3, 4)(torch.randn(2, 9, 3))", PYTHONPATH=str(tmp_path))
    assert done.stdout == "0 1 2\n" and done.stderr.count("needs an older NumPy") == 1


def test_a_kernel_that_fails_to_compile_or_cache_means_the_torch_form(monkeypatch, device):
    def fail(*_):
        raise OSError("no space left for the cache")

    x = torch.eye(9, device=device)
    monkeypatch.setattr(forms, "_broken", set())
    monkeypatch.setattr(
        f"nnvq_torch.kernels.{forms.choose_form(x)}.nearest.nearest_codewords", fail
    )
    with pytest.warns(forms.KernelWarning, match="no space left"):
        assert nearest(x, x).tolist() == list(range(9))
    assert forms.choose_form(x) == "torch"


def test_numbas_cache_follows_the_files_that_a_kernel_inlines(tmp_path):
    package = shutil.copytree(
        Path(nnvq_torch.__file__).parent / "kernels", tmp_path / "nnvq_torch/kernels"
    )
    (package.parent / "__init__.py").touch()
    (package / "numba/outer.py").write_text(
        "from .inner import value\nfrom .compiling import kernel\n"
        "@kernel\ndef get(): return value()\n"
    )
    for value in ("1", "22"):
        inner = f"from .compiling import inlined\n@inlined\ndef value(): return {value}\n"
        (package / "numba/inner.py").write_text(inner)
        code = "from nnvq_torch.kernels.numba.outer import get; print(get())"
        assert python(code, folder=tmp_path, NUMBA_CACHE_DIR="").stdout.strip() == value
        assert list(package.glob("numba/__pycache__/outer.get*.nbi"))


def test_each_primitive_is_one_node_of_a_compiled_graph(device):
    x, codes, gates = torch.randn(6, 4), torch.randint(3, (6, 2)), torch.rand(2, 3, 2, 4)
    model, z, books = random_model(4, 3, 2, 5), x.view(2, 3, 4), x.view(2, 3, 4)
    calls = {
        nearest_codewords: (x, x[:3]),
        sum_codewords: (books, codes),
        cell_sums: (x, codes, 3),
        add_up_cells: (x, codes[:, 0], x[:3]),
        gated_scan: (gates, x[:2]),
        gated_scan_gradient: (gates, z, z),
        matrix_scan: (z, x[:4], x[:2]),
        extend_paths: (z, None, z[..., 0].abs(), books, 40, 30, None),
        descend: (x, None, *fitted("binary-tree").tree.search.layout, 2, 8),
        recurrent_search: arguments(model, z, None, torch.zeros(2, model.state_size), 2, 2, 4, 1),
    }
    for primitive, given in calls.items():
        given, graphs = convert(given, lambda tensor: tensor.to(device)), []
        torch.compiler.reset()
        compiled = torch.compile(
            primitive, fullgraph=True, backend=lambda g, _, kept=graphs: kept.append(g) or g
        )
        torch.testing.assert_close(compiled(*given), primitive(*given))
        operator = getattr(torch.ops.nnvq, primitive.__name__).default
        assert [node.target for node in graphs[0].graph.nodes].count(operator) == 1
        torch.library.opcheck(operator, given, test_utils=["test_schema", "test_faketensor"])


def test_nearest_compiles_into_a_whole_graph(device):
    x, codebook = torch.randn(2, 50, 6, device=device), torch.randn(9, 6, device=device)
    compiled = torch.compile(nearest, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x, codebook), nearest(x, codebook))

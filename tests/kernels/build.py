"""Compile the Triton kernels for a GPU that need not be there: `python -m tests.kernels.build 90`.

It prints each kernel's name and bytes of shared memory. The calls are the library's own, with the
largest tiles that it chooses. With `--all`, it adds the other variants of the slowest to build.
"""

import importlib
import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from nnvq_torch.search.tree import Tree
from tests.kernels.test_recurrent_search import arguments, random_model


def build_instead_of_running(capability, built):
    target, run = GPUTarget("cuda", capability, 32), triton.JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: target,
    )
    triton.runtime.driver.set_active(driver)

    def build(kernel, *args, warmup, **options):
        built.append((kernel.__name__, run(kernel, *args, warmup=True, **options)))

    triton.JITFunction.run = build


def call_every_kernel(variants):
    cells, descent, nearest, recurrent, scan, stages = (
        importlib.import_module(f"nnvq_torch.kernels.triton.{name}")
        for name in "cells descent nearest recurrent_search scan stage_search".split()
    )
    for dim in (500, 64)[:variants]:
        nearest.nearest_codewords(torch.empty(300, dim), torch.empty(300, dim))
    x, codes = torch.empty(1 << 15, 256), torch.zeros(1 << 15, 2, dtype=torch.int64)
    cells.sum_codewords(x.view(2, -1, 256), codes)
    cells.cell_sums(x[:99], codes[:99], 9)
    cells.add_up_cells(x, codes[:, 0], x[:9])
    gates = x.view(64, -1, 2, 256)
    scan.gated_scan_gradient(gates, scan.gated_scan(gates, x[:64]), gates[:, :, 0])
    scan.matrix_scan(gates[:, :, 0], x[:256], x[:64])
    tree = Tree.root(x[0] * 0).with_children(codes[:32, 0], torch.randn(32, 256))
    descent.descend(x, None, *tree.search.layout, 2, 1)
    stages.extend_paths(x[:, None], None, x[:, :1], x[:512].view(2, 256, 256), 8, 1, None)
    searches = ((40, 256, 1, 64), 32, 32), ((512, 1000, 2, 64), 1, 4)
    for shape, paths, width in searches[:variants]:
        model, z = random_model(*shape), torch.empty(2, 9, shape[0])
        state = torch.empty(2, model.state_size)
        recurrent.recurrent_search(
            *arguments(model, z, z[..., 0] > 0, state, shape[2], paths, width, 8)
        )


if __name__ == "__main__":
    kernels = []
    build_instead_of_running(int(sys.argv[1]), kernels)
    call_every_kernel(2 if "--all" in sys.argv else 1)
    print(json.dumps([(name, kernel.metadata.shared) for name, kernel in kernels]))

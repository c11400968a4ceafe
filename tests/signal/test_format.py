import contextlib
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings

from nnvq_torch import InputError, decompress, load, shipped, torch_kernels
from nnvq_torch.model_file import fingerprint
from tests.compression.test_damage import EDITS, edited, opened, sealed

GOLDEN = Path(__file__).parents[1] / "golden"
# Between them they use every layer, both transforms and rotations, grids and patches.
NAMES = ["pulses", "cosine", "bounded", "stepped", "audio", "fitted"]


def golden(name):
    model = load(GOLDEN / "v2-signal-fitted.safetensors") if name == "fitted" else None
    return model, (GOLDEN / f"v2-signal-{name}.nnvq").read_bytes()


def check_golden(name):
    """One wrong probability would turn all that follows into noise."""
    with np.load(GOLDEN / "v2-signal.npz") as expected:
        np.testing.assert_allclose(decompress(*golden(name)), expected[name], 1e-6, 1e-9)


@pytest.mark.parametrize("name", NAMES)
def test_released_files_open_in_both_forms(name):
    check_golden(name)
    with torch_kernels():
        check_golden(name)


def test_released_files_open_on_numbas_generic_cpu():
    code = (
        "from tests.signal.test_format import *; from nnvq_torch.kernels.numba import lanes\n"
        "assert lanes.LANES == 4; list(map(check_golden, NAMES))\n"
        "assert 'torch._dynamo' not in sys.modules"  # which would double a command's start-up
    )
    command = [sys.executable, "-W", "error::RuntimeWarning", "-c", code]
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    subprocess.run(command, cwd=GOLDEN.parents[1], env=environment, check=True)


def test_the_packages_weights_are_those_that_files_name():
    assert shipped.NAMES[fingerprint(load(shipped.SIGNAL)).hex()] == shipped.SIGNAL


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", NAMES)
def test_any_payload_under_right_checksums_decodes_or_is_refused(name):
    model, data = golden(name)
    (header, (payload,)), outcomes = opened(data), set()

    @settings(max_examples=120)
    @given(EDITS)
    def fuzz(edits):
        content, outcome = edited(payload, edits), "refused"
        with contextlib.suppress(InputError):
            assert decompress(model, sealed(header.to_bytes(), [content])).isfinite().all()
            outcome = "same" if content == payload else "changed"
        outcomes.add(outcome)

    fuzz()
    assert outcomes == {"refused", "same", "changed"}


@pytest.mark.parametrize("shape", [(3, 2), (700, 1), (9, 9, 2), (1 << 18, 2), (2, 5000)])
def test_a_payload_of_another_shape_is_refused(shape):
    header, payloads = opened(golden("pulses")[1])
    with pytest.raises(InputError, match="damaged"):
        decompress(None, sealed(replace(header, shape=shape).to_bytes(), payloads))

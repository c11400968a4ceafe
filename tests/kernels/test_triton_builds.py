import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kernels.forms import needs_triton

ROOT = Path(__file__).parents[2]
# The most that one block may have, from the CUDA programming guide's table of compute capabilities.
SHARED_KILOBYTES = {80: 163, 89: 99, 90: 227}


@needs_triton
@pytest.mark.parametrize("capability", SHARED_KILOBYTES)
def test_every_triton_kernel_builds_within_the_shared_memory(capability):
    command = [sys.executable, "-m", "tests.kernels.build", str(capability)]
    command += ["--all"] * (capability == min(SHARED_KILOBYTES, key=SHARED_KILOBYTES.get))
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    built = json.loads(done.stdout)
    sources = "".join(path.read_text() for path in ROOT.glob("nnvq_torch/kernels/triton/*.py"))
    assert {name for name, _ in built} == set(re.findall(r"\blaunch\(\s*(_\w+)", sources))
    assert max(shared for _, shared in built) <= 1024 * SHARED_KILOBYTES[capability]

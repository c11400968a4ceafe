import threading

import pytest
import torch

from nnvq_torch import CodebookVQ
from nnvq_torch._utils import threads
from nnvq_torch.kernels.numba.threads import WORK_A_THREAD, share_rows
from tests.kernels.test_forms import python
from tests.support import signal


@pytest.fixture(autouse=True)
def default_waiting(two_threads, monkeypatch):
    for name in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY"):
        monkeypatch.delenv(name, raising=False)


def count_in_a_new_thread():
    counts = []
    thread = threading.Thread(target=lambda: counts.append(torch.get_num_threads()))
    thread.start(), thread.join()
    return counts[0]


def test_fit_keeps_torch_off_its_threads_but_not_the_host(monkeypatch):
    inside, callbacks, model = [], [], CodebookVQ(4, 8)
    monkeypatch.setattr(
        model.codewords,
        "start_from",
        lambda *_: inside.extend([torch.get_num_threads(), count_in_a_new_thread()]),
    )
    model.fit(signal(9, 50), callback=lambda *_: callbacks.append(torch.get_num_threads()))
    assert inside == [1, 2] and set(callbacks) == {2} and torch.get_num_threads() == 2


@pytest.mark.parametrize("context", [threads.sleeping_threads, threads.hosts_threads])
def test_either_pool_covers_the_rows_and_passes_errors_on(context):
    def fail(start, stop):
        if start:
            raise MemoryError

    runs = []
    with context():
        share_rows(lambda *run: runs.append(run), 9, 4 * WORK_A_THREAD)
        with pytest.raises(MemoryError):
            share_rows(fail, 9, 4 * WORK_A_THREAD)
    assert sorted(runs) == [(0, 4), (4, 9)] and torch.get_num_threads() == 2


def test_the_library_leaves_the_environment_and_thread_counts_alone():
    code = """
import os, numba, torch
torch.set_num_threads(3)
before = dict(os.environ)
import nnvq_torch
nnvq_torch.nearest(torch.randn(9000, 8), torch.randn(300, 8))
print(dict(os.environ) == before, torch.get_num_threads(), numba.get_num_threads())
"""
    assert python(code, NUMBA_NUM_THREADS="4").stdout == "True 3 4\n"

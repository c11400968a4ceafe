import gc
import os

import hypothesis
import pytest
import torch

from nnvq_torch import registry, torch_kernels
from tests.support import DIM, EVERY_KIND, KINDS, SIZE, fitted, signal

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads this as each kernel is defined

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=60, database=None
)
hypothesis.settings.load_profile("seeded")
torch.set_num_threads(1)  # the tests are small; those about threads ask for more
gc.set_threshold(
    100_000
)  # compilers make many objects, and each full collection walks all of torch


def pytest_collection_modifyitems(items):
    """One worker builds the Triton kernels while another fills Numba's cache for both."""
    items.sort(key=lambda item: item.path.name != "test_triton_builds.py")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_users_classes(monkeypatch):
    """What one test registers, no other sees. Calling the result forgets them sooner."""

    def forget():
        monkeypatch.setattr(registry, "_entries", [e for e in registry._entries if e.module])
        monkeypatch.setattr(registry, "_users_classes", {})

    forget()
    return forget


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.fixture
def without_kernels():
    with torch_kernels():
        yield


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def model(kind, device):
    return fitted(kind).to(device)


@pytest.fixture
def fresh(kind, device):
    return EVERY_KIND[kind](DIM, SIZE).to(device)


@pytest.fixture
def x(device):
    return signal(3, 21, seed=1).to(device)

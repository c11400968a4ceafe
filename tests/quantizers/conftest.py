import pytest

from tests.support import DIM, EVERY_KIND, KINDS, SIZE, fitted, signal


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

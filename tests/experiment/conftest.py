import pytest


@pytest.fixture(autouse=True)
def pictures_once(monkeypatch):
    """Drawing takes most of a short run's time. A run that a module shares draws as users' do."""
    monkeypatch.setattr("nnvq_torch.experiment.callbacks._PICTURES", 1)

import pytest


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr("nnvq_torch.compression.coders.vectors._BLOCK_VECTORS", 64)


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

"""A training call is lean, never waits for the device, and survives input that is not finite."""

import contextlib
import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nnvq_torch import CodebookVQ, PredictiveNNVQ
from tests.support import DIM, SIZE, TREE_KINDS, same, signal, weights

lean = pytest.mark.parametrize(
    ("cls", "stages"), [(CodebookVQ, 1), (CodebookVQ, 3), (PredictiveNNVQ, 2)]
)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.reads = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(name := func.overloadpacket.__name__)
        by_mask = name == "index" and any(i is not None and i.dtype == torch.bool for i in args[1])
        if by_mask or name in ("_local_scalar_dense", "nonzero", "masked_select", "equal"):
            self.reads.append(name)
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def no_waiting(device):
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        with Operations() as operations:
            yield
    finally:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    assert operations.reads == []


@lean
@pytest.mark.parametrize("masked", [False, True])
def test_no_call_after_the_first_reads_a_value(cls, stages, masked, device):
    model, x = cls(DIM, 64, stages=stages).to(device), signal(4, 30).to(device)
    mask = x[..., 0] > -1 if masked else None
    model(x[:1, :3])  # most codewords are now dead
    idle = model.codewords.idle.clone()
    with no_waiting(device):
        for _ in range(17):
            model(x.requires_grad_(), mask).loss.backward()
    assert (model.codewords.idle < idle).sum() > 40
    assert cls is CodebookVQ or model.predictor.matrices.any()


@lean
def test_the_operations_do_not_grow_with_the_frames(cls, stages, device):
    counts = []
    for frames in (20, 700):
        model, x = cls(DIM, SIZE, stages=stages).to(device), signal(4, frames).to(device)
        model(x), model(x)
        with Operations() as operations:
            model(x.requires_grad_()).loss.backward()
        counts.append(len(operations.names))
    assert counts[0] == counts[1]


@pytest.mark.parametrize("bad", [torch.inf, torch.nan, 1e35])
def test_a_batch_that_is_not_finite_changes_nothing(kind, fresh, model, x, bad):
    model, holed = model.train() if kind in TREE_KINDS else fresh, x.clone()
    holed[1, 4, 2] = bad
    for _ in range(6):  # before the first call, and at each turn of a round
        before = weights(model)
        assert not model(holed).loss.isfinite()
        assert same(before, weights(model))
        assert model(x).loss.isfinite()
    assert all(tensor.isfinite().all() for tensor in weights(model).values())


@lean
def test_grad_scaler_skips_an_overflow_and_training_goes_on(cls, stages, device):
    model, x = cls(DIM, SIZE, stages=stages).to(device), signal(8, 30).to(device)
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler(device.type, 64)

    def step(batch):
        optimizer.zero_grad()
        scaler.scale(model(batch).loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return weights(model)

    before = step(x)
    assert same(before, step(x / 0)) and scaler.get_scale() == 32
    assert not same(before, step(x))


@lean
def test_a_copy_made_at_any_call_trains_alike(cls, stages, device):
    model, batches = cls(DIM, SIZE, stages=stages).to(device), signal(80, 20).to(device).split(8)
    copies = []
    for x in batches:
        for each in (model, *copies):
            each(x)
        loaded = cls(DIM, SIZE, stages=stages).to(device)
        loaded(x)
        loaded.load_state_dict(model.state_dict())
        copies += [copy.deepcopy(model), loaded]
    assert all(same(weights(model), weights(other)) for other in copies)

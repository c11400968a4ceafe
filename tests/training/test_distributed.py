import json
import subprocess
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed.nn  # before any group exists, for the reason in `_process_group`
from torch.nn.parallel import DistributedDataParallel

from nnvq_torch import AnnealedOptimizer, snr_db
from tests.support import DIM, EVERY_KIND, KINDS, quick_fit, signal, train_in_host


def assert_ranks_agree(model):
    mine = torch.cat([value.double().flatten() for value in model.state_dict().values()])
    theirs = mine.clone()
    dist.broadcast(theirs, 0)
    assert torch.equal(mine, theirs)


def train_under_ddp(kind, rank):
    model = KINDS[kind](DIM, 32)
    host = DistributedDataParallel(model, broadcast_buffers=kind == "nnvq")
    inner = torch.optim.Adam(host.parameters(), 1e-2)
    optimizer = AnnealedOptimizer(inner, total_steps=12, temperature=1e-5)
    revived = False
    for step, x in enumerate(signal(12 * 16, 8, seed=rank).split(16)):
        # The first batch is tiny and on one rank alone, so most codes must be revived.
        mask = torch.full((16, 8), step > 0 and (step != 5 or rank == 0))
        mask[0, :4] |= rank == 1 and step == 0
        loss = host(x + rank, mask).loss
        revived |= bool(((model.codewords.idle == 0) & (model.codewords.counts == 0)).any())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        assert_ranks_agree(model)
    assert revived or "nnvq" in kind
    if rank == 0:  # a collective in here would hang
        model.eval()(x)
        quick_fit(KINDS[kind](DIM, 4), x, 2)


def train_under_fsdp(kind, rank, dtype=None):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    torch.manual_seed(0)
    replicated = DistributedDataParallel(EVERY_KIND[kind](DIM, 16), broadcast_buffers=False)
    with torch.device("meta"):
        sharded = EVERY_KIND[kind](DIM, 16)
    policy = MixedPrecisionPolicy(dtype, cast_forward_inputs=False)
    fully_shard(sharded, mesh=init_device_mesh("cpu", (2,)), mp_policy=policy)
    torch.manual_seed(0)
    sharded.to_empty(device="cpu")
    torch.manual_seed(0)
    replicated.module.reset_parameters()
    test = signal(20, 30, seed=9)
    for model in (replicated, sharded):
        batches = signal(12 * 16, 8, seed=rank).split(16)
        train_in_host(model, batches, torch.optim.SGD(model.parameters(), 0.05))
    state = {name: getattr(v, "full_tensor", v.clone)() for name, v in sharded.state_dict().items()}
    if dtype is None:
        torch.testing.assert_close(state, replicated.module.state_dict(), atol=1e-4, rtol=1e-3)
    outputs = [model(test).quantized for model in (replicated, sharded)]
    assert snr_db(test, outputs[1].float()) > snr_db(test, outputs[0]) - 0.5
    assert outputs[1].dtype == (dtype or torch.float32)


def on_each_rank(rank, store):
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    options = {"rank": rank, "world_size": 2, "timeout": timedelta(seconds=60)}
    dist.init_process_group("gloo", f"file://{store}", **options)
    for kind in ("codebook-stages", "nnvq", "predictive-stages"):
        train_under_ddp(kind, rank)
        model = KINDS[kind](DIM, 32)
        assert_ranks_agree(quick_fit(model, signal(20, 60), 15, temperature=0.1, distributed=True))
    for kind in ("codebook", "predictive-groups", "codebook-projected"):
        train_under_fsdp(kind, rank)
    train_under_fsdp("predictive-stages", rank, torch.bfloat16)
    dist.destroy_process_group()


def test_two_ranks_keep_identical_weights_under_ddp_and_fsdp(tmp_path):
    worker = "import sys, tests.training.test_distributed as tests\n"
    worker += "tests.on_each_rank(int(sys.argv[1]), sys.argv[2])"
    command = [sys.executable, "-c", worker]
    ranks = [subprocess.Popen([*command, str(rank), tmp_path / "store"]) for rank in range(2)]
    assert [rank.wait(200) for rank in ranks] == [0, 0]


def torchrun(*arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = subprocess.run([*command, *arguments], capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    return result


def test_torchrun_trains_one_run_and_frees_the_process_group_before_python_exits(tmp_path):
    (tmp_path / "job.py").write_text(
        "import runpy, weakref, torch.distributed as dist\n"
        "groups, destroy = [], dist.destroy_process_group\n"
        "def noted(): groups.append(weakref.ref(dist.group.WORLD)); destroy()\n"
        "dist.destroy_process_group = noted\n"
        "try: runpy.run_path('train.py', run_name='__main__')\n"
        "finally: assert [group() for group in groups] == [None]\n"
    )
    small = ["data.gauss_markov.train_vectors=9000", "data.gauss_markov.test_vectors=9000"]
    job = ["gauss_markov_causal", "train.steps=30", "train.batch_size=31", "device=cpu"]
    result = torchrun(tmp_path / "job.py", *job, *small, f"out={tmp_path}")
    assert result.stdout.count("PredictiveNNVQ") == 1
    assert json.loads((tmp_path / "metrics.json").read_text())["snr_db"] > 11

"""What hosts do to their layers: checkpointing, compiling, loading, casting and averaging."""

import contextlib
import copy
import pickle

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from nnvq_torch import CodebookVQ, GeneticTreeVQ, InputError, PredictiveNNVQ, load, snr_db
from tests.support import (
    DIM,
    EVERY_KIND,
    SIZE,
    TREE_KINDS,
    fitted,
    quick_fit,
    same,
    signal,
    voice,
    weights,
)

ADAPTIVE = [
    "codebook-stages",
    "nnvq",
    "predictive-stages",
    "codebook-projected",
    "predictive-groups",
]
adaptive = pytest.mark.parametrize("kind", ADAPTIVE)
each_kind = pytest.mark.parametrize("kind", [*ADAPTIVE, "genetic-tree"])


class Host(nn.Module):
    def __init__(self, quantizer):
        super().__init__()
        self.encoder, self.quantizer = nn.Linear(DIM, DIM), quantizer

    def forward(self, x, mask=None):
        quantized, _, loss = self.quantizer(self.encoder(x), mask)
        return (quantized - x).square().mean() + loss


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@adaptive
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("calls_a_step", [1, 3])
def test_checkpointing_changes_neither_gradients_nor_state(fresh, reentrant, calls_a_step, device):
    fresh.stage_dropout = 0.5
    plain = Host(fresh).to(device)
    host = copy.deepcopy(plain)
    for step in signal(6 * 16, 12).to(device).requires_grad_().split(8 * calls_a_step):
        sum(plain(x) for x in step.split(8)).backward()
        sum(checkpoint(host, x, use_reentrant=reentrant) for x in step.split(8)).backward()
        assert_close(gradients(host), gradients(plain))
        assert same(weights(host), weights(plain))


@each_kind
def test_a_host_compiles_as_one_graph_and_trains_as_an_eager_one(kind, fresh, model, device):
    torch.compiler.reset()
    eager = Host(model if kind in TREE_KINDS else fresh).to(device).train()
    host = copy.deepcopy(eager)
    compiled = torch.compile(host, backend="aot_eager", fullgraph=True)
    for x in signal(5 * 16, 16).to(device).split(16):
        losses = eager(x, x[..., 0] > -2), compiled(x, x[..., 0] > -2)
        assert_close(*losses)
        sum(losses).backward()
    assert_close(gradients(host), gradients(eager))
    assert_close(weights(host), weights(eager))
    with torch.no_grad():
        assert_close(compiled.eval()(x), eager.eval()(x))
    assert_close(weights(host), weights(eager))


@pytest.mark.parametrize("kind", ["predictive-groups"])
def test_encoding_and_decoding_compile_as_one_graph(model, x):
    def round_trip(x):
        return model.decode(model.encode(x, beam=3))

    compiled = torch.compile(round_trip, backend="aot_eager", fullgraph=True)
    assert_close(compiled(x), round_trip(x))


def test_a_compiled_host_adapts_even_where_torch_calls_compiling_exporting(monkeypatch, device):
    monkeypatch.setattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)  # as in 2.11
    torch.compiler.reset()
    host = Host(CodebookVQ(DIM, SIZE)).to(device)
    torch.compile(host, backend="eager")(signal(16, 16).to(device))
    assert host.quantizer.batches_seen == 1


@each_kind
def test_a_pickled_copy_is_a_model_of_its_own(model, x):
    other, before = pickle.loads(pickle.dumps(model)), weights(model)
    assert_close(tuple(other(x)), tuple(model(x)))
    other.train()(x)
    assert same(before, weights(model)) and other._handle.number != model._handle.number


@each_kind
def test_a_model_from_the_meta_device_starts_or_loads(kind, model, x):
    with torch.device("meta"):
        started, loaded = (EVERY_KIND[kind](DIM, SIZE) for _ in range(2))
    loaded.load_state_dict(model.state_dict(), assign=True)
    assert torch.equal(loaded.eval()(x).quantized, model(x).quantized)
    started.to_empty(device=x.device)
    fresh = EVERY_KIND[kind](DIM, SIZE).to(x.device)
    drawn = ("weight", "bias", "feedback")
    for name, tensor in started.state_dict().items():
        expected = fresh.state_dict()[name]
        if name.endswith(drawn):
            assert tensor.abs().max() <= 4 * expected.abs().max() and tensor.any() == expected.any()
        else:
            assert torch.equal(tensor, expected)


@pytest.fixture(scope="module")
def pretrained():
    import transformers

    class Config(transformers.PretrainedConfig):
        model_type = "host"

    class Model(transformers.PreTrainedModel):
        config_class = Config

        def __init__(self, config):
            super().__init__(config)
            self.encoder = nn.Linear(DIM, DIM)
            self.quantizer = config.kind and EVERY_KIND[config.kind](DIM, SIZE)
            self.post_init()

    return lambda kind: Model(Config(kind=kind))


@each_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_hugging_face_model_comes_back_whole(kind, dtype, pretrained, tmp_path):
    host, x = pretrained(kind), signal(3, 21)
    host.quantizer = fitted(kind)
    host.save_pretrained(tmp_path)
    loaded = host.from_pretrained(tmp_path, dtype=dtype).quantizer
    assert same(weights(loaded), weights(host.quantizer))
    quantized, codes, _ = host.quantizer(x)
    assert torch.equal(loaded.encode(x), codes)
    assert torch.equal(loaded.decode(codes), quantized.to(dtype))


@adaptive
def test_a_quantizer_that_the_checkpoint_lacks_starts_properly(kind, pretrained, tmp_path):
    host, x = pretrained(None), signal(40, 21)
    host.save_pretrained(tmp_path)
    added = host.from_pretrained(tmp_path, kind=kind).quantizer
    torch.manual_seed(1)
    assert added(x).loss.isfinite() and not added.is_trained
    fresh = EVERY_KIND[kind](DIM, SIZE)
    torch.manual_seed(1)
    fresh.reset_parameters()
    assert torch.equal(added.train()(x).quantized, fresh(x).quantized)


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@each_kind
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_any_default_dtype_leaves_float32_or_more_inside(kind, dtype):
    model, x = fitted(kind), signal(30, 21)
    quantized, codes, _ = model(x)
    with default_dtype(dtype):
        loaded = EVERY_KIND[kind](DIM, SIZE)
        loaded.load_state_dict(model.state_dict())
        assert_close(loaded.decode(codes), quantized.to(dtype), atol=1e-5, rtol=0)
        trained = quick_fit(EVERY_KIND[kind](DIM, SIZE), x, 30).train()
        for _ in range(5):
            output, _, loss = trained(x.to(dtype).requires_grad_())
            loss.backward()
    assert output.dtype == dtype and snr_db(x, output.float()) > 3
    assert all(tensor.itemsize >= 4 for tensor in trained.state_dict().values())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_the_speech_codec_ignores_the_default_dtype(dtype):
    x, codec = voice(0.4)[None], load("speech-low")
    codes = codec.encode(x)
    expected = codec.decode(codes)
    with default_dtype(dtype):
        codec = load("speech-low")
        assert_close(codec.decode(codes), expected)
        assert snr_db(expected.T, codec.decode(codec.encode(x)).T) > 8
    assert_close(codec.half().decode(codes), expected)
    halves = {k: v.half() if v.is_floating_point() else v for k, v in weights(codec).items()}
    codec.load_state_dict(halves, assign=True)
    assert snr_db(expected.T, codec.decode(codes).T) > 20


@each_kind
def test_assigning_half_weights_leaves_float32_inside(model, fresh, x):
    state = {k: v.bfloat16() if v.is_floating_point() else v for k, v in weights(model).items()}
    nn.Sequential(fresh).load_state_dict({f"0.{k}": v for k, v in state.items()}, assign=True)
    assert all(tensor.itemsize >= 4 for tensor in fresh.state_dict().values())
    assert snr_db(x, fresh.eval()(x).quantized) > snr_db(x, model(x).quantized) - 0.5


@pytest.mark.parametrize("average", [None, get_ema_multi_avg_fn(0.9), get_ema_multi_avg_fn(0.999)])
def test_averaging_the_buffers_leaves_a_tree_as_it_was(average):
    x = signal(1, 3000)
    host = Host(GeneticTreeVQ(DIM, max_leaves=300).fit(x))
    averaged = AveragedModel(host, multi_avg_fn=average, use_buffers=True)
    for _ in range(30):
        averaged.update_parameters(host)
    assert same(weights(averaged.module.quantizer), weights(host.quantizer))
    assert torch.equal(averaged.module.quantizer.encode(x), host.quantizer.encode(x))


def test_data_parallel_is_refused_where_it_would_lose_updates():
    model, x = fitted("codebook").train(), signal(3, 21)

    def replica():
        copied = model._replicate_for_data_parallel()
        copied.codewords = model.codewords
        return copied

    with pytest.raises(InputError, match="use DistributedDataParallel"):
        replica()(x)
    model.freeze()
    assert torch.equal(replica()(x).quantized, model(x).quantized)


@each_kind
def test_an_initializer_can_be_applied_to_every_module(kind, fresh, model, x):
    def initialize(module):
        if hasattr(module, "weight"):
            nn.init.normal_(module.weight, std=0.02)

    host = Host(model if kind in TREE_KINDS else fresh).to(x.device).apply(initialize)
    assert host(x).isfinite()


@adaptive
def test_backward_works_inside_autocast(fresh, x):
    host, outside = Host(fresh).to(x.device), Host(copy.deepcopy(fresh)).to(x.device)
    outside.load_state_dict(host.state_dict())
    with torch.autocast(x.device.type, torch.bfloat16):
        host(x).backward()
        loss = outside(x)
    loss.backward()
    assert_close(gradients(host), gradients(outside), atol=2e-2, rtol=2e-2)


def test_fit_refuses_a_model_that_is_frozen_in_part():
    model = PredictiveNNVQ(DIM, SIZE)
    model.head.requires_grad_(False)
    with pytest.raises(InputError, match=r"its head\.direct\.weight is frozen"):
        model.fit(signal(2, 9))

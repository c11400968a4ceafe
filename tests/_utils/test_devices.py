"""Devices, and the settings of torch that a host may have changed."""

import contextlib
import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nnvq_torch import (
    CodebookVQ,
    PredictiveNNVQ,
    SpeechCodec,
    compress,
    decompress,
    load,
    nearest,
    snr_db,
    torch_kernels,
)
from nnvq_torch._utils.devices import choose_device
from nnvq_torch.data.sequences import Sequences
from nnvq_torch.speech.paper import PaperCelp
from nnvq_torch.training.settings import FitSettings
from tests.support import DIM, KINDS, SIZE, TREE_KINDS, fitted, quick_fit, signal, voice, weights


@pytest.mark.parametrize("kind", ["nnvq", "nnvq-beam", "predictive", "predictive-beam"])
@pytest.mark.parametrize("masked", [False, True])
def test_the_recurrent_search_and_decoder_never_read_a_value(kind, masked):
    model = fitted(kind).to("meta")  # such tensors hold no values to read
    z, state = (
        torch.empty(3, 9, DIM, device="meta"),
        torch.empty(3, model.state_size, device="meta"),
    )
    mask = z[..., 0] > 0 if masked else None
    codes, decoded = model._quantize(z, mask, state, model.search_settings())
    assert codes.shape == (3, 9, model.stages) and decoded.output.shape == z.shape


def test_nor_do_the_loops_of_celp():
    x, paper, codec = (
        torch.empty(2, 320, device="meta"),
        PaperCelp(4).to("meta"),
        SpeechCodec().to("meta"),
    )
    assert paper.celp.search(*paper._prepare(x)[1:], 1).excitation.shape == (8, 2, 40)
    envelopes = x.new_empty((2, 4, 16))
    _, side = codec._side(envelopes, codec._allot(envelopes, 500))
    found = codec.celp.search(x.view(2, 4, 80), side.stages, side, 2)
    lags, taps, *choice = (
        t.transpose(0, 1) for t in (found.pitch.lag, found.pitch.taps, *found.choice)
    )
    excitation = codec.celp.excite(lags, taps, found.choice._make(choice), side)
    assert codec.postfilter(x, excitation.flatten(1), envelopes, side.cues).shape == x.shape


@contextlib.contextmanager
def setting(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


class RoundedProducts(TorchDispatchMode):
    """What TF32 does on a GPU, for a CPU that would ignore the setting."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("mm", "bmm", "addmm", "addmm_", "convolution"):
            first = 1 if "add" in func.__name__ else 0
            factors = [
                v.bfloat16().float() if v.dtype == torch.float32 else v
                for v in args[first : first + 2]
            ]
            args = *args[:first], *factors, *args[first + 2 :]
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def tf32(device):
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    imitation = contextlib.nullcontext() if device.type == "cuda" else RoundedProducts()
    with setting(backend.matmul, "fp32_precision", "tf32"), imitation:
        yield
        assert backend.matmul.fp32_precision == "tf32"


@pytest.mark.parametrize("forms", [contextlib.nullcontext, torch_kernels])
def test_tf32_reaches_neither_nearest_nor_a_decoder(device, forms):
    x, codebook = torch.randn(20_000, 8, device=device), torch.randn(512, 8, device=device)
    frames = signal(9, 40).to(device)
    models = [fitted(kind).to(device) for kind in ("nnvq", "predictive-stages")]
    codec, speech = load("speech-low").to(device), voice(0.4)[None].to(device)

    def results():
        with forms():
            return (
                nearest(x, codebook),
                [model(frames)[:2] for model in models],
                codec.decode(codes),
            )

    codes = codec.encode(speech)
    expected, product = results(), x @ codebook.T
    with tf32(device):
        assert not torch.allclose(x @ codebook.T, product, atol=1e-4)
        torch.testing.assert_close(results(), expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_the_speech_codec_takes_any_precision_of_convolutions(device, precision):
    codec, x = load("speech-low"), voice(0.4)[None]
    codes = codec.encode(x)
    expected = codec.decode(codes)
    with setting(torch.backends.cudnn.conv, "fp32_precision", precision):
        found = codec.to(device).decode(codes._make(part.to(device) for part in codes))
    assert snr_db(expected.T, found.T) > 80


def use(kind, device):
    """Train in a host and by `fit`, and compress."""
    x, model = signal(6, 20).to(device), KINDS[kind](DIM, SIZE).to(device)
    quick_fit(model, x, 3, temperature=0.1)
    layer = model if kind in TREE_KINDS else KINDS[kind](DIM, SIZE).to(device)
    for _ in range(5):
        layer.train()(x.requires_grad_()).loss.backward()
    return decompress(model, compress(model, x[0].detach(), allow_poor=True)).cpu(), weights(layer)


@pytest.mark.parametrize("kind", ["codebook-stages", "nnvq", "predictive-beam", "genetic-tree"])
def test_deterministic_algorithms_and_a_default_device_change_nothing(kind, device):
    def seeded_use():
        torch.manual_seed(0)
        return use(kind, device)

    expected = seeded_use()
    torch.use_deterministic_algorithms(True)
    try:
        torch.testing.assert_close(seeded_use(), expected)
    finally:
        torch.use_deterministic_algorithms(False)
    with torch.device(device):
        torch.testing.assert_close(seeded_use(), expected)


@pytest.mark.parametrize("kind", ["codebook-stages", "nnvq", "predictive-beam", "genetic-tree"])
def test_no_tensor_is_made_on_the_default_device(kind):
    x, layer = signal(6, 20), fitted(kind) if kind in TREE_KINDS else KINDS[kind](DIM, SIZE)

    def results(default):
        model, fresh = KINDS[kind](DIM, SIZE), copy.deepcopy(layer).train()
        with torch.device(default):
            quick_fit(model, x, 3, temperature=0.1)
            return [fresh(x)[0] for _ in range(5)], decompress(
                model, compress(model, x[0], allow_poor=kind == "nnvq")
            )

    torch.testing.assert_close(results("meta"), results("cpu"))


def test_auto_takes_a_gpu_only_for_work_that_repays_starting_it(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    predictive, data = PredictiveNNVQ(40, 256), Sequences.of(torch.zeros(200_000, 40), 40)
    savings = {
        "cuda": [
            predictive.gpu_saving_to_fit(data, FitSettings()),
            predictive.gpu_saving_to_encode(10**8),
        ],
        "cpu": [
            predictive.gpu_saving_to_fit(data, FitSettings(steps=100)),
            predictive.gpu_saving_to_encode(10**5),
            CodebookVQ(40, 256).gpu_saving_to_fit(data, FitSettings()),
            SpeechCodec().gpu_saving_to_encode(10**9),
        ],
    }
    for kind, seconds in savings.items():
        assert {choose_device("auto", saving).type for saving in seconds} == {kind}
    assert choose_device("cuda", 0).type == "cuda"

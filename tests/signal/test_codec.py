import copy
import functools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from nnvq_torch import InputError, SignalCodec, compress, decompress, load, save, snr_db
from nnvq_torch.cli import main
from nnvq_torch.kernels.subbands import Layout, encode_bands
from nnvq_torch.kernels.trellis import STEP
from nnvq_torch.signal.transforms import analyze, band_edges
from tests.signal.signals import mixed, noise, walk

TRAIN = [mixed(400, 12, seed) for seed in range(10, 18)]


@functools.cache
def fitted():
    return SignalCodec(12).fit(TRAIN, steps=40)


def test_as_constructed_it_needs_no_model_and_draws_no_random_numbers():
    state, x = torch.get_rng_state(), walk(500, 3)
    assert compress(SignalCodec(3), x) == compress(None, x) == compress(load("signal-default"), x)
    assert torch.equal(torch.get_rng_state(), state)


def test_fitting_shrinks_files_which_then_need_the_model():
    x, model = mixed(400, 12), fitted()
    data = compress(model, x, snr=30)
    assert len(data) < 0.95 * len(compress(None, x, snr=30))
    with pytest.raises(InputError, match="needs the model"):
        decompress(None, data)
    save(model, "model.safetensors")
    assert snr_db(x, decompress(load("model.safetensors", SignalCodec), data)) >= 30
    again = copy.deepcopy(model)
    again.reset_parameters()
    assert model.is_fitted and not again.is_fitted


def test_training_lowers_the_bits_of_held_out_values():
    history = []
    SignalCodec(1).fit(noise(6000)[:, 0] ** 3, 0, lambda _, m: history.append(m), steps=60)
    assert history[-1]["validation_bits_saved"] > 0


class Interrupted(Exception):
    pass


def test_a_resumed_fit_gives_the_same_model(two_threads):
    class Checkpoints:
        snapshot = None

        def read(self):
            return self.snapshot

        def write(self, snapshot):
            is_first, self.snapshot = self.snapshot is None, copy.deepcopy(snapshot)
            if is_first:
                raise Interrupted

    checkpoints = Checkpoints()
    with pytest.raises(Interrupted):
        SignalCodec(12).fit(TRAIN, steps=40, checkpoints=checkpoints)
    resumed = SignalCodec(12).fit(TRAIN, steps=40, checkpoints=checkpoints)
    torch.testing.assert_close(resumed.state_dict(), fitted().state_dict(), rtol=0, atol=0)


def test_the_integer_network_follows_the_one_that_is_trained():
    model, edges = fitted(), band_edges(400, 0)
    engine, layout = model.engine(), Layout(1, edges, np.full(12, len(edges) - 1))
    bands = analyze(mixed(400, 12).T.copy(), 0)
    features, entries = encode_bands(bands, layout, engine.network, engine.tables, True)[2]
    output = model.predictor(
        torch.tensor(features).float(), torch.tensor(entries["channel"].copy())
    )
    expected = output[:, 0].detach().numpy() * entries["norm"]
    assert np.abs(entries["mean"]).max() > STEP
    assert (np.abs(entries["mean"] - expected) < 1 + 0.03 * entries["norm"]).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_hosts_dtype_and_device_do_not_change_its_files(dtype, device):
    x, model = mixed(400, 12), copy.deepcopy(fitted()).to(device, dtype)
    with torch.autocast(device.type):
        data = compress(model, torch.tensor(x, device=device))
    assert data == compress(fitted(), x)
    assert decompress(model, data).device.type == device.type


def test_built_on_the_meta_device_it_starts_properly():
    with torch.device("meta"):
        model = SignalCodec(2)
    assert not model.to_empty(device="cpu").is_fitted


@pytest.mark.parametrize("name", ["tables.frequencies", "tables.centroids", "rotation"])
def test_impossible_weights_are_refused(name):
    model = SignalCodec(2)
    model.get_buffer(name).fill_(1 << 20)
    with pytest.raises(InputError, match="the model's"):
        compress(model, walk(100))


@pytest.mark.parametrize(
    ("data", "message"),
    [(walk(20), "needs 64 rows"), (np.ones((500, 2)), "nothing to fit"), (walk(99, 3), "T, 2")],
)
def test_unfit_data_is_named(data, message):
    with pytest.raises(InputError, match=message):
        SignalCodec(2).fit(data, steps=2)


def test_a_run_trains_evaluates_and_compresses(capsys):
    np.savetxt("x.csv", mixed(1500, 3) * [1, 100, 0.01], "%.5f", ",", header="a,b,c", comments="")
    assert main(["train", "vectors", "model.type=signal", "data.train=x.csv", "train.steps=3"]) == 0
    run = Path("runs/vectors")
    metrics = json.loads((run / "metrics.json").read_text())
    assert metrics["worst_column_snr_db"] >= 40
    assert metrics["no model at 20 dB"]["bits_per_vector"] < metrics["bits_per_vector"]
    tags = EventAccumulator(str(run)).Reload().Tags()
    assert {"bits_a_value/train", "bits_a_row/30_db"} <= set(tags["scalars"])
    assert "rate-distortion" in tags["images"]
    assert main(["evaluate", "signal-default", "--data=x.csv", "--plots=plots"]) == 0
    assert "no model at 30 dB" in capsys.readouterr().out
    assert Path("plots/rate-distortion.png").stat().st_size
    assert main(["compress", "x.csv", "x.nnvq", "--model", str(run), "--snr=25"]) == 0
    assert main(["decompress", "x.nnvq", "y.csv"]) == 2
    assert main(["decompress", "x.nnvq", "y.csv", "--model", str(run)]) == 0

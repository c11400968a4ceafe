import json
from pathlib import Path

import pytest
import soundfile
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from nnvq_torch import InputError, SpeechCodec
from nnvq_torch.cli import main
from nnvq_torch.speech.paper import PaperCelp
from nnvq_torch.speech.quality import quality
from tests.support import same, voice, weights


@pytest.fixture(autouse=True)
def small_training(monkeypatch):
    for name, value in [
        ("base._SEGMENT", 64 * 80),
        ("paper.SEGMENT_FRAMES", 16),
        ("training._LOOP_WINDOW", 2),
        ("training._POST_ROWS", 2),
    ]:
        monkeypatch.setattr(f"nnvq_torch.speech.{name}", value)


def test_trained_excitations_beat_the_gaussian_one(device):
    x, scores = voice(3, seed=1), []
    for excitation in ("gaussian", "trained", "nnvq"):
        model = PaperCelp(4, excitation=excitation).to(device).fit(voice(60), steps=100, augment=0)
        scores.append(quality(zip([x], model([x]), strict=True)).segmental_snr_db)
    assert 5 < scores[0] < min(scores[1], scores[2] - 0.5)


class Memory:
    def __init__(self, stop_at=None):
        self.snapshot, self.stop_at = None, stop_at

    def read(self):
        return self.snapshot

    def write(self, snapshot):
        self.snapshot = snapshot._replace(
            tensors={k: v.clone() for k, v in snapshot.tensors.items()}
        )
        if self.stop_at and snapshot.notes["step"] >= self.stop_at:
            self.stop_at = None
            raise KeyboardInterrupt


def test_a_codec_resumes_to_the_same_weights():
    def fit(checkpoints):
        codec = SpeechCodec(3200, envelope_stages=1, stage_choices=[0, 1], hidden=8)
        return weights(codec.fit(voice(4), steps=70, augment=1, checkpoints=checkpoints))

    memory = Memory()
    for memory.stop_at in (5, 20, 40):  # one in each part
        with pytest.raises(KeyboardInterrupt):
            fit(memory)
    assert same(fit(memory), fit(None))


@pytest.mark.parametrize(
    "config", ["speech-low model.hidden=8", "paper_celp model.codebook_size=4"]
)
def test_a_run_can_be_seen_heard_and_evaluated(config, capsys):
    soundfile.write("train.wav", voice(4), 8000)
    soundfile.write("test.wav", voice(0.5, seed=1), 8000)
    options = "data.train=train.wav data.test=test.wav train.steps=3 train.augment=0 out=run"
    assert main(["train", *config.split(), *options.split()]) == 0
    tags = EventAccumulator("run").Reload().Tags()
    assert tags["audio"] == ["speech/input", "speech/decoded"] and tags["images"] == [
        "spectrograms"
    ]
    capsys.readouterr()
    assert main(["evaluate", "run", "--json"]) == 0
    metrics = json.loads(capsys.readouterr().out)
    assert metrics == json.loads(Path("run/metrics.json").read_text()) and metrics["snr_db"] > 0
    writes_files = "kbit_per_second" in metrics
    assert main(["compress", "test.wav", "x.nnvq", "--model", "run"]) == (0 if writes_files else 2)


def test_too_little_speech_is_refused():
    with pytest.raises(InputError, match="training needs"):
        SpeechCodec().fit([voice(0.5)])

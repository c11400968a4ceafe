import numpy as np
import pytest

from nnvq_torch import InputError
from nnvq_torch.data.audio_writer import write_audio
from nnvq_torch.data.source import Block, Description, Kind

resource = pytest.importorskip("resource")
NOISE = np.random.default_rng(0).uniform(-0.5, 0.5, (1, 5000, 1)).astype(np.float32)


def write(path, rate=16000):
    description = Description(Kind.AUDIO, (5000, 1), 2, rate, rate)
    write_audio(path, path.suffix, description, 5000, iter([Block(NOISE)]))


@pytest.mark.parametrize("suffix", [".wav", ".flac", ".ogg", ".mp3"])
def test_a_disk_that_fills_at_the_very_end_is_an_error(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    write(path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size - 10, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            write(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_ogg_refuses_a_rate_that_its_encoder_cannot_take(tmp_path):
    write(tmp_path / "a.ogg", 200_000)
    with pytest.raises(InputError, match="Ogg holds up to"):
        write(tmp_path / "a.ogg", 200_001)

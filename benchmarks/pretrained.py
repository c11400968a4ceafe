"""The latents of two pretrained speech models, for the recordings of the speech data set."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from nnvq_torch import read_sequences

_WHISPER_WINDOW, _WHISPER_HOP = 480_000, 320  # samples


def mimi(recordings: Path) -> list[Tensor]:
    """The input of Mimi's acoustic codebooks: 256 dimensions, 12.5 frames a second."""
    from transformers import MimiModel

    model, latents = MimiModel.from_pretrained("kyutai/mimi"), []
    project = model.quantizer.acoustic_residual_vector_quantizer.input_proj
    for audio in read_sequences(recordings, sample_rate=24_000):
        latents.append(project(model.encoder(audio.T[None]).latents)[0].T.contiguous())
    return latents


def whisper(recordings: Path) -> list[Tensor]:
    """The output of whisper-tiny's encoder: 384 dimensions, 50 frames a second."""
    from transformers import WhisperFeatureExtractor, WhisperModel

    encoder = WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    extract, latents = WhisperFeatureExtractor.from_pretrained("openai/whisper-tiny"), []
    for recording in read_sequences(recordings, sample_rate=16_000):
        for audio in recording[:, 0].split(_WHISPER_WINDOW):
            mel = extract(audio.numpy(), sampling_rate=16_000, return_tensors="pt").input_features
            latents.append(encoder(mel).last_hidden_state[0, : len(audio) // _WHISPER_HOP].clone())
    return latents


def load(folder: Path, name: str, split: str, cache: Path) -> list[Tensor]:
    """The sequences of "mimi" or "whisper", which are worked out once and kept in `cache`."""
    path = cache / f"{name}-{split}.safetensors"
    if not path.exists():
        with torch.no_grad():
            latents = {"mimi": mimi, "whisper": whisper}[name](folder / "speech" / split)
        cache.mkdir(parents=True, exist_ok=True)
        save_file({f"{index:06}": x for index, x in enumerate(latents)}, path)
    return [x for _, x in sorted(load_file(path).items())]

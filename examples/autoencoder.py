"""A small convolutional autoencoder with a PredictiveNNVQ bottleneck, trained from random weights.

python examples/autoencoder.py [AUDIO_FOLDER] [--steps N]
"""

import argparse
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from nnvq_torch import PredictiveNNVQ, gauss_markov, read_sequences, snr_db

LATENT_DIM = 32


class Autoencoder(nn.Module):
    """Halves the frame rate of `[batch, T, channels]` and quantizes the latents."""

    def __init__(self, channels: int, quantizer: nn.Module, width: int = 96) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv1d(channels, width, 3, padding=1),
            nn.GELU(),
            nn.Conv1d(width, width, 4, stride=2, padding=1),
            nn.GELU(),
            nn.Conv1d(width, LATENT_DIM, 1),
        )
        self.quantizer = quantizer
        self.decoder = nn.Sequential(
            nn.Conv1d(LATENT_DIM, width, 3, padding=1),
            nn.GELU(),
            nn.ConvTranspose1d(width, width, 4, stride=2, padding=1),
            nn.GELU(),
            nn.Conv1d(width, channels, 3, padding=1),
        )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The reconstruction, the codes and the quantizer's loss."""
        quantized, codes, loss = self.quantizer(self.encoder(x.mT).mT)
        return self.decoder(quantized.mT).mT, codes, loss.sum()


def train(
    model: Autoencoder, frames: Tensor, steps: int, constant_rate: float | None = None
) -> Iterator[float]:
    """Train on random crops of `[T, channels]`, yielding each step's reconstruction error."""
    optimizer, schedule = torch.optim.Adam(model.parameters(), constant_rate or 1e-3), None
    if constant_rate is None:
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, steps, pct_start=0.1)
    crops, generator = frames.unfold(0, 64, 1).mT, torch.Generator().manual_seed(0)
    model.train()
    for _ in range(steps):
        x = crops[torch.randint(len(crops), (32,), generator=generator)]
        x_hat, _, quantizer_loss = model(x)
        error = nn.functional.mse_loss(x_hat, x)
        optimizer.zero_grad()
        (error + quantizer_loss).backward()
        optimizer.step()
        if schedule is not None:
            schedule.step()
        yield error.item()
    model.eval()


@torch.no_grad()
def test(model: Autoencoder, frames: Tensor) -> tuple[float, Tensor]:
    """SNR in dB, and the codes, on `[T, channels]` cut into streams of 512 frames."""
    x = frames.unfold(0, 512, 512).mT
    x_hat, codes, _ = model(x)
    return snr_db(x, x_hat), codes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("audio", nargs="?", help="recordings (default: a synthetic signal)")
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    if options.audio:
        frames = torch.cat(read_sequences(options.audio, features="log_mel", sample_rate=16000))
    else:
        frames = torch.cat([gauss_markov(50_000, 1, a=0.98, seed=seed) for seed in range(8)], 1)
    frames = (frames - frames.mean(0)) / frames.std()
    train_frames, test_frames = frames.tensor_split([len(frames) * 9 // 10])

    quantizer = PredictiveNNVQ(LATENT_DIM, 256, stages=2)
    model = Autoencoder(frames.shape[1], quantizer)
    for step, error in enumerate(train(model, train_frames, options.steps)):
        if step % 100 == 0:
            used, perplexity = quantizer.usage()
            print(
                f"{step}: error {error:.4f}, {used.min():.0%} used, perplexity {perplexity[0]:.0f}"
            )
    print(f"test SNR {test(model, test_frames)[0]:.2f} dB at 16 bits for every two frames")


if __name__ == "__main__":
    main()

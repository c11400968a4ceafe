"""Does a language model on PredictiveNNVQ's codes gain from seeing the decoder's state?

A small causal transformer predicts the next code: from the codes alone, and with `decoder_states`.

python examples/token_model.py [AUDIO_FOLDER] [--steps N]
"""

import argparse
import math

import torch
from torch import Tensor, nn

from nnvq_torch import PredictiveNNVQ, gauss_markov, read_sequences

CODEWORDS, CONTEXT, WIDTH = 256, 64, 96


class TokenModel(nn.Module):
    """From codes `[batch, T]` and features `[batch, T, n]` to the next codes' logits."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.codes, self.positions = nn.Embedding(CODEWORDS, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.features = nn.Linear(features, WIDTH)
        layer = nn.TransformerEncoderLayer(
            WIDTH, 4, 2 * WIDTH, 0, batch_first=True, norm_first=True
        )
        self.layers = nn.TransformerEncoder(layer, 2, nn.LayerNorm(WIDTH), False)
        self.logits = nn.Linear(WIDTH, CODEWORDS)

    def forward(self, codes: Tensor, features: Tensor) -> Tensor:
        x = self.codes(codes) + self.positions.weight + self.features(features)
        causal = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        return self.logits(self.layers(x, causal, is_causal=True))


def bits_a_code(model: TokenModel, codes: Tensor, features: Tensor, starts: Tensor) -> Tensor:
    """The cross-entropy on crops of one stream, `[T]`, that begin at `starts`."""
    times = starts[:, None] + torch.arange(CONTEXT)
    logits = model(codes[times], features[times])
    return nn.functional.cross_entropy(logits.mT, codes[times + 1]) / math.log(2)


def train_and_test(codes: Tensor, features: Tensor, train_frames: int, steps: int) -> float:
    torch.manual_seed(0)
    model = TokenModel(features.shape[1])
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, steps, pct_start=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        bits_a_code(model, codes, features, torch.randint(train_frames - CONTEXT, (16,))).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        starts = torch.arange(train_frames, len(codes) - CONTEXT, CONTEXT)
        return float(bits_a_code(model, codes, features, starts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("audio", nargs="?", help="recordings (default: a synthetic signal)")
    parser.add_argument("--steps", type=int, default=1500)
    options = parser.parse_args()
    if options.audio:
        frames = torch.cat(read_sequences(options.audio, features="log_mel", sample_rate=16000))
    else:
        frames = gauss_markov(20_000, 8, a=0.98)
    train_frames = len(frames) * 9 // 10
    frames = (frames - frames[:train_frames].mean(0)) / frames[:train_frames].std()
    quantizer = PredictiveNNVQ(frames.shape[1], CODEWORDS)
    quantizer.fit(frames[:train_frames], steps=options.steps)

    # The states come from the whole stream, so they may be cropped anywhere. Codes alone may not.
    codes = quantizer.encode(frames)
    states = torch.cat(quantizer.decoder_states(codes), -1)
    for name, features in (("codes alone", torch.zeros_like(states)), ("with states", states)):
        bits = train_and_test(codes[:, 0], features, train_frames, options.steps)
        print(f"{name}: {bits:.2f} bits a code on test data")


if __name__ == "__main__":
    main()

"""Send two live streams a frame at a time, while one of them hangs up and is replaced."""

import torch

from nnvq_torch import PredictiveNNVQ, gauss_markov, snr_db


def main() -> None:
    quantizer = PredictiveNNVQ(4, 16, stages=2).fit(gauss_markov(50_000), steps=200)
    streams = gauss_markov(2000, seed=1).view(2, 1000, 4)

    sender = receiver = None  # each end keeps its own state; only the codes travel
    received = []
    for time, frame in enumerate(streams.split(1, dim=1)):
        if time == 600:
            sender, receiver = (quantizer.reset_state(state, [1]) for state in (sender, receiver))
        codes, sender = quantizer.encode_chunk(frame, sender)
        decoded, receiver = quantizer.decode_chunk(codes, receiver)
        received.append(decoded)
    print(f"{snr_db(streams, torch.cat(received, 1)):.2f} dB at 8 bits a frame, with no delay")


if __name__ == "__main__":
    main()

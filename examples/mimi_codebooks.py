"""Take over the acoustic codebooks of the Mimi codec, and search them with a beam.

The codes keep their meaning, so Mimi's own decoder reads them. This needs `transformers`.

python examples/mimi_codebooks.py AUDIO_FILE_OR_FOLDER [--stages N]
"""

import argparse

import torch
from transformers import MimiModel

from nnvq_torch import CodebookVQ, read_sequences, snr_db


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("audio")
    parser.add_argument("--stages", type=int, default=7, help="of Mimi's 31 acoustic ones")
    parser.add_argument("--beam", type=int, default=16)
    options = parser.parse_args()
    mimi = MimiModel.from_pretrained("kyutai/mimi")
    theirs = mimi.quantizer.acoustic_residual_vector_quantizer
    codebooks = [layer.codebook.embed for layer in theirs.layers[: options.stages]]
    ours = CodebookVQ.from_codebooks(codebooks, beam=options.beam)

    recordings = read_sequences(options.audio, sample_rate=24_000)
    embeddings = torch.cat([mimi.encoder(audio.T[None]).latents for audio in recordings], -1)
    latents = theirs.input_proj(embeddings)[0].T  # [T, 256]
    their_codes = theirs.encode(embeddings, options.stages)[:, 0].T  # [T, stages]
    our_codes = ours.encode(latents)

    decoded_by_mimi = theirs.decode(our_codes.T[None])
    torch.testing.assert_close(theirs.output_proj(ours.decode(our_codes).T[None]), decoded_by_mimi)
    for name, codes in (("Mimi's search", their_codes), (f"beam {options.beam}", our_codes)):
        print(f"{name}: {snr_db(latents, ours.decode(codes)):.2f} dB on {len(latents)} frames")


if __name__ == "__main__":
    main()

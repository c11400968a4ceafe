"""A codebook, in the files that TensorBoard's projector reads."""

import io
from pathlib import Path

import numpy as np
from torch import Tensor

from nnvq_torch.files import write_whole

FILES = _CONFIG, _VECTORS, _LABELS = (
    "projector_config.pbtxt",
    "codewords.tsv",
    "codeword_labels.tsv",
)
_MAX_VALUES = 1 << 21  # the projector runs in a browser


def write_projector(codebooks: Tensor, counts: Tensor, folder: Path) -> None:
    """`[stages, size, dim]` codewords, labelled with stage, code and `[stages, size]` count."""
    _, size, dim = codebooks.shape
    words = codebooks.flatten(0, 1)[: max(2, _MAX_VALUES // dim)].float().cpu().numpy()
    rows = np.arange(len(words))
    labels = np.stack([rows // size + 1, rows % size, counts.flatten().cpu().numpy()[rows]], 1)
    for name, values, form, header in (
        (_VECTORS, words, "%.6g", ""),
        (_LABELS, labels, "%d", "stage\tcode\tcount"),
    ):
        text = io.BytesIO()
        np.savetxt(text, values, form, "\t", header=header, comments="")
        write_whole(folder / name, text.getvalue())
    # `add_embedding` would leave a folder for each call, which a run could not replace.
    fields = f'tensor_name: "codebook" tensor_path: "{_VECTORS}" metadata_path: "{_LABELS}"'
    write_whole(folder / _CONFIG, f"embeddings {{ {fields} }}\n".encode())

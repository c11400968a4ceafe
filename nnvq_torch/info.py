"""`nnvq info`: the facts of a model or a compressed file."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nnvq_torch.compression.container import MAGIC
from nnvq_torch.compression.report import describe_compressed


def describe(name: str) -> dict[str, Any]:
    """What the file holds. It is checked in full first."""
    if Path(name).is_file():
        with Path(name).open("rb") as file:
            start = file.read(len(MAGIC))
        if start == MAGIC or Path(name).suffix.lower() == ".nnvq":
            return describe_compressed(Path(name))

    from nnvq_torch.model_file import find_model, fingerprint, load
    from nnvq_torch.tensor_file import read_tensors

    path = find_model(name)
    model, version = load(path), read_tensors(path)[1]["format_version"]
    facts = {"file": "model", "format_version": version, "class": type(model).__name__}
    facts |= {"fingerprint": fingerprint(model).hex(), "bytes": path.stat().st_size}
    sizes = {"codebook_size": model.codebook_size} if hasattr(model, "codebook_size") else {}
    return facts | {"arguments": model.arguments() | sizes, "framing": asdict(model.framing)}


def as_lines(facts: dict[str, Any]) -> str:
    """`describe`'s result for a terminal. JSON quotes the names that a file brings with it."""
    lines = []
    for name, value in facts.items():
        if isinstance(value, dict):
            value = ", ".join(f"{key}={json.dumps(v)}" for key, v in value.items() if v is not None)
        label = name.replace("_", " ").replace("snr db", "SNR dB")
        lines.append(f"{label:<18} {value if isinstance(value, str) else json.dumps(value)}")
    return "\n".join(lines)

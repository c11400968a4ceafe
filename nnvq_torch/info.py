"""`nnvq info`: the facts of a model or a compressed file."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nnvq_torch.compression.container import MAGIC
from nnvq_torch.compression.report import describe_compressed
from nnvq_torch.errors import InputError
from nnvq_torch.speech import shipped


def model_path(name: str | Path) -> Path:
    """The file of a model that is given by its own path, its run's folder, or its name."""
    if str(name).lower() in shipped.NAMES.values():
        return shipped.path(str(name).lower())
    path = Path(name) / "model.safetensors" if Path(name).is_dir() else Path(name)
    if not path.is_file():
        raise InputError(
            f"{path}: no such file; the built-in models are {', '.join(shipped.NAMES.values())}"
        )
    return path


def describe(name: str) -> dict[str, Any]:
    """What the file holds. It is checked in full first."""
    path = model_path(name)
    with path.open("rb") as file:
        start = file.read(len(MAGIC))
    if start == MAGIC or path.suffix.lower() == ".nnvq":
        return describe_compressed(path)

    from nnvq_torch.model_file import fingerprint, load
    from nnvq_torch.tensor_file import FORMAT_VERSION

    model = load(path)
    facts = {"file": "model", "format_version": FORMAT_VERSION, "class": type(model).__name__}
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

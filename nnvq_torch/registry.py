"""The classes that model files and configs can name. Nothing here imports torch."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from nnvq_torch.errors import InputError

Class = TypeVar("Class", bound=type)


class Entry(NamedTuple):
    """A class, under its two names."""

    type_name: str  # in configs
    class_name: str  # in model files
    module: str | None  # of the package, imported on first use; None for a user's class


_entries = [
    Entry("predictive", "PredictiveNNVQ", "quantizers.predictive"),
    Entry("nnvq", "NNVQ", "quantizers.nnvq"),
    Entry("codebook", "CodebookVQ", "quantizers.codebook"),
    Entry("genetic_tree", "GeneticTreeVQ", "quantizers.genetic_tree"),
    Entry("binary_tree", "BinaryTreeVQ", "quantizers.binary_tree"),
    Entry("signal", "SignalCodec", "signal.codec"),
    Entry("speech", "SpeechCodec", "speech.codec"),
    Entry("celp", "PaperCelp", "speech.paper"),
]
_ALIASES = {"lbg": "codebook"}
_users_classes: dict[str, type] = {}


def register(name: str) -> Callable[[Class], Class]:
    """Let your own subclass of `Quantizer` be saved, loaded, and trained from a config.

    A model file never imports anything, so the class must be registered before `load`. The commands
    take `--import MODULE` for that.

    Args:
        name: Its `model.type` in configs. Model files hold the class's own name.

    Returns:
        A class decorator.

    Example:
        >>> from nnvq_torch import CodebookVQ, load, save
        >>> @register("my_codebook")
        ... class MyCodebook(CodebookVQ):
        ...     pass
        >>> save(MyCodebook(4, 16), "mine.safetensors")
        >>> type(load("mine.safetensors")).__name__
        'MyCodebook'
    """
    if not isinstance(name, str) or not name:
        raise InputError(f'register takes a name, as in @register("mine"), got {name!r}')

    def add(cls: Class) -> Class:
        entry = Entry(name.lower(), cls.__name__, None)
        for other in filter(None, map(find_entry, entry[:2])):
            if other != entry:  # the same class may be defined again, as in a notebook
                raise InputError(f"{other.class_name} is already registered as {other.type_name}")
        if entry not in _entries:
            _entries.append(entry)
        _users_classes[entry.class_name] = cls
        return cls

    return add


def find_entry(name: str) -> Entry | None:
    """The entry that has either name, in any letter case."""
    name = _ALIASES.get(name.lower(), name.lower())
    return next((e for e in _entries if name in (e.type_name, e.class_name.lower())), None)


def find_class(name: str) -> Any:
    """The class that has either name."""
    entry = find_entry(name)
    if entry is None:
        known = ", ".join(entry.type_name for entry in _entries)
        raise InputError(
            f"{name!r} is none of {known}; a class of your own needs @nnvq_torch.register, "
            "and --import in a command"
        )
    if entry.module is None:
        return _users_classes[entry.class_name]
    return getattr(importlib.import_module(f"nnvq_torch.{entry.module}"), entry.class_name)


def is_users(name: str) -> bool:
    """Whether a user registered a class under this name."""
    entry = find_entry(name)
    return entry is not None and entry.module is None

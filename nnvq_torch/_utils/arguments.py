"""Reading back the arguments that an object was built with."""

import inspect
from typing import Any


def argument_names(cls: type) -> list[str]:
    """The constructor's arguments. Its `**options` stand for its parent's keyword-only ones."""
    names: list[str] = []
    constructors = [
        vars(parent)["__init__"] for parent in cls.__mro__ if "__init__" in vars(parent)
    ]
    for depth, constructor in enumerate(constructors):
        _, *parameters = inspect.signature(constructor).parameters.values()
        for parameter in parameters:
            positional = parameter.kind is parameter.POSITIONAL_OR_KEYWORD
            if parameter.kind is parameter.KEYWORD_ONLY or (positional and depth == 0):
                names.append(parameter.name)
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            break
    return list(dict.fromkeys(names))


def constructor_arguments(instance: object, **known: Any) -> dict[str, Any]:
    """Each argument of the constructor that is not `known`, from the attribute of that name."""
    names = argument_names(type(instance))
    return {name: known[name] if name in known else getattr(instance, name) for name in names}

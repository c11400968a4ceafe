"""YAML that leaves values as they were typed. The config's own types then say what they mean."""

import re
from typing import Any, ClassVar

import yaml

from nnvq_torch.errors import InputError

_INTEGER, _FLOAT, _NULL = (f"tag:yaml.org,2002:{name}" for name in ("int", "float", "null"))


class _Loader(yaml.SafeLoader):
    """YAML 1.1 would read NO as false, 0100 as 64 and 1:30 as 90. Here they stay text."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [str(key.value) for key, _ in node.value]
        if len(set(keys)) < len(keys):
            raise yaml.YAMLError(f"the key {max(keys, key=keys.count)!r} is given twice")
        return super().construct_mapping(node, deep)

    def construct_sequence(self, node: yaml.SequenceNode, deep: bool = False) -> list[Any]:
        """In a list, `null` and `1e3` may be the names of columns."""
        items = super().construct_sequence(node, deep)
        pairs = zip(node.value, items, strict=True)
        return [typed.value if typed.tag in (_FLOAT, _NULL) else item for typed, item in pairs]

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):  # nested aliases can expand without bound
            raise yaml.YAMLError("aliases (*name) are not supported")
        return super().compose_node(parent, index)


_Loader.add_implicit_resolver(_INTEGER, re.compile(r"-?(0|[1-9][0-9]*)$"), None)
_Loader.add_implicit_resolver(_FLOAT, re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), None)  # 2e3 steps
_Loader.add_implicit_resolver(_NULL, re.compile(r"(~|null|Null|NULL|)$"), None)


def parse_yaml(text: str | bytes, origin: str) -> Any:
    """The document in `text`. Errors name `origin`."""
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
            raise InputError(
                f"{origin}, line {error.problem_mark.line + 1}, is not valid YAML: {error.problem}"
            ) from None
        raise InputError(f"{origin} is not valid YAML: {error}") from None

"""Typed configs, from YAML with `key=value` overrides. Nothing here imports torch."""

import difflib
import re
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
import yaml
from pydantic import BeforeValidator, Field

from nnvq_torch.data.framing import Framing
from nnvq_torch.errors import InputError
from nnvq_torch.training.settings import FitSettings

_PACKAGE = Path(__file__).parents[1]
_MAX_CONFIG_BYTES = 1 << 20
_MAX_SOURCE_SAMPLES = 1 << 28


def _to_path(value: Any) -> Path:
    if not isinstance(value, str | int | Path) or value == "":
        raise ValueError(f"must be a path, got {value!r}")
    return Path(str(value)).expanduser().absolute()


def _model_name(value: Any) -> Any:
    names = {"codebookvq": "codebook", "lbg": "codebook", "predictivennvq": "predictive"}
    names |= {"genetictreevq": "genetic_tree", "binarytreevq": "binary_tree"}
    names |= {"speechcodec": "speech", "papercelp": "celp"}
    return names.get(value.lower(), value.lower()) if isinstance(value, str) else value


Location = Annotated[Path, BeforeValidator(_to_path)]
Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, le=1)]


class _Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class GaussMarkov(_Section):
    """The source x' = a x + noise, in vectors of `dim` samples."""

    a: float = Field(0.9, ge=-0.9999, le=0.9999)
    dim: Count = 4
    train_vectors: Count = 2_000_000
    test_vectors: Count = 500_000

    @pydantic.model_validator(mode="after")
    def _check_size(self) -> "GaussMarkov":
        samples = self.dim * max(self.train_vectors, self.test_vectors)
        if samples > _MAX_SOURCE_SAMPLES:
            raise ValueError(f"may have {_MAX_SOURCE_SAMPLES} samples at most, got {samples}")
        return self


@dataclass(frozen=True)
class Data(Framing):
    """Where the vectors come from. The source is used only if `train` names no files."""

    train: Location | None = None
    test: Location | None = None
    gauss_markov: GaussMarkov | None = None
    test_share: Annotated[float, Field(gt=0, le=0.9)] = 0.1  # held out if there is no `test`
    segment: Count = 4096  # evaluation starts a fresh stream after this many vectors

    @property
    def framing(self) -> Framing:
        """The part of this section that a model keeps."""
        return Framing(**{field.name: getattr(self, field.name) for field in fields(Framing)})

    @property
    def source(self) -> GaussMarkov | None:
        """The synthetic source, if it is what the run trains on."""
        return self.gauss_markov if self.train is None else None


class Model(_Section):
    """The class and its constructor's arguments. None leaves the constructor's default."""

    type: Annotated[
        Literal["predictive", "nnvq", "codebook", "genetic_tree", "binary_tree", "speech", "celp"],
        BeforeValidator(_model_name),
    ] = "predictive"
    codebook_size: Count | None = None
    dim: Count | None = None
    stages: Count | None = None
    hidden: Count | None = None
    beam: Count | None = None
    lookahead: Annotated[int, Field(ge=0)] | None = None
    recurrent: bool | None = None
    learn_codebook: bool | None = None
    use_encoder: bool | None = None
    max_leaves: Count | None = None
    max_distortion: Annotated[float, Field(ge=0)] | None = None
    prune: bool | None = None
    fitness: Literal["distortion", "paper", "none"] | None = None
    weight: Annotated[float, Field(ge=0)] | None = None
    bit_rate: Count | None = None
    envelope_stages: Count | None = None
    stage_choices: list[int] | None = None
    tap_bits: Count | None = None
    gain_bits: Count | None = None
    weighting: Share | None = None
    excitation: Literal["gaussian", "trained", "nnvq"] | None = None
    stage_dropout: Share | None = None
    commitment: Annotated[float, Field(ge=0)] | None = None
    rate_penalty: Annotated[float, Field(ge=0)] | None = None


class Config(_Section):
    """One training run."""

    out: Location
    seed: int = Field(0, ge=0, lt=1 << 62)
    device: str = "auto"
    overwrite: bool = False
    data: Data = Data()
    model: Model = Model()
    train: FitSettings = FitSettings()

    def as_yaml(self) -> str:
        """A file that `load_config` reads back as this config, but with `overwrite` off."""
        settings = self.model_dump(mode="json", exclude_none=True, exclude={"overwrite"})
        return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)

    def flat(self) -> dict[str, Any]:
        """Every setting under its dotted key."""
        return _flatten(self.model_dump(mode="json"))


def shipped_configs() -> dict[str, Path]:
    """The configs that come with the package, by name."""
    installed, checkout = _PACKAGE / "configs", _PACKAGE.parent / "configs"
    folder = installed if installed.is_dir() else checkout
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_config(name: str | Path, overrides: list[str] | None = None) -> Config:
    """Read a YAML file or a shipped config, apply `key=value` overrides, and check the result."""
    path = _find(str(name))
    if path.stat().st_size > _MAX_CONFIG_BYTES:
        raise InputError(f"{path} is not a config: it is over {_MAX_CONFIG_BYTES} bytes")
    document = _parse_yaml(path.read_bytes(), str(path))
    if not isinstance(document, dict):
        found = "it is empty" if document is None else "it must hold `key: value` lines"
        raise InputError(f"{path} is not a config: {found}")
    settings: dict[str, Any] = {"out": f"runs/{path.stem}"}
    for key, value in [*_flatten(document).items(), *map(_parse_override, overrides or [])]:
        _assign(settings, key.strip().lower(), value)
    try:
        config = Config.model_validate(settings)
    except pydantic.ValidationError as error:
        raise InputError(_explain(error.errors()[0])) from None
    if config.data.train is None and config.data.gauss_markov is None:
        raise InputError("data.train is not set: add data.train=FILE_OR_FOLDER")
    return config


class _Loader(yaml.SafeLoader):
    """Safe YAML that reads 1e-3 as a number and refuses a repeated key."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [str(key.value) for key, _ in node.value]
        if len(set(keys)) < len(keys):
            raise yaml.YAMLError(f"the key {max(keys, key=keys.count)!r} is given twice")
        return super().construct_mapping(node, deep)

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):  # nested aliases can expand without bound
            raise yaml.YAMLError("aliases (*name) are not supported")
        return super().compose_node(parent, index)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def _find(name: str) -> Path:
    if Path(name).is_file():
        return Path(name)
    shipped = shipped_configs()
    short = name.lower().removeprefix("configs/").removesuffix(".yaml").replace("-", "_")
    if short not in shipped:
        raise InputError(f"{name}: no such config file; the built-in ones are {', '.join(shipped)}")
    return shipped[short]


def _parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
            raise InputError(
                f"{origin}, line {error.problem_mark.line + 1}, is not valid YAML: {error.problem}"
            ) from None
        raise InputError(f"{origin} is not valid YAML: {error}") from None


def _parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise InputError(f"an override must be key=value, got {override!r}")
    # Paths and marks are taken as typed: YAML would read `007` as 7 and `a #1` as `a`.
    literal = key.lower() in ("out", "data.train", "data.test", "data.decimal") and text != "null"
    return key, text if literal else _parse_yaml(text, f"the value of {key}")


def _flatten(settings: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        nested = isinstance(value, dict) and value
        flat |= _flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat


def _assign(settings: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key; None restores its default."""
    known = _known_keys()
    if key not in known:
        close = [name for name in known if name.endswith(f".{key.split('.')[-1]}")]
        close = close or difflib.get_close_matches(key, known, 1)
        raise InputError(f"unknown key {key}" + (f"; did you mean {close[0]}?" if close else ""))
    if isinstance(value, bool) and key.split(".")[-1] not in _FLAGS:
        raise InputError(f"{key} cannot be true or false, got {value}")
    *sections, last = key.split(".")
    for name in sections:
        settings = settings.setdefault(name, {})
        if not isinstance(settings, dict):
            raise InputError(f"{name} must be a section of keys, got {settings!r}")
    if value is None:
        settings.pop(last, None)
    else:
        settings[last] = value


_FLAGS = {"overwrite"} | {
    name for name, field in Model.model_fields.items() if field.annotation == bool | None
}


def _known_keys() -> list[str]:
    sections = {
        "": Config.model_fields,
        "data.": asdict(Data()),
        "data.gauss_markov.": GaussMarkov.model_fields,
        "model.": Model.model_fields,
        "train.": asdict(FitSettings()),
    }
    return [prefix + name for prefix, names in sections.items() for name in names]


def _explain(error: Any) -> str:
    key = ".".join(map(str, error["loc"][:3]))
    if error["type"] == "value_error":
        cause = error["ctx"]["error"]
        return f"{key}.{cause}" if isinstance(cause, InputError) else f"{key} {cause}"
    message = error["msg"].removeprefix("Input ")
    return f"{key}: {message}" + ("" if error["type"] == "missing" else f", got {error['input']!r}")

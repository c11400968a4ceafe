"""Typed configs, from YAML with `key=value` overrides. Nothing here imports torch."""

import difflib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import pydantic
import yaml
from pydantic import BeforeValidator, Field, SerializeAsAny

from nnvq_torch import registry, shipped
from nnvq_torch.data.framing import FILE_OPTIONS, ReadOptions
from nnvq_torch.errors import InputError
from nnvq_torch.experiment.yaml_values import parse_yaml
from nnvq_torch.training.settings import FitSettings

_PACKAGE = Path(__file__).parents[1]
_MAX_CONFIG_BYTES = 1 << 20
_MAX_SOURCE_SAMPLES = 1 << 28
_LITERAL_KEYS = (
    "out",
    "init",
    "data.train",
    "data.test",
    "data.decimal",
    "data.separator",
    "data.array",
)
_LIST_KEYS = ("data.columns", "data.header", "data.missing")  # one item needs no brackets


def _to_path(value: Any) -> Path:
    if not isinstance(value, str | int | Path) or value == "":
        raise ValueError(f"must be a path, got {value!r}")
    return Path(str(value)).expanduser().absolute()


def _to_model_name(value: Any) -> str:
    """A built-in model's name, or else an absolute path."""
    return str(value) if str(value).lower() in shipped.NAMES.values() else str(_to_path(value))


Location = Annotated[Path, BeforeValidator(_to_path)]
Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Weight = Annotated[float, Field(ge=0)]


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
class Data(ReadOptions):
    """Where the vectors come from. The source is used only if `train` names no files."""

    train: Location | None = None
    test: Location | None = None
    gauss_markov: GaussMarkov | None = None
    test_share: Annotated[float, Field(gt=0, le=0.9)] = 0.1  # held out if there is no `test`
    segment: Count = 4096  # evaluation starts a fresh stream after this many vectors

    @property
    def source(self) -> GaussMarkov | None:
        """The synthetic source, if it is what the run trains on."""
        return self.gauss_markov if self.train is None else None


class ModelSection(_Section):
    """A class and its constructor's arguments. None leaves the constructor's default."""

    type: str
    dim: Count | None = None  # comes from the data, and is only checked


class _Quantizer(ModelSection):
    beam: Count | None = None
    commitment: Weight | None = None
    rate_penalty: Weight | None = None


class _Residual(_Quantizer):
    codebook_size: Count | None = None
    stages: Count | None = None
    stage_dropout: Share | None = None
    groups: Count | None = None
    codebook_dim: Count | None = None


class _Codebook(_Residual):
    type: Literal["codebook"] = "codebook"


class _Neural(_Quantizer):
    codebook_size: Count | None = None
    hidden: Count | None = None
    lookahead: Annotated[int, Field(ge=0)] | None = None


class _Predictive(_Neural, _Residual):
    type: Literal["predictive"] = "predictive"


class _NNVQ(_Neural):
    type: Literal["nnvq"] = "nnvq"
    recurrent: bool | None = None
    learn_codebook: bool | None = None
    use_encoder: bool | None = None


class _Tree(_Quantizer):
    max_leaves: Count | None = None
    max_distortion: Weight | None = None


class _GeneticTree(_Tree):
    type: Literal["genetic_tree"] = "genetic_tree"
    fitness: Literal["distortion", "paper", "none"] | None = None
    weight: Weight | None = None
    charge_for_bits: bool | None = None


class _BinaryTree(_Tree):
    type: Literal["binary_tree"] = "binary_tree"
    prune: bool | None = None


class _Speech(ModelSection):
    type: Literal["speech"] = "speech"
    bit_rate: Count | None = None
    envelope_stages: Count | None = None
    stage_choices: list[int] | None = None
    tap_bits: Count | None = None
    gain_bits: Count | None = None
    weighting: Share | None = None
    hidden: Count | None = None
    beam: Count | None = None


class _Celp(ModelSection):
    type: Literal["celp"] = "celp"
    codebook_size: Count | None = None
    excitation: Literal["gaussian", "trained", "nnvq"] | None = None
    weighting: Share | None = None


class _Signal(ModelSection):
    type: Literal["signal"] = "signal"


class _Registered(ModelSection):
    """A user's class, whose constructor checks its own arguments."""

    model_config = pydantic.ConfigDict(extra="allow")


_BuiltIn = _Predictive | _NNVQ | _Codebook | _GeneticTree | _BinaryTree | _Speech | _Celp | _Signal
_built_in: Any = pydantic.TypeAdapter(Annotated[_BuiltIn, Field(discriminator="type")])


def _to_model_section(section: Any) -> ModelSection:
    """The type may be left out, or given as the class's name."""
    if isinstance(section, dict):
        entry = registry.find_entry(name := str(section.get("type", "predictive")))
        section = section | {"type": entry.type_name if entry else name}
        if registry.is_users(name):
            return _Registered(**section)
    return _built_in.validate_python(section)


class Config(_Section):
    """One training run."""

    out: Location
    seed: int = Field(0, ge=0, lt=1 << 62)
    device: str = "auto"
    overwrite: bool = False
    init: Annotated[str, BeforeValidator(_to_model_name)] | None = None
    data: Data = Data()
    model: Annotated[SerializeAsAny[ModelSection], BeforeValidator(_to_model_section)] = (
        _Predictive()
    )
    train: FitSettings = FitSettings()

    def as_yaml(self) -> str:
        """A file that `load_config` reads back as this config, but with `overwrite` off."""
        settings = _plain(self.model_dump(exclude_none=True, exclude={"overwrite"}))
        return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)

    def flat(self) -> dict[str, Any]:
        """Every setting under its dotted key."""
        return _flatten(_plain(self.model_dump()))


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
    document = parse_yaml(path.read_bytes(), str(path))
    if not isinstance(document, dict):
        found = "it is empty" if document is None else "it must hold `key: value` lines"
        raise InputError(f"{path} is not a config: {found}")
    settings: dict[str, Any] = {"out": f"runs/{path.stem}"}
    given = [*_flatten(document).items(), *map(_parse_override, overrides or [])]
    items = [(key.strip().lower(), value) for key, value in given]
    entry = registry.find_entry(str(dict(items).get("model.type") or "predictive"))
    for key, value in items:  # only the keys of the package's own classes are known here
        _assign(settings, key, value, any_model_key=entry is None or entry.module is None)
    config = _validated(settings)
    if config.data.train is None and config.data.gauss_markov is None:
        raise InputError("data.train is not set: add data.train=FILE_OR_FOLDER")
    return config


def file_options(overrides: list[str]) -> dict[str, Any]:
    """Arguments such as `data.first_line=3`, which say how to read the files of one command."""
    settings: dict[str, Any] = {}
    names = []
    for key, value in map(_parse_override, overrides):
        names.append(key.strip().lower().removeprefix("data."))
        if names[-1] not in FILE_OPTIONS:
            keys = ", ".join(f"data.{name}" for name in FILE_OPTIONS)
            raise InputError(f"the keys for reading a file are {keys}, not {key}")
        _assign(settings, f"data.{names[-1]}", value)
    data = _validated(settings | {"out": "."}).data
    return {name: getattr(data, name) for name in names}


def _validated(settings: dict[str, Any]) -> Config:
    try:
        return Config.model_validate(settings)
    except pydantic.ValidationError as error:
        raise InputError(_explain(error.errors()[0])) from None


def _plain(value: Any) -> Any:
    """With paths as text. Pydantic's own way fails on a name that is not UTF-8."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return str(value) if isinstance(value, Path) else value


def _find(name: str) -> Path:
    if Path(name).is_file():
        return Path(name)
    shipped = shipped_configs()
    short = name.lower().removeprefix("configs/").removesuffix(".yaml").replace("-", "_")
    if short not in shipped:
        raise InputError(f"{name}: no such config file; the built-in ones are {', '.join(shipped)}")
    return shipped[short]


def _parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise InputError(f"an override must be key=value, got {override!r}")
    # YAML would read `a #1` as `a`, and a bare `,` or `|` as syntax.
    if key.strip().lower() in _LITERAL_KEYS and text != "null":
        return key, text
    return key, parse_yaml(text, f"the value of {key}")


def _flatten(settings: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        nested = isinstance(value, dict) and value
        flat |= _flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat


def _assign(settings: dict[str, Any], key: str, value: Any, any_model_key: bool = False) -> None:
    """Set a dotted key; None restores its default."""
    known = _known_keys()
    if key not in known and not (any_model_key and key.startswith("model.")):
        close = [name for name in known if name.endswith(f".{key.split('.')[-1]}")]
        close = close or difflib.get_close_matches(key, known, 1)
        raise InputError(f"unknown key {key}" + (f"; did you mean {close[0]}?" if close else ""))
    if key in _LIST_KEYS and isinstance(value, str | int | float):
        value = [value]
    if key in ("data.header", "data.array") and value is not None:  # names, even if they are digits
        value = list(map(str, value)) if isinstance(value, list) else str(value)
    if key == "data.separator" and value in ("tab", "\\t", "space"):
        value = " " if value == "space" else "\t"
    *sections, last = key.split(".")
    for name in sections:
        settings = settings.setdefault(name, {})
        if not isinstance(settings, dict):
            raise InputError(f"{name} must be a section of keys, got {settings!r}")
    if value is None:
        settings.pop(last, None)
    else:
        settings[last] = value


def _known_keys() -> list[str]:
    sections = {
        "": Config.model_fields,
        "data.": asdict(Data()),
        "data.gauss_markov.": GaussMarkov.model_fields,
        "model.": {name: None for cls in get_args(_BuiltIn) for name in cls.model_fields},
        "train.": asdict(FitSettings()),
    }
    return [prefix + name for prefix, names in sections.items() for name in names]


def _explain(error: Any) -> str:
    place = list(error["loc"])
    kind = place.pop(1) if place[0] == "model" and len(place) > 1 else None  # the union's tag
    key = ".".join(map(str, place[:3]))
    if error["type"] == "extra_forbidden":
        return f"{key} does not apply to model.type={kind}: set {key}=null"
    if error["type"] == "union_tag_invalid":
        tags, tag = error["ctx"]["expected_tags"], error["ctx"]["tag"]
        return f"model.type: should be {tags}, or a class that --import registers, got {tag!r}"
    if error["type"] == "value_error":
        cause = error["ctx"]["error"]
        return f"{key}.{cause}" if isinstance(cause, InputError) else f"{key} {cause}"
    message = error["msg"].removeprefix("Input ")
    return f"{key}: {message}" + ("" if error["type"] == "missing" else f", got {error['input']!r}")

"""From a config to a device, data and a model."""

from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np

from nnvq_torch._utils.arguments import argument_names
from nnvq_torch.data.dataset import Dataset, Reader, transposing_hint
from nnvq_torch.data.framing import FILE_OPTIONS, Framing
from nnvq_torch.data.gauss_markov import gauss_markov
from nnvq_torch.data.scaling import training_vectors, with_scales
from nnvq_torch.data.sequences import Sequences
from nnvq_torch.errors import InputError, about
from nnvq_torch.experiment.config import Config, ModelSection
from nnvq_torch.model_file import Model, load
from nnvq_torch.quantizers.base import SETTINGS
from nnvq_torch.registry import find_class, find_entry

_MIN_TRANSPOSED_WIDTH = 64
_DEFAULT_CODEBOOK_SIZE = 256


class Corpus(NamedTuple):
    """A run's data. Training never sees `test`."""

    train: Sequences  # in the model's units, without gaps
    test: Dataset
    framing: Framing
    notes: list[str]


def load_init(config: Config) -> Model | None:
    """The model that the run goes on from, if any. The config may change only its settings."""
    if config.init is None:
        return None
    with about("init"):
        model = load(config.init)
    cls, arguments = find_class(config.model.type), model.arguments()
    if type(model) is not cls:
        found = find_entry(type(model).__name__)
        raise InputError(
            f"init is a {type(model).__name__}, but model.type is {config.model.type}: "
            f"set model.type={found and found.type_name}"
        )
    for name, value in config.model.model_dump(exclude_none=True, exclude={"type"}).items():
        if name in SETTINGS:
            setattr(model, name, value)
        elif value != (own := arguments.get(name, getattr(model, name, None))):
            raise InputError(f"model.{name} is {value}, but init has {own}: set model.{name}=null")
    return model


def load_corpus(config: Config, init: Model | None = None) -> Corpus:
    """Read or generate the training and test data. The same config gives the same split."""
    data, reader = config.data, Reader(_framing(config, init))
    wanted_dim = config.model.dim if init is None else init.dim
    if data.train is None:
        train = _generate(config, test=False)
    else:
        train = reader.read(data.train, wanted_dim, skip=data.test)
    dim = train.sequences.dim
    if wanted_dim not in (None, dim):
        name = "model.dim" if init is None else "init's dim"
        raise InputError(f"{name} is {wanted_dim}, but the data has dimension {dim}")
    if wanted_dim is None:
        _refuse_transposed(train)
    if data.train is not None and data.test is None:
        train, test = _split(config, train)
    else:
        test = load_test_data(config, reader, dim)
    framing, notes = reader.framing, reader.notes()
    if data.train and data.test and data.train.samefile(data.test):
        notes.append("data.test is data.train, so the figures will flatter the model")
    # A speech model sets its own level, and a trained model keeps its scales.
    if init is None and find_class(config.model.type).framing == Framing():
        framing = replace(framing, scale=framing.scale or ("column" if train.has_tables else None))
        framing = with_scales(framing, train.sequences, train.is_float64)
    return Corpus(training_vectors(train.sequences, framing, train.has_gaps), test, framing, notes)


def _framing(config: Config, init: Model | None) -> Framing:
    chosen, fixed = Framing.of(config.data), find_class(config.model.type).framing
    if config.model.type == "signal" and chosen.group != 1:
        raise InputError("the signal codec takes rows as they are: set data.group=1")
    if init is not None:
        return _framing_of_init(chosen, init.framing)
    if fixed == Framing():
        return chosen
    if chosen not in (Framing(), fixed):
        raise InputError(
            "a speech model reads audio in its own way: leave out data.group to data.bands"
        )
    return fixed


def _framing_of_init(chosen: Framing, own: Framing) -> Framing:
    """The config may say how to read its files, but not change what the model codes."""
    defaults = asdict(Framing())
    changed = {name: value for name, value in asdict(chosen).items() if value != defaults[name]}
    changed = {name: value for name, value in changed.items() if value != getattr(own, name)}
    for name in changed.keys() - FILE_OPTIONS:
        raise InputError(
            f"data.{name} is {changed[name]}, but init has {getattr(own, name)}: "
            f"set data.{name}=null"
        )
    return own.for_file(changed)


def _refuse_transposed(data: Dataset) -> None:
    """A model of such vectors would be larger than its data, and only learn them by heart."""
    shape, dim = data.array_shape or (), data.sequences.dim
    is_wide = dim >= _MIN_TRANSPOSED_WIDTH and data.sequences.total < dim
    if is_wide and (hint := transposing_hint(shape)):
        raise InputError(
            f"data.train has only {data.sequences.total} vectors, of dimension {dim}{hint}; "
            f"or set model.dim={dim} if that is meant"
        )


def load_test_data(config: Config, reader: Reader, dim: int | None) -> Dataset:
    """The test data of `load_corpus`, reading no more than it needs."""
    data = config.data
    if data.test is not None:
        return reader.read(data.test, dim, skip=data.train)
    if data.train is None:
        return _generate(config, test=True)
    return _split(config, reader.read(data.train, dim))[1]


def _generate(config: Config, test: bool) -> Dataset:
    source = config.data.source
    assert source is not None
    count = source.test_vectors if test else source.train_vectors
    vectors = gauss_markov(count, source.dim, a=source.a, seed=2 * config.seed + test)
    return Dataset(Sequences.of(vectors, source.dim))


def _split(config: Config, data: Dataset) -> tuple[Dataset, Dataset]:
    train, test = data.split(config.data.test_share, np.random.default_rng(config.seed))
    if test.sequences.total < 2:
        raise InputError(
            f"data.train has {data.sequences.total} vectors, too few to hold out a test set"
        )
    return train, test


def build_model(settings: ModelSection, dim: int) -> Model:
    """An untrained model for vectors of `dim`."""
    cls = find_class(settings.type)
    arguments: dict[str, Any] = settings.model_dump(exclude_none=True, exclude={"type", "dim"})
    accepted = argument_names(cls)
    for name in arguments.keys() - set(accepted):
        raise InputError(
            f"model.{name} does not apply to model.type={settings.type}: set model.{name}=null"
        )
    if "dim" in accepted or cls.domain == "signal":
        arguments["dim" if "dim" in accepted else "channels"] = dim
    elif dim != 1:
        raise InputError(f"a speech model trains on audio, but the data has dimension {dim}")
    if "codebook_size" in accepted:
        arguments.setdefault("codebook_size", _DEFAULT_CODEBOOK_SIZE)
    try:
        return cls(**arguments)
    except InputError as error:
        raise InputError(f"model.{error}") from None
    except TypeError as error:  # a user's class may need an argument that the config lacks
        raise InputError(f"model.type={settings.type}: {error}") from None

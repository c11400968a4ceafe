"""From a config to a device, data and a model."""

import inspect
from typing import Any, NamedTuple

import numpy as np

from nnvq_torch.data.dataset import Reader
from nnvq_torch.data.framing import Framing
from nnvq_torch.data.gauss_markov import gauss_markov
from nnvq_torch.data.sequences import Sequences
from nnvq_torch.errors import InputError
from nnvq_torch.experiment.config import Config, Model
from nnvq_torch.model_file import Saved
from nnvq_torch.quantizers.codebook import CodebookVQ
from nnvq_torch.quantizers.genetic_tree import BinaryTreeVQ, GeneticTreeVQ
from nnvq_torch.quantizers.nnvq import NNVQ
from nnvq_torch.quantizers.predictive import PredictiveNNVQ
from nnvq_torch.speech.base import SpeechModel
from nnvq_torch.speech.codec import SpeechCodec
from nnvq_torch.speech.paper import PaperCelp

_CLASSES: dict[str, type[Saved]] = {
    "predictive": PredictiveNNVQ,
    "nnvq": NNVQ,
    "codebook": CodebookVQ,
    "genetic_tree": GeneticTreeVQ,
    "binary_tree": BinaryTreeVQ,
    "speech": SpeechCodec,
    "celp": PaperCelp,
}
_DEFAULT_CODEBOOK_SIZE = 256


class Corpus(NamedTuple):
    """A run's data. Training never sees `test`."""

    train: Sequences
    test: Sequences
    framing: Framing
    notes: list[str]


def load_corpus(config: Config) -> Corpus:
    """Read or generate the training and test data. The same config gives the same split."""
    data, reader = config.data, Reader(_framing(config))
    if data.train is not None and data.test is None:
        train, test = _split(config, reader.read(data.train, config.model.dim))
        return Corpus(train, test, reader.framing, reader.notes())
    if data.train is None:
        train = _generate(config, test=False)
    else:
        train = reader.read(data.train, config.model.dim, skip=data.test)
    if config.model.dim not in (None, train.dim):
        raise InputError(f"model.dim is {config.model.dim}, but the data has dimension {train.dim}")
    test = load_test_data(config, reader, train.dim)
    notes = reader.notes()
    if data.train and data.test and data.train.samefile(data.test):
        notes.append("data.test is data.train, so the figures will flatter the model")
    return Corpus(train, test, reader.framing, notes)


def _framing(config: Config) -> Framing:
    framing = config.data.framing
    if not issubclass(_CLASSES[config.model.type], SpeechModel):
        return framing
    if framing not in (Framing(), SpeechModel.framing):
        raise InputError(
            "a speech model reads audio in its own way: leave out data.group to data.bands"
        )
    return SpeechModel.framing


def load_test_data(config: Config, reader: Reader, dim: int) -> Sequences:
    """The test data of `load_corpus`, reading no more than it needs."""
    data = config.data
    if data.test is not None:
        return reader.read(data.test, dim, skip=data.train)
    if data.train is None:
        return _generate(config, test=True)
    return _split(config, reader.read(data.train, dim))[1]


def _generate(config: Config, test: bool) -> Sequences:
    source = config.data.source
    assert source is not None
    count = source.test_vectors if test else source.train_vectors
    vectors = gauss_markov(count, source.dim, a=source.a, seed=2 * config.seed + test)
    return Sequences.of(vectors, source.dim)


def _split(config: Config, data: Sequences) -> tuple[Sequences, Sequences]:
    train, test = data.split(config.data.test_share, np.random.default_rng(config.seed))
    if test.total < 2:
        raise InputError(f"data.train has {data.total} vectors, too few to hold out a test set")
    return train, test


def build_model(settings: Model, dim: int) -> Saved:
    """An untrained model for vectors of `dim`."""
    cls = _CLASSES[settings.type]
    arguments: dict[str, Any] = settings.model_dump(exclude_none=True, exclude={"type"})
    accepted = inspect.signature(cls).parameters.keys()
    if "dim" in accepted:
        arguments["dim"] = dim
    elif dim != 1:
        raise InputError(f"a speech model trains on audio, but the data has dimension {dim}")
    if "codebook_size" in accepted:
        arguments.setdefault("codebook_size", _DEFAULT_CODEBOOK_SIZE)
    for name in arguments.keys() - accepted:
        raise InputError(
            f"model.{name} does not apply to model.type={settings.type}: set model.{name}=null"
        )
    try:
        return cls(**arguments)
    except InputError as error:
        raise InputError(f"model.{error}") from None

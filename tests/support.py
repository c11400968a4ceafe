import copy
import functools

import numpy as np
import torch
from scipy.signal import lfilter

from nnvq_torch import NNVQ, BinaryTreeVQ, CodebookVQ, GeneticTreeVQ, PredictiveNNVQ
from nnvq_torch.data.gauss_markov import gauss_markov

DIM, SIZE = 4, 8

# Every quantizer, in each form that takes its own path through the code.
ADAPTIVE_KINDS = {
    "codebook": CodebookVQ,
    "codebook-stages": functools.partial(CodebookVQ, stages=3),
    "nnvq": functools.partial(NNVQ, hidden=6),
    "nnvq-beam": functools.partial(NNVQ, hidden=6, beam=3, lookahead=4),
    "nnvq-encoder": functools.partial(NNVQ, hidden=6, use_encoder=True),
    "nnvq-feedforward": functools.partial(NNVQ, hidden=6, recurrent=False),
    "predictive": functools.partial(PredictiveNNVQ, hidden=8),
    "predictive-stages": functools.partial(PredictiveNNVQ, hidden=8, stages=3),
    "predictive-beam": functools.partial(PredictiveNNVQ, hidden=8, stages=2, beam=3, lookahead=4),
}
TREE_KINDS = {
    "genetic-tree": lambda dim, size: GeneticTreeVQ(dim, max_leaves=size),
    "binary-tree": lambda dim, size: BinaryTreeVQ(dim, max_leaves=size, prune=True, beam=2),
}
KINDS = ADAPTIVE_KINDS | TREE_KINDS
COMPOSITE_KINDS = {
    "codebook-projected": functools.partial(CodebookVQ, stages=2, codebook_dim=3),
    "predictive-groups": functools.partial(PredictiveNNVQ, hidden=8, stages=2, groups=2),
}
EVERY_KIND = KINDS | COMPOSITE_KINDS


def signal(rows, frames, dim=DIM, seed=0):
    return gauss_markov(rows * frames, dim, seed=seed).reshape(rows, frames, dim)


def quick_fit(model, data, steps=None, **options):
    steps = steps or (500 if getattr(model, "use_encoder", False) else 100)
    if isinstance(model, NNVQ | PredictiveNNVQ):
        options = {"batch_size": 32, "window": 8, **options}
    elif not isinstance(model, CodebookVQ):
        steps = min(steps, 5)
        options.pop("temperature", None)
    return model.fit(data, steps=steps, **options)


@functools.cache
def _fitted(kind):
    # Whichever test asks first must find the global generator as it left it.
    with torch.random.fork_rng(devices=[]):
        return quick_fit(EVERY_KIND[kind](DIM, SIZE), signal(40, 50, seed=99))


def fitted(kind):
    return copy.deepcopy(_fitted(kind))


def weights(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def train_in_host(model, batches, optimizer=None):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 1e-2)
    model.train()
    for x in batches:
        loss = model(x).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model.eval()


@functools.cache
def _voice(seconds, seed):
    rng, pieces = np.random.default_rng(seed), []
    for _ in range(int(seconds * 4) + 1):
        phase = (
            np.cumsum(np.geomspace(*rng.uniform(0.9, 1.1, 2) * rng.uniform(100, 220), 2000)) / 8000
        )
        source = np.diff(np.floor(phase), prepend=0) + 0.005 * rng.standard_normal(2000)
        poles = 0.95 * np.exp(2j * np.pi * rng.uniform([300, 1000, 2300], [800, 2000, 3200]) / 8000)
        sound = lfilter([1, -1], np.poly([*poles, *poles.conj(), 0.95, 0.8]).real, source)
        pieces.append(sound / sound.std() * np.hanning(2000) * rng.uniform(0.02, 0.1))
    return np.concatenate(pieces)[: int(seconds * 8000)]


def voice(seconds, seed=0):
    """Syllables of synthetic vowels at 8 kHz."""
    return torch.tensor(_voice(seconds, seed), dtype=torch.float32)

"""Trainable vector quantizers for PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # type checkers cannot read `_MODULES`; a test holds the two together
    from nnvq_torch.clustering.genetic import genetic_clusters as genetic_clusters
    from nnvq_torch.compression.files import compress_file as compress_file
    from nnvq_torch.compression.files import decompress_file as decompress_file
    from nnvq_torch.compression.tensors import compress as compress
    from nnvq_torch.compression.tensors import decompress as decompress
    from nnvq_torch.data.dataset import read_sequences as read_sequences
    from nnvq_torch.data.gauss_markov import gauss_markov as gauss_markov
    from nnvq_torch.errors import InputError as InputError
    from nnvq_torch.experiment.callbacks import ProgressBar as ProgressBar
    from nnvq_torch.experiment.callbacks import TensorBoard as TensorBoard
    from nnvq_torch.export import export_onnx as export_onnx
    from nnvq_torch.kernels.forms import torch_kernels as torch_kernels
    from nnvq_torch.kernels.nearest import nearest as nearest
    from nnvq_torch.layers.frames import Decoded as Decoded
    from nnvq_torch.metrics import CodeUsage as CodeUsage
    from nnvq_torch.metrics import code_usage as code_usage
    from nnvq_torch.metrics import snr_db as snr_db
    from nnvq_torch.model_file import load as load
    from nnvq_torch.model_file import save as save
    from nnvq_torch.quantizers.base import Quantizer as Quantizer
    from nnvq_torch.quantizers.binary_tree import BinaryTreeVQ as BinaryTreeVQ
    from nnvq_torch.quantizers.calls import DecoderStates as DecoderStates
    from nnvq_torch.quantizers.calls import Quantized as Quantized
    from nnvq_torch.quantizers.channels_first import ChannelsFirst as ChannelsFirst
    from nnvq_torch.quantizers.codebook import CodebookVQ as CodebookVQ
    from nnvq_torch.quantizers.genetic_tree import GeneticTreeVQ as GeneticTreeVQ
    from nnvq_torch.quantizers.nnvq import NNVQ as NNVQ
    from nnvq_torch.quantizers.predictive import PredictiveNNVQ as PredictiveNNVQ
    from nnvq_torch.registry import register as register
    from nnvq_torch.search.settings import Search as Search
    from nnvq_torch.signal.codec import SignalCodec as SignalCodec
    from nnvq_torch.speech.codec import SpeechCodec as SpeechCodec
    from nnvq_torch.speech.codec import SpeechCodes as SpeechCodes
    from nnvq_torch.training.annealing import AnnealedOptimizer as AnnealedOptimizer
    from nnvq_torch.training.context import Checkpoints as Checkpoints
    from nnvq_torch.training.context import FitContext as FitContext
    from nnvq_torch.training.context import Snapshot as Snapshot
    from nnvq_torch.training.correlation import frame_correlation as frame_correlation
    from nnvq_torch.training.settings import FitSettings as FitSettings

__version__ = "0.4.0"

# Each public name loads on first use, so that the command line answers without importing torch.
_MODULES = {
    "genetic_clusters": "clustering.genetic",
    "compress_file": "compression.files",
    "decompress_file": "compression.files",
    "compress": "compression.tensors",
    "decompress": "compression.tensors",
    "read_sequences": "data.dataset",
    "gauss_markov": "data.gauss_markov",
    "InputError": "errors",
    "ProgressBar": "experiment.callbacks",
    "TensorBoard": "experiment.callbacks",
    "export_onnx": "export",
    "torch_kernels": "kernels.forms",
    "nearest": "kernels.nearest",
    "Decoded": "layers.frames",
    "CodeUsage": "metrics",
    "code_usage": "metrics",
    "snr_db": "metrics",
    "load": "model_file",
    "save": "model_file",
    "Quantizer": "quantizers.base",
    "BinaryTreeVQ": "quantizers.binary_tree",
    "DecoderStates": "quantizers.calls",
    "Quantized": "quantizers.calls",
    "ChannelsFirst": "quantizers.channels_first",
    "CodebookVQ": "quantizers.codebook",
    "GeneticTreeVQ": "quantizers.genetic_tree",
    "NNVQ": "quantizers.nnvq",
    "PredictiveNNVQ": "quantizers.predictive",
    "register": "registry",
    "Search": "search.settings",
    "SignalCodec": "signal.codec",
    "SpeechCodec": "speech.codec",
    "SpeechCodes": "speech.codec",
    "AnnealedOptimizer": "training.annealing",
    "Checkpoints": "training.context",
    "FitContext": "training.context",
    "Snapshot": "training.context",
    "frame_correlation": "training.correlation",
    "FitSettings": "training.settings",
}
if not TYPE_CHECKING:
    __all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_MODULES)

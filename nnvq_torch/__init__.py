"""Trainable vector quantizers for PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nnvq_torch.clustering.genetic import genetic_clusters
    from nnvq_torch.compression.files import compress_file, decompress_file
    from nnvq_torch.compression.tensors import compress, decompress
    from nnvq_torch.data.dataset import read_sequences
    from nnvq_torch.data.gauss_markov import gauss_markov
    from nnvq_torch.errors import InputError
    from nnvq_torch.experiment.callbacks import ProgressBar, TensorBoard
    from nnvq_torch.export import export_onnx
    from nnvq_torch.kernels.forms import torch_kernels
    from nnvq_torch.kernels.nearest import nearest
    from nnvq_torch.metrics import code_usage, snr_db
    from nnvq_torch.model_file import load, save
    from nnvq_torch.optim.annealed import AnnealedOptimizer
    from nnvq_torch.quantizers.base import Quantized, Quantizer
    from nnvq_torch.quantizers.codebook import CodebookVQ
    from nnvq_torch.quantizers.genetic_tree import BinaryTreeVQ, GeneticTreeVQ
    from nnvq_torch.quantizers.nnvq import NNVQ
    from nnvq_torch.quantizers.predictive import PredictiveNNVQ
    from nnvq_torch.speech.codec import SpeechCodec

__version__ = "0.3.0"

__all__ = [
    "NNVQ",
    "AnnealedOptimizer",
    "BinaryTreeVQ",
    "CodebookVQ",
    "GeneticTreeVQ",
    "InputError",
    "PredictiveNNVQ",
    "ProgressBar",
    "Quantized",
    "Quantizer",
    "SpeechCodec",
    "TensorBoard",
    "code_usage",
    "compress",
    "compress_file",
    "decompress",
    "decompress_file",
    "export_onnx",
    "gauss_markov",
    "genetic_clusters",
    "load",
    "nearest",
    "read_sequences",
    "save",
    "snr_db",
    "torch_kernels",
]

# Names load on first use, so that the command line answers without importing torch.
_MODULES = {
    "model_file": ("load", "save"),
    "clustering.genetic": ("genetic_clusters",),
    "compression.files": ("compress_file", "decompress_file"),
    "compression.tensors": ("compress", "decompress"),
    "data.gauss_markov": ("gauss_markov",),
    "data.dataset": ("read_sequences",),
    "errors": ("InputError",),
    "experiment.callbacks": ("ProgressBar", "TensorBoard"),
    "export": ("export_onnx",),
    "kernels.forms": ("torch_kernels",),
    "kernels.nearest": ("nearest",),
    "metrics": ("code_usage", "snr_db"),
    "optim.annealed": ("AnnealedOptimizer",),
    "quantizers.base": ("Quantized", "Quantizer"),
    "quantizers.codebook": ("CodebookVQ",),
    "quantizers.genetic_tree": ("BinaryTreeVQ", "GeneticTreeVQ"),
    "quantizers.nnvq": ("NNVQ",),
    "quantizers.predictive": ("PredictiveNNVQ",),
    "speech.codec": ("SpeechCodec",),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

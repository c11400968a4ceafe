"""Running one form of a primitive beside its definition."""

import importlib
import importlib.util

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis.strategies import tuples

from nnvq_torch import torch_kernels

# With no GPU, Triton's interpreter runs its kernels on CPU tensors.
DEVICES = {"numba": "cpu", "triton": "cuda" if torch.cuda.is_available() else "cpu"}
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="no Triton")
each_form = pytest.mark.parametrize("form", ["numba", pytest.param("triton", marks=needs_triton)])


def for_each_form(*strategies, triton_examples=8):
    """A property test of each form. Triton gets few examples, as it compiles or interprets each."""

    def decorate(check):
        def test(form):
            examples = triton_examples if form == "triton" else 60

            @settings(
                max_examples=examples,
                phases=[Phase.generate],
                suppress_health_check=list(HealthCheck),
            )
            @given(tuples(*strategies))
            def run(values):
                torch.manual_seed(len(str(values)))
                check(form, *values)

            run()

        return each_form(test)

    return decorate


def convert(value, change):
    if isinstance(value, list | tuple):
        return type(value)(convert(part, change) for part in value)
    return change(value) if isinstance(value, torch.Tensor) else value


def in_form(form, primitive, *args):
    """The result of that form's own code, which may neither decline nor fall back."""
    module = primitive.__module__.replace("kernels.", f"kernels.{form}.")
    kernel = getattr(importlib.import_module(module), primitive.__name__)
    result = kernel(*convert(args, lambda tensor: tensor.to(DEVICES[form])))
    assert result is not NotImplemented
    return convert(result, torch.Tensor.cpu)


def in_torch(primitive, *args):
    with torch_kernels():
        return primitive(*args)


def assert_as_torch(form, primitive, *args, tolerance=1e-4):
    found, expected = in_form(form, primitive, *args), in_torch(primitive, *args)
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)
    return found

import torch
from hypothesis import given
from hypothesis import strategies as st

from nnvq_torch.kernels.perceptron import Perceptron


@given(st.integers(8, 100), *(st.integers(1, 22) for _ in range(3)))
def test_the_fused_form_and_its_gradient_equal_the_torch_form(rows, inputs, width, outputs):
    torch.manual_seed(rows)
    shapes = (
        (rows, inputs),
        (outputs, inputs),
        (outputs,),
        (width, inputs),
        (width,),
        (outputs, width),
    )
    x, *weights = leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
    layer, pull = Perceptron(tuple(weights), 0.7, 0.3), torch.randn(rows, outputs)
    results = [(y, torch.autograd.grad(y, leaves, pull)) for y in (layer(x), layer.in_torch(x))]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    with torch.no_grad():
        assert torch.equal(layer(x), results[0][0])

import pytest
import torch

from nnvq_torch import NNVQ
from tests.support import DIM, SIZE, fitted


def test_the_nnvq_decoder_is_equation_six():
    model, codes = fitted("nnvq"), torch.randint(SIZE, (9, 1))
    net, hidden, outputs = model.decoder, torch.zeros(6), []
    for word in model.codewords.weight[0, codes[:, 0]]:
        total = net.input.weight @ word + hidden @ net.contraction() + net.input.bias
        hidden = (1 - torch.exp(-2 * total)) / (1 + torch.exp(-2 * total))
        outputs.append(net.output.weight @ hidden + net.output.bias)
    torch.testing.assert_close(model.decode(codes), model.units.denormalize(torch.stack(outputs)))


@pytest.mark.parametrize("size", [1e-3, 1.0, 1e3])
def test_the_nnvq_feedback_is_a_contraction(size):
    net = NNVQ(DIM, SIZE, hidden=12).decoder.requires_grad_(False)
    net.feedback.normal_(std=size)
    before, after = (torch.linalg.matrix_norm(s, 2) for s in (net.feedback, net.contraction()))
    assert 0.95 * min(before, 1) <= after < 1

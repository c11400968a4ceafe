import torch

from nnvq_torch import PredictiveNNVQ
from tests.support import quick_fit


def test_the_predictor_is_stable_on_data_that_grows():
    model = quick_fit(PredictiveNNVQ(2, 4, hidden=4), 1.02 ** torch.arange(400.0).view(200, 2), 2)
    assert 0.5 < torch.linalg.eigvals(model.predictor.matrices[0]).abs().max() < 1

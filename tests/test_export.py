import numpy as np
import onnxruntime
import pytest

from nnvq_torch import export_onnx
from tests.support import fitted, signal


@pytest.mark.parametrize(
    ("kind", "frames"),
    [
        ("codebook-stages", 2),
        ("nnvq", 1),
        ("nnvq-encoder", 1),
        ("predictive-stages", 2),
        ("binary-tree", 1),
    ],
)
def test_onnxruntime_streams_as_torch_does(kind, frames, tmp_path):
    model, x = fitted(kind), signal(5, 30)
    paths = export_onnx(model, tmp_path, frames=frames)
    encoder, decoder = map(onnxruntime.InferenceSession, paths)
    expected = model.encode(x, beam=1)
    for rows in (1, 5):
        encoding = decoding = np.zeros((rows, model.state_size), np.float32)
        received, outputs = expected[:rows].clone(), []
        received[:, 7] = -1
        for start in range(0, 30, frames):
            span = np.s_[:rows, start : start + frames]
            codes, encoding = encoder.run(None, {"x": x[span].numpy(), "state": encoding})
            assert codes.tolist() == expected[span].tolist()
            x_hat, decoding = decoder.run(
                None, {"codes": received[span].numpy(), "state": decoding}
            )
            outputs.append(x_hat)
        np.testing.assert_allclose(np.concatenate(outputs, 1), model.decode(received), atol=1e-4)

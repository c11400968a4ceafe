"""The wavelet's own loops, compiled."""

from nnvq_torch.kernels import wavelet
from nnvq_torch.kernels.numba.compiling import allow_calls, kernel

allow_calls(*wavelet.COMPILED)
transform_rows = kernel(wavelet.transform_rows, _nrt=False)

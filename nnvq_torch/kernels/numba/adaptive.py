"""The adaptive coder's own loops, compiled."""

from nnvq_torch.kernels import adaptive, range_coder
from nnvq_torch.kernels.numba.compiling import allow_calls, kernel

allow_calls(*range_coder.COMPILED, *adaptive.COMPILED)
code_rows = kernel(adaptive.code_rows, _nrt=False)

"""`python -m nnvq_torch`, the same as `nnvq`."""

import sys

from nnvq_torch.cli import main

sys.exit(main())

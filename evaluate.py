"""The same as `nnvq evaluate`."""

import sys

from nnvq_torch.cli import main

if __name__ == "__main__":
    sys.exit(main(["evaluate", *sys.argv[1:]]))

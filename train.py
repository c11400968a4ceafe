"""The same as `nnvq train`."""

import sys

from nnvq_torch.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))

"""`python -m src.train key=value ...`, which is `equidyn train` from a checkout."""

import sys

from equidyn.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))

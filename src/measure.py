"""`python -m src.measure ckpt_path=... key=value ...`, which is `equidyn measure` from a checkout."""

import sys

from equidyn.cli import main

if __name__ == "__main__":
    sys.exit(main(["measure", *sys.argv[1:]]))

"""`python -m equidyn`."""

import sys

from equidyn.cli import main

if __name__ == "__main__":
    sys.exit(main())

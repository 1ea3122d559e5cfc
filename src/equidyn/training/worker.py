"""A further process of a run on several devices. The first one starts it, with the config on its stdin."""

import os
import pickle
import sys
import threading
import warnings

from equidyn.errors import InputError, MeasurementError
from equidyn.launch.process import prepare_process
from equidyn.training import train


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns once the parent has gone, even if it was killed
    os._exit(1)


def _main() -> int:
    config = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    prepare_process()
    warnings.simplefilter("ignore")  # the first process gives the same warnings
    try:
        train(config)
    except (InputError, MeasurementError):  # and reports these
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(_main())

# Sourced by sanitize.sh: builds and tests the package in a folder of its own, leaving the environment as it is.
cd "$(dirname "$0")/.."
PYTHON=${PYTHON:-python3}

# use_folder FOLDER: empties it, and puts it first on Python's path.
use_folder() {
  site=$PWD/$1
  rm -rf "$site"
  PYTHONPATH=$site:$("$PYTHON" -c 'import sys; print(":".join(sys.path[1:]))')
  export PYTHONPATH
}

# -S keeps an editable install from taking precedence over the folder.
run_python() { "$PYTHON" -S "$@"; }

run_tests() { run_python -m pytest -q --confcutdir tests/ops tests/ops "$@"; }

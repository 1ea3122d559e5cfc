#!/usr/bin/env bash
# Install the last commit from a wheel, from the sdist and from a git URL, into a new environment outside the
# checkout, and each time train, sweep and report there. The kernels are compiled once if there is a ccache.
#   scripts/check_install.sh [key=value...]     the arguments go to `equidyn train experiment=quick`
# BASE_PYTHON and TORCH are as in the Makefile.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH EQUIDYN_CONFIG_DIR
export EQUIDYN_CUDA=${EQUIDYN_CUDA:-OFF}
if command -v ccache >/dev/null; then
  # Each build unpacks into another folder, so ccache must see the sources by relative paths.
  export CMAKE_CXX_COMPILER_LAUNCHER=ccache CCACHE_DIR=$work/ccache CCACHE_BASEDIR=$work CCACHE_NOHASHDIR=1
  export TMPDIR=$work SKBUILD_BUILD_DIR=build
fi

git clone --quiet "$checkout" clone
"${BASE_PYTHON:-python3}" -m venv env
PATH=$work/env/bin:$PATH
pip install --quiet --no-compile "${TORCH:-torch==2.13.0}" build
python -m build --outdir dist clone >build.log 2>&1 || { cat build.log; exit 1; } # the wheel, from the sdist

for source in dist/*.whl dist/*.tar.gz "git+file://$work/clone"; do
  pip install --quiet --no-compile --no-cache-dir "$source"
  mkdir "$work/use é"
  (
    cd "$work/use é"
    python -c 'import equidyn, sys; assert equidyn.__file__.startswith(sys.prefix), equidyn.__file__'
    equidyn --help | grep '^experiment: .*quick' >/dev/null
    equidyn train experiment=quick data_dir="$work/data" "$@" >train.log 2>&1 || { cat train.log; exit 1; }
    grep -q '"status": "finished"' runs/*/meta.json
    grep -q hessian/eig_1 runs/*/metrics.jsonl
    equidyn report runs >/dev/null
    test -s reports/report.html
    if [[ $source == *.whl ]]; then
      equidyn train -m model=deformable seed=0,1 data_dir="$work/data" trainer.max_steps=2 callbacks=none >/dev/null
    fi
  )
  echo "ok: $source"
  rm -r "$work/use é"
  pip uninstall --quiet --yes equidyn
done

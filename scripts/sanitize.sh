#!/bin/sh
# Runs the kernels' tests under AddressSanitizer and UBSan. Needs GCC on Linux. Arguments go to pytest.
set -eu
. "$(dirname "$0")/separate_build.sh"

EQUIDYN_CUDA=OFF CXX=g++ "$PYTHON" -m pip wheel --quiet --no-deps --wheel-dir build/sanitized-wheel \
  --config-settings cmake.define.EQUIDYN_SANITIZE=ON --config-settings install.strip=false .
use_folder build/sanitized
"$PYTHON" -m pip install --quiet --no-deps --target "$site" build/sanitized-wheel/*.whl
rm -r build/sanitized-wheel

# Python is not built with the sanitizer, so its runtime is preloaded, and Python's own leaks are ignored.
LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)"
# New memory is filled with NaN, which shows a read of what was never written.
fill=malloc_fill_byte=255:max_malloc_fill_size=67108864
export LD_PRELOAD ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:$fill
run_tests --capture=sys "$@"

"""Makes the escnn of this environment work beside scikit-learn: `python scripts/patch_escnn.py`.

escnn 1.0.11 finds Clebsch-Gordan coefficients as a null space, for D4 and for SO(3) without py3nj among
others. Where scikit-learn imports, it hands that library's SVD an `np.matrix`, which scikit-learn refuses.
This leaves escnn with its other branch, SciPy's exact SVD. The installed file is edited, so that a program
gains from it whether or not it imports equidyn.
"""

import sys
from importlib.util import find_spec
from pathlib import Path

ORIGINAL = b"from sklearn.utils.extmath import randomized_svd"
PATCHED = b"randomized_svd = None  # set by equidyn's scripts/patch_escnn.py, for SciPy's SVD"


def main() -> None:
    escnn = find_spec("escnn")
    if escnn is None or escnn.origin is None:
        sys.exit(f"{sys.executable} has no escnn. Run `pip install --no-deps escnn==1.0.11` first.")
    file = Path(escnn.origin).parent / "group" / "_numerical.py"
    source = file.read_bytes()
    if ORIGINAL in source:
        file.write_bytes(source.replace(ORIGINAL, PATCHED))
    elif PATCHED not in source:
        sys.exit(f"{file} is not that of escnn 1.0.11, and was left as it is.")
    print(f"{file} uses SciPy's SVD.")


if __name__ == "__main__":
    main()

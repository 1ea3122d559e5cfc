"""The stages `kernels` and `benchmark`: the kernels' tests, and their speed and memory beside the peers'."""

import subprocess
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from xml.etree import ElementTree

from equidyn import ops
from gpu_proof import ROOT
from gpu_proof.findings import Check, Finding, table
from gpu_proof.runs import Setting, cores

_MOST_WORKERS = 8  # each has a CUDA context, and their kernels take turns
_OUTCOMES = ("passed", "failed", "skipped")


def _outcome(test: ElementTree.Element) -> str:
    if test.find("failure") is not None or test.find("error") is not None:
        return "failed"
    return "passed" if test.find("skipped") is None else "skipped"


def run_tests(setting: Setting) -> Iterator[Finding]:
    built = ops.build_info()["cuda"]
    yield Check("The CUDA kernels are built", built.startswith("CUDA"), built)

    report = setting.folder / "tests.xml"
    files = ["tests/ops/test_convolution.py", "tests/ops/test_gpu.py"] if setting.is_small else ["tests/ops"]
    options = ["--confcutdir=tests/ops", "-p", "no:cacheprovider", "--tb=short", f"--junitxml={report}"]
    options += [f"--numprocesses={min(_MOST_WORKERS, cores() // 2)}", "--dist=worksteal"]
    status = subprocess.run([sys.executable, "-m", "pytest", "-q", *options, *files]).returncode
    tests = list(ElementTree.parse(report).iter("testcase"))
    failed = [test.attrib["name"] for test in tests if _outcome(test) == "failed"]
    seen = [f"{len(failed)} of {len(tests)} failed", *failed[:10]]
    yield Check("The tests pass", status == 0, ", ".join(seen))

    # The tests would pass as well if torch saw no GPU, without their cases for it.
    backend = "cuda" if setting.device == "cuda" else "emulated"
    on_backend = Counter(_outcome(test) for test in tests if backend in test.attrib["name"].partition("[")[2])
    yield Check(f"They include the back end `{backend}`", on_backend["passed"] > 0, str(dict(on_backend)))

    counts = Counter((test.attrib["classname"].rpartition(".")[2], _outcome(test)) for test in tests)
    rows = ([file, *(counts[file, o] for o in _OUTCOMES)] for file in sorted({file for file, _ in counts}))
    yield table("Tests", ["file", *_OUTCOMES], rows)
    reasons = Counter(skip.get("message") for test in tests for skip in test.iter("skipped"))
    yield table("Skipped", ["reason", "tests"], reasons.items())


def run_benchmark(setting: Setting, arguments: Sequence[str]) -> Iterator[Finding]:
    """Each section runs in a process of its own, so that the others' tables outlive a crash."""
    script = ["gpu.py", f"--device={setting.device}", *(["--small"] if setting.is_small else [])]
    commands = [[*script, "--sections", name] for name in ("agreement", "goals", "large", "deterministic")]
    if arguments:
        commands = [[*(script if setting.device == "cuda" else ["run.py"]), *arguments]]
    for command in commands:
        result = subprocess.run([sys.executable, *command], cwd=ROOT / "benchmarks/ops", capture_output=True)
        complaint = result.stderr.decode(errors="replace").strip()
        print(complaint)
        yield result.stdout.decode()
        seen = complaint.rpartition("\n")[2] if result.returncode else ""
        yield Check(f"`{' '.join(command)}` succeeds", result.returncode == 0, seen)

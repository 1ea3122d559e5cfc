"""How long load_runs takes on a large sweep, beside pandas' own reader, and how long its whole report takes.

    python benchmarks/load_runs.py [--runs 1000] [--lines 1000] [--groups 8] [--keep DIR]

The runs have the real configs of a sweep over models, learning rates and seeds. Their lines have the default
callbacks' metrics in the default proportions, with values of full precision.
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice, product
from pathlib import Path

import pandas as pd
import yaml

from equidyn import load_runs
from equidyn.config.compose import resolve_config

RECORDED = Path(__file__).parents[1] / "tests" / "released" / "format_1"
PEER_RUNS = 50  # the peer is timed on a part of the sweep, since it is slow and needs much memory


def lines(seed: int) -> Iterator[str]:
    """Training every 10 steps, validation every 50 and the four probes every 100."""
    recorded = [list(json.loads(line))[2:] for line in (RECORDED / "metrics.jsonl").read_text().splitlines()]
    names = {row[0].partition("/")[0]: row for row in recorded}
    every = {"train": 10, "val": 50} | dict.fromkeys(("hessian", "sharpness", "noise", "equivariance"), 100)
    generator = random.Random(seed)
    for step in range(0, 10**9, 10):
        for area in (area for area, interval in every.items() if step % interval == 0):
            values = {name: generator.random() for name in names[area]}
            yield json.dumps({"step": step, "epoch": step // 120, **values}) + "\n"


def write_sweep(root: Path, runs: int, length: int, groups: int) -> None:
    models = [resolve_config([f"model={model}"]) for model in ("cnn", "group", "relaxed_group", "deformable")]
    variants = islice(product(range(1, groups + 1), models), groups)
    configs = [config | {"optimizer": config["optimizer"] | {"lr": rate / 1000}} for rate, config in variants]
    texts = ["".join(islice(lines(seed), length)) for seed in range(23)]
    for job in range(runs):
        (folder := root / str(job)).joinpath("checkpoints").mkdir(parents=True)
        config = configs[job % len(configs)] | {"seed": job // len(configs), "run_dir": str(folder)}
        (folder / "config.yaml").write_text(yaml.dump(config, Dumper=yaml.CSafeDumper, sort_keys=False))
        (folder / "meta.json").write_text((RECORDED / "meta.json").read_text())
        (folder / "metrics.jsonl").write_text(texts[job % len(texts)])


def with_pandas(folders: list[Path]) -> pd.DataFrame:
    """The same table, as one would write it with pandas alone."""
    tables = []
    for folder in folders:
        wide = pd.read_json(folder / "metrics.jsonl", lines=True)
        tidy = wide.melt(["step", "epoch"], var_name="metric").dropna()
        config = pd.json_normalize(yaml.safe_load((folder / "config.yaml").read_text()))
        tables.append(tidy.merge(config, how="cross"))
    return pd.concat(tables)


def time_report(root: Path, out: Path) -> str:
    """The command in a process of its own, with its imports and the loading."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "equidyn", "report", str(root), "--out", str(out)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    seconds, used = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    size = (out / "report.html").stat().st_size / 1e6
    return f"{seconds:.1f} s, {used.ru_utime + used.ru_stime:.1f} s of CPU, and a page of {size:.1f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--lines", type=int, default=1000)
    parser.add_argument("--groups", type=int, default=8, help="of runs that differ only in their seeds")
    parser.add_argument("--keep", type=Path, help="write the sweep here, unless it exists")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = arguments.keep or Path(scratch, "sweep")
        if not root.exists():
            write_sweep(root, arguments.runs, arguments.lines, arguments.groups)
        report = time_report(root, Path(scratch, "report"))
        start = time.process_time()
        runs = load_runs(root)
        ours = time.process_time() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        folders = sorted(root.iterdir())
        start = time.process_time()
        with_pandas(folders[:PEER_RUNS])
        peer = (time.process_time() - start) / len(folders[:PEER_RUNS]) * len(folders)
    print(f"{len(folders):,} runs, {len(runs):,} rows, {runs.shape[1]} columns")
    print(f"load_runs: {ours:.1f} s of CPU, {peak:.1f} GiB at the peak")
    print(f"pandas, scaled up from {PEER_RUNS} runs: {peer:.0f} s, {peer / ours:.0f} times as long")
    print(f"equidyn report: {report}")


if __name__ == "__main__":
    main()

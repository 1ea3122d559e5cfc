"""The time that the probes add to a long run, beside the same run without them.

    python benchmarks/overhead.py [--tracker] [arguments of `equidyn train`]

The two runs are processes that take turns of 25 steps, so that both meet the same load on the
machine. Each is timed from the start of training to its end, and validates only then.
"""

import argparse
import multiprocessing
import tempfile
import time
from collections import Counter
from multiprocessing.connection import Connection
from typing import Any

TURN = 25  # steps
SETTINGS = [
    "trainer.max_steps=10000",
    "trainer.val_check_interval=10000",
    "trainer.enable_progress_bar=false",
]
TRACKER = ["callbacks=none", "callbacks.every_n_steps=50", "callbacks.tracked.enabled=true"]
TRACKER += ["callbacks.tracked.examples=8", "callbacks.tracked.audits=false"]
COUNTED = [
    "tracked/eig_1",
    "tracked/audit",
    "tracked/audit_large",
    "update/curvature",
    "hessian/eig_1",
    "sharpness/worst",
    "sharpness/random",
    "noise/trace",
    "equivariance/error",
]


def run(arguments: list[str], referee: Connection) -> None:
    """Train in turns. Sends None after each, and at the end the seconds by section and the points."""
    from lightning import Trainer

    from equidyn import ProbeCallback, load_runs
    from equidyn.cli import main
    from equidyn.training._callbacks import ScoreKeeper

    seconds, turn_began = Counter[str](), [0.0]

    def wait() -> None:
        referee.send(None)
        referee.recv()
        time.sleep(0.01)  # the other run's idle threads spin for a moment
        turn_began[0] = time.perf_counter()

    def end_turn() -> None:
        seconds["all"] += time.perf_counter() - turn_began[0]
        wait()

    def fit(*arguments: Any, fit: Any = Trainer.fit, **keywords: Any) -> None:
        wait()
        fit(*arguments, **keywords)
        seconds["all"] += time.perf_counter() - turn_began[0]

    def before_batch(_: Any, trainer: Trainer, *__: Any) -> None:
        if trainer.global_step % TURN == 0:
            end_turn()

    def timed(hook: Any) -> Any:
        def call(callback: Any, *arguments: Any, **keywords: Any) -> None:
            start = time.perf_counter()
            hook(callback, *arguments, **keywords)
            seconds[callback.plan.name] += time.perf_counter() - start

        return call

    for name in ("on_train_start", "on_train_batch_end", "on_train_epoch_end", "on_train_end"):
        setattr(ProbeCallback, name, timed(getattr(ProbeCallback, name)))
    Trainer.fit, ScoreKeeper.on_before_zero_grad = fit, before_batch
    with tempfile.TemporaryDirectory() as folder:
        if main(["train", *SETTINGS, *arguments, f"run_dir={folder}"]):
            raise SystemExit(1)
        rows = load_runs(folder).dropna(subset="value")
    products = rows["value"][rows["metric"] == "tracked/matvecs"].iloc[1:].mean()
    referee.send((dict(seconds), rows["metric"].value_counts().to_dict(), products))


def in_turns(*commands: list[str]) -> list[Any]:
    """What each run sends at its end."""
    context, players, results = multiprocessing.get_context("spawn"), {}, {}
    for command in commands:
        ours, theirs = context.Pipe()
        players[ours] = context.Process(target=run, args=(command, theirs))
        players[ours].start()
        theirs.close()
        ours.recv()  # it is ready to train
    while len(results) < len(players):
        for player in (player for player in players if player not in results):
            player.send(None)
            if (result := player.recv()) is not None:
                results[player] = result
                players[player].join()  # its exit takes a core for a second
    return [results[player] for player in players]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tracker", action="store_true", help="the tracker alone, without its audits")
    options, own = parser.parse_known_args()
    probed = [*own, *TRACKER] if options.tracker else own
    plain = [*(word for word in own if not word.startswith("callbacks")), "callbacks=none"]
    (without, _, _), (seconds, counts, products) = in_turns(plain, probed)
    base, total = without["all"], seconds.pop("all")
    print(f"\nWithout probes {base:.1f} s, with them {total:.1f} s: {total / base - 1:.1%} more")
    rest = total - sum(seconds.values())
    shares = ", ".join(f"{name} {own / rest:.1%}" for name, own in seconds.items())
    print(f"The probes' hooks over the rest of their own run: {total / rest - 1:.1%} ({shares})")
    print("Points:", ", ".join(f"{metric} {counts[metric]}" for metric in COUNTED if metric in counts))
    print(f"Products a tracked point: {products:.2f}")

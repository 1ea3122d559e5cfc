"""How large a config may be. The limits are far above real use, and docs/limits.md states them."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from equidyn.errors import InputError

MOST_BYTES = 2**20
MOST_STORED_BYTES = 16 * MOST_BYTES  # a stored config is written out in full, and indented
MOST_VALUES = 100_000
MOST_DEPTH = 32
MOST_REFERENCES = 100
MOST_FILES = 1_000
MOST_RUNS = 100_000

MOST_COUNTS = {
    "model.depth": 1_000,
    "model.width": 1_000_000,
    "model.parameters": 10**13,
    "model.kernel_size": 1_001,
    "model.layer.banks": 1_000,
    "model.layer.scales": 100,
    "model.layer.grid": 10_000,
    "task.frames": 10_000,
    "task.classes": 1_000_000,
    "data.resolution": 100_000,
    "data.length": 1_000_000,
    "data.rollout": 1_000_000,
    "data.train_rollout": 1_000_000,
    "data.patch": 1_000_000,
    "data.stride": 1_000_000,
    "trainer.devices": 1_024,
    "trainer.num_nodes": 100_000,
    "trainer.accumulate_grad_batches": 1_000_000,
    "hydra.launcher.n_jobs": 10_000,
    "hydra.launcher.cpus_per_task": 10_000,
    "hydra.launcher.cpus_per_gpu": 10_000,
    "per_decade": 10_000,
    "checkpoints_per_decade": 10_000,
}
"""By dotted key. A key without a dot is that key of any section."""

MOST_OTHER_COUNT = 2**63 - 1
_COUNTING_SECTIONS = ("trainer", "optimizer", "early_stopping", "callbacks", "hydra")


@dataclass
class Budget:
    """Counts the values and characters of `source`, and refuses it as soon as it has too many."""

    source: object
    values: int = 0
    characters: int = 0

    def add(self, values: int, characters: int, depth: int = 0) -> None:
        """Count so many more, found at this `depth` of nesting."""
        self.values += values
        self.characters += characters
        check_depth(depth, self.source)
        if self.values > MOST_VALUES or self.characters > MOST_BYTES:
            excess = f"{MOST_VALUES:,} values" if self.values > MOST_VALUES else f"{MOST_BYTES:,} characters"
            raise InputError(
                f"{self.source} has over {excess}, with its aliases and references written out. "
                "Shorten it, and keep data in files of its own."
            )

    def add_content(self, content: object, depth: int = 0) -> None:
        """Count plain data. A part that is shared counts each time that it is reached."""
        if not isinstance(content, Mapping | list | tuple):
            self.add(1, len(content) if isinstance(content, str) else 0)
            return
        self.add(1, 0, depth + 1)
        for part in (*content, *content.values()) if isinstance(content, Mapping) else content:
            self.add_content(part, depth + 1)


def check_depth(depth: int, source: object) -> None:
    """Refuse nesting that is too deep. Here and below, `source` names the culprit in the message."""
    if depth > MOST_DEPTH:
        raise InputError(f"{source} is nested over {MOST_DEPTH} levels deep. Flatten it.")


def check_content(content: object, source: object) -> None:
    """Refuse plain data that is too large or too deep, or holds itself."""
    Budget(source).add_content(content)


def read_bounded(path: Path, most: int) -> bytes:
    """The bytes of a file, which is refused if it has more than `most`."""
    with path.open("rb") as file:
        content = file.read(most + 1)
    if len(content) > most:
        raise InputError(f"{path} is over {most // 2**20} MiB, too large for a config. Check the path.")
    return content


def check_yaml(events: Iterable[yaml.Event], source: object) -> None:
    """Size a document from its parser's events, before anything is built or any alias is followed."""
    budget = Budget(source)
    sizes: dict[str, tuple[int, int] | None] = {}  # of each anchor; None until its end
    opened: list[tuple[str | None, int, int]] = []
    for event in events:
        if isinstance(event, yaml.AliasEvent):
            if (size := sizes.get(str(event.anchor), (1, 0))) is None:
                raise InputError(f"In {source}, &{event.anchor} contains itself. Remove *{event.anchor}.")
            budget.add(*size)
        elif isinstance(event, yaml.ScalarEvent):
            budget.add(1, len(event.value))
            if event.anchor:
                sizes[event.anchor] = 1, len(event.value)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, budget.values, budget.characters))
            budget.add(1, 0, len(opened))
            if event.anchor:
                sizes[event.anchor] = None
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values, characters = opened.pop()
            if anchor:
                sizes[anchor] = budget.values - values, budget.characters - characters


def check_text(text: str, source: object) -> None:
    """Refuse a value that is too long or too deep for Hydra and OmegaConf, which parse by recursion."""
    if text.count("${") > MOST_REFERENCES:
        raise InputError(f"{source} has over {MOST_REFERENCES} references `${{...}}`. Use fewer.")
    budget, depth = Budget(source), 0
    budget.add(text.count(",") + 1, len(text))
    for bracket in re.findall(r"[][(){}]", text):
        depth = depth + 1 if bracket in "[({" else max(depth - 1, 0)
        check_depth(depth, source)


def check_runs(count: int) -> None:
    """Refuse a sweep of too many runs."""
    if count > MOST_RUNS:
        raise InputError(f"This sweep has over {MOST_RUNS:,} runs. Give fewer values, or split it.")


def check_counts(config: Mapping[str, Any], prefix: str = "") -> None:
    """Refuse a count past its limit, in a config or some of its sections.

    The schema has the types and the lower bounds. The arguments of a user's data set have no limits.
    """
    if prefix == "data." and not str(config.get("_target_")).startswith("equidyn."):
        return
    for name, value in config.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping):
            check_counts(value, f"{key}.")
        elif isinstance(value, int) and value > (most := _most(key, str(name))):
            raise InputError(f"{key} is {value}, and the limit is {most:,}. Lower it.")


def _most(key: str, name: str) -> float:
    is_count = key.partition(".")[0] in _COUNTING_SECTIONS or key == "checkpoint_every_n_steps"
    other = MOST_OTHER_COUNT if is_count and name != "seed" else float("inf")
    return MOST_COUNTS.get(key, MOST_COUNTS.get(name, other))

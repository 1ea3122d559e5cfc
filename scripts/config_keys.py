"""Write docs/config-keys.md from the config's schema: python scripts/config_keys.py"""

import inspect
import json
from pathlib import Path

from equidyn.config import schema
from equidyn.config.limits import MOST_COUNTS
from equidyn.config.yaml_files import config_dir, read_config

PAGE = Path(__file__).parents[1] / "docs" / "config-keys.md"
INTRODUCTION = """\
<!-- Written by scripts/config_keys.py from src/equidyn/config/schema.py. Edit those. -->

# Config keys

Type a key as `key=value`, or set it in a [config file](configs.md). The experiment and the scale replace some
of these defaults, and `equidyn train --print-config` shows the result. A key without a default is absent
unless it is set. A run may be resumed with another value of a key marked †, or of a `logger` key,
as long as the number of processes, `trainer.devices` times `trainer.num_nodes`, stays the same.

The keys of `data`, of `model.layer` and of a probe's section are arguments of their `_target_`:
see [Data](data.md), [Models](models.md) and [Probes](probes.md).
"""
DEFAULT_FILES = {"callbacks": "callbacks/default.yaml", "logger": "logger/wandb.yaml"}


def table(section: str) -> list[str]:
    values = schema.defaults(section)
    if section in DEFAULT_FILES:
        values = read_config(config_dir() / DEFAULT_FILES[section], section)[1] | {"name": "none"}
    rows = ["| Key | Default | Values | Meaning |", "|---|---|---|---|"]
    for name, (kind, spec) in schema.keys(section).items():
        key = f"{section}.{name}".lstrip(".")
        default = f"`{json.dumps(values[name])}`".replace('"', "") if name in values else ""
        allowed = schema.allowed(kind, spec)
        if limit := MOST_COUNTS.get(key, MOST_COUNTS.get(name)):
            allowed += f" (limit {limit:,})"
        mark = " †" if spec.incidental else ""
        rows.append(f"| `{key}`{mark} | {default} | {allowed.strip()} | {spec.description} |")
    return rows


def page() -> str:
    lines = [INTRODUCTION]
    for section, kind in schema.SECTIONS.items():
        title = f"`{section}`" if section else "The run"
        lines += [f"## {title}", "", inspect.cleandoc(kind.__doc__), "", *table(section), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")

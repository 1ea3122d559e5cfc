"""What a stage finds, and the page that it is written on."""

import traceback
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Check:
    """A claim about equidyn, whether it held, and what was seen."""

    claim: str
    passed: bool
    evidence: str = ""

    @classmethod
    def crashed(cls, what: str, error: BaseException) -> "Check":
        traceback.print_exception(error)
        return cls(f"{what} runs to its end", False, f"{type(error).__name__}: {error}; see log.txt")


Finding = Check | str
"""A string is Markdown, such as a table."""


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(cells: Sequence[object]) -> str:
        texts = (f"{cell:.6g}" if isinstance(cell, float) else " ".join(str(cell).split()) for cell in cells)
        return f"| {' | '.join(text.replace('|', '/') for text in texts)} |"

    return "\n".join([f"### {title}", "", *map(line, [header, ["---"] * len(header), *rows])])


def write_page(page: Path, heading: str, findings: Iterable[Finding]) -> bool:
    """Rewrites `page` at each finding, so a stage that is stopped keeps what it has. Returns if it passed."""
    checks: list[Check] = []
    texts: list[str] = []

    def add(finding: Finding) -> None:
        if isinstance(finding, Check):
            checks.append(finding)
        else:
            texts.append(finding)
        rows = (["ok" if check.passed else "FAILED", check.claim, check.evidence] for check in checks)
        page.write_text("\n\n".join([heading, table("Checks", ["", "claim", "seen"], rows), *texts]) + "\n")

    try:
        for finding in findings:
            add(finding)
    except Exception as error:
        add(Check.crashed("The stage", error))
    if not checks:
        add(Check("The stage checks something", False))
    return all(check.passed for check in checks)

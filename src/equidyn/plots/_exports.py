"""The tables as CSV and LaTeX. Text from a config, a folder's name or a metric's name stays text."""

import re
from itertools import groupby

import pandas as pd

from equidyn.plots._comparison import Comparison
from equidyn.plots._labels import show
from equidyn.plots._summary import EXPLANATION, metric_columns, setting_columns, summary, summary_table

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r\n]")
_LATEX = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        # Braces break ligatures such as --, and keep `\\` from taking a [ or * as its argument.
        **{character: f"{{{character}}}" for character in "-[]*!?"},
        **dict.fromkeys(map(chr, [*range(32), 127]), " "),
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\texttt{\symbol{34}}",
        "'": r"\textquotesingle{}",
        "`": r"\textasciigrave{}",
    }
)
_NUMBER = re.compile(r"(?:> )?-?\d[\d.]*(?:e[+-]\d+)?(?: ± [\d.]+(?:e[+-]\d+)?)?")
_MOST_COLUMNS = 4


def summary_csv(runs: Comparison) -> str:
    return _as_csv(summary(runs))


def runs_csv(runs: Comparison) -> str:
    """One row a run, with the last value of each metric."""
    keys, names, rows = setting_columns(runs), metric_columns(runs), []
    for label, group in runs.groups.items():
        left_out = runs.left_out(label)
        for run in group:
            record, settings = runs.records[run], runs.settings[run]
            facts = {"run": run, "group": label, "seed": runs.seed[run], "status": runs.status[run]}
            facts |= {"left_out": left_out.get(run), "step": record.steps[-1]}
            values = {name: record.final(name).values[0] for name in names if name in record.metrics}
            rows.append(facts | {key: settings.get(key) for key in keys} | values)
    return _as_csv(pd.DataFrame(rows))


def summary_latex(runs: Comparison) -> str:
    """A `tabular` for the counts of runs, then one for each area of metrics. They need booktabs."""
    table = summary_table(runs).T
    parts = [f"% {EXPLANATION.replace('±', '+-')}\n% Needs \\usepackage{{booktabs}}.\n"]
    for area, columns in groupby(table, lambda name: name.rpartition("/")[0]):
        names = list(columns)
        for start in range(0, len(names), _MOST_COLUMNS):
            shown = names[start : start + _MOST_COLUMNS]
            # Each tabular may be printed alone, so each says which runs it lacks.
            lines = [["", "seeds", *map(as_latex, shown)] if area else ["", *shown]]
            for label, row in table.iterrows():
                seeds = row["seeds"] + ("" if row["left out"] == "-" else f" ({row['left out']})")
                lines.append([as_latex(label), *[seeds] * bool(area), *map(_latex_cell, row[shown])])
            head, *body = (" & ".join(line) + r" \\" for line in lines)
            begin = rf"\begin{{tabular}}{{l{'r' * (len(lines[0]) - 1)}}}"
            rows = begin, r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""
            parts.append("\n".join(rows))
    return "\n".join(parts)


def as_latex(text: str) -> str:
    return text.translate(_LATEX)


def _latex_cell(cell: str) -> str:
    if not (number := _NUMBER.match(cell)) or (number[0].isdigit() and number[0] != cell):
        return "--" if cell == "-" else as_latex(cell)
    formula = re.sub(r"e([+-]\d+)", lambda power: rf"\times 10^{{{int(power[1])}}}", number[0])
    return "$" + formula.replace("±", r"\pm") + "$" + as_latex(cell[number.end() :])


def _as_csv(table: pd.DataFrame) -> str:
    texts = table.select_dtypes(exclude=["number", "bool"]).astype(object).map(_as_field)
    table = table.assign(**{name: texts[name] for name in texts}).rename(columns=_as_field)
    return str(table.to_csv(index=False, lineterminator="\r\n"))


def _as_field(value: object) -> object:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    if isinstance(value, tuple):
        return show(value)
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value

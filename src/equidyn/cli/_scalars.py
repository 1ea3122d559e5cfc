"""What a word or a number means, in a file and on the command line alike.

YAML 1.1, which PyYAML follows, reads 010 as 8, 1:30 as 90 and 1e-3 as text. Hydra reads 010 as text.
"""

import re

_DIGITS = r"[0-9]+(?:_[0-9]+)*"
INTEGER = rf"[-+]?(?:0x[0-9a-fA-F]+|0o[0-7]+|0b[01]+|{_DIGITS})"
FLOAT = rf"[-+]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?{_DIGITS})?"

# Quoted text, or a number that is a whole value, an entry of a list or an argument.
_QUOTED_OR_NUMBER = re.compile(rf"""'[^']*'|"[^"]*"|(?<![^[(,]) *({INTEGER}|{FLOAT}) *(?![^]),])""")
_NAMES = {
    *("defaults", "experiment", "model", "data", "sweep", "name", "key", "labels"),
    *("path", "run_dir", "data_dir", "config_dir", "dir", "grids"),
    *("project", "entity", "group", "tags"),
    *("partition", "account", "qos", "comment", "constraint", "nodelist", "exclude", "reservation"),
}


def is_name(key: str) -> bool:
    """Whether this key's value names something, so that 007, 1.10 and `no` must stay as they are written."""
    return key.rpartition(".")[2] in _NAMES


def as_written(value: object, text: str) -> object:
    """For a name: `text`, unless `value`, which was read from it, is spelled the same."""
    return text if isinstance(value, int | float) and str(value).lower() != text.lower() else value


def read_integer(text: str) -> int:
    """Decimal, whatever zeros lead it, unless it starts with 0x, 0o or 0b."""
    return int(text, 0 if re.match(r"[-+]?0[xob]", text) else 10)


def with_plain_numbers(text: str) -> str:
    """A typed value, with numbers such as 010 and 0x10 spelled so that Hydra's grammar reads them."""

    def plain(match: re.Match[str]) -> str:
        if match[1] is None or not re.match(r"[-+]?0[\d_xob]", match[1]):
            return match[0]
        return str(read_integer(match[1]) if re.fullmatch(INTEGER, match[1]) else float(match[1]))

    return _QUOTED_OR_NUMBER.sub(plain, text)

"""Resolving `${...}` by OmegaConf, within the limits of a config.

Left to itself, OmegaConf resolves a reference afresh at each use, so ten short lines can ask for billions of
copies. Here each interpolated value is resolved once, through a resolver that counts what it hands out.
"""

import re
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationResolutionError, OmegaConfBaseException

from equidyn.errors import InputError
from equidyn.limits import Budget, check_content

_RESOLVER = "equidyn.counted"


def interpolate(config: dict[str, Any]) -> dict[str, Any]:
    if "${" not in repr(config):
        return config
    references = _References()
    OmegaConf.register_new_resolver(_RESOLVER, references.resolve, replace=True)
    try:
        resolved = references.plain(OmegaConf.create(references.routed(config)))
    except (OmegaConfBaseException, RecursionError) as error:
        raise references.refusal or _explained(error) from None
    finally:
        OmegaConf.clear_resolver(_RESOLVER)
    check_content(resolved, "The config")
    return _unshared(resolved)


def literal(text: str) -> str:
    """What `interpolate` turns into `text`."""
    return re.sub(r"(\\*)\$\{", lambda match: 2 * match[1] + "\\${", text)


class _References:
    """The values of one config that hold a `${...}`, by number."""

    def __init__(self) -> None:
        self.refusal: InputError | None = None  # OmegaConf would reword it
        self._written: list[tuple[Any, str]] = []  # the key within its section, and the text
        self._resolved: dict[int, Any] = {}
        self._plain: dict[int, tuple[Any, Any]] = {}  # by id: a section or a list, and its plain data
        self._budget = Budget("The config")

    def routed(self, content: Any, key: object = None) -> Any:
        """A copy in which each such value is a call of `resolve`."""
        if isinstance(content, dict):
            return {name: self.routed(value, name) for name, value in content.items()}
        if isinstance(content, list):
            return [self.routed(value, index) for index, value in enumerate(content)]
        if not (isinstance(content, str) and "${" in content):
            return content
        self._written.append((key, content))
        return _call(len(self._written) - 1)

    def resolve(self, number: int, *, _parent_: Any) -> Any:
        if number not in self._resolved:
            key, text = self._written[number]
            try:
                _parent_[key] = text  # in its own place, from which relative references count
                self._resolved[number] = _parent_[key]
            finally:
                _parent_[key] = _call(number)
        value = self._resolved[number]
        plain = self.plain(value)
        try:
            self._budget.add_content(plain)
        except InputError as error:
            self.refusal = error
            raise InterpolationResolutionError(str(error)) from None
        return value

    def plain(self, value: Any) -> Any:
        """Resolved, as dicts and lists. All references to one section share its dict."""
        if not OmegaConf.is_config(value):
            return value
        if id(value) not in self._plain:
            keys = list(value if isinstance(value, DictConfig) else range(len(value)))
            parts = {
                key: "???" if OmegaConf.is_missing(value, key) else self.plain(value[key]) for key in keys
            }
            self._plain[id(value)] = value, parts if isinstance(value, DictConfig) else list(parts.values())
        return self._plain[id(value)][1]


def _unshared(content: Any) -> Any:
    if isinstance(content, dict):
        return {key: _unshared(value) for key, value in content.items()}
    return list(map(_unshared, content)) if isinstance(content, list) else content


def _call(number: int) -> str:
    return f"${{{_RESOLVER}:{number}}}"


def _explained(error: Exception) -> InputError:
    if isinstance(error, RecursionError) or "RecursionError" in str(error):
        return InputError("The config's `${...}` go round in a circle, or form a long chain. Use fewer.")
    cause = str(error).strip().partition("\n")[0].rstrip(".")
    return InputError(f"In {getattr(error, 'full_key', '')}: {cause}. --print-config lists the keys.")

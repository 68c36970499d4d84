"""Hydra's override grammar, both ways: a word as an axis, and a value as a word."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, IntervalSweep, Override, Quote, QuotedString, RangeSweep
from hydra.errors import HydraException

from runner.errors import UsageError
from runner.plan.catalog import GROUPS

MAX_CASES = 100_000
PATHS = ("out",)  # keys whose values need no quotes, whatever characters they hold
LISTS_OF_PATHS = ("impl", "problem", "inputs", "tuned")  # the same, but for a comma


@dataclass(frozen=True)
class Axis:
    """A key, with the values that it takes."""

    key: str
    values: list[Any] = field(default_factory=list)
    glob: Glob | None = None
    adds: bool = False  # written with +, so the key need not exist yet
    swept: bool = False
    typed: bool = False  # on the command line
    deletes: bool = False  # written with ~
    continuous: bool = False  # an interval, whose `values` are its ends

    def choose(self, names: Sequence[str]) -> list[str]:
        """Those of `names` that this axis asks for."""
        if self.glob is None:
            return [str(value) for value in self.values if str(value) in names]
        return self.glob.filter(list(names))


def spell(value: Any) -> str:
    """A value in Hydra's override grammar."""
    if isinstance(value, list):
        return f"[{','.join(map(spell, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{spell(item)}' for key, item in value.items())}}}"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, str) and not _reads_as_itself(value):
        return QuotedString(value, Quote.double).with_quotes()
    return str(value)


@functools.cache
def _reads_as_itself(text: str) -> bool:
    if not text or not all(c.isascii() and (c.isalnum() or c in "_-./:") for c in text):
        return False
    try:
        float(text)
    except ValueError:
        return text.lower() not in ("null", "true", "false")
    return False


def parse(text: str) -> Override:
    key, equals, value = text.partition("=")
    if not equals and not key.startswith("~"):
        raise UsageError(f"expected key=value, got '{text}'")
    is_path = key in PATHS or (key in LISTS_OF_PATHS and "," not in value)
    if is_path and value[:1] not in "'\"" and value != "null":
        text = f"{key}={QuotedString(value, Quote.double).with_quotes()}"
    try:
        return OverridesParser.create().parse_overrides([text])[0]
    except (HydraException, RecursionError) as error:
        raise UsageError(f"cannot read '{text[:200]}': {str(error).splitlines()[0]}") from None


def refuse_too_many(count: float, what: str) -> None:
    if count > MAX_CASES:
        raise UsageError(f"{what} gives {count:,.0f} cases, and a sweep may have {MAX_CASES:,}")


def as_axis(override: Override) -> Axis:
    key, adds = override.key_or_group, override.is_add() or override.is_force_add()
    value: Any = override.value()
    if override.is_delete():
        return Axis(key, [value] if value is not None else [], deletes=True)
    if isinstance(value, Glob):
        if key not in GROUPS:
            raise UsageError(f"glob() works on {', '.join(GROUPS)}, not on {key}")
        return Axis(key, glob=value, swept=True)
    if isinstance(value, IntervalSweep):
        return Axis(key, [value.start, value.end], adds=adds, swept=True, continuous=True)
    if not override.is_sweep_override():
        return Axis(key, [value], adds=adds)
    if isinstance(value, RangeSweep):
        assert value.start is not None and value.stop is not None
        if not (value.step and all(map(math.isfinite, map(float, (value.start, value.stop, value.step))))):
            raise UsageError(f"'{override.input_line}' needs finite ends and a step other than 0")
        refuse_too_many((value.stop - value.start) / value.step, f"'{override.input_line}'")
    values = {spell(item): item for item in map(_unquoted, override.sweep_iterator())}
    if not values:
        raise UsageError(f"'{override.input_line}' has no values")
    return Axis(key, list(values.values()), adds=adds, swept=True)


def _unquoted(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_unquoted, value))
    if isinstance(value, dict):
        return {key: _unquoted(item) for key, item in value.items()}
    return value.text if isinstance(value, QuotedString) else value


def declared_axis(key: str, value: Any) -> Axis:
    """From YAML, where a list is a sweep, and so is text in Hydra's sweep syntax."""
    text = ",".join(map(spell, value)) if isinstance(value, list) else value if isinstance(value, str) else spell(value)
    return as_axis(parse(f"{key}={text}"))

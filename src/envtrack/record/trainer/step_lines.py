"""Turns steps into a line of the steps file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import floor
from typing import Any, NamedTuple

MOST_NAME_LENGTH = 60

Row = tuple[int, float, float, float | None, Mapping[str, float] | None]
"""A step's number, its start by `perf_counter`, its seconds, the seconds before it, and the seconds of each phase.

The phases are None if they were not timed. It is a plain tuple, since a named one is slow to make.
"""


class Columns(NamedTuple):
    """The fields of many rows. Thousands of short steps a second are quicker to handle in this form."""

    numbers: Sequence[int]
    starts: Sequence[float]
    totals: Sequence[float]
    betweens: Sequence[float | None]
    phases: Sequence[Mapping[str, float] | None]


class PhaseNames:
    """Owns the stored form of each phase's name: redacted, short and valid UTF-8. It runs on the session's thread."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._stored: dict[str, str] = {}

    def stored(self, name: str) -> str:
        if name not in self._stored:
            from envtrack.redaction import redact

            if len(self._stored) >= self._most:
                return "other"
            text = redact(name).encode(errors="replace").decode()
            self._stored[name] = text[:MOST_NAME_LENGTH] or "other"
        return self._stored[name]


def steps_line(steps: Columns, names: PhaseNames, unix_time_at_zero: float) -> dict[str, Any]:
    """`unix_time_at_zero` is the time at which `perf_counter` read 0."""
    numbers, starts, totals, betweens, phases = steps
    origin = starts[0]
    # `round` would take twice as long, and that shows in the budget of a short step.
    line = {
        "time": round(unix_time_at_zero + origin, 6),
        "step": list(numbers),
        "start": [floor((start - origin) * 1e6 + 0.5) for start in starts],
        "total": [floor(seconds * 1e6 + 0.5) for seconds in totals],
        "between": [None if seconds is None else floor(seconds * 1e6 + 0.5) for seconds in betweens],
        "phases": _phase_columns(phases, names),
    }
    if None in phases:
        line["has_phases"] = [0 if each is None else 1 for each in phases]
    return line


def _phase_columns(steps: Sequence[Mapping[str, float] | None], names: PhaseNames) -> dict[str, list[int | None]]:
    columns: dict[str, list[int | None]] = {}
    timed = [(index, phases) for index, phases in enumerate(steps) if phases]
    # The last step sets the order of the phases, since a first step may lack some.
    for index, phases in reversed(timed):
        for name, seconds in phases.items():
            stored = names.stored(name)
            if stored not in columns:
                columns[stored] = [None] * len(steps)
            column = columns[stored]
            column[index] = (column[index] or 0) + round(seconds * 1e6)
    return columns

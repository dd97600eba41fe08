"""Holds what a gauge showed at each interval, until the window ends.

Code that runs once a second has left the processor's caches, and is ten times as slow as usual. So a poll only notes
its number, and all that is made of the numbers is made once a window.
"""

from __future__ import annotations

from collections.abc import Mapping

from envtrack.model.window import Stats
from envtrack.runtime import clock

_REST_S = 3.0


class Polls:
    """Owns one gauge's values in the open window. Only the sources of one name may use it."""

    def __init__(self) -> None:
        self._seconds: dict[int, float] = {}
        self._polled_at: float | None = None

    def add(self, value: int) -> None:
        """It stands for the time since the last poll. The very first stands for no time."""
        now, last = clock.monotonic(), self._polled_at
        self._polled_at = now
        self._seconds[value] = self._seconds.get(value, 0.0) + (0.0 if last is None else now - last)

    def take(self) -> dict[int, float]:
        """The seconds for each value. It is empty if there has been no poll since the last call."""
        seconds, self._seconds = self._seconds, {}
        return seconds


class Rest:
    """Counts the intervals in which a steady gauge is not polled, so that it is polled every three seconds."""

    def __init__(self, interval_s: float) -> None:
        self._intervals = int(_REST_S / interval_s)
        self._intervals_left = 0

    def begin(self) -> None:
        self._intervals_left = self._intervals

    def goes_on(self) -> bool:
        """Ask this once at every interval."""
        self._intervals_left -= 1
        return self._intervals_left > 0


def stats_of(seconds: Mapping[int, float]) -> Stats:
    """Of what `Polls.take` gave, which must not be empty."""
    low, high, total_s = float(min(seconds)), float(max(seconds)), sum(seconds.values())
    if low == high or not total_s:
        return Stats(low, (low + high) / 2, high)
    return Stats(low, sum([value * each_s for value, each_s in seconds.items()]) / total_s, high)


def in_units(stats: Stats, unit: float) -> Stats:
    return Stats(stats.min / unit, stats.mean / unit, stats.max / unit)


def as_percentage(stats: Stats, whole: float) -> Stats:
    return Stats(100 * stats.min / whole, 100 * stats.mean / whole, 100 * stats.max / whole)

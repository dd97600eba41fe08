"""When sources are called: at every interval, at the end of every window, or after a rest of their own."""

from __future__ import annotations

import math

from envtrack.plugins.hookspecs import Source
from envtrack.runtime import clock

_CPU_A_TURN_S = 0.002
_LONGEST_UNATTENDED_S = 10.0
_EARLY = 0.01  # of an interval


class WindowSource(Source):
    """A built-in source that is called at the end of every window, whatever that costs, so that no window lacks it."""

    __slots__ = ()


def rest_s(every_s: float, cpu_s: float) -> float:
    """A plugin's costly source is called less often: if a call needs 6 ms of CPU, it rests three times `every_s`."""
    return every_s * max(math.ceil(cpu_s / _CPU_A_TURN_S), 1)


class Schedule:
    """Holds when the intervals began and when the window ends. The sampling loop's thread changes it; any may read it.

    A *round* is a sample that the loop's own thread attends: the one that ends a window, and one at least every ten
    seconds, to notice a source that hangs. The intervals in between are *ticks*, which the worker's thread takes alone,
    since waking a second thread would cost as much as the readings do. What a stopped process missed is not made up.
    """

    def __init__(self, interval_s: float, window_s: float) -> None:
        self._interval_s = interval_s
        self._window_s = window_s
        self.restart()

    def restart(self) -> None:
        self._began_at = now = clock.monotonic()
        self._window_ends_at = now + self._window_s
        self._plan_round(now)

    @property
    def round_in_s(self) -> float:
        return max(self._round_at - clock.monotonic(), 0.0)

    @property
    def interval_left_s(self) -> float:
        now = clock.monotonic()
        return self._began_at + self._next_interval(now) * self._interval_s - now

    def _next_interval(self, now: float) -> int:
        """Its number since the beginning. A wait may end a moment early, which must not make two samples of one."""
        return math.floor((now - self._began_at) / self._interval_s + _EARLY) + 1

    def tick_in_s(self) -> float | None:
        """None if the next sample is a round's."""
        left_s = self.interval_left_s
        return left_s if left_s < self.round_in_s - self._interval_s / 2 else None

    def begin_round(self) -> bool:
        """Whether this round ends a window. The sample that is nearest to the window's end does."""
        now = clock.monotonic()
        overdue_s = now + self._interval_s / 2 - self._window_ends_at
        ends_window = overdue_s >= 0
        if ends_window:
            self._window_ends_at += (overdue_s // self._window_s + 1) * self._window_s
        self._plan_round(now)
        return ends_window

    def _plan_round(self, now: float) -> None:
        wanted_at = min(self._window_ends_at, now + _LONGEST_UNATTENDED_S)
        nearest = round((wanted_at - self._began_at) / self._interval_s)
        self._round_at = self._began_at + max(nearest, self._next_interval(now)) * self._interval_s

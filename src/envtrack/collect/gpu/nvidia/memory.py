"""The memory that all processes use on a GPU.

The query takes ten times as long as the other polls. Frameworks keep what they have allocated, so once a training is
under way, the answer seldom changes. It is then asked less often, unless the power shows that the GPU's work changes.
"""

from __future__ import annotations

from envtrack.collect.counters import MEGABYTE
from envtrack.collect.gpu.nvidia import nvml, queries
from envtrack.collect.gpu.nvidia.power import Power
from envtrack.collect.polls import Polls, Rest, as_percentage, in_units, stats_of
from envtrack.model.window import Stats
from envtrack.runtime import clock

_STEADY_AFTER_S = 30.0


class Memory:
    """Holds the answers of the open window, and when they last changed. One thread at a time reads a GPU."""

    def __init__(self, gpu: nvml.Device, interval_s: float, power: Power | None = None) -> None:
        self._query = queries.Query(gpu, queries.USED_BYTES)
        self._polls = Polls()
        self._power = power
        self._rest = Rest(interval_s)
        self._is_up_to_date = True
        self.latest_bytes: int | None = None
        self.changed_at = 0.0

    def poll(self) -> None:
        """Call this at every interval, after the power's `poll`."""
        power_is_steady = self._power is not None and self._power.is_steady
        is_steady = self.latest_bytes is not None and clock.monotonic() - self.changed_at >= _STEADY_AFTER_S
        self._is_up_to_date = not (is_steady and power_is_steady and self._rest.goes_on())
        if self._is_up_to_date:
            self._read()

    def of_window(self) -> dict[str, Stats]:
        if not self._is_up_to_date:  # this window may be the run's last
            self._is_up_to_date = True
            self._read()
        seconds = self._polls.take()
        if not seconds or not (total := self._query.buffer.total):
            return {}
        used = stats_of(seconds)
        return {
            "memory_usage_megabytes": in_units(used, MEGABYTE),
            "memory_usage_percentage": as_percentage(used, total),
        }

    def now(self) -> dict[str, Stats]:
        self._read()
        return self.of_window()

    def _read(self) -> None:
        before, self.latest_bytes = self.latest_bytes, None
        used = self._query.ask()
        if not self._query.buffer.total:
            raise nvml.Unsupported("not supported")
        if used != before:
            self.changed_at = clock.monotonic()
        self.latest_bytes = used
        self._polls.add(used)
        self._rest.begin()

"""A GPU's power and energy.

The driver's energy counter takes 3.5 ms to read, and the power 10 µs. Where the power is a mean over the last second
and is read at least that often, its sum is the energy. Elsewhere the sum would miss what lies between two readings,
so the counter is read.
"""

from __future__ import annotations

import contextlib

from envtrack.collect.counters import Counters
from envtrack.collect.gpu.nvidia import nvml, queries
from envtrack.collect.gpu.remembered import remembered
from envtrack.collect.polls import Polls, as_percentage, in_units, stats_of
from envtrack.model.errors import Unknown
from envtrack.model.window import Increment, Reading
from envtrack.runtime import clock

_AVERAGED_OVER_S = 1.0
_LAST_CAPABILITY_WITH_INSTANT_POWER = (8, 0)  # the A100's
_LIMIT_FRESH_S = 60.0
_MOST_STEADY_CHANGE = 0.05


class Power:
    """Holds the power limit and the last readings. One thread at a time reads a GPU."""

    def __init__(self, gpu: nvml.Device, interval_s: float) -> None:
        self._gpu = gpu
        self._interval_s = interval_s
        self._query = queries.Query(gpu, queries.MILLIWATTS)
        self._polls = Polls()
        self._latest_milliwatts: int | None = None
        self.is_steady = False
        """Whether the latest poll was within 5% of the one before."""
        self._limit_watts: float | None = None
        self._limit_read_at: float | None = None
        self._counters = Counters()
        self._counter_has_moved = False

    @remembered
    def _sum_is_energy(self) -> bool:
        try:
            is_averaged = tuple(self._gpu.ask("GetCudaComputeCapability")) > _LAST_CAPABILITY_WITH_INSTANT_POWER
        except nvml.Unsupported:
            return False
        return is_averaged and self._interval_s <= _AVERAGED_OVER_S

    def poll(self) -> None:
        self.is_steady = False
        milliwatts, before = self._query.ask(), self._latest_milliwatts
        self.is_steady = before is not None and abs(milliwatts - before) <= _MOST_STEADY_CHANGE * before
        self._latest_milliwatts = milliwatts
        self._polls.add(milliwatts)

    def of_window(self) -> dict[str, Reading]:
        seconds = self._polls.take()
        if not seconds:
            return {}
        watts, polled_s = in_units(stats_of(seconds), 1000), sum(seconds.values())
        readings: dict[str, Reading] = {"power_usage_watts": watts}
        if limit_watts := self._limit():
            readings["power_usage_percentage"] = as_percentage(watts, limit_watts)
        if polled_s and self._sum_is_energy:
            readings["energy_joules"] = Increment(watts.mean * polled_s)
        return readings

    def _limit(self) -> float | None:
        now = clock.monotonic()
        if self._limit_read_at is None or now - self._limit_read_at >= _LIMIT_FRESH_S:
            self._limit_read_at = now
            with contextlib.suppress(Unknown):  # the polls are still good, and they report a GPU that is lost
                self._limit_watts = self._gpu.ask("GetEnforcedPowerLimit") / 1000
        return self._limit_watts

    def counted_energy(self) -> dict[str, float]:
        power_is_readable = self._latest_milliwatts is not None
        if power_is_readable and self._sum_is_energy:
            return {}
        gain = self._counters.gain("energy", self._gpu.ask("GetTotalEnergyConsumption"))
        if gain is None:
            return {}
        # The counter moves about ten times a second. Until it first does, the energy is unknown, not zero.
        self._counter_has_moved |= gain.amount > 0
        return {"energy_joules": Increment(gain.amount / 1000)} if self._counter_has_moved else {}

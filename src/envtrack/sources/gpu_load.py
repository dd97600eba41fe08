"""The cheap readings of a GPU, taken at every interval."""

from __future__ import annotations

import contextlib
import time

from envtrack.hardware import nvml
from envtrack.hardware.remembered import remembered
from envtrack.model.window import Increment, Reading, Stats
from envtrack.sources.counters import MEGABYTE, Counters

_UTILIZATION_SAMPLES, _CORE_SENSOR, _SM_CLOCK = 1, 0, 1
_LONGEST_SAMPLE_PERIOD_S = 1.5
_POWER_LIMIT_FRESH_S = 60.0
# reason: (its bits among the clock event reasons, the fields that count its nanoseconds)
_THROTTLES = {
    "thermal": (0x60, (269, 270)),
    "power_brake": (0x80, (271,)),
    "hardware": (0x08, ()),
    "power_cap": (0x04, (74,)),
}
_THROTTLE_FIELDS = tuple(field for _, fields in _THROTTLES.values() for field in fields)
_FIRST_DRIVER_WITH_THROTTLE_FIELDS = 580  # earlier drivers give some of these numbers another meaning


class Load:
    def __init__(self, gpu: nvml.Gpu) -> None:
        self._gpu = gpu
        self._counters = Counters()
        self._newest_us = 0
        self._held: tuple[float, float] | None = None  # the buffer's last value, and when we saw it
        self._read_at: float | None = None
        self._has_buffer = True
        self._limit: tuple[float | None, float] = (None, -_POWER_LIMIT_FRESH_S)
        self._working_names: dict[str, str] = {}

    def _ask_new_or_old(self, new: str, old: str, *arguments: object) -> int:
        """CUDA 13 renamed some calls. Old drivers lack the new name, and future ones may lack the old."""
        try:
            answer: int = self._gpu.ask(self._working_names.get(new, new), *arguments)
        except nvml.Unsupported:
            self._working_names[new] = old
            answer = self._gpu.ask(old, *arguments)
        return answer

    def _buffered(self, now: float) -> list[float]:
        """All that the driver has sampled since our last call. Polling alone would miss most of a bursty load."""
        wall_us = int(time.time() * 1e6)
        if not self._newest_us or self._newest_us > wall_us + 1e6:  # the first call, or the clock was set back
            self._newest_us = wall_us
        try:
            kind, samples = self._gpu.ask("GetSamples", _UTILIZATION_SAMPLES, self._newest_us)
        except nvml.NothingYet:
            samples = []
        except nvml.Unsupported:
            self._has_buffer = False
            return []
        fresh = [
            (each.timeStamp, nvml.number(kind, each.sampleValue))
            for each in samples
            if each.timeStamp > self._newest_us
        ]
        if fresh:
            self._newest_us, newest = max(fresh)
            self._held = (newest, now)
            return [value for _, value in fresh]
        return [self._held[0]] if self._held and now - self._held[1] < _LONGEST_SAMPLE_PERIOD_S else []

    def utilization(self) -> dict[str, Reading]:
        now = time.monotonic()
        values = (self._has_buffer and self._buffered(now)) or [self._gpu.ask("GetUtilizationRates").gpu]
        readings: dict[str, Reading] = {
            "utilization_percentage": Stats(min(values), sum(values) / len(values), max(values))
        }
        if self._read_at is not None:
            readings["idle_seconds"] = Increment((now - self._read_at) * values.count(0) / len(values))
        self._read_at = now
        return readings

    def memory(self) -> dict[str, float]:
        memory = self._gpu.memory()
        if not memory.total:
            raise nvml.Unsupported("not supported")
        return {
            "memory_usage_megabytes": memory.used / MEGABYTE,
            "memory_usage_percentage": 100 * memory.used / memory.total,
        }

    def power(self) -> dict[str, float]:
        milliwatts = self._gpu.ask("GetPowerUsage")
        if time.monotonic() - self._limit[1] >= _POWER_LIMIT_FRESH_S:
            self._limit = (None, time.monotonic())
            with contextlib.suppress(nvml.Unsupported):
                self._limit = (self._gpu.ask("GetEnforcedPowerLimit"), time.monotonic())
        limit = self._limit[0]
        return {"power_usage_watts": milliwatts / 1000} | (
            {"power_usage_percentage": 100 * milliwatts / limit} if limit else {}
        )

    def energy(self) -> dict[str, float]:
        gain = self._counters.gain("energy", self._gpu.ask("GetTotalEnergyConsumption"))
        # The counter moves about ten times a second. Until it does, the energy is unknown, not zero.
        return {"energy_joules": Increment(gain.amount / 1000)} if gain and gain.amount else {}

    def temperature(self) -> dict[str, float]:
        return {"temperature_celsius": self._ask_new_or_old("GetTemperatureV", "GetTemperature", _CORE_SENSOR)}

    def sm_clock(self) -> dict[str, float]:
        return {"sm_clock_megahertz": self._gpu.ask("GetClockInfo", _SM_CLOCK)}

    @remembered
    def _counts_throttling(self) -> bool:
        try:
            return nvml.driver_branch() >= _FIRST_DRIVER_WITH_THROTTLE_FIELDS and None not in self._gpu.fields(
                *_THROTTLE_FIELDS
            )
        except nvml.Unsupported:
            return False

    def throttling(self) -> dict[str, float]:
        """From the driver's counters, which catch what polling misses; without them, from the reasons now in force."""
        reasons = self._ask_new_or_old("GetCurrentClocksEventReasons", "GetCurrentClocksThrottleReasons")
        counts = self._gpu.fields(*_THROTTLE_FIELDS) if self._counts_throttling else []
        gains = {
            field: self._counters.gain(str(field), count)
            for field, count in zip(_THROTTLE_FIELDS, counts, strict=False)
        }
        shares = {}
        for name, (bits, fields) in _THROTTLES.items():
            counted = [gain.per_second / 1e7 for field in fields if (gain := gains.get(field))]
            shares[name] = min(max(counted), 100.0) if counted else 100.0 * bool(reasons & bits)
        readings = {f"throttle_{name}_percentage": share for name, share in shares.items()}
        del shares["power_cap"]  # routine under load
        return {**readings, "throttled_percentage": max(shares.values())}

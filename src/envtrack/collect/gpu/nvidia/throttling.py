"""The share of time for which a GPU is slowed down, by reason.

The reasons in force take 10 µs to read, and are polled. The driver's counters of throttled time catch what falls
between two polls, but take 1 ms. They are read once a window while there is trouble, and else once a minute.
"""

from __future__ import annotations

from envtrack.collect.counters import Counters
from envtrack.collect.gpu.nvidia import nvml, queries
from envtrack.collect.gpu.nvidia.gauges import Gauge
from envtrack.collect.gpu.remembered import remembered
from envtrack.runtime import clock

# Bits of the clock event reasons
_POWER_CAP, _HARDWARE, _SOFTWARE_THERMAL, _HARDWARE_THERMAL, _POWER_BRAKE = 0x04, 0x08, 0x20, 0x40, 0x80
_THERMAL = _SOFTWARE_THERMAL | _HARDWARE_THERMAL
_TROUBLE = _THERMAL | _HARDWARE | _POWER_BRAKE  # not the power cap, which is in force under any full load
# The fields that count nanoseconds of software thermal, hardware thermal and power brake slowdown
_FIELDS = (269, 270, 271)
_FIRST_DRIVER_WITH_FIELDS = 580  # earlier drivers give some of these numbers another meaning
_COUNTERS_FRESH_S = 60.0


class Throttling:
    """Holds the polls of the open window, and the counters. One thread at a time reads a GPU."""

    def __init__(self, gpu: nvml.Device) -> None:
        self._gpu = gpu
        self.gauge = Gauge(gpu, queries.THROTTLING_REASONS)
        self._seconds: dict[int, float] = {}  # of the last window, by the reasons that were in force
        self._counters = Counters()
        self._counters_due_at = 0.0
        self._counters_exist = True

    def of_window(self) -> dict[str, float]:
        self._seconds = self.gauge.polls.take()
        if not self._seconds:
            return {}
        shares = {
            "thermal": self._polled(_THERMAL),
            "power_brake": self._polled(_POWER_BRAKE),
            "hardware": self._polled(_HARDWARE),
        }
        throttled = self._polled(_TROUBLE)
        software_thermal, hardware_thermal, power_brake = self._counted()
        if software_thermal or hardware_thermal or power_brake:
            # Heat and the power brake set the hardware bit too, and their counters know better than the polls.
            other_hardware = self._polled(_HARDWARE, unless=_HARDWARE_THERMAL | _POWER_BRAKE)
            shares = {
                "thermal": max(software_thermal, hardware_thermal),
                "power_brake": power_brake,
                "hardware": max(hardware_thermal, power_brake, other_hardware),
            }
            throttled = max(shares.values())
        shares["power_cap"] = self._polled(_POWER_CAP)
        readings = {f"throttle_{reason}_percentage": share for reason, share in shares.items()}
        return {**readings, "throttled_percentage": throttled}

    def _polled(self, bits: int, unless: int = 0) -> float:
        """The percentage of the window in which the polls saw one of `bits`, and none of `unless`."""
        seen = [seconds for reasons, seconds in self._seconds.items() if reasons & bits and not reasons & unless]
        if len(seen) == len(self._seconds):  # also right for a first poll, which stands for no time
            return 100.0
        return 100 * sum(seen) / sum(self._seconds.values()) if any(seen) else 0.0

    @remembered
    def _driver_has_fields(self) -> bool:
        return nvml.driver_branch() >= _FIRST_DRIVER_WITH_FIELDS

    def _counted(self) -> list[float]:
        """The percentage of time that each field gained. All are 0 when the counters are not read."""
        percentages = [0.0] * len(_FIELDS)
        polls_saw_trouble = any(reasons & _TROUBLE for reasons in self._seconds)
        is_due = polls_saw_trouble or clock.monotonic() >= self._counters_due_at
        if not (is_due and self._counters_exist and self._driver_has_fields):
            return percentages
        try:
            counts = self._gpu.fields(*_FIELDS)
        except nvml.Unsupported:
            counts = [None]
        if None in counts:
            self._counters_exist = False
            return percentages
        window_s = sum(self._seconds.values())
        for place, count in enumerate(counts):
            if gain := self._counters.gain(str(place), count):
                # Trouble that only this window's polls saw belongs to it. Otherwise it may lie anywhere in the gap.
                seconds = window_s if polls_saw_trouble and window_s else gain.seconds
                percentages[place] = min(100 * gain.amount / 1e9 / seconds, 100.0)
        self._counters_due_at = 0.0 if any(percentages) else clock.monotonic() + _COUNTERS_FRESH_S
        return percentages

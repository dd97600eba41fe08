"""Readings, and the windows that they are folded into."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

GPU_METRIC = re.compile(r"gpu_(\d+)_(.+)")
"""Splits `gpu_0_power_usage_watts` into the job's GPU number and the quantity."""
_BUILT_IN = re.compile(
    r"gpu_(\d+_\w+|utilization_percentage)|cpu_\w+_percentage|system_memory_\w+|job_(cpu_cores|memory_megabytes|processes)"
    r"|(disk|network|paging)_\w+_(megabytes|percentage|per_second)|(interrupts|context_switches)_per_second"
)


def is_built_in(metric: str) -> bool:
    """False for a plugin's metric."""
    return bool(_BUILT_IN.fullmatch(metric))


class Increment(float):
    """How much a counter grew since the source was last sampled. Increments are summed; plain numbers are averaged."""


class Stats(NamedTuple):
    """A quantity over a stretch of time."""

    min: float
    mean: float
    max: float


Reading = float | Stats


class Window(NamedTuple):
    """The samples of `duration_s` seconds up to the Unix time `end`. What was not read is absent."""

    end: float
    duration_s: float
    means: Mapping[str, float]
    peaks: Mapping[str, float]
    """Only those above their mean."""
    sums: Mapping[str, float]

    def peak(self, name: str) -> float:
        return self.peaks.get(name, self.means[name])


class Event(NamedTuple):
    """What the monitor saw: a `problem` with a source, a rank's `exit` (by pid), or the trainer's `death`."""

    time: float
    kind: str
    subject: str = ""
    text: str = ""


class Fold:
    """Accumulates readings in constant memory. Means are weighted by the time that each reading stands for."""

    def __init__(self) -> None:
        self.sums: dict[str, float] = {}
        self._gauges: dict[str, list[float]] = {}  # weight, weighted sum, min, max

    def __bool__(self) -> bool:
        return bool(self._gauges or self.sums)

    def add(self, readings: Mapping[str, Reading], weight_s: float) -> None:
        weight_s = max(weight_s, 1e-6)
        for name, reading in readings.items():
            if isinstance(reading, Increment):
                self.sums[name] = self.sums.get(name, 0.0) + reading
                continue
            low, mean, high = reading if isinstance(reading, Stats) else (reading, reading, reading)
            gauge = self._gauges.get(name)
            if gauge is None:
                self._gauges[name] = [weight_s, mean * weight_s, low, high]
                continue
            gauge[0] += weight_s
            gauge[1] += mean * weight_s
            if low < gauge[2]:
                gauge[2] = low
            if high > gauge[3]:
                gauge[3] = high

    def add_window(self, window: Window) -> None:
        self.add({name: Stats(mean, mean, window.peak(name)) for name, mean in window.means.items()}, window.duration_s)
        self.add({name: Increment(amount) for name, amount in window.sums.items()}, window.duration_s)

    def stats(self) -> dict[str, Stats]:
        # Clamping undoes rounding, so that the mean of a constant is that constant.
        return {
            name: Stats(low, min(max(total / weight, low), high), high)
            for name, (weight, total, low, high) in self._gauges.items()
        }

    def window(self, end: float, duration_s: float) -> Window:
        stats = self.stats()
        means = {name: each.mean for name, each in stats.items()}
        peaks = {name: each.max for name, each in stats.items() if each.max > each.mean}
        return Window(end, duration_s, means, peaks, dict(self.sums))

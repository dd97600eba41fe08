"""The readings of a GPU that are polled at every interval, and given as a window's lowest, mean and highest."""

from __future__ import annotations

from envtrack.collect.gpu.nvidia import nvml, queries
from envtrack.collect.polls import Polls, stats_of
from envtrack.model.window import Stats


class Gauge:
    """Holds a query, and its answers in the open window. One thread at a time reads a GPU."""

    def __init__(self, gpu: nvml.Device, calls: tuple[queries.Call, ...]) -> None:
        self._query = queries.Query(gpu, calls)
        self.polls = Polls()

    def poll(self) -> None:
        self.polls.add(self._query.ask())

    def of_window(self, name: str) -> dict[str, Stats]:
        seconds = self.polls.take()
        return {name: stats_of(seconds)} if seconds else {}


def memory_clock(gpu: nvml.Device) -> dict[str, float]:
    return {"memory_clock_megahertz": gpu.ask("GetClockInfo", queries.MEMORY_CLOCK)}

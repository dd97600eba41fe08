"""The built-in sources of the host and the job's processes. Percentages are of what the job may use."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import psutil

from envtrack.collect.counters import MEGABYTE, Counters
from envtrack.collect.host import linux, machine_memory
from envtrack.collect.host.cgroups import Cgroup
from envtrack.collect.host.job_load import JobLoad
from envtrack.collect.host.process_tree import ProcessTree
from envtrack.collect.polls import Polls, as_percentage, in_units, stats_of
from envtrack.collect.schedule import WindowSource
from envtrack.model.errors import Unknown
from envtrack.model.window import Increment, Stats
from envtrack.plugins.hookspecs import Source, hookimpl
from envtrack.settings import Settings

_SCHEDULING_PERIOD_S = 0.1


@hookimpl
def envtrack_sources(settings: Settings, pids: Sequence[int]) -> Iterator[Source]:
    host = Host(Cgroup(pids[0] if pids else "self"), _bound_cores(pids))
    yield Source("memory", host.poll_memory)  # at every interval, to see its peaks
    yield WindowSource("memory", host.memory)
    # The rest are counters, which miss nothing between two readings, or change slowly.
    yield WindowSource("cpu", host.cpu)
    yield WindowSource("traffic", host.traffic)
    yield WindowSource("disk", _disk)  # apart, as a network file system can hang
    yield WindowSource("cgroup", host.out_of_memory)
    yield from rdma_sources()
    if pids:
        yield WindowSource("job", JobLoad(ProcessTree(pids)).sample)
    if "system" in settings.metrics:
        yield Source("system", host.system)


def rdma_sources() -> Iterator[Source]:
    if linux.has_rdma():
        from envtrack.collect.host.rdma.source import Traffic  # most machines never need it

        yield WindowSource("rdma", Traffic().sample)


def _bound_cores(pids: Sequence[int]) -> list[int] | None:
    """The cores that the job is bound to; None if it may use them all."""
    try:
        cores = sorted({core for pid in pids for core in psutil.Process(pid).cpu_affinity() or ()})
    except (AttributeError, psutil.Error):  # macOS has no affinity
        return None
    machine = psutil.cpu_count() or 0
    # With some cores offline, their numbers no longer match psutil's list.
    return cores if 0 < len(cores) < machine and cores[-1] < machine else None


def _total_s(times: Any) -> float:
    """Linux counts a guest's time in `user` as well."""
    return float(sum(times) - getattr(times, "guest", 0) - getattr(times, "guest_nice", 0))


def _disk() -> dict[str, float]:
    usage = shutil.disk_usage(os.curdir)
    return {
        "disk_usage_megabytes": usage.used / MEGABYTE,
        "disk_usage_percentage": 100 * usage.used / max(usage.used + usage.free, 1),
        "disk_available_megabytes": usage.free / MEGABYTE,
    }


def _hardware(kind: str, devices: dict[str, Any]) -> list[Any]:
    """Without partitions, bridges and the like, which count the same bytes again. A container has only those."""
    physical = [counters for name, counters in devices.items() if linux.is_physical(kind, name)]
    return physical or [counters for name, counters in devices.items() if not name.lower().startswith("lo")]


class Host:
    """Holds the last values of the host's counters. Each method is a source with counters of its own, on any thread."""

    def __init__(self, cgroup: Cgroup, cores: list[int] | None = None) -> None:
        self._cgroup = cgroup
        self._cores = cores
        self._core_count = len(cores) if cores else psutil.cpu_count() or 0
        self._counters = Counters()
        self._last_cpu: dict[str, float] = {}
        self._meminfo = linux.KeptOpen(linux.MEMINFO)
        self._used_bytes = Polls()
        self._usable_bytes = 0

    def _shares(self, whole_name: str, whole: float, parts: dict[str, float]) -> dict[str, float]:
        """What percentage of one counter's gain each of the others gained."""
        total = self._counters.gain(whole_name, whole)
        gains = {name: self._counters.gain(name, value) for name, value in parts.items()}
        if not total or not total.amount:
            return {}
        return {name: min(100 * gain.amount / total.amount, 100.0) for name, gain in gains.items() if gain}

    def cpu(self) -> dict[str, float]:
        """A window too short for the kernel's counters to move, as a run's last can be, repeats the figures before."""
        elapsed = self._counters.gain("time", 0)
        is_short = elapsed is None or elapsed.seconds < 2 * _SCHEDULING_PERIOD_S
        readings = self._cpu_throttled(is_short) | self._cpu_utilization()
        self._last_cpu = self._last_cpu | readings if is_short else readings
        return self._last_cpu

    def _cpu_throttled(self, is_short: bool) -> dict[str, float]:
        name, periods = "cpu_throttled_percentage", self._cgroup.cpu_periods()
        if not periods:
            return {}
        shares = self._shares("periods", periods[0], {name: periods[1]})
        return shares if shares or is_short else {name: 0.0}  # the kernel counts no periods while the job is idle

    def _cpu_utilization(self) -> dict[str, float]:
        name, quota, used_s = "cpu_utilization_percentage", self._cgroup.quota_cores, self._cgroup.cpu_used_s()
        if quota and quota < self._core_count and used_s is not None:
            gain = self._counters.gain(name, used_s)
            if gain and gain.seconds >= _SCHEDULING_PERIOD_S / 4:
                return {name: min(100 * gain.per_second / quota, 100.0)}
            return {}
        if self._cores:
            every_core = psutil.cpu_times(percpu=True)
            times = [every_core[core] for core in self._cores]
        else:
            times = [psutil.cpu_times()]
        total = sum(map(_total_s, times))
        busy = total - sum(each.idle + getattr(each, "iowait", 0) for each in times)
        # Rounded, so that idleness cannot look like a counter that went back.
        return self._shares("cpu", round(total, 4), {name: round(busy, 4)})

    @cached_property
    def _memory_limit_bytes(self) -> int | None:
        """The cgroup's limit, if that is less than the machine has."""
        limit = self._cgroup.memory_limit_bytes
        return limit if limit and limit < psutil.virtual_memory().total else None

    def poll_memory(self) -> dict[str, float]:
        """Its values come with the window's."""
        limit = self._memory_limit_bytes
        used = self._cgroup.memory_used_bytes() if limit else None
        if limit is None or used is None:
            used, limit = machine_memory.used_and_total_bytes(self._meminfo)
        self._usable_bytes = limit
        self._used_bytes.add(used)
        return {}

    def memory(self) -> dict[str, Stats]:
        seconds = self._used_bytes.take()
        if not seconds:
            return {}
        used = stats_of(seconds)
        return {
            "system_memory_usage_megabytes": in_units(used, MEGABYTE),
            "system_memory_usage_percentage": as_percentage(used, self._usable_bytes),
        }

    def out_of_memory(self) -> dict[str, Unknown]:
        kills = self._counters.gain("oom", self._cgroup.oom_kills())
        text = "the kernel killed a process of this job's cgroup for lack of memory"
        return {"": Unknown(text)} if kills and kills.amount else {}

    def traffic(self) -> dict[str, float]:
        readings: dict[str, float] = {}
        if disks := _hardware("block", psutil.disk_io_counters(perdisk=True, nowrap=False) or {}):
            for name, field in (("read", "read_bytes"), ("write", "write_bytes")):
                total = sum(getattr(disk, field) for disk in disks)
                readings |= self._counters.rate(f"disk_{name}_megabytes_per_second", total, MEGABYTE)
        if cards := _hardware("net", psutil.net_io_counters(pernic=True, nowrap=False)):
            for name, field in (("receive", "bytes_recv"), ("transmit", "bytes_sent")):
                if gain := self._counters.gain(name, sum(getattr(card, field) for card in cards)):
                    readings[f"network_{name}_megabytes"] = Increment(gain.amount / MEGABYTE)
                    readings[f"network_{name}_megabytes_per_second"] = gain.per_second / MEGABYTE
        return readings

    def system(self) -> dict[str, float]:
        """The whole machine, whatever the job's limits."""
        times, kernel, swap = psutil.cpu_times(), psutil.cpu_stats(), psutil.swap_memory()
        spent = times._asdict()
        states = {
            "user": ("user", "nice"),
            "system": ("system", "irq", "softirq"),
            "idle": ("idle",),
            "wait": ("iowait",),
        }
        parts = {
            f"cpu_{state}_percentage": round(sum(spent.get(field, 0) for field in fields), 4)
            for state, fields in states.items()
            if fields[0] in spent
        }
        return {
            **self._shares("machine", round(_total_s(times), 4), parts),
            **self._counters.rate("paging_in_megabytes_per_second", swap.sin, MEGABYTE),
            **self._counters.rate("paging_out_megabytes_per_second", swap.sout, MEGABYTE),
            **self._counters.rate("interrupts_per_second", kernel.interrupts),
            **self._counters.rate("context_switches_per_second", kernel.ctx_switches),
        }

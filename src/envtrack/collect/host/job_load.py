"""What the job's own processes use: cores and memory, and how long the trainer waits for a core."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping

import psutil

from envtrack.collect.counters import MEGABYTE, Counters
from envtrack.collect.host import linux, machine_memory
from envtrack.collect.host.process_tree import ProcessTree
from envtrack.runtime import clock

# The CPU time that counting the job's memory may take a window, on average.
_COUNTING_S = 0.00025
_COUNTING_AFTER_CHANGE_S = 0.005  # while there is a sign that the last count is out of date
_UNEXPLAINED_GROWTH_BYTES = 1e9


class JobLoad:
    """Holds the job's counters. It is one source, and so is used by one thread at a time."""

    def __init__(self, tree: ProcessTree) -> None:
        self._tree = tree
        self._counters = Counters()
        self._memory = JobMemory()

    def sample(self) -> dict[str, float | None]:
        cpu_s, allocated = 0.0, {}
        for process in self._tree.members():
            with contextlib.suppress(psutil.Error):
                times = process.cpu_times()
                cpu_s += times.user + times.system + times.children_user + times.children_system
                pages = process.memory_info()
                if pages.rss:  # a zombie has none
                    allocated[process] = pages.rss - getattr(pages, "shared", 0)
        if not allocated:
            return {}
        memory = self._memory.total_bytes(allocated)
        return {
            "job_processes": len(allocated),
            "job_memory_megabytes": memory / MEGABYTE if memory else None,
            "trainer_core_wait_percentage": self._core_wait_percentage(),
            **self._counters.rate("job_cpu_cores", cpu_s),
        }

    def _core_wait_percentage(self) -> float | None:
        """Of several ranks the worst, since the others wait for it."""
        gains = (self._counters.gain(f"wait {pid}", linux.core_wait_s(pid)) for pid in self._tree.roots)
        return max((min(100 * gain.per_second, 100.0) for gain in gains if gain), default=None)


class JobMemory:
    """The job's memory, with each page counted once however many processes share it. Its JobLoad's thread uses it.

    To count that, the kernel walks every page, which takes about 10 ms a gigabyte. So a large job is counted seldom,
    and in between this holds the last count and adds what the counted processes have allocated or freed since.
    """

    def __init__(self) -> None:
        self._meminfo = linux.KeptOpen(linux.MEMINFO)
        self._counted_bytes = 0
        self._allocated_at_count: Mapping[psutil.Process, int] = {}
        self._machine_bytes_at_count = 0
        self._owed_s = 0.0  # what the last count took, less the allowances of the windows since

    def total_bytes(self, allocated: Mapping[psutil.Process, int]) -> int | None:
        """`allocated` is each process's resident memory, without files and shared memory."""
        before = self._allocated_at_count
        machine_bytes, _ = machine_memory.used_and_total_bytes(self._meminfo)
        growth = sum(size - before[process] for process, size in allocated.items() if process in before)
        # A worker that writes to a shared page gets a copy. Its own size stays the same, and the machine's grows.
        machine_grew_more = machine_bytes - self._machine_bytes_at_count > growth + _UNEXPLAINED_GROWTH_BYTES
        is_out_of_date = machine_grew_more or allocated.keys() != before.keys()
        self._owed_s -= _COUNTING_AFTER_CHANGE_S if is_out_of_date else _COUNTING_S
        if self._owed_s <= 0:
            self._count(allocated)
            self._allocated_at_count, self._machine_bytes_at_count = allocated, machine_bytes
            return self._counted_bytes or None
        if not self._counted_bytes:
            return None
        return max(self._counted_bytes + growth, *allocated.values())  # the job has no less than its largest process

    def _count(self, processes: Iterable[psutil.Process]) -> None:
        cpu_before_s = clock.thread_cpu()
        self._counted_bytes = 0
        for process in processes:
            with contextlib.suppress(psutil.Error):
                pages = process.memory_full_info()
                # The proportional size divides each shared page among its users. Only Linux has it.
                self._counted_bytes += getattr(pages, "pss", pages.uss)
        self._owed_s = clock.thread_cpu() - cpu_before_s

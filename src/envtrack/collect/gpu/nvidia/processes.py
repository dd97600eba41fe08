"""Who uses a GPU: the job's own memory, and other processes' share of its time.

In a container the driver may give the host's pids, or sizes of 0, or leave other containers' processes out of its
list. Whenever the job's processes cannot be told from the others, the reading is absent.
"""

from __future__ import annotations

from collections import defaultdict

from envtrack.collect.counters import MEGABYTE
from envtrack.collect.gpu.nvidia import nvml
from envtrack.collect.gpu.nvidia.memory import Memory
from envtrack.collect.host.process_tree import ProcessTree
from envtrack.runtime import clock

_OTHERS = "other_processes_percentage"
_WHOLE_BUFFER = 0
_LIST_FRESH_S = 60.0
_SMALLEST_PROCESS_BYTES = 100e6  # a CUDA context alone takes more; the driver's own share was 15 MB on an H100


class Processes:
    """Holds the GPU's processes as last listed. One thread at a time reads a GPU."""

    def __init__(self, gpu: nvml.Device, job: ProcessTree, memory: Memory) -> None:
        self._gpu = gpu
        self._job = job
        self._memory = memory
        self._is_own: dict[int, bool] = {}  # for each listed pid
        self._own_pids: set[int] = set()  # with those that ended during the window
        self._own_bytes: int | None = None  # None until the list has been read
        self._listed_at = 0.0
        self._pids_agree = False  # whether the list and the shares have been seen to use the same pids

    def job_memory(self) -> dict[str, float]:
        """A process that comes, goes or allocates changes the GPU's used memory. Without that, the list is kept."""
        now, memory = clock.monotonic(), self._memory
        has_changed = memory.latest_bytes is None or memory.changed_at >= self._listed_at
        if has_changed or self._own_bytes is None or now - self._listed_at >= _LIST_FRESH_S:
            self._listed_at = now
            self._list()
        else:
            self._own_pids = {pid for pid, is_own in self._is_own.items() if is_own}
        return {"job_memory_megabytes": self._own_bytes / MEGABYTE} if self._own_bytes else {}

    def _list(self) -> None:
        self._own_bytes = None
        listed = self._gpu.ask("GetComputeRunningProcesses", own=True)
        before = self._is_own
        pids = (process.pid for process in listed)
        self._is_own = {pid: before[pid] if pid in before else self._job.contains(pid) for pid in pids}
        self._own_pids = {pid for pid, is_own in (before | self._is_own).items() if is_own}
        self._own_bytes = sum(process.usedGpuMemory or 0 for process in listed if self._is_own[process.pid])

    def others_share(self) -> dict[str, float]:
        """Call this after `job_memory`. The shares take 2 ms to read, so they are read only on a sign of others."""
        if self._own_bytes is None:
            return {}
        others_are_listed = not all(self._is_own.values())
        if not others_are_listed and not self._others_hold_memory(self._own_bytes):
            return {_OTHERS: 0.0}
        if not self._own_pids:  # the others may be the job's own processes, under the host's pids
            return {}
        shares = self._shares()
        self._pids_agree |= not shares.keys().isdisjoint(self._is_own)
        others = sum(share for pid, share in shares.items() if pid not in self._own_pids)
        if others:
            return {_OTHERS: min(others, 100.0)} if self._pids_agree else {}
        # A process that the list hides may be hidden from the shares too.
        return {_OTHERS: 0.0} if others_are_listed else {}

    def _others_hold_memory(self, own_bytes: int) -> bool:
        used = self._memory.latest_bytes
        return used is not None and used - own_bytes > _SMALLEST_PROCESS_BYTES

    def _shares(self) -> dict[int, float]:
        """Each busy process's percentage of the SMs' time, over the seconds that the driver remembers."""
        try:
            samples = self._gpu.ask("GetProcessUtilization", _WHOLE_BUFFER, own=True)
        except nvml.NothingYet:
            return {}
        by_pid = defaultdict(list)
        for sample in samples:
            if sample.timeStamp and sample.smUtil <= 100:  # the driver may leave places unfilled
                by_pid[sample.pid].append(sample.smUtil)
        return {pid: sum(shares) / len(shares) for pid, shares in by_pid.items()}

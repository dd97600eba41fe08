"""The limits and counters of a process's control group, version 1 or 2. What the system does not tell is None."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from envtrack.collect.host.linux import KeptOpen, read

_NO_LIMIT_BYTES = 2**60  # version 1 spells "no limit" as a number near 2**63


def _number(path: str, field: str | None = None) -> int | None:
    return _number_in(read(path), field)


def _number_in(text: str, field: str | None = None) -> int | None:
    """The first number, or the one after the word `field`."""
    words = text.split()
    if field is not None:
        words = words[words.index(field) + 1 :] if field in words else []
    return int(words[0]) if words and words[0].isdecimal() else None


def _groups(cgroup_file: str) -> dict[str, str]:
    """Each controller's group, from lines such as `2:cpu,cpuacct:/job`. Version 2's controller is named ""."""
    lines = (line.split(":", 2) for line in read(cgroup_file).splitlines())
    return {controller: line[2] for line in lines if len(line) == 3 for controller in line[1].split(",")}


class _Mount(NamedTuple):
    controller: str
    group: str
    """The group that `folder` shows. In a container that is the process's own, or one above it."""
    folder: str


def _mounts(mountinfo_file: str) -> Iterator[_Mount]:
    for line in read(mountinfo_file).splitlines():
        mount, _, filesystem = (part.split() for part in line.partition(" - "))
        if len(mount) < 5 or len(filesystem) < 3:
            continue
        if filesystem[0] == "cgroup2":
            yield _Mount("", mount[3], mount[4])
        elif filesystem[0] == "cgroup":
            for controller in filesystem[2].split(","):
                yield _Mount(controller, mount[3], mount[4])


class Cgroup:
    """Holds the group's folders and its limits, which are read once. Any thread may use it."""

    def __init__(self, pid: int | str = "self", root: str = "") -> None:
        """`root` is put before every absolute path."""
        groups = _groups(f"{root}/proc/{pid}/cgroup")
        self._levels: dict[str, list[str]] = {}
        for mount in _mounts(f"{root}/proc/self/mountinfo"):
            if mount.controller in groups:
                steps = posixpath.relpath(groups[mount.controller], mount.group).split("/")
                if steps[0] in (".", ".."):
                    steps = []
                depths = range(len(steps), -1, -1)
                self._levels[mount.controller] = ["/".join([root + mount.folder, *steps[:depth]]) for depth in depths]

    def _folders(self, controller: str) -> list[str]:
        """The process's own group first, then those above it, whose limits bind it too."""
        return self._levels.get(controller) or self._levels.get("", [])

    @cached_property
    def _memory(self) -> tuple[int, str] | None:
        """The tightest limit in bytes, and the folder of the group that sets it."""
        name = "memory.limit_in_bytes" if "memory" in self._levels else "memory.max"
        limits = ((_number(f"{folder}/{name}"), folder) for folder in self._folders("memory"))
        return min(((limit, folder) for limit, folder in limits if limit and limit < _NO_LIMIT_BYTES), default=None)

    @cached_property
    def _cpu(self) -> tuple[float, int] | None:
        """The tightest quota in cores, and how many levels above the process's own group it is set."""
        quotas = []
        for height, folder in enumerate(self._folders("cpu")):
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if "cpu" in self._levels else ("cpu.max",)
            words = " ".join(read(f"{folder}/{name}") for name in names).split()
            if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
                quotas.append((int(words[0]) / int(words[1]), height))
        return min(quotas, default=None)

    @property
    def memory_limit_bytes(self) -> int | None:
        return self._memory[0] if self._memory else None

    @property
    def quota_cores(self) -> float | None:
        return self._cpu[0] if self._cpu else None

    @cached_property
    def _memory_files(self) -> tuple[KeptOpen, KeptOpen] | None:
        if not self._memory:
            return None
        folder, name = self._memory[1], "memory.usage_in_bytes" if "memory" in self._levels else "memory.current"
        return KeptOpen(f"{folder}/{name}"), KeptOpen(f"{folder}/memory.stat")

    def memory_used_bytes(self) -> int | None:
        """What counts against the limit, less the file cache that the kernel would drop first."""
        if not self._memory_files:
            return None
        usage, details = self._memory_files
        used = _number_in(usage.read())
        cache = _number_in(details.read(), "total_inactive_file" if "memory" in self._levels else "inactive_file")
        return None if used is None else max(used - (cache or 0), 0)

    def cpu_used_s(self) -> float | None:
        """The CPU time used by the group that has the quota."""
        is_v1, folders = "cpuacct" in self._levels, self._folders("cpuacct")
        if not self._cpu or len(folders) != len(self._folders("cpu")):
            return None
        folder = folders[self._cpu[1]]
        used = _number(f"{folder}/cpuacct.usage") if is_v1 else _number(f"{folder}/cpu.stat", "usage_usec")
        return None if used is None else used / (1e9 if is_v1 else 1e6)

    def cpu_periods(self) -> tuple[int, int] | None:
        """How many scheduling periods have passed, and in how many the quota stopped the group."""
        if not self._cpu:
            return None
        path = f"{self._folders('cpu')[self._cpu[1]]}/cpu.stat"
        periods, throttled = _number(path, "nr_periods"), _number(path, "nr_throttled")
        return None if periods is None or throttled is None else (periods, throttled)

    def oom_kills(self) -> int | None:
        """How many of the group's processes the kernel has killed for lack of memory."""
        name = "memory.oom_control" if "memory" in self._levels else "memory.events"
        folders = self._folders("memory")
        return _number(f"{folders[0]}/{name}", "oom_kill") if folders else None

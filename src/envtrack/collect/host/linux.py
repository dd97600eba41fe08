"""What /proc and /sys tell and psutil does not, or only slowly. On other systems each answer is empty."""

from __future__ import annotations

import contextlib
import os
import re
import weakref
from functools import cache

from envtrack.runtime.installed import listing

MEMINFO = "/proc/meminfo"
RDMA_DEVICES = "/sys/class/infiniband"
_EXTENSIONS = re.compile(r"sse4_2|avx\w*|amx_\w+|fma|f16c|neon|asimd(hp|dp)?|sve2?|bf16|i8mm|vsx")
_CONTAINER_FILES = {"/.dockerenv": "docker", "/run/.containerenv": "podman", "/.singularity.d": "apptainer"}
_CONTAINER_VARIABLES = {"KUBERNETES_SERVICE_HOST": "kubernetes", "ENROOT_PID": "enroot", "container": "other"}


def read(path: str, size: int | None = None) -> str:
    """A file's text, or only its start. Python's `open` would cost more than the reading."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            if size is not None:
                return os.read(descriptor, size).decode(errors="replace")
            return b"".join(iter(lambda: os.read(descriptor, 2**16), b"")).decode(errors="replace")
        finally:
            os.close(descriptor)
    except OSError:
        return ""


class KeptOpen:
    """Owns the descriptor of a file that is read at every interval, where opening it would double the cost."""

    def __init__(self, path: str) -> None:
        self._descriptor: int | None = None
        with contextlib.suppress(OSError):
            self._descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)

    def read(self, size: int = 2**14) -> str:
        """From the start, which makes the kernel write the file anew. Empty if it is missing or unreadable."""
        if self._descriptor is None:
            return ""
        try:
            return os.pread(self._descriptor, size, 0).decode(errors="replace")
        except OSError:
            return ""


def attribute(path: str) -> str:
    """The text of a file in /sys, which is a page at most. Empty if the file is missing or its driver refuses."""
    return read(path, 4096).strip("\0 \n")


def number(path: str) -> int | None:
    """The whole number that a file in /sys holds. None for anything else, such as "N/A (no PMA)"."""
    text = attribute(path)
    return int(text) if text.isdecimal() else None


def exists(path: str) -> bool:
    return os.access(path, os.F_OK)


def may_open(device: str) -> bool:
    """Whether this process could use a device. It is not opened, since that would wake it."""
    return os.access(device, os.R_OK | os.W_OK)


def memory_bytes(meminfo: KeptOpen) -> tuple[int, int] | None:
    """The machine's used and total memory. psutil gives the same, but parses fifty lines for it."""
    words = meminfo.read(128).split()  # three a line: a name, a number and "kB"
    if len(words) < 9 or words[0] != "MemTotal:" or words[6] != "MemAvailable:":
        return None
    total, available = int(words[1]) * 1024, int(words[7]) * 1024
    return (total - available, total) if 0 < available <= total else None  # some containers give nonsense


def first_cpu(root: str = "") -> dict[str, str]:
    """The fields of the first processor in /proc/cpuinfo. The whole file is slow to make on a large machine."""
    lines = read(f"{root}/proc/cpuinfo", 8192).partition("\n\n")[0].splitlines()
    return {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}


def vector_extensions(cpu: dict[str, str]) -> list[str]:
    return sorted(filter(_EXTENSIONS.fullmatch, (cpu.get("flags") or cpu.get("Features", "")).split()))


def numa_nodes() -> int | None:
    folder = "/sys/devices/system/node"
    names = os.listdir(folder) if os.path.isdir(folder) else []
    return sum(bool(re.fullmatch(r"node\d+", name)) for name in names) or None


def has_rdma() -> bool:
    """It asks no adapter, and so cannot hang."""
    return bool(listing(RDMA_DEVICES))


def container() -> str | None:
    by_variable = [kind for name, kind in _CONTAINER_VARIABLES.items() if name in os.environ]
    by_file = [kind for path, kind in _CONTAINER_FILES.items() if os.path.exists(path)]
    kinds = [*by_variable, *by_file]
    named = [kind for kind in kinds if kind != "other"]
    return next(iter(named or kinds), None)


def mapped_libraries() -> list[str]:
    """The shared libraries that this process has loaded."""
    lines = (line for line in read("/proc/self/maps").splitlines() if ".so" in line and "/" in line)
    return list(dict.fromkeys(line[line.find("/") :].removesuffix(" (deleted)") for line in lines))


@cache
def is_physical(kind: str, name: str) -> bool:
    """Whether a `block` or `net` device is hardware. Counting one that is layered on another counts traffic twice."""
    return os.path.exists(f"/sys/block/{name}/device" if kind == "block" else f"/sys/class/net/{name}/device")


def core_wait_s(pid: int) -> float | None:
    """For how long a process's main thread has been ready to run, with no core to run on."""
    fields = read(f"/proc/{pid}/schedstat").split()  # nanoseconds running, nanoseconds waiting, turns on a core
    if len(fields) < 3 or fields[2] == "0":  # a kernel that does not count gives zeros
        return None
    return int(fields[1]) / 1e9

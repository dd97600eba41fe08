"""Learns when and how a process ends that is not our child, without touching it.

The supervisor uses this too, and must stay small, so psutil is imported only where Linux's pidfd is missing.
"""

from __future__ import annotations

import contextlib
import os
import select
import struct
import sys

from envtrack.runtime import clock

POLL_S = 0.1
# PIDFD_GET_INFO and its 64-byte struct pidfd_info, which from Linux 6.15 on keeps the status of a reaped process.
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT, _PIDFD_INFO = 0xC040FF0B, 8, struct.Struct("=Q52xi")
# Places in /proc/<pid>/stat, counted from the field after the program's name.
_STATE, _FLAGS, _EXIT_STATUS = 0, 6, 49
_IS_EXITING = 0x4


def open_pidfd(pid: int) -> int | None:
    """None on other systems than Linux 5.3 and later, and if there is no such process."""
    try:
        return os.pidfd_open(pid)
    except (AttributeError, OSError):
        return None


class Lifetime:
    """Owns a handle on one process. Use it from one thread."""

    def __init__(self, pid: int, pidfd: int | None = None) -> None:
        """Raises psutil.NoSuchProcess."""
        self._pid = pid
        self.pidfd = pidfd or open_pidfd(pid)
        if self.pidfd is None:
            import psutil

            self._process = psutil.Process(pid)

    def close(self) -> None:
        if self.pidfd is not None:
            os.close(self.pidfd)
            self.pidfd = None

    def wait(self, timeout_s: float) -> bool:
        """Whether the process has ended. A zombie has."""
        if self.pidfd is not None:
            poll = select.poll()
            poll.register(self.pidfd, select.POLLIN)
            return bool(poll.poll(timeout_s * 1000))
        until = clock.monotonic() + timeout_s
        while not self._has_ended():
            left_s = until - clock.monotonic()
            if left_s <= 0:
                return False
            clock.sleep(min(POLL_S, left_s))
        return True

    def _has_ended(self) -> bool:
        import psutil

        try:
            return not self._process.is_running() or self._process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    def lives_on(self) -> bool:
        """For a process that has closed its pipes to us: True if it called exec, and False if it is dying."""
        if self.wait(1):
            return False
        fields = self._status_fields()
        is_dying = not fields or int(fields[_FLAGS]) & _IS_EXITING  # where there is no /proc, it may be
        return not self.wait(30 if is_dying else 0)  # a large process is slow to die

    def exit_code(self) -> int | None:
        """Negative for a signal. None if it lives, or if its parent has reaped it and the kernel does not remember.

        Any thread may ask. A failure is known as soon as the process begins to die, before its sockets close.
        """
        fields = self._status_fields()
        if len(fields) > _EXIT_STATUS:
            status = int(fields[_EXIT_STATUS])
            is_failing = status and int(fields[_FLAGS]) & _IS_EXITING
            if fields[_STATE] == b"Z" or is_failing:
                return os.waitstatus_to_exitcode(status)
        if self.pidfd is not None and sys.platform == "linux":
            import fcntl

            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(self.pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
                known, status = _PIDFD_INFO.unpack(answer)
                if known & _PIDFD_INFO_EXIT:
                    return os.waitstatus_to_exitcode(status)
        return None

    def _status_fields(self) -> list[bytes]:
        try:
            with open(f"/proc/{self._pid}/stat", "rb") as file:
                return file.read().rpartition(b")")[2].split()
        except OSError:
            return []

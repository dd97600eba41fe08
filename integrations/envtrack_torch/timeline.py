"""Adds marks up to steps. A mark names the stretch of time that it ends."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from enum import Enum, auto
from operator import sub
from typing import NamedTuple

OTHER = "other"
"""Part of the step, but of no phase."""
UNTIMED = "<untimed>"
"""Part of a step whose phases are not timed."""
LEFT_OUT = "between steps"
LOADER = "<in a DataLoader>"
BEFORE_LOADER = "<before a DataLoader>"
_IF_FOR_TRAINING = {LOADER: "data", BEFORE_LOADER: OTHER}
"""What a fetch is called, unless the next mark shows that its batch was for an evaluation."""
WAIT = "<waiting for other ranks>"
BEFORE_WAIT = "<before a wait>"
"""A wait interrupts a phase. The time before it belongs to the next mark that is neither of these two."""
COLLECTIVES = "collectives"
"""The phase that gets the waits."""
WAITING_PHASES = ("broadcast", "sync")
"""These are all waiting, and keep their own."""

_MOST_ENTRIES = 500_000


class Steps(NamedTuple):
    """Each list has one entry for each step."""

    starts: list[float]
    """By `perf_counter`."""
    totals: list[float]
    betweens: list[float]
    """The seconds that were left out before it."""
    phases: list[dict[str, float] | None]
    """None if they were not timed."""


class Mark:
    """The training thread makes it, and may set the GPU's time later. The session's thread waits until it has."""

    __slots__ = ("at", "awaits_gpu", "gpu_s", "name")

    def __init__(self, name: str, at: float) -> None:
        self.name = name
        self.at = at
        """By `perf_counter`."""
        self.awaits_gpu = False
        self.gpu_s: float | None = None
        """The stretch's length by the GPU's clock."""


class Boundary(Enum):
    UPDATE = auto()
    """The step may end here."""
    END_AT_UPDATE = auto()
    """It did end at the latest UPDATE."""


Entry = Mark | Boundary | float
"""A float is the time at which an untimed step ended: short for an UNTIMED mark and both boundaries."""


class _Sums:
    """Owns the seconds of a step, or of a part of one. It runs under the timeline's lock."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    def add(self, name: str, seconds: float) -> None:
        self.seconds[name] = self.seconds.get(name, 0.0) + seconds

    def take(self) -> dict[str, float]:
        seconds, self.seconds = self.seconds, {}
        return seconds


class Timeline:
    """Owns the queue of entries. The training thread only appends to it, and the session's thread adds them up."""

    def __init__(self, add_steps: Callable[..., None], now: float) -> None:
        """`add_steps` is called with the lists of `Steps`."""
        self.reported_steps = 0
        self._add_steps = add_steps
        self._entries: deque[Entry] = deque(maxlen=_MOST_ENTRIES)
        self.add: Callable[[Entry], None] = self._entries.append
        self._lock = threading.Lock()
        self._last_mark_at = self._last_update_at = self._last_end_at = now
        self._until_update = _Sums()
        self._since_update = _Sums()
        self._fetches = _Sums()
        self._around_waits = _Sums()

    def report_steps(self) -> None:
        # With a deadline: the holder may be a thread that a fork left behind, or the one that a signal interrupted.
        if not self._lock.acquire(timeout=0.2):
            return
        try:
            steps = self._take_steps()
            self._add_steps(*steps)
            self.reported_steps += len(steps.starts)
        finally:
            self._lock.release()

    def _take_steps(self) -> Steps:
        steps = Steps([], [], [], [])
        untimed_ends: list[float] = []
        for _ in range(len(self._entries)):
            entry = self._entries.popleft()
            if isinstance(entry, float):
                untimed_ends.append(entry)
                continue
            self._end_untimed_steps(untimed_ends, steps)
            untimed_ends = []
            if entry is Boundary.UPDATE:
                self._add_update()
            elif entry is Boundary.END_AT_UPDATE:
                self._end_step(steps)
            elif entry.awaits_gpu:
                self._entries.appendleft(entry)
                break
            else:
                self._add_mark(entry)
        self._end_untimed_steps(untimed_ends, steps)
        return steps

    def _end_untimed_steps(self, ends: list[float], steps: Steps) -> None:
        """Only the first may have marks before it. The others, by far the commonest steps, need no adding up."""
        if not ends:
            return
        self._add_mark(Mark(UNTIMED, ends[0]))
        self._add_update()
        self._end_step(steps)
        steps.starts.extend(ends[:-1])
        steps.totals.extend(map(sub, ends[1:], ends))
        steps.betweens.extend([0.0] * (len(ends) - 1))
        steps.phases.extend([None] * (len(ends) - 1))
        self._last_mark_at = self._last_end_at = ends[-1]

    def _add_mark(self, mark: Mark) -> None:
        seconds = max(mark.at - self._last_mark_at if mark.gpu_s is None else mark.gpu_s, 0.0)
        self._last_mark_at = mark.at
        if mark.name in (BEFORE_WAIT, WAIT):
            self._around_waits.add(mark.name, seconds)
            return
        if self._around_waits.seconds:
            seconds += self._take_waits(mark.name)
        if mark.name in _IF_FOR_TRAINING:
            self._fetches.add(_IF_FOR_TRAINING[mark.name], seconds)
            return
        if self._fetches.seconds:
            for name, fetch_s in self._fetches.take().items():
                self._since_update.add(LEFT_OUT if mark.name == LEFT_OUT else name, fetch_s)
        self._since_update.add(mark.name, seconds)

    def _take_waits(self, interrupted: str) -> float:
        """Books the waits, and returns the seconds that stay with the phase which they interrupted."""
        seconds = self._around_waits.take()
        if WAIT in seconds and interrupted not in WAITING_PHASES:
            self._fetches.add(COLLECTIVES, seconds.pop(WAIT))  # like a fetch, it may prove to be an evaluation's
        return sum(seconds.values())

    def _add_update(self) -> None:
        self._last_update_at = self._last_mark_at
        for name, seconds in self._since_update.take().items():
            self._until_update.add(name, seconds)

    def _end_step(self, steps: Steps) -> None:
        seconds = self._until_update.take()
        between_s = seconds.pop(LEFT_OUT, 0.0)
        total_s = sum(seconds.values())
        seconds.pop(OTHER, None)
        # By the host's clock. The GPU's may have seen more time left out than the host spent on the whole step.
        start = min(self._last_end_at + between_s, self._last_update_at)
        self._last_end_at = self._last_update_at
        steps.starts.append(start)
        steps.totals.append(total_s)
        steps.betweens.append(between_s)
        steps.phases.append(None if UNTIMED in seconds else seconds)

"""Turns marks into steps, on the host's clock or on a GPU's. A mark names the stretch of time that it ends."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

import torch

OTHER = "other"
"""Part of the step, but of no phase."""
LEFT_OUT = "between steps"

Record = Callable[[float, Mapping[str, float], float], None]
_MOST_UNREAD_EVENTS = 20_000
_LAST_EVENTS_WAIT_S = 0.5


class HostClock:
    def __init__(self, record: Record) -> None:
        self._record = record
        self._seconds: dict[str, float] = {}
        self._last = perf_counter()

    def mark(self, name: str, ends_step: bool) -> None:
        self._charge(name, ends_step, perf_counter())

    def finish(self) -> None:
        """Record the steps that have ended."""

    def _charge(self, name: str, ends_step: bool, now: float) -> None:
        seconds = self._seconds
        if name is not LEFT_OUT:
            seconds[name] = seconds.get(name, 0.0) + now - self._last
        self._last = now
        if ends_step:
            self._seconds = {}
            total = sum(seconds.values())
            seconds.pop(OTHER, None)
            self._record(total, seconds, now)


class CudaClock(HostClock):
    """Marks are events in the stream. They are read once the GPU has passed them, and nothing waits for that."""

    def __init__(self, record: Record, device: Any) -> None:
        super().__init__(record)
        self._device = device
        self._unread: deque[tuple[Any, str, bool, float]] = deque()
        self._spare: list[Any] = []
        self._previous: Any = None

    def mark(self, name: str, ends_step: bool) -> None:
        if torch.cuda.is_current_stream_capturing():  # querying an event would spoil the CUDA graph
            return
        event = self._spare.pop() if self._spare else torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        self._unread.append((event, name, ends_step, perf_counter()))
        if ends_step or len(self._unread) > 100:
            self._read()
        if len(self._unread) > _MOST_UNREAD_EVENTS:
            raise RuntimeError("the GPU does not reach the timing events")

    def finish(self) -> None:
        # Polled, since synchronising would never return from a hung GPU.
        deadline = time.monotonic() + _LAST_EVENTS_WAIT_S
        while self._read() and time.monotonic() < deadline:
            time.sleep(0.002)

    def _read(self) -> bool:
        """Whether events remain."""
        while self._unread and self._unread[0][0].query():
            event, name, ends_step, queued_at = self._unread.popleft()
            if self._previous is None:
                self._last = queued_at
            else:
                elapsed_s = max(self._previous.elapsed_time(event), 0.0) / 1000
                # The GPU passed the event between its queueing and now, which keeps the two clocks from drifting.
                self._last = min(max(self._last, queued_at - elapsed_s), perf_counter() - elapsed_s)
                self._charge(name, ends_step, self._last + elapsed_s)
                self._spare.append(self._previous)
            self._previous = event
        return bool(self._unread)

"""The one sampling loop, behind the monitor, `watch` and `measure`.

A source that raises costs only itself. One that is slow or hangs holds up the other sources of its device, and
those of other devices only until the next round has noticed it.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from envtrack.collect import built_in
from envtrack.collect.checker import Checker, Problem
from envtrack.collect.schedule import Schedule, WindowSource, rest_s
from envtrack.model.window import Fold, Reading
from envtrack.plugins import loader
from envtrack.plugins.hookspecs import Source
from envtrack.runtime import clock
from envtrack.runtime.installed import EntryPoint
from envtrack.runtime.tasks import Deadline, Task, reason
from envtrack.runtime.worker import Worker
from envtrack.settings import Settings

__all__ = ["Problem", "Round", "Sampler"]

_PATIENCE_S = 0.25  # after this, the other devices go on without a slow one
_WINDOW_PATIENCE_S = 1.0  # how long the end of a window waits for slow devices
_LOAD_PATIENCE_S = 1.0
_STUCK_S = 3.0


class Sample(NamedTuple):
    readings: dict[str, Reading]
    weight_s: float
    """The time since the source was last called."""


class Round(NamedTuple):
    """The samples that have arrived since the last round."""

    samples: list[Sample]
    ends_window: bool
    """Whether the schedule ends a window here. A window that ends elsewhere lacks what is read once a window."""

    def add_to(self, fold: Fold) -> None:
        for sample in self.samples:
            fold.add(sample.readings, sample.weight_s)


class _Slot:
    """A source, and how its last call went. Any thread sets `is_waiting`; the one that calls it writes the rest."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.is_for_window = isinstance(source, WindowSource)
        self.is_waiting = False
        self.called_at: float | None = None
        self.took_s = 0.0
        self.rest_s = source.every_s

    def is_due(self, time: float, ends_window: bool) -> bool:
        if self.called_at is None:
            return True
        if self.is_for_window:
            return ends_window
        return time >= self.called_at + self.rest_s


class _Device:
    """One plugin's sources of one name. They may share a driver and state, so they are called in turn, never at once.

    Any thread adds to `waiting`, and the one that holds `busy` empties it. A source keeps its place there until it is
    called, so a slow one starves no other.
    """

    def __init__(self, slots: Sequence[_Slot]) -> None:
        self.slots = slots
        self.waiting: deque[_Slot] = deque()
        self.busy = threading.Lock()
        self.has_window_source = any(slot.is_for_window for slot in slots)
        self.has_other_source = not all(slot.is_for_window for slot in slots)
        self.calling_since: float | None = None


class Sampler:
    """Owns the sources and their schedule. Use it from one thread; it calls the sources on others."""

    def __init__(
        self,
        settings: Settings,
        pids: Sequence[int],
        *,
        plugins: Iterable[EntryPoint] = (built_in.HOST, built_in.GPU),
        extra: Iterable[Source] = (),
        admits: Callable[[str], bool] = lambda name: True,
        announce: Callable[[str | None], None] = lambda name: None,
    ) -> None:
        """It samples `plugins`, all installed plugins, and `extra`.

        `admits` chooses sources by name. `announce` gets the name before each call, and None after a round.
        """
        self._interval_s = settings.interval
        self._admits = admits
        self._announce = announce
        self._schedule = Schedule(settings.interval, settings.window)
        self._checker = Checker()
        self._devices: list[_Device] = []
        self._ticking: list[_Device] = []  # those with a source that is called between windows
        self._samples: deque[Sample] = deque()
        self._calls: dict[int, tuple[str, float]] = {}  # by thread: what it is calling, and since when
        self._worker = self._new_worker()
        for plugin in (*plugins, *loader.installed()):
            if admits(name := f"plugin {plugin.name}"):
                loading = Task("load", partial(self._guarded, name, self._load, plugin, settings, pids))
                loading.wait(_LOAD_PATIENCE_S)  # one that is late, as a driver can be, joins in when it is ready
        self._add(extra)

    def _load(self, plugin: EntryPoint, settings: Settings, pids: Sequence[int]) -> None:
        self._add(loader.call(plugin, "sources", settings=settings, pids=pids))

    def _add(self, sources: Iterable[Source]) -> None:
        by_name: dict[str, list[_Slot]] = {}
        for source in sources:
            if self._admits(source.name):
                by_name.setdefault(source.name, []).append(_Slot(source))
        devices = [_Device(slots) for slots in by_name.values()]
        self._devices += devices
        self._ticking += [device for device in devices if device.has_other_source]

    @property
    def due_in_s(self) -> float:
        """When to call `sample`. Until then the sources of every interval are sampled in the background."""
        return self._schedule.round_in_s

    def restart(self) -> None:
        """Count the intervals and windows from now."""
        self._schedule.restart()
        self._hand_to_worker([])  # so that it sees the new times

    def sample(self, *, everything: bool = False) -> Round:
        """Call the sources that are due. `everything` calls them all, out of turn, and leaves the schedule alone."""
        ends_window = False if everything else self._schedule.begin_round()
        for device in self._devices:
            self._queue_due(device, everything, ends_window)
        self._hand_to_worker(self._devices)
        if everything:
            self._await_slow_devices(_WINDOW_PATIENCE_S)
        elif ends_window:
            self._await_slow_devices(min(_WINDOW_PATIENCE_S, self._schedule.interval_left_s))
        self._announce(None)
        self.report_stuck(_STUCK_S)
        return Round([self._samples.popleft() for _ in range(len(self._samples))], ends_window)

    def _new_worker(self) -> Worker[_Device]:
        return Worker(self._serve, self._tick_in_s, self._tick)

    def _tick_in_s(self) -> float | None:
        return self._schedule.tick_in_s() if self._ticking else None

    def _hand_to_worker(self, devices: Iterable[_Device]) -> None:
        left = deque(devices)
        while not self._worker.work_off(left, _PATIENCE_S):
            self._worker = self._new_worker()

    def _tick(self) -> None:
        for device in self._ticking:
            self._queue_due(device)
            self._serve(device)
        self._announce(None)

    def _queue_due(self, device: _Device, everything: bool = False, ends_window: bool = False) -> None:
        halfway_to_next = clock.monotonic() + self._interval_s / 2
        for slot in device.slots:
            if not slot.is_waiting and (everything or slot.is_due(halfway_to_next, ends_window)):
                slot.is_waiting = True
                device.waiting.append(slot)

    def _serve(self, device: _Device) -> None:
        """On the worker's thread. A device that was slow last time gets a thread of its own."""
        if device.waiting and device.busy.acquire(blocking=False):
            expected_s = 0.0
            for slot in device.slots:
                if slot.is_waiting:
                    expected_s += slot.took_s
            if expected_s > _PATIENCE_S:
                Task("sample", partial(self._call_waiting, device))
            else:
                self._call_waiting(device)

    def _await_slow_devices(self, timeout_s: float) -> None:
        """So that their readings are in the window that they are of. Those that come later go into the next."""
        deadline = Deadline(timeout_s)
        for device in self._devices:
            since = device.calling_since
            is_stuck = since is not None and clock.monotonic() - since > _WINDOW_PATIENCE_S
            if device.has_window_source and not is_stuck and device.busy.acquire(timeout=deadline.left_s):
                device.busy.release()

    def rounds(self, wait: Callable[[float], bool]) -> Iterator[Round]:
        """Yield each round until `wait(seconds)`, which does the sleeping, returns True."""
        self.sample(everything=True)  # counters need a first reading
        self.restart()
        try:
            while not wait(self.due_in_s):
                yield self.sample()
        finally:
            self._worker.dismiss()

    def report_stuck(self, longer_than_s: float = _PATIENCE_S * 2) -> None:
        for name, since in list(self._calls.values()):
            if clock.monotonic() - since > longer_than_s:
                self._checker.report(name, "a call hangs or is very slow, so its readings are missing until it answers")

    def new_problems(self) -> list[Problem]:
        """Each is given once."""
        return self._checker.new_problems()

    def _call_waiting(self, device: _Device) -> None:
        try:
            while device.waiting:
                device.calling_since = clock.monotonic()
                slot = device.waiting.popleft()
                self._guarded(slot.source.name, self._call, slot)
                slot.is_waiting = False
        finally:
            device.calling_since = None
            device.busy.release()

    def _call(self, slot: _Slot) -> None:
        source, now = slot.source, clock.monotonic()
        weight_s = 0.0 if slot.called_at is None else now - slot.called_at
        slot.called_at = now
        is_costly = source.every_s > self._interval_s
        cpu_before_s = clock.thread_cpu() if is_costly else 0.0
        try:
            values = source.sample()
            is_empty = type(values) is dict and not values  # as a poll's answer is. A plugin may return any type.
            if not is_empty:
                self._samples.append(Sample(self._checker.readings(source.name, values), weight_s))
        finally:
            slot.took_s = clock.monotonic() - now
            if is_costly:
                slot.rest_s = rest_s(source.every_s, clock.thread_cpu() - cpu_before_s)

    def _guarded(self, name: str, call: Callable[..., None], *arguments: object) -> None:
        thread = threading.get_ident()
        self._calls[thread] = (name, clock.monotonic())
        try:
            self._announce(name)
            call(*arguments)
        except BaseException as error:  # noqa: BLE001 - a plugin may even call sys.exit()
            self._checker.report(name, reason(error))
        finally:
            del self._calls[thread]

"""The duties of the one rank that leads its node: the snapshot and the monitor."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable

import psutil

from envtrack.journal.files import claim
from envtrack.journal.layout import Attempt, read_snapshot
from envtrack.journal.locks import FileLock
from envtrack.model.errors import Unknown
from envtrack.model.rank import Rank
from envtrack.model.snapshot import Snapshot
from envtrack.model.window import Event, Window
from envtrack.record.monitor import link
from envtrack.record.trainer import node_ranks
from envtrack.record.trainer.request import Request
from envtrack.record.trainer.rescue_plan import Plan
from envtrack.runtime import clock
from envtrack.runtime.forks import forks_delayed
from envtrack.runtime.log import warn_once
from envtrack.runtime.tasks import Deadline, reason
from envtrack.settings import Settings

_LAST_WINDOW_TIMEOUT_S = 3.0
_DELIVERY_SHARE = 0.25  # of the time for closing, which a slow probe must leave to the tracker


def try_to_lead(attempt: Attempt, node: str) -> FileLock | None:
    """The lock ends with its holder, so when the leading rank goes, the next that tries takes over."""
    try:
        lock = FileLock(attempt.path / f"node-{node}.lock")
        is_first = claim(attempt.snapshot_file(node)) if lock.held else False
    except OSError:
        return None
    if lock.held and (lock.is_enforced or is_first):
        return lock
    lock.release()
    return None


class NodeLeader:
    """Owns the node's recording in the monitor and, unless an earlier leader wrote it, the node's snapshot.

    Only the session's thread uses it.
    """

    def __init__(
        self,
        attempt: Attempt,
        rank: Rank,
        request: Request,
        on_snapshot: Callable[[], None],
        on_unwritten: Callable[[Window | Event], None],
    ) -> None:
        self._attempt = attempt
        self._recording = link.Recording(str(attempt.windows_file(rank.node)), request.started, on_unwritten)
        self._monitor: link.MonitorLink | None = None
        self._monitor_key: object = None
        self._pids = [rank.pid or os.getpid()]
        self._ranks = [rank.rank]
        self._watched: object = None
        self._ranks_due: Deadline | None = Deadline(0) if rank.world_size > 1 else None
        earlier = read_snapshot(attempt.snapshot_file(rank.node))
        self._gpus = _gpus_in(earlier) if earlier else ()
        self._follow_monitor(request.settings, rank)
        with forks_delayed():  # only now, so that the monitor starts sooner
            from envtrack.collect import capture
            from envtrack.record.trainer.snapshot_keeper import SnapshotKeeper
        subject = request.program.subject if request.program else capture.this_program()
        self.snapshot = None if earlier else SnapshotKeeper(attempt.snapshot_file(rank.node), subject, on_snapshot)

    def tick(self, settings: Settings, rank: Rank, extra: Snapshot | None) -> None:
        """Follow what can change under way: the settings, the node's ranks, and the GPUs that the script chose."""
        settings = self._follow_monitor(settings, rank)
        if self.snapshot:
            self.snapshot.tick(settings, extra)

    def _follow_monitor(self, settings: Settings, rank: Rank) -> Settings:
        """Returns the settings with `gpus` as all the node's ranks see them together."""
        if self._ranks_due and self._ranks_due.has_passed:
            self._look_at_ranks(rank)
        if settings.gpus == "job" and self._gpus != rank.visible_gpus:
            settings = settings._replace(gpus=",".join(self._gpus) or "job")
        if (key := link.monitor_key(settings, self._pids)) != self._monitor_key:
            self._monitor_key = key
            self.cut(close=True)
            try:
                self._monitor = link.open_recording(settings, self._pids, self._recording)
            except (OSError, Unknown) as error:
                self._monitor = None
                self._report(f"it could not start, so this run has no metrics: {reason(error)}")
        if self._monitor:
            self._monitor.listen(0)
        return settings

    def _look_at_ranks(self, own: Rank) -> None:
        """Until all have attached, at doubling ages."""
        is_complete = node_ranks.is_complete(self._attempt, own)
        ranks = node_ranks.neighbours(self._attempt, own)
        self._pids = [each.pid for each in ranks if each.pid and psutil.pid_exists(each.pid)] or self._pids
        self._ranks = [each.rank for each in ranks]
        self._gpus = node_ranks.gpus_of(ranks, self._gpus)
        age_s = clock.monotonic() - self._recording.started[1]
        self._ranks_due = None if is_complete else Deadline(max(age_s, 0.5))

    def watch_ranks(self, plan: Plan) -> None:
        """Keep the monitor told of the node's ranks, and of the runs to tell if this one holds the GIL."""
        watched = self._monitor, self._ranks, plan.runs
        if self._monitor and watched != self._watched:
            self._watched = watched
            self._monitor.watch(self._recording, self._ranks, plan.alarm())

    @property
    def needs_watching(self) -> bool:
        return self._monitor is not None and self._monitor.is_careful

    def cut(self, *, close: bool = False) -> None:
        """End the current window now, and wait until it is in the journal."""
        if self._monitor:
            self._monitor.wait(self._monitor.cut(self._recording, close=close), Deadline(_LAST_WINDOW_TIMEOUT_S))

    def flush(self, settings: Settings, rank: Rank, extra: Snapshot | None, deadline: Deadline, *, close: bool) -> None:
        """Write the last window, and the facts as they are now."""
        settings = self._follow_monitor(settings, rank)
        last_window = self._monitor.cut(self._recording, close=close) if self._monitor else None
        for_us = Deadline(deadline.left_s * (1 - _DELIVERY_SHARE))
        if self.snapshot:
            self.snapshot.flush(settings, extra, for_us)
        if self._monitor and last_window and not self._monitor.wait(last_window, for_us):
            self._report(f"it gave no last window within {for_us.timeout_s:.2g} s")

    def leave(self) -> None:
        self.cut(close=True)
        if self.snapshot:
            self.snapshot.stop()

    def _report(self, problem: str) -> None:
        warn_once(f"monitor: {problem}")
        self._recording.on_unwritten(Event(clock.wall(), "problem", "monitor", problem))


def _gpus_in(snapshot: Snapshot) -> tuple[str, ...]:
    """In their order, so that they keep their numbers under a new leader."""
    count = snapshot.get("gpu.count")
    with contextlib.suppress(KeyError):
        return tuple(str(snapshot[f"gpu.{number}.uuid"]) for number in range(count if isinstance(count, int) else 0))
    return ()

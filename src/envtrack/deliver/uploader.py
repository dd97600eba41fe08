"""The thread that serves one run while the job lives. Only it waits when the tracker is slow or down."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple

from envtrack.deliver import isolation, peers
from envtrack.deliver.election import Decision, decide
from envtrack.deliver.finding import Lookout
from envtrack.deliver.job import Job, Target
from envtrack.journal.cursor import Cursor, CursorLock, Duty, cursor_file
from envtrack.model.ending import Ending
from envtrack.plugins.backend import Run
from envtrack.redaction import redact
from envtrack.runtime.forks import forks_delayed
from envtrack.runtime.log import warn_once
from envtrack.runtime.tasks import Deadline, reason
from envtrack.runtime.threads import Empty, Flag, SimpleQueue, start_thread, stay_unlisted

if TYPE_CHECKING:
    from envtrack.deliver.rounds import Rounds

News = Literal["run ended elsewhere", "join the job", "cursor made"]
"""What an uploader tells its session."""


class _Closing(NamedTuple):
    ending: Ending
    deadline: Deadline
    done: Flag


class Uploader:
    """Owns one thread, which first learns this process's duty to the run and then does it, round by round.

    The session's thread calls the methods, and none of them waits.
    """

    def __init__(self, job: Callable[[], Job], target: Target | None, tell: Callable[[News], None]) -> None:
        """Without a target, it looks in the trackers for the run of this job's rank 0."""
        self._job = job
        self._target = target._replace(run=isolation.isolated(target.run)) if target else None
        self._tell = tell
        self._wake_ups: SimpleQueue[None] = SimpleQueue()
        self._closing: _Closing | None = None
        self._is_abandoned = False
        self.cursor: Cursor | None = None
        self.credentials: tuple[Mapping[str, str], Mapping[str, str]] = ({}, {})
        """The run's address as it is, and its `helper_variables`. The journal must have neither."""
        self.over = Flag()
        start_thread("uploader", self._serve)

    def wake(self) -> None:
        self._wake_ups.put(None)

    def finish(self, ending: Ending, deadline: Deadline, done: Flag | None = None) -> None:
        self._closing = _Closing(ending, deadline, done or Flag())
        self.wake()
        if self.over.is_set:
            self._closing.done.set()

    def abandon(self) -> None:
        """Stop without ending anything: another uploader takes the run over."""
        self._is_abandoned = True
        self.wake()

    def _pause(self, seconds: float) -> None:
        stay_unlisted()
        with contextlib.suppress(Empty):
            self._wake_ups.get(timeout=seconds)
            while True:
                self._wake_ups.get_nowait()

    def _serve(self) -> None:
        try:
            lookout = Lookout(self._target)
            decision = self._await_decision(lookout)
            if decision == "join the job":
                self._tell("join the job")
            elif decision == "late guest":
                self._leave_for_sync()
            elif decision == "guest" and lookout.found:
                self._deliver(lookout.found[0], "guest", lookout.found[1])
            elif decision != "nothing" and decision != "wait" and self._target:
                self._deliver(self._target.run, decision, peers.new_token())
        except Exception as error:  # noqa: BLE001 - a tracker's plugin, or the disk
            warn_once(f"delivery has stopped: {reason(error)}")
        finally:
            self.over.set()
            if self._closing:
                self._closing.done.set()

    def _await_decision(self, lookout: Lookout) -> Decision:
        while not self._is_abandoned:
            closing = self._closing
            decision = decide(lookout.look(self._job(), closing.deadline if closing else None))
            if decision != "wait":
                return decision
            self._pause(lookout.pause_s(closing=self._closing is not None))
        return "nothing"

    def _new_cursor(self, run: Run | None, duty: Duty, token: str) -> Cursor:
        job, target = self._job(), self._target
        address = {name: redact(value, keep_paths=True) for name, value in run.address.items()} if run else {}
        cursor = Cursor(run.reference if run else "", address, duty, job.rank.rank, job.rank.node, token, job=job.key)
        if target is None:
            return cursor
        cursor.since, cursor.began_at = target.since, target.began_at
        if earlier := target.inherited:  # what the run has so far is this process's own, and no earlier attempt
            cursor = dataclasses.replace(cursor, begun=earlier.begun, resumed=earlier.resumed, notes=earlier.notes)
        return cursor

    def _leave_for_sync(self) -> None:
        cursor = self._new_cursor(self._target.run if self._target else None, "guest", token="")
        cursor.save(cursor_file(self._job().attempt, cursor.reference, "guest"))
        warn_once("this node's record has not reached its job's run; `envtrack sync` on this node delivers it")

    def _deliver(self, run: Run, duty: Duty, token: str) -> None:
        # Beside a program that always wants the GIL, these take over a second, which the session cannot spare.
        with forks_delayed():
            from envtrack.deliver.rounds import Rounds
            from envtrack.deliver.sender import Sender
        attempt = self._job().attempt
        path = cursor_file(attempt, run.reference, duty)
        lock = CursorLock(path)
        if not lock.held:
            return
        try:
            cursor = self._new_cursor(run, duty, token)
            sender = Sender(attempt, run, cursor, path)
            rounds = Rounds(sender, run)
            rounds.prepare(self._job(), None)
            lock.keep(cursor)
            self.cursor, self.credentials = cursor, (run.address, {})
            with contextlib.suppress(Exception):  # the first write reports it
                self.credentials = run.address, run.helper_variables()
            self._tell("cursor made")
            self._take_turns(rounds)
            if self._is_abandoned:
                sender.settle()
        finally:
            lock.release()

    def _take_turns(self, rounds: Rounds) -> None:
        while not self._is_abandoned:
            closing, job = self._closing, self._job()
            rounds.prepare(job, closing.ending.text if closing else None)
            if closing:
                pause_s = rounds.send_last(job, closing.deadline)
            else:
                pause_s = rounds.send(job)
            if pause_s is None:
                return
            if rounds.run_has_ended and not closing:
                self._tell("run ended elsewhere")
            self._pause(pause_s)

"""The rounds in which one run is served while its job lives. They wait for nothing but the tracker."""

from __future__ import annotations

from envtrack.deliver import peers, schedule
from envtrack.deliver.job import Job
from envtrack.deliver.schedule import Age, Chore
from envtrack.deliver.sender import Sender
from envtrack.model.rank import report_period_s
from envtrack.plugins.backend import Run
from envtrack.runtime.log import warn_once
from envtrack.runtime.tasks import Deadline, reason

_LAST_TRIES = 2
_PAUSE_BETWEEN_LAST_TRIES_S = 0.5


class Rounds:
    """Owns the schedule and the count of failures, on its uploader's thread. No error of the tracker's gets out."""

    def __init__(self, sender: Sender, run: Run) -> None:
        self._sender = sender
        self._run = run
        self._age = Age()
        self._failures = self._last_tries = 0
        self._heartbeat = Chore(0)
        self._end_poll = Chore(schedule.pause_between_end_polls_s(0))
        self._whole_job = Chore(0 if sender.cursor.duty == "guest" else report_period_s(0))
        self.run_has_ended = False
        """Whether another process has ended the run."""

    def prepare(self, job: Job, ended: str | None) -> None:
        """Put into the cursor what `envtrack sync` would need. The other settings may hold credentials."""
        cursor = self._sender.cursor
        cursor.settings = {
            name: getattr(job.settings, name) for name in ("facts_as", "packages_as", "packages", "code")
        }
        self._sender.baseline = job.settings.baseline
        cursor.extra = None if job.extra is None else job.extra.to_dict()
        cursor.ended = ended
        self._sender.unwritten = job.unwritten
        self._sender.outbox.save_cursor()

    def send(self, job: Job) -> float:
        """One round. Returns the seconds until the next."""
        if job.hold_s:
            self._sender.look_ahead()
            return job.hold_s
        try:
            if self._is_calling_peers(job) and self._heartbeat.is_due():
                self._heartbeat.done(schedule.HEARTBEAT_S)
                self._call_peers(job)
            whole_job = self._whole_job.is_due()
            if whole_job:
                self._whole_job.done(report_period_s(self._age.seconds))
            self._sender.send(whole_job=whole_job)
            if self._sender.cursor.duty != "guest" and self._end_poll.is_due():
                self._end_poll.done(schedule.pause_between_end_polls_s(self._age.seconds))
                self.run_has_ended = self._run.has_ended()
        except Exception as error:  # noqa: BLE001 - a tracker may raise anything
            self._failures += 1
            self._warn(error)
            return schedule.pause_after_failures_s(self._failures)
        self._failures = 0
        costly_writes = self._run.costly_writes
        pause_s = schedule.pause_between_rounds_s(self._age.seconds, job.settings.window, costly_writes=costly_writes)
        pause_s = min(pause_s, self._sender.stalls.pause_s)
        return min(pause_s, schedule.HEARTBEAT_S) if self._is_calling_peers(job) else pause_s

    def send_last(self, job: Job, deadline: Deadline) -> float | None:
        """Returns the seconds until another try, or None if there is to be none."""
        self._last_tries += 1
        try:
            if self._lacks_peers(job):
                self._call_peers(job)
            self._sender.send_last(deadline, job.expected_ranks)
        except Exception as error:  # noqa: BLE001 - a tracker may raise anything
            self._warn(error)
            return _PAUSE_BETWEEN_LAST_TRIES_S if self._last_tries < _LAST_TRIES else None
        return None

    def _lacks_peers(self, job: Job) -> bool:
        is_rank_0 = job.rank.rank == 0 and job.rank.world_size > 1 and self._sender.cursor.duty == "lead"
        return is_rank_0 and len(job.attempt.files("rank")) < job.rank.world_size

    def _is_calling_peers(self, job: Job) -> bool:
        return self._age.seconds < schedule.HEARTBEAT_FOR_S and self._lacks_peers(job)

    def _call_peers(self, job: Job) -> None:
        assert job.key
        self._run.write_notes(peers.heartbeat(job.key, self._sender.cursor.token))

    def _warn(self, error: Exception) -> None:
        cure = "the journal keeps the data, for retries and for `envtrack sync`"
        warn_once(f"{self._run.reference} cannot be written ({reason(error)}); {cure}", topic="delivery")

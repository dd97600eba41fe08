"""One process's own files in a journal: who it is and that it lives, its steps, and its nested runs."""

from __future__ import annotations

import contextlib
import shutil
import socket
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import psutil

from envtrack.journal import joining, kinds
from envtrack.journal.files import Appender
from envtrack.model.ending import Ending
from envtrack.model.errors import Unknown
from envtrack.model.rank import Rank
from envtrack.record.trainer import launchers, node_ranks
from envtrack.redaction import redact
from envtrack.runtime import clock
from envtrack.runtime.log import warn_once
from envtrack.runtime.tasks import Deadline, Task
from envtrack.settings import Settings


@lru_cache(maxsize=1)
def _redacted(reference: str | None) -> str | None:
    return reference and redact(reference)


class RankRecord:
    """Owns a rank's place in one attempt, and the writers of its files. Only the session's thread uses it."""

    def __init__(self, home: Path, rank: Rank, pid: int, settings: Settings) -> None:
        began = psutil.Process().create_time()
        if rank.world_size == 1:
            self.attempt = joining.start_alone(home)
        else:
            key, parent, restarts = launchers.job_key(rank), launchers.lasting_parent(), launchers.restarts()
            self.attempt = joining.join(home, key, rank.rank, started_at=began, parent=parent, restarts=restarts)
        self.rank = rank._replace(pid=pid, started_at=began)
        self._logs: dict[kinds.Kind, Appender] = {}
        self._heartbeat_due = Deadline(0)
        self._was_missing = self._is_written = False
        self.gpus = Task("gpus", partial(node_ranks.visible_gpus, settings)) if rank.world_size > 1 else None
        self.beat(settings)

    def beat(self, settings: Settings, *, at_once: bool = False) -> None:
        """Write the rank's file: every few seconds, and when something in it has changed."""
        rank = self.rank._replace(
            host=socket.gethostname() if settings.hostname else None,
            keep_days=settings.keep_days,
            baseline=_redacted(settings.baseline),
        )
        if self.gpus and self.gpus.wait(0):
            visible = self.gpus.outcome(Deadline(0))
            rank = node_ranks.with_gpus(rank, () if isinstance(visible, Unknown) else visible)
        has_news = at_once or rank != self.rank or not self._is_written
        if has_news or self._heartbeat_due.left_s < 0.1:
            self.rank, self._heartbeat_due = rank._replace(seen_at=clock.wall()), Deadline(joining.HEARTBEAT_S)
            self._is_written = False
            with contextlib.suppress(OSError):  # the steps and the monitor report a full disk
                if has_news:
                    self.attempt.write_rank(self.rank)
                else:
                    self.attempt.renew_sign_of_life(self.rank)
                self._is_written = True

    def end(self, ending: Ending, settings: Settings) -> None:
        self.rank = self.rank._replace(ended=ending.text)
        self.beat(settings, at_once=True)
        for log in self._logs.values():
            log.close()

    def append(self, kind: kinds.Kind, line: dict[str, Any]) -> None:
        if kind not in self._logs:
            self._logs[kind] = Appender(self.attempt.file(kind, self.rank.rank))
        try:
            self._logs[kind].append(line)
        except OSError as error:
            warn_once(
                f"journal: it cannot be written: {error.strerror}", topic=f"it cannot be written: {error.strerror}"
            )

    def has_log(self, kind: kinds.Kind) -> bool:
        return kind in self._logs

    def delete(self, kind: kinds.Kind) -> None:
        if log := self._logs.pop(kind, None):
            log.close()
            log.path.unlink(missing_ok=True)

    def restore_if_deleted(self, settings: Settings, *, at_once: bool) -> bool:
        """True if it has made the journal again. It lets one call pass first, so as not to get in the deleter's way."""
        is_missing = not self.attempt.path.exists()
        was_missing, self._was_missing = self._was_missing, is_missing
        if not is_missing or not (was_missing or at_once):
            return False
        with contextlib.suppress(OSError):
            joining.make(self.attempt)
            self.beat(settings, at_once=True)
            for log in self._logs.values():
                log.flush()
        return True

    def take_over_from(self, old: RankRecord) -> None:
        """Bring along what this process has recorded in a journal that it leaves."""
        is_same_place = old.rank.world_size == self.rank.world_size == 1
        for kind in kinds.KINDS.values():
            before, now = (kind.owner_of(each.rank, each.node) for each in (old.rank, self.rank))
            if kind.is_log and (kind.owner == "rank" or is_same_place):
                with contextlib.suppress(OSError):
                    shutil.move(old.attempt.file(kind, before), self.attempt.file(kind, now))
        if is_same_place:
            shutil.rmtree(old.attempt.path.parent, ignore_errors=True)

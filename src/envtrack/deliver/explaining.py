"""Has a helper work out the note `why`: now and then during a run, and at its end."""

from __future__ import annotations

import json
from typing import NamedTuple

from envtrack.deliver.baseline import Baseline, info_of, info_to_json
from envtrack.deliver.schedule import FIRST_MINUTE_S, Age, Chore
from envtrack.journal import kinds
from envtrack.journal.cursor import Cursor
from envtrack.journal.layout import Attempt
from envtrack.model.run_info import RunInfo
from envtrack.model.snapshot import Snapshot
from envtrack.plugins.backend import Run
from envtrack.redaction import redact
from envtrack.runtime import children
from envtrack.runtime.tasks import Deadline

_HOUR_S = 3600.0


def pause_between_answers_s(age_s: float) -> float:
    """After 1 and 10 minutes, and then hourly. From the second day on, 24 times as the run's age doubles."""
    return max(min(9 * age_s, _HOUR_S), age_s / 35)


class Explained(NamedTuple):
    note: str
    verdict_html: str
    profile_file: bytes


class Explainer:
    """Owns the schedule of the note, and the helper that is at work. It is used on the thread of its sender."""

    def __init__(self, attempt: Attempt, run: Run, cursor: Cursor) -> None:
        self._attempt, self._run, self._cursor = attempt, run, cursor
        self._age, self._next = Age(), Chore(FIRST_MINUTE_S)
        self._helper: children.Program | None = None

    @property
    def is_due(self) -> bool:
        return self._next.is_due()

    @property
    def is_at_work(self) -> bool:
        return self._helper is not None

    def begin(self, snapshot: Snapshot | None, baseline: Baseline | None) -> None:
        """It does nothing for a run that is not observed. The helper works while the caller goes on."""
        cursor = self._cursor
        self._next.done(pause_between_answers_s(self._age.seconds))
        is_observed = any(self._attempt.file(kind, cursor.rank).exists() for kind in (kinds.PROFILE, kinds.SEEN))
        if snapshot is None or not is_observed:
            return
        before = baseline.for_why if baseline else None
        # Asking the tracker is worth its time only if there are hyperparameters to compare with.
        info = info_of(self._run) if before and before["info"]["params"] else info_to_json(RunInfo("", ""))
        after = {"info": {**info, "ended": cursor.ended}, "snapshot": snapshot.to_dict()}
        arguments = {"attempt_folder": str(self._attempt.path), "rank": cursor.rank, "since": cursor.since}
        self._helper = children.helper("envtrack.deliver.why_helper", **arguments, after=after, before=before)

    def finish(self, deadline: Deadline) -> Explained | None:
        """Raises Unknown if the helper fails or is late."""
        helper, self._helper = self._helper, None
        if helper is None:
            return None
        line, _, profile_file = helper.output(deadline).partition(b"\n")
        note, verdict_html = json.loads(line)
        return Explained(redact(note), verdict_html, profile_file)

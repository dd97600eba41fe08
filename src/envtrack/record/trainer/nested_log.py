"""The session's side of light nested runs: a line in the journal at each one's start and end."""

from __future__ import annotations

from collections.abc import Mapping

from envtrack.collect import capture
from envtrack.collect.beside_program import process_facts
from envtrack.explain.changes.diff import compare_snapshots
from envtrack.journal import kinds
from envtrack.journal.nested import NestedRun
from envtrack.model.snapshot import Snapshot
from envtrack.record.trainer.node import NodeLeader
from envtrack.record.trainer.rank_record import RankRecord
from envtrack.record.trainer.snapshot_keeper import LAST_FACTS_TIMEOUT_S, extra_facts
from envtrack.runtime.tasks import Deadline
from envtrack.settings import Settings

_LEAST_GAP_BETWEEN_CUTS_S = 0.25


class NestedLog:
    """Owns the parent's facts as they were before the first nested run. Only the session's thread uses it."""

    def __init__(self) -> None:
        self._parents: Snapshot | None = None
        self._next_cut = Deadline(0)

    def note(
        self, nested: NestedRun, extra: Mapping[str, object], record: RankRecord, leader: NodeLeader | None,
        settings: Settings, parents_extra: Snapshot | None,
    ) -> None:  # fmt: skip
        if leader and self._next_cut.has_passed:  # so that the nested run has windows of its own
            leader.cut()
            self._next_cut = Deadline(_LEAST_GAP_BETWEEN_CUTS_S)
        if self._parents is None:
            keeper = leader.snapshot if leader else None
            known = keeper.live_facts() if keeper else None
            self._parents = _live_facts(settings) if known is None else known
            if keeper:
                keeper.follows_live_facts = False  # what a trial sets is not the parent's
        if nested.ended:
            shared = Snapshot({}, complete=["extra"]) if parents_extra is None else parents_extra
            before = capture.merge(self._parents, shared)
            own = capture.merge(_live_facts(settings), shared, extra_facts(extra, settings))
            changes = compare_snapshots(before, own).headline() or "none"
            nested = nested._replace(facts=own.to_dict(), changes=changes)
        record.append(kinds.NESTED, nested._asdict())


def _live_facts(settings: Settings) -> Snapshot:
    hurried = settings._replace(probe_timeout=LAST_FACTS_TIMEOUT_S)
    return process_facts(hurried, capture.this_program(), live=True)

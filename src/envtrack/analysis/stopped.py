"""Names the rank that stopped a job. The others stop right after it, and are not to blame."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from typing import Literal, NamedTuple

from envtrack.analysis.waiting import is_collective
from envtrack.model.rank import Rank
from envtrack.model.steps import Progress

How = Literal["failed", "held up", "left early", "killed", "silent"]

_SILENCE_S = 300.0
"""A node that reports through the tracker is heard of late."""
_SILENCE_ON_ONE_NODE_S = 20.0
_LOST_A_PEER = re.compile(r"failed: (RuntimeError|Dist\w*Error)")


class Stopped(NamedTuple):
    rank: int
    how: How
    last_step: int | None
    """The last that it recorded."""
    detail: str


def find_stopped(ranks: Sequence[Rank], progress: Mapping[int, Progress], dead: Container[int]) -> list[Stopped]:
    """`dead` holds the ranks that a monitor saw die. Where all ranks ended alike, none is named."""
    failed = {rank.rank: rank.ended for rank in ranks if rank.ended and rank.ended.startswith("failed")}
    killed = {rank.rank: "was killed" for rank in ranks if rank.rank in dead and not rank.ended}
    first_failed = min(
        (rank for rank in ranks if rank.rank in failed), key=lambda rank: rank.seen_at or 0, default=None
    )
    # The most telling sign comes first.
    signs: list[tuple[How, Mapping[int, str]]] = [
        ("failed", {rank: ended for rank, ended in failed.items() if not _LOST_A_PEER.fullmatch(ended)}),
        ("left early", _left_early(ranks, progress, {*failed, *killed})),
        ("held up", _held_up(ranks, progress)),
        ("killed", _first_gone(killed, progress)),
        ("silent", _silent(ranks)),
        ("failed", {first_failed.rank: f"{first_failed.ended}, before any other rank"} if first_failed else {}),
    ]
    how, details = next(((how, details) for how, details in signs if details), signs[0])
    if len(details) >= len(ranks):
        return []
    return [
        Stopped(rank, how, progress[rank].last_step if rank in progress else None, detail)
        for rank, detail in details.items()
    ]


def _left_early(ranks: Sequence[Rank], progress: Mapping[int, Progress], broken: set[int]) -> dict[int, str]:
    """Uneven data: one rank's loop ends, and the others wait for it in a step that it never takes."""
    stuck_in = [
        each.stall.step if each.stall else each.last_step + 1
        for rank, each in progress.items()
        if (each.stall.passed if each.stall else rank in broken)
    ]
    finished = [rank.rank for rank in ranks if rank.ended == "finished" and rank.rank in progress]
    if len(stuck_in) < len(progress) - len(finished) or not stuck_in:
        return {}
    early = [rank for rank in finished if progress[rank].last_step < max(stuck_in) and _waits(progress, rank)]
    return dict.fromkeys(early, "finished while the other ranks went on")


def _waits(progress: Mapping[int, Progress], rank: int) -> bool:
    """Whether some rank is known to have begun a step that this one never took."""
    last = progress[rank].last_step
    return any(each.last_step > last or (each.stall and each.stall.passed) for each in progress.values())


def _held_up(ranks: Sequence[Rank], progress: Mapping[int, Progress]) -> dict[int, str]:
    """Of ranks that are all overdue, those that have got least far."""
    finished = {rank.rank for rank in ranks if rank.ended == "finished"}
    stalls = {rank: each.stall for rank, each in progress.items() if each.stall and rank not in finished}
    if len(stalls) < max(2, len(progress) - len(finished)):
        return {}
    least = min((stall.step, stall.passed) for stall in stalls.values())
    ahead = Counter(stall.phase for stall in stalls.values() if (stall.step, stall.passed) > least)
    if not ahead:
        return {}
    return {
        rank: f"was held up {_place(stall.phase)} for {stall.seconds:.0f} s or more, "
        f"while the others waited {_place(ahead.most_common(1)[0][0])}"
        for rank, stall in stalls.items()
        if (stall.step, stall.passed) == least and not is_collective(stall.phase or "")
    }


def _place(phase: str | None) -> str:
    return {None: "outside any step", "step": "in a step"}.get(phase, f"in {phase}")


def _first_gone(killed: dict[int, str], progress: Mapping[int, Progress]) -> dict[int, str]:
    """Those that lived to report a stall were waiting for those that did not."""
    gone = {rank: text for rank, text in killed.items() if rank not in progress or not progress[rank].stall}
    return gone or killed


def _silent(ranks: Sequence[Rank]) -> dict[int, str]:
    latest: dict[str, float] = {}
    for rank in ranks:
        latest[rank.node] = max(latest.get(rank.node, 0.0), rank.seen_at or 0.0)
    now = max(latest.values(), default=0.0)
    return {
        rank.rank: f"gave no sign of life for the last {now - rank.seen_at:.0f} s"
        for rank in ranks
        if rank.seen_at
        and not rank.ended
        and (now - rank.seen_at > _SILENCE_S or latest[rank.node] - rank.seen_at > _SILENCE_ON_ONE_NODE_S)
    }

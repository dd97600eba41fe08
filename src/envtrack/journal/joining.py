"""Finds a process its journal: a new one if it runs alone, else the one that its job's other ranks use.

Launchers repeat their ids and ports, so a job's key alone does not tell it from yesterday's. Journals of one key are
numbered, and a rank joins the latest only if its own place there is free and that job was alive after the rank began.
"""

from __future__ import annotations

import os
import time
from pathlib import Path

from envtrack.journal.files import claim, read_document, write_document
from envtrack.journal.home import NOTES
from envtrack.journal.layout import Attempt, attempt_at, attempts, read_rank

HEARTBEAT_S = 5.0
SILENCE_S = 3 * HEARTBEAT_S


def _make(journal: Path, number: int) -> Attempt:
    journal.mkdir(mode=0o700, exist_ok=True)
    attempt = attempt_at(journal, number)
    attempt.path.mkdir(exist_ok=True)
    return attempt


def start_alone(home: Path) -> Attempt:
    return _make(home / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}", 0)


def _was_alive_after(attempt: Attempt, moment: float) -> bool:
    files = attempt.files("rank").values()
    for path in files or [attempt.path]:
        rank = read_rank(path) if files else None
        if rank is None or rank.seen_at is None:  # its place is being claimed right now
            alive_until = path.stat().st_mtime + SILENCE_S
        else:
            alive_until = rank.seen_at + (0 if rank.ended else SILENCE_S)
        if alive_until >= moment:
            return True
    return False


def join(home: Path, key: str, rank: int, *, started_at: float, parent: str, restarts: int = 0) -> Attempt:
    """Claim a rank's place. `parent` names what outlives an attempt: torchrun's agent, or else the process."""
    note = home / NOTES / parent
    if (known := read_document(note)) and (earlier := attempts(home / known)):
        number = max(earlier[-1].number, restarts)
        while not claim((attempt := _make(home / known, number)).rank_file(rank)):
            number += 1
        return attempt
    numbers = (path.name.removeprefix(f"{key}-") for path in home.glob(f"{key}-*"))
    number = max((int(each) for each in numbers if each.isdecimal()), default=1)
    while True:
        latest = attempts(journal := home / f"{key}-{number}")[-1:]
        if not latest or _was_alive_after(latest[0], started_at):
            attempt = _make(journal, max(restarts, latest[0].number if latest else 0))
            if claim(attempt.rank_file(rank)):
                note.parent.mkdir(exist_ok=True)
                write_document(note, journal.name)
                return attempt
        number += 1

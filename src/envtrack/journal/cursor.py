"""A tracker run that an attempt is delivered to, and how much of it that run has."""

from __future__ import annotations

import errno
import hashlib
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from envtrack.journal.files import read_document, write_document
from envtrack.journal.layout import FORMAT, Attempt
from envtrack.model.errors import EnvtrackError

Role = Literal["lead", "writer", "guest"]
"""A `writer` gives its run one node's snapshot and series. The `lead` adds what concerns the whole job. A `guest`
only sends its disk's files to the run of a lead on another disk."""


@dataclass
class Cursor:
    reference: str
    address: dict[str, str]
    role: Role
    rank: int
    node: str
    token: str
    """Names the attempt's parcels in the run."""
    since: float = 0.0
    """Windows that ended before this time are not the run's."""
    settings: dict[str, Any] = field(default_factory=dict)
    extra: dict[str, Any] | None = None
    ended: str | None = None
    died: bool = False
    """Whether the job ended without closing, and so without ending its run."""
    done: bool = False
    begun: bool = False
    windows: int = 0
    review_points: int = 0
    review_time: float = 0.0
    notes: dict[str, Any] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)
    parcels: int = 0
    parcel_marks: dict[str, int] = field(default_factory=dict)
    state: dict[str, Any] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        write_document(path, {"format": FORMAT, **vars(self)})


def cursor_file(attempt: Attempt, reference: str, role: Role) -> Path:
    name = hashlib.sha256(f"{reference} {role == 'guest'}".encode()).hexdigest()[:12]
    return attempt.path / f"run-{name}.json"


def cursor_files(attempt: Attempt) -> list[Path]:
    return sorted(attempt.path.glob("run-*.json"))


def read_cursor(path: Path) -> Cursor | None:
    data = read_document(path)
    if data is not None and data.pop("format") > FORMAT:
        raise EnvtrackError(f"the journal {path.parent.parent} was written by a newer envtrack; upgrade to deliver it")
    return None if data is None else Cursor(**data)


class CursorLock:
    """The right to deliver. Unlike flock, a POSIX lock ends with its process even if forked workers live on."""

    def __init__(self, cursor: Path) -> None:
        self._descriptor: int | None = os.open(cursor.with_suffix(".lock"), os.O_RDWR | os.O_CREAT, 0o600)
        try:
            if sys.platform == "win32":
                import msvcrt

                msvcrt.locking(self._descriptor, msvcrt.LK_NBLCK, 1)
            else:
                import fcntl

                fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # Any other error means a file system without locks, where the ranks' signs of life have to do.
            if error.errno in (errno.EACCES, errno.EAGAIN):
                self.release()

    @property
    def held(self) -> bool:
        return self._descriptor is not None

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

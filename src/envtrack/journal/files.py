"""The two kinds of file in a journal: documents that are replaced whole, and logs of one JSON value a line."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_MOST_UNWRITTEN_BYTES = 2**22


def write_document(path: Path, data: Any) -> None:
    """Replace a file in one step, so that a reader sees the old or the new and never a part."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.{threading.get_ident()}")
    try:
        draft.write_text(json.dumps(data), encoding="utf-8")
        draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise


def read_document(path: Path) -> Any:
    """None if the file is missing, or was claimed but never filled."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None


def claim(path: Path) -> bool:
    """Create an empty file. Of several processes that try, one gets True."""
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


class Appender:
    """The one writer of a log. What a full disk refuses is kept, within a bound, and written when there is room."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # A writer that was killed may have left half a line.
        self._unwritten = b"\n" if os.path.exists(path) else b""

    def append(self, record: Any) -> None:
        """Raises OSError if the disk refuses."""
        if len(self._unwritten) < _MOST_UNWRITTEN_BYTES:
            self._unwritten += json.dumps(record, separators=(",", ":")).encode() + b"\n"
        with open(self.path, "ab", buffering=0) as file:
            while self._unwritten:
                self._unwritten = self._unwritten[file.write(self._unwritten) :]


class Tail:
    """Reads a log from where it last stopped. It waits for an unfinished last line, and skips a torn one."""

    def __init__(self, path: Path, offset: int = 0) -> None:
        self.path = path
        self.offset = offset

    def __iter__(self) -> Iterator[Any]:
        if not os.path.exists(self.path) or os.path.getsize(self.path) <= self.offset:
            return
        with open(self.path, "rb") as file:
            file.seek(self.offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                self.offset += len(line)
                try:
                    yield json.loads(line)
                except ValueError:
                    continue

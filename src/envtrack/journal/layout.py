"""Where each thing lies in a job's journal, `<journal>/attempt-<n>/`. docs/architecture.md describes the format."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from envtrack.journal import kinds
from envtrack.journal.files import Damaged, Tail, read_document, write_document
from envtrack.model.errors import EnvtrackError
from envtrack.model.rank import Rank
from envtrack.model.window import Event, Window
from envtrack.runtime.installed import listing

if TYPE_CHECKING:
    from envtrack.model.snapshot import Snapshot

FORMAT = 2
WRAPS_A_RUN = "wraps-a-run"
"""An empty file in an attempt of `envtrack run` whose command has recorded a run of its own."""

_SEEN_AT = re.compile(rb'"seen_at": (\d{10}\.\d{3,9}),')
_NUMBER = int | float
_LINES: dict[str, tuple[Any, tuple[Any, ...]]] = {
    "window": (Window, (_NUMBER, _NUMBER, dict, dict, dict)),
    "event": (Event, (_NUMBER, str, str, str)),
}
"""For each `type` of line in a windows file: its record, and the types of that record's fields."""


def encode(record: Window | Event) -> dict[str, Any]:
    return {"type": "window" if isinstance(record, Window) else "event", **record._asdict()}


def decode(lines: Iterable[Any]) -> Iterator[Window | Event]:
    """A line that is neither a window nor an event is skipped, like a torn one."""
    for line in lines:
        try:
            make, field_types = _LINES[line.pop("type")]
            record = make(**line)
        except (AttributeError, KeyError, TypeError):
            continue
        if all(map(isinstance, record, field_types)):
            yield record


class Attempt:
    """One start of a job's processes. An elastic restart makes another. Any thread may use it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.received = path / "received"
        """Files that other nodes sent through the tracker."""
        self.earlier = path / "earlier"
        """In a resumed run, a journal of the attempts that the tracker held before this one."""
        self.review_file = path / "review.json"
        """The job summary."""

    @property
    def number(self) -> int:
        return int(self.path.name.removeprefix("attempt-"))

    def file(self, kind: kinds.Kind, owner: int | str) -> Path:
        return self.path / kind.file_name(owner)

    def rank_file(self, rank: int) -> Path:
        return self.file(kinds.RANK, rank)

    def steps_file(self, rank: int) -> Path:
        return self.file(kinds.STEPS, rank)

    def snapshot_file(self, node: str) -> Path:
        return self.file(kinds.SNAPSHOT, node)

    def windows_file(self, node: str) -> Path:
        return self.file(kinds.WINDOWS, node)

    def files(self, kind: str) -> dict[str, Path]:
        """The files of one of `kinds.KINDS` by rank or node, with those received from other nodes."""
        start, _, end = kinds.KINDS[kind].file_name("*").partition("*")
        by_owner = {
            name[len(start) : -len(end)]: folder / name
            for folder in (self.received, self.path)
            for name in listing(str(folder))
            if name.startswith(start) and name.endswith(end)
        }
        return dict(sorted(by_owner.items(), key=lambda item: (len(item[0]), item[0])))

    def write_rank(self, rank: Rank) -> None:
        write_document(self.rank_file(rank.rank), {"format": FORMAT, **rank._asdict()})

    def renew_sign_of_life(self, rank: Rank) -> None:
        """Like `write_rank`, if only `seen_at` has changed. It overwrites those digits, at a fifth of the cost."""
        descriptor = os.open(self.rank_file(rank.rank), os.O_RDWR | os.O_CREAT, 0o666)
        try:
            if found := _SEEN_AT.search(os.read(descriptor, 2**16)):
                os.lseek(descriptor, found.start(1), os.SEEK_SET)
                os.write(descriptor, f"{rank.seen_at:.9f}"[: len(found[1])].encode())
        finally:
            os.close(descriptor)
        if not found:
            self.write_rank(rank)

    def ranks(self) -> list[Rank]:
        return [rank for path in self.files("rank").values() if (rank := read_rank(path))]

    def snapshots(self) -> dict[str, Snapshot]:
        return {node: found for node, path in self.files("snapshot").items() if (found := read_snapshot(path))}

    def records(self, node: str) -> Iterator[Window | Event]:
        """A node's windows and events, oldest first."""
        own = self.windows_file(node)
        return decode(Tail(own if own.exists() else self.received / own.name))


def take_format(path: Path, data: Any) -> int:
    """Remove the format's number from a rank's or a cursor's document, and return it."""
    if not isinstance(data, dict) or type(data.get("format")) is not int:
        raise Damaged(path, "it has no format number")
    if data["format"] > FORMAT:
        raise EnvtrackError(f"the journal {path.parent.parent} was written by a newer envtrack; upgrade to use it")
    return int(data.pop("format"))


def read_rank(path: Path) -> Rank | None:
    data = read_document(path)
    if data is None:
        return None
    take_format(path, data)
    try:
        rank = Rank(**{**data, "visible_gpus": tuple(data["visible_gpus"])})
    except (KeyError, TypeError):
        raise Damaged(path, "it describes no rank") from None
    numbers = (rank.rank, rank.world_size, rank.local_rank, rank.started_at or 0, rank.seen_at or 0)
    texts = (rank.node, rank.ended or "", rank.gpu or "", rank.baseline or "")
    if not all(isinstance(each, _NUMBER) for each in numbers) or not all(isinstance(each, str) for each in texts):
        raise Damaged(path, "a field has the wrong type")
    return rank


def read_snapshot(path: Path) -> Snapshot | None:
    from envtrack.model.snapshot import Snapshot  # the monitor uses this module, and reads no snapshot

    data = read_document(path)
    try:
        return None if data is None else Snapshot.from_dict(data)
    except EnvtrackError as error:
        raise EnvtrackError(f"{path}: {error}") from None


def attempt_at(journal: Path, number: int) -> Attempt:
    return Attempt(journal / f"attempt-{number}")


def attempts(journal: Path) -> list[Attempt]:
    """Oldest first. Empty if the folder is no journal."""
    names = os.listdir(journal) if journal.is_dir() else []
    numbers = (name.removeprefix("attempt-") for name in names if name.startswith("attempt-"))
    return [attempt_at(journal, number) for number in sorted(int(each) for each in numbers if each.isdecimal())]

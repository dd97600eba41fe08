"""Where each thing lies in a job's journal. docs/architecture.md describes the format.

<journal>/attempt-<n>/
    rank-<rank>.json        who the rank is, and whether it lives      written by that rank
    steps-<rank>.jsonl      its steps                                  written by that rank
    snapshot-<node>.json    the node's environment                     written by the node's first rank
    windows-<node>.jsonl    the node's windows and events              written by the node's monitor
    review.json             verdicts and series over all ranks         written by the review
    run-<id>.json           a tracker run, and how much of this it has written by whoever holds run-<id>.lock
    received/               files that other nodes sent through the tracker
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from envtrack.journal.files import Tail, read_document, write_document
from envtrack.model.errors import EnvtrackError
from envtrack.model.rank import Rank
from envtrack.model.window import Event, Window

if TYPE_CHECKING:
    from envtrack.model.snapshot import Snapshot

FORMAT = 1


def encode(record: Window | Event) -> dict[str, Any]:
    return {"type": "window" if isinstance(record, Window) else "event", **record._asdict()}


def decode(lines: Iterable[dict[str, Any]]) -> Iterator[Window | Event]:
    for line in lines:
        yield Window(**line) if line.pop("type") == "window" else Event(**line)


class Attempt:
    """One start of a job's processes. An elastic restart makes another."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.received = path / "received"
        self.review_file = path / "review.json"

    @property
    def number(self) -> int:
        return int(self.path.name.removeprefix("attempt-"))

    def rank_file(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.json"

    def steps_file(self, rank: int) -> Path:
        return self.path / f"steps-{rank}.jsonl"

    def snapshot_file(self, node: str) -> Path:
        return self.path / f"snapshot-{node}.json"

    def windows_file(self, node: str) -> Path:
        return self.path / f"windows-{node}.jsonl"

    def files(self, kind: str) -> dict[str, Path]:
        """The `rank`, `steps`, `snapshot` or `windows` files by rank or node, with those received from other nodes."""
        found = (path for folder in (self.received, self.path) for path in folder.glob(f"{kind}-*.json*"))
        by_owner = {path.stem.removeprefix(f"{kind}-"): path for path in found}
        return dict(sorted(by_owner.items(), key=lambda item: (len(item[0]), item[0])))

    def write_rank(self, rank: Rank) -> None:
        write_document(self.rank_file(rank.rank), {"format": FORMAT, **rank._asdict()})

    def ranks(self) -> list[Rank]:
        return [rank for path in self.files("rank").values() if (rank := read_rank(path))]

    def snapshots(self) -> dict[str, Snapshot]:
        return {node: found for node, path in self.files("snapshot").items() if (found := read_snapshot(path))}

    def records(self, node: str) -> Iterator[Window | Event]:
        """A node's windows and events, oldest first."""
        own = self.windows_file(node)
        return decode(Tail(own if own.exists() else self.received / own.name))


def read_rank(path: Path) -> Rank | None:
    data = read_document(path)
    if data is None:
        return None
    if data.pop("format") > FORMAT:
        raise EnvtrackError(f"the journal {path.parent.parent} was written by a newer envtrack; upgrade to read it")
    return Rank(**{**data, "visible_gpus": tuple(data["visible_gpus"])})


def read_snapshot(path: Path) -> Snapshot | None:
    from envtrack.model.snapshot import Snapshot  # the monitor uses this module, and reads no snapshot

    data = read_document(path)
    return None if data is None else Snapshot.from_dict(data)


def attempt_at(journal: Path, number: int) -> Attempt:
    return Attempt(journal / f"attempt-{number}")


def attempts(journal: Path) -> list[Attempt]:
    """Oldest first. Empty if the folder is no journal."""
    names = os.listdir(journal) if journal.is_dir() else []
    numbers = (name.removeprefix("attempt-") for name in names if name.startswith("attempt-"))
    return [attempt_at(journal, number) for number in sorted(int(each) for each in numbers if each.isdecimal())]

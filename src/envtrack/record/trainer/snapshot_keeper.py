"""The one owner of a node's snapshot: takes its parts, takes them again when they may have changed, and writes them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from envtrack.collect import capture
from envtrack.collect.beside_program import MachineFacts, process_facts, without_machine
from envtrack.collect.gpu.job import choosing_variables
from envtrack.collect.probes import process_plugin  # noqa: F401 - imported here, while the trainer's forks are delayed
from envtrack.journal.files import read_document, write_document
from envtrack.model.errors import Unknown
from envtrack.model.snapshot import Snapshot
from envtrack.plugins.hookspecs import Subject
from envtrack.record.trainer.code_keeper import CodeKeeper
from envtrack.record.trainer.data_keeper import DataKeeper
from envtrack.record.trainer.observing.wrapped import SWITCHES_FILE
from envtrack.runtime import clock
from envtrack.runtime.forks import forks_delayed
from envtrack.runtime.log import warn_once
from envtrack.runtime.tasks import Deadline, Task, reason
from envtrack.runtime.threads import RLock
from envtrack.settings import Settings

LAST_FACTS_TIMEOUT_S = 1.0
_NEEDED_PARTS = ("standing", "machine", "live")
_PARTS = (*_NEEDED_PARTS, "wrapped", "code", "data", "extra")
"""In the order in which they are merged."""


class SnapshotKeeper:
    """The session's thread calls the methods. The facts are taken on one other thread, which also writes the file."""

    def __init__(self, path: Path, subject: Subject, on_written: Callable[[], None]) -> None:
        self._path = path
        self.subject = subject
        self._on_written = on_written
        self._began = clock.monotonic()
        self._taken_for: object = None
        self._task: Task[None] | None = None
        self._live_due = Deadline(0.5)
        self._lock = RLock()
        self._parts: dict[str, Snapshot] = {}
        self._code = CodeKeeper(path.parent, subject)
        self._data = DataKeeper(partial(self._store, "data"))
        self._is_written = self._is_stopped = False
        self.is_unfinished = False
        """Whether it was written without the machine's facts, because their helper was too slow."""
        self.follows_live_facts = True

    def tick(self, settings: Settings, extra: Snapshot | None) -> None:
        self._take_extra(extra)
        self._data.follow(settings.data)
        if not self._wait(Deadline(0)):
            return
        if self._is_outdated(settings):
            self._start_on_all(settings)
        elif self._live_due.has_passed and self.follows_live_facts:
            # Again at doubling ages, so that a job that is killed still has them and closing rarely finds news.
            self._live_due = Deadline(clock.monotonic() - self._began)
            self._task = Task("snapshot", partial(self._take_live, settings))

    def _take_extra(self, extra: Snapshot | None) -> None:
        if extra is not None and extra is not self._parts.get("extra"):
            self._store("extra", extra)

    def _is_outdated(self, settings: Settings) -> bool:
        return self._taken_for != (settings, choosing_variables())

    def _start_on_all(self, settings: Settings) -> None:
        self._taken_for = (settings, choosing_variables())
        self._task = Task("snapshot", partial(self._take_all, settings))

    def flush(self, settings: Settings, extra: Snapshot | None, deadline: Deadline) -> None:
        """Write the facts as they are now, or by the deadline those that there are."""
        self._take_extra(extra)
        self._data.follow(settings.data)
        if self._wait(deadline):
            if self._is_outdated(settings):
                self._start_on_all(settings)
            else:
                hurried = settings._replace(probe_timeout=LAST_FACTS_TIMEOUT_S)
                self._task = Task("snapshot", partial(self._take_live, hurried))
            self._wait(deadline)
        self._data.wait(deadline)
        with self._lock:
            if "machine" not in self._parts:
                self.is_unfinished = True
                self._parts = {"standing": Snapshot({}), "live": Snapshot({}), **self._parts}
                self._store("machine", without_machine(f"no answer within {deadline.timeout_s:.2g} s of the run's end"))

    def _wait(self, deadline: Deadline) -> bool:
        return self._task is None or self._task.wait(deadline.left_s)

    def write_again(self) -> None:
        with self._lock:
            self._is_written = False
            self._write()

    def live_facts(self) -> Snapshot | None:
        """As last taken."""
        return self._parts.get("live")

    def _take_all(self, settings: Settings) -> None:
        machine = MachineFacts(settings, self.subject)
        self._take("live", partial(process_facts, settings, self.subject, live=True))
        self._take("standing", partial(process_facts, settings, self.subject, live=False))
        self._take_of_program(settings)
        self._take("machine", machine.result)
        self.is_unfinished = False

    def _take_live(self, settings: Settings) -> None:
        self._take("live", partial(process_facts, settings, self.subject, live=True))
        self._take_of_program(settings)

    def _take_of_program(self, settings: Settings) -> None:
        if not self.subject.is_caller:
            self._take("wrapped", lambda: Snapshot(read_document(self._path.with_name(SWITCHES_FILE)) or {}))
        self._take("code", partial(self._code.facts, settings, self._parts["standing"]))

    def _take(self, name: str, take: Callable[[], Snapshot]) -> None:
        try:
            part = take()
        except Exception as error:  # noqa: BLE001 - the other parts are still worth having
            part = Snapshot({}, {"snapshot": reason(error)})
        self._store(name, part)

    def _store(self, name: str, part: Snapshot) -> None:
        with self._lock:
            earlier, self._parts[name] = self._parts.get(name), part
            if earlier is None or (earlier, earlier.problems) != (part, part.problems):
                self._is_written = False
            self._write()

    def _write(self) -> None:
        has_all_parts = self._parts.keys() >= set(_NEEDED_PARTS)
        if self._is_written or self._is_stopped or not has_all_parts:
            return
        snapshot = capture.merge(*(self._parts[name] for name in _PARTS if name in self._parts))
        _warn_of_serious_findings(snapshot)
        try:
            write_document(self._path, snapshot.to_dict())
        except FileNotFoundError:
            return  # the session restores a deleted journal, and then asks again
        except OSError as error:
            warn_once(f"the snapshot cannot be written: {error.strerror}")
            return
        self._is_written = True
        self._on_written()

    def stop(self) -> None:
        """Write nothing more, for the journal is left."""
        with self._lock:
            self._is_stopped = True


def _warn_of_serious_findings(snapshot: Snapshot) -> None:
    with forks_delayed():
        from envtrack.explain.doctor.rules import diagnose  # only now, so that the session's thread is spared it
    for finding in diagnose(snapshot):
        if finding.severity == "serious":
            warn_once(f"{finding.summary}: {finding.evidence}. {finding.cure}", topic=finding.summary)


def extra_facts(given: Mapping[str, object], settings: Settings) -> Snapshot:
    """On another thread, as turning the user's objects into text runs the user's code."""
    facts = Task("extra", partial(capture.facts_of, "extra", given)).outcome(Deadline(settings.probe_timeout))
    return Snapshot({}, {"extra": str(facts)}) if isinstance(facts, Unknown) else facts

"""A session's runs, and the uploader of each."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING

from envtrack.deliver.job import Job, Target
from envtrack.model.ending import Ending
from envtrack.runtime.forks import forks_delayed
from envtrack.runtime.tasks import Deadline
from envtrack.runtime.threads import Flag

if TYPE_CHECKING:
    from envtrack.deliver.uploader import News, Uploader

_SEARCHING = ""
"""Stands for the reference of an uploader that looks for its job's run."""


class Uploaders:
    """Only the session's thread uses it, but for `wake`."""

    def __init__(self, job: Callable[[], Job], tell: Callable[[str, News], None]) -> None:
        self._job = job
        self._tell = tell
        self.targets: dict[str, Target] = {}
        self._serving: dict[str, Uploader] = {}
        self._last_ended: list[Uploader] = []

    @property
    def has_own_run(self) -> bool:
        """Whether this process has made a run, and was not just told of one."""
        return any(not target.by_reference and not target.run.secondary for target in self.targets.values())

    def start(self, *, search: bool) -> None:
        """Give each run its uploader. With `search` and no run, start one that looks for the run of rank 0."""
        wanted: dict[str, Target | None] = {**self.targets} or ({_SEARCHING: None} if search else {})
        for reference, target in wanted.items():
            if reference not in self._serving:
                with forks_delayed():
                    from envtrack.deliver.uploader import Uploader  # only now, so that the monitor starts sooner
                self._serving[reference] = Uploader(self._job, target, partial(self._tell, reference))

    def wake(self) -> None:
        for uploader in list(self._serving.values()):
            uploader.wake()

    def end(self, reference: str, ending: Ending, deadline: Deadline, done: Flag) -> None:
        del self.targets[reference]
        uploader = self._serving.pop(reference)
        self._last_ended = [*(each for each in self._last_ended if not each.over.is_set), uploader]
        uploader.finish(ending, deadline, done)

    def finish(self, ending: Ending, deadline: Deadline) -> None:
        for uploader in self._serving.values():
            uploader.finish(ending, deadline)

    def wait(self, timeout_s: float | None) -> bool:
        return all(uploader.over.wait(timeout_s) for uploader in self._serving.values())

    def are_only_slow(self, since: float) -> bool:
        """Whether one is not through, though its tracker has answered after that monotonic time. Any thread may ask."""
        if self.wait(0):
            return False
        from envtrack.deliver import isolation  # the uploader has imported it

        return isolation.is_only_slow(since)

    def abandon(self, timeout_s: float) -> None:
        """Stop them all, and keep their cursors for the uploaders that `start` makes next."""
        for uploader in self._serving.values():
            uploader.abandon()
        self.wait(timeout_s)
        for reference, target in self.targets.items():
            if reference in self._serving and (cursor := self._serving[reference].cursor):
                self.targets[reference] = target._replace(inherited=cursor)
        self._serving = {}

    def credentials(self) -> dict[str, tuple[Mapping[str, str], Mapping[str, str]]]:
        """Also of the run that ended last, since a launcher may kill the process before it has closed that run."""
        uploaders = [*self._last_ended, *self._serving.values()]
        return {each.cursor.reference: each.credentials for each in uploaders if each.cursor}

"""Which phase a step is in."""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident

from envtrack_torch.timeline import BEFORE_LOADER, BEFORE_WAIT, LEFT_OUT, LOADER, OTHER, UNTIMED, WAIT


class Phases:
    """Owns the current phase and the user's open phases, and makes a mark wherever one of them changes.

    The innermost phase gets the time. In `with tracking.phase("pass"): model(batch)` that is our "forward", and for a
    `tracking.phase("attention")` inside the model it is the user's.

    It runs on the training thread, and during backward on autograd's thread, for which the training thread waits.
    """

    __slots__ = (
        "_add_mark", "_has_fetched", "_last_step_fetched", "_users_outside_current", "boundaries_passed", "calls",
        "current", "is_timed", "thread", "users",
    )  # fmt: skip

    def __init__(self, add_mark: Callable[[str, bool], None]) -> None:
        """`add_mark` takes the mark's name, and whether it ends a step."""
        self.thread = get_ident()
        self.is_timed = True
        """Whether this step's phases are timed. If not, only `calls`, `users` and `leave_out` are in use."""
        self.current = LEFT_OUT  # what comes before the first batch is set-up
        self.users: list[str] = []
        self.calls = 0
        """Those of the model and of a trainer's hooks in this step. It shows how far an untimed step has got."""
        self.boundaries_passed = 0
        self._users_outside_current = 0
        self._has_fetched = self._last_step_fetched = False
        self._add_mark = add_mark

    @property
    def uses_loader(self) -> bool:
        """Then only the time inside the DataLoader is "data", and the rest before the model is OTHER."""
        return self._has_fetched or self._last_step_fetched

    def begin_step(self) -> None:
        """Of a step that is timed."""
        self.is_timed = True
        self.current = "data"
        self.boundaries_passed = self._users_outside_current = 0
        self._last_step_fetched, self._has_fetched = self._has_fetched, False

    def switch(self, ended: str, begins: str, *, ends_step: bool = False) -> None:
        """Book the time since the last mark as `ended`. A user's phase that is open takes the time from here on."""
        self._mark(ended, begins, ends_step)
        self._users_outside_current = 0

    def switch_inside_users(self, ended: str, begins: str) -> None:
        """Like `switch`, but `begins` lies inside the user's open phases, and so takes the time from them."""
        self._mark(ended, begins)
        self._users_outside_current = len(self.users)

    def book_time(self) -> None:
        """Make a mark, and stay in the phase."""
        if self.is_timed:
            self._mark(self.current, self.current)
        else:
            self._add_mark(UNTIMED, False)

    def leave_out(self, begins: str = "data") -> None:
        """The time since the last mark was no part of a step. A user's phase that is open keeps it."""
        if not self.is_timed:
            self._add_mark(UNTIMED if self.users else LEFT_OUT, False)
            return
        self._add_mark(self.innermost(LEFT_OUT), False)
        self.current = begins
        self._users_outside_current = 0
        self._has_fetched = False

    def begin_fetch(self) -> None:
        if self._marks_fetches():
            self._add_mark(BEFORE_LOADER if self.current in ("data", OTHER) else self.current, False)

    def end_fetch(self, gave_batch: bool) -> None:
        self._has_fetched |= gave_batch
        if self._marks_fetches():
            self._add_mark(LOADER, False)

    def begin_wait(self) -> None:
        self._add_mark(BEFORE_WAIT, False)

    def end_wait(self) -> None:
        self._add_mark(WAIT, False)

    def innermost(self, ours: str) -> str:
        if len(self.users) > self._users_outside_current:
            return self.users[-1]
        return OTHER if ours == "data" and self.uses_loader else ours

    def _marks_fetches(self) -> bool:
        return self.current != LEFT_OUT and len(self.users) <= self._users_outside_current

    def _mark(self, ended: str, begins: str, ends_step: bool = False) -> None:
        self._add_mark(self.innermost(ended), ends_step)
        self.current = begins
        self.boundaries_passed += 1

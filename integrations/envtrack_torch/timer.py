"""What `instrument` and the callbacks share: every step's time, and the choice of the steps that get phases."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from threading import get_ident
from time import perf_counter
from typing import Any

import envtrack
from envtrack_torch.budget import LONG_STEP_S, REVIEW_STEPS, Budget, Ended
from envtrack_torch.guard import Guard, harmless
from envtrack_torch.phase_timer import PhaseTimer
from envtrack_torch.timeline import OTHER, UNTIMED, Boundary, Mark, Timeline
from envtrack_torch.wait_check import CHECKED_STEPS


class Timer:
    """Times the steps of a training. It owns the timeline, the budget and the phase timer, and keeps no tensor alive.

    The session's thread calls `report_steps`, `position` and `stop`. All else runs on the training thread.
    """

    # What every step uses is in slots, which are quicker to reach.
    __slots__ = ("__dict__", "__weakref__", "_add_to_timeline", "_last_end", "_next_closer_look", "phases", "steps")

    def __init__(self, tracking: envtrack.Tracking, models: Sequence[Any]) -> None:
        now = perf_counter()
        self.guard = Guard(self._give_up)
        self.recorder = tracking.steps
        self.timeline = Timeline(self.recorder.add_steps, now)
        self._add_to_timeline = self.timeline.add
        self.budget = Budget(lambda: tracking.settings.phases == "all")
        self.phase_timer = PhaseTimer(self.timeline, models, self._give_up_phases)
        self.phases = self.phase_timer.phases
        self.undo: list[Callable[[], object]] = [self.phase_timer.remove]
        self.steps = 0
        """Those that have ended, which is also the number of the current one."""
        self._unseen_topics: set[str] = set()
        self._last_end = now
        self._next_timed = self._next_closer_look = 0
        self.recorder.hand_over(self)
        self.phase_timer.waits.wrap_what_is_imported()
        tracking.on_close(lambda: self.remove() if tracking.closed else self.flush())

    @property
    def thread(self) -> int:
        return self.phases.thread

    def remove(self) -> None:
        """Stop timing, and leave the model, the optimizer and torch as they were."""
        if not self.guard.is_off:
            self.finish()
        self.stop()
        while self.undo:
            with contextlib.suppress(Exception):  # the rest must still be undone
                self.undo.pop()()
        self.recorder.take_back(self)

    def finish(self) -> None:
        """Training is over: report what is left."""
        self.phase_timer.read_gpu(waits=True)
        self.report_steps()

    def flush(self) -> None:
        """One of the handle's runs ends, and training may go on."""
        if get_ident() == self.thread:
            self.phase_timer.read_gpu(waits=True)

    def stop(self) -> None:
        self.guard.is_off = self.phase_timer.guard.is_off = True
        self.phases.is_timed = False
        self._next_closer_look = 0  # which does nothing now

    def report_steps(self) -> None:
        self.timeline.report_steps()

    def position(self) -> tuple[int, str | None, Mapping[str, int]] | None:
        phases = self.phases
        unreported_steps = self.steps - self.timeline.reported_steps
        if phases.is_timed:
            phase, details = phases.innermost(phases.current), {"passed": phases.boundaries_passed}
        else:
            phase = phases.innermost("data") if phases.calls == 0 else "step"
            details = {"passed": phases.calls, "has_phases": 0}
        if self.phase_timer.loaders.is_fetching:
            phase = "data"
        return unreported_steps, phase, {**details, "calls": phases.calls}

    def enter_phase(self, name: str) -> None:
        if self.phases.is_timed:
            self.phase_timer.book_time()
        self.phases.users.append(name)

    def leave_phase(self, name: str) -> None:
        users = self.phases.users
        if name in users and get_ident() == self.phases.thread:
            if self.phases.is_timed:
                self.phase_timer.book_time()
            users.pop()

    def mark(self, ended: str | None, begins: str) -> None:
        """For a trainer's hook: name the time since the last mark, or with None leave it the name that it had."""
        self.phases.calls += 1
        if self.phases.is_timed:
            self.phase_timer.switch(ended, begins)

    def add_untimed_mark(self) -> None:
        """The time so far is part of this untimed step, whatever comes next."""
        if not self.guard.is_off:
            self.timeline.add(Mark(UNTIMED, perf_counter()))

    def end_step(self, ended: str | None = OTHER) -> None:
        """`ended` is as in `mark`. This runs in every step, so it does little, and nothing that can fail."""
        now = perf_counter()
        seconds = now - self._last_end
        self._last_end = now
        self.phases.calls = 0
        self.steps += 1
        if self.steps < self._next_closer_look and seconds < LONG_STEP_S:
            add = self._add_to_timeline
            add(now)
        else:
            self._look_closer(Ended(self.steps - 1, now, seconds), ended)

    @harmless
    def _look_closer(self, step: Ended, ended: str | None) -> None:
        """After a step that is timed or long, before a timed one, and while CUDA events are unread."""
        phase_timer, share = self.phase_timer, self.budget.share
        was_timed, inside_hooks_s = self.phases.is_timed, phase_timer.guard.spent_s
        if was_timed:
            phase_timer.switch(ended, "data", ends_step=True)
            self.timeline.add(Boundary.UPDATE)
            self.timeline.add(Boundary.END_AT_UPDATE)
        else:
            self.timeline.add(step.at)
        has_unread_events = self._read_gpu()
        self.budget.has_waits = phase_timer.waits.was_seen
        if was_timed:
            self.recorder.add_cost(self.budget.after_timed(step, inside_hooks_s + perf_counter() - step.at))
        else:
            self.budget.after_untimed(step)

        if self._next_timed < self.steps or self.budget.share != share:
            self._next_timed = self.budget.next_timed_step(self.steps)
        self._next_closer_look = self.steps if has_unread_events else self._next_timed
        if self.steps <= REVIEW_STEPS:
            self._learn_how_ranks_wait()
        phase_timer.guard.spent_s = 0.0
        if self._next_timed == self.steps:
            phase_timer.begin_step()
        elif was_timed:
            phase_timer.pause()

    def _learn_how_ranks_wait(self) -> None:
        self.phase_timer.waits.wrap_what_is_imported()
        if self.steps < CHECKED_STEPS.stop:  # whatever the budget says, since the check needs all of their marks
            self._next_timed = self._next_closer_look = self.steps
        if self.steps == CHECKED_STEPS.start:
            self.phase_timer.begin_wait_check()
        elif self.steps >= CHECKED_STEPS.stop and (found := self.phase_timer.end_wait_check()):
            self.recorder.set_waiting(*found)

    def _read_gpu(self) -> bool:
        """Whether events remain unread."""
        clock = self.phase_timer.cuda_clock
        if clock is None:
            return False
        self.phase_timer.read_gpu()
        self.budget.gpu_step_s = clock.last_step_s
        return bool(clock.unread)

    def set_unseen(self, topic: str, what: str, detail: str = "") -> None:
        """Say so in the steps file, and once in the log: a run with no step at all has no other place for it."""
        if topic not in self._unseen_topics:
            self._unseen_topics.add(topic)
            logging.getLogger("envtrack").warning("envtrack: step timing cannot see %s", what)
        self.recorder.set_unseen(topic, what + detail)

    def _give_up_phases(self, error: Exception) -> None:
        self._report_error("phases", error)

    def _give_up(self, error: Exception) -> None:
        """The hooks stay until `remove`, and do nothing. Torch would raise if they went while it calls them."""
        self.stop()
        self._report_error("steps", error)
        self.report_steps()
        self.recorder.take_back(self)

    def _report_error(self, what: str, error: Exception) -> None:
        reason = envtrack.redact(f"{type(error).__name__}: {error}")
        logging.getLogger("envtrack").warning("envtrack: %s are no longer timed: %s", what, reason)
        self.recorder.set_unseen(what, f"{what} after an error ({reason.splitlines()[0][:200]})")

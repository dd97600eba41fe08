"""Collects a rank's steps, and hands them over as lines of its steps file (see docs/steps.md)."""

from __future__ import annotations

import itertools
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from threading import get_ident
from time import perf_counter
from typing import Any, Protocol, SupportsFloat

from envtrack.model.errors import EnvtrackError
from envtrack.record.trainer.observing.pace import Pace
from envtrack.record.trainer.step_blocks import Blocks, Position
from envtrack.record.trainer.step_lines import Columns, PhaseNames, Row, steps_line
from envtrack.runtime.log import warn_once

MOST_PHASES = 32
MOST_UNDRAINED_STEPS = 100_000
WHOLE_STEPS = 2**20
"""All steps before this one are kept. Each later doubling of the count keeps half as many as this."""
_BLOCK_STEPS = 128
_MOST_SECONDS = 1e9
_LEAST_STALL_S = 3.0
_NOTHING = nullcontext()


class StepTimer(Protocol):
    """An integration that finds the steps by itself, and reports them through `StepRecorder.add_steps`."""

    @property
    def thread(self) -> int:
        """The training thread."""

    def enter_phase(self, name: str) -> None: ...

    def leave_phase(self, name: str) -> None: ...

    def position(self) -> Position | None:
        """Where training is, or None if it may go on unseen. Called on the session's thread."""

    def report_steps(self) -> None:
        """Report the steps that have ended. Called on the session's thread."""

    def remove(self) -> None:
        """Report what is left, and stop timing."""

    def stop(self) -> None:
        """Do nothing from now on. Called on any thread, and in a forked child, so it must not touch the GPU."""


class StepRecorder:
    """Owns a rank's queue of steps. Training threads only append to it, and the session's thread drains it."""

    def __init__(self) -> None:
        self._rows: deque[Row] = deque(maxlen=MOST_UNDRAINED_STEPS)
        self._reported: deque[Columns] = deque(maxlen=MOST_UNDRAINED_STEPS)  # an integration's steps
        self._numbers = itertools.count()  # unlike `+= 1`, this never gives two threads the same number
        self._last: Row | None = None
        self.pace = Pace()
        """Counts the user's own steps for the observer."""
        self._blocks = Blocks(self._add, self._add_failed)
        self._timer: StepTimer | None = None
        self._phases: dict[str, _Phase] = {}
        self._names = PhaseNames(2 * MOST_PHASES)  # the user's and an integration's
        self._statement = _Statement()
        self._reported_stall = (0, 0.0)  # the step, and the seconds

    def step(self) -> AbstractContextManager[None]:
        """Time one iteration: `with tracking.step(): ...`. A step that raises is counted but not recorded.

        Steps of different threads or asyncio tasks may overlap. While `instrument` or a trainer's callback is at
        work, that decides what a step is, and this does nothing.
        """
        return _NOTHING if self._timer else self._blocks.step()

    def phase(self, name: str) -> AbstractContextManager[None]:
        """Time a part of a step: `with tracking.phase("forward"): ...`.

        An inner phase's time is taken out of the outer one's. A phase between two steps counts towards the later.
        A phase belongs to the steps of its own thread or asyncio task, and is ignored on one that takes no steps.
        """
        if type(name) is not str:
            name = str(name)
        if self._timer and get_ident() != self._timer.thread:
            return _NOTHING
        return self._phases.get(name) or self._new_phase(name)

    def record(
        self,
        duration_s: SupportsFloat,
        phases: Mapping[str, SupportsFloat] | None = None,
        end: SupportsFloat | None = None,
    ) -> None:
        """Add a step that was timed elsewhere. It ended now, or at the `time.perf_counter()` reading `end`.

        `phases` maps names to seconds, in the order in which they ran. A time may be a NumPy scalar or a tensor of one
        element. All is turned into floats and text here, so that no wrong value reaches the session's thread.
        """
        total_s = _duration(duration_s, "a step's duration")
        if phases is not None and not hasattr(phases, "items"):
            raise EnvtrackError(f"phases must map names to seconds, and cannot be a {type(phases).__name__}")
        seconds: dict[str, float] = {}
        for name, value in () if phases is None else phases.items():
            text = str(name)
            seconds[text] = seconds.get(text, 0.0) + _duration(value, "a phase's time")
        now = perf_counter()
        ended = now if end is None else _number(end, "end")
        if not abs(ended - now) < _MOST_SECONDS:
            raise EnvtrackError("end must be a reading of time.perf_counter()")
        self._add(ended - total_s, total_s, seconds)

    def hand_over(self, timer: StepTimer) -> None:
        """Let an integration time the steps, in place of any earlier one."""
        if self._timer:
            self._timer.remove()
        if self._rows.maxlen:
            self._timer = timer
        else:
            timer.stop()

    def take_back(self, timer: StepTimer) -> None:
        """Called by an integration that has stopped, so that `step()` counts again."""
        if self._timer is timer:
            self._timer = None

    def add_steps(
        self,
        starts: Sequence[float],
        totals: Sequence[float],
        betweens: Sequence[float | None],
        phases: Sequence[Mapping[str, float] | None],
    ) -> None:
        """For an integration. Each argument has one entry for each step, as in a `Row`."""
        if not starts:
            return
        if self._last is None:
            betweens = [None, *betweens[1:]]
        numbers = list(itertools.islice(self._numbers, len(starts)))
        self._reported.append(Columns(numbers, starts, totals, betweens, phases))
        self._last = numbers[-1], starts[-1], totals[-1], betweens[-1], phases[-1]

    def add_cost(self, seconds: float) -> None:
        """For an integration: what timing phases has cost the training since the last call."""
        self._statement.cost_s += seconds

    def set_unseen(self, topic: str, text: str) -> None:
        """For an integration: what it could not see. The text replaces an earlier one on the same topic."""
        self._statement.unseen[topic] = text

    def set_waiting(self, hiding_phases: Sequence[str], neighbours: Sequence[int]) -> None:
        """For an integration: the phases that hold waits which it cannot time, and the ranks next to this stage."""
        self._statement.waiting = list(hiding_phases), list(neighbours)

    def drain(self) -> dict[str, Any] | None:
        """The steps since the last call as one line; without any, now and then, where this rank is held up."""
        if timer := self._timer:
            timer.report_steps()
        if not self._rows.maxlen:
            return None
        steps = self._take_steps()
        line = self._steps_line(steps) if steps else self._stall_line()
        self._statement.add_to(line, self._names)
        return line or None

    def stop(self) -> None:
        """From now on nothing is kept."""
        self._rows, self._reported = deque(maxlen=0), deque(maxlen=0)
        timer, self._timer = self._timer, None
        if timer:
            timer.stop()

    def _add(self, start: float, total_s: float, phases: Mapping[str, float]) -> None:
        between_s = None
        if last := self._last:
            between_s = start - last[1] - last[2]
            if between_s < 0:  # steps of threads or tasks overlap
                between_s = 0.0
        self._last = row = (next(self._numbers), start, total_s, between_s, phases)
        self._rows.append(row)
        self.pace.advance()

    def _add_failed(self, start: float, total_s: float) -> None:
        """It keeps its number, so that the ranks' numbers stay in line."""
        self._last = (next(self._numbers), start, total_s, None, None)

    def _new_phase(self, name: str) -> AbstractContextManager[None]:
        if len(self._phases) >= MOST_PHASES:
            warn_once(f"only {MOST_PHASES} phase names are told apart; further ones are not timed")
            return _NOTHING
        return self._phases.setdefault(name, _Phase(self, name))

    def _take_steps(self) -> Columns | None:
        row_queue, report_queue = self._rows, self._reported  # `stop` may replace them meanwhile
        rows = [row_queue.popleft() for _ in range(len(row_queue))]
        reported = [report_queue.popleft() for _ in range(len(report_queue))]
        if len(reported) == 1 and not rows:
            return reported[0]
        for columns in reported:
            rows += zip(*columns, strict=True)
        # Threads that end their steps at the same moment may have appended them out of order.
        return Columns(*zip(*sorted(rows), strict=True)) if rows else None

    def _steps_line(self, steps: Columns) -> dict[str, Any]:
        if steps.numbers[-1] >= WHOLE_STEPS:
            steps = _kept(steps)
        return steps_line(steps, self._names, time.time() - perf_counter()) if steps.numbers else {}

    def _stall_line(self) -> dict[str, Any]:
        """A stall is reported each time it has doubled, so that a hang of days takes a few lines."""
        if self._last is None:
            return {}
        number, start, total_s, _, _ = self._last
        stalled_s = perf_counter() - (start + total_s)
        reported_number, reported_s = self._reported_stall
        is_overdue = stalled_s >= max(_LEAST_STALL_S, 5 * total_s)
        is_news = reported_number != number or stalled_s >= 2 * reported_s
        if not (is_overdue and is_news):
            return {}
        self._reported_stall = (number, stalled_s)
        position = (self._timer or self._blocks).position()
        if position is None:
            return {}
        unreported_steps, phase, details = position
        stall: dict[str, Any] = {"step": number + 1 + unreported_steps, "seconds": round(stalled_s, 1), **details}
        stall["phase"] = None if phase is None else self._names.stored(phase)
        return {"time": round(time.time(), 6), "stalled": stall}


class _Statement:
    """Owns what an integration says about its own work. Any thread may set it, and the session's thread writes it."""

    def __init__(self) -> None:
        self.cost_s = 0.0
        self.unseen: dict[str, str] = {}
        self.waiting: tuple[list[str], list[int]] | None = None
        self._written_unseen: list[str] = []
        self._has_written_step = False

    def add_to(self, line: dict[str, Any], names: PhaseNames) -> None:
        if self.waiting and "step" in line:
            (hiding_phases, line["neighbours"]), self.waiting = self.waiting, None
            line["hidden_waits"] = [names.stored(name) for name in hiding_phases]
        if self.cost_s and "step" in line:
            line["phases_cost"] = round(self.cost_s * 1e6)
        unseen = list(self.unseen.values())
        # Readers keep nothing of a rank until its first step, so what was said before that is said again.
        is_first_step = "step" in line and not self._has_written_step
        self._has_written_step |= is_first_step
        if unseen != self._written_unseen or (unseen and is_first_step):
            line["unseen"] = self._written_unseen = unseen


class _Phase:
    """The context manager behind `phase(name)`, shared by all threads. It passes each call on to the timer."""

    __slots__ = ("_name", "_recorder")

    def __init__(self, recorder: StepRecorder, name: str) -> None:
        self._recorder = recorder
        self._name = name

    def __enter__(self) -> None:
        (self._recorder._timer or self._recorder._blocks).enter_phase(self._name)

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        # The timer may have come or gone while the phase was open. Each ignores a phase that it did not see begin.
        if timer := self._recorder._timer:
            timer.leave_phase(self._name)
        self._recorder._blocks.leave_phase(self._name)


def _kept(steps: Columns) -> Columns:
    """Decided by the number alone, so that all ranks keep the same steps."""
    is_kept = [number // _BLOCK_STEPS % 2 ** (number // WHOLE_STEPS).bit_length() == 0 for number in steps.numbers]
    return Columns._make(list(itertools.compress(column, is_kept)) for column in steps)


def _number(value: SupportsFloat, what: str) -> float:
    try:
        if not isinstance(value, str | bytes):
            return float(value)
    except (TypeError, ValueError, ArithmeticError, RuntimeError):  # the last is torch's
        pass
    raise EnvtrackError(f"{what} must be one number, and this {type(value).__name__} is not")


def _duration(value: SupportsFloat, what: str) -> float:
    seconds = _number(value, what)
    if not 0 <= seconds < _MOST_SECONDS:
        raise EnvtrackError(f"{what} must be seconds, finite and not negative, but is {seconds:g}")
    return seconds

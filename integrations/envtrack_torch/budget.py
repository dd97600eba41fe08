"""Chooses the steps whose phases are timed, so that timing costs at most 1% of a step of 0.5 ms or more."""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

LONG_STEP_S = 0.030
"""Steps as long as this all get phases. The highest cost that was seen, 295 µs on an H100, is 1% of it."""
_MOST_COST_OF_A_LONG_STEP = 0.0075
"""With waits to time, the cost grows with the model's layers. Beyond this share, not all long steps get phases."""
REVIEW_STEPS = 16
"""The share is set anew after so many timed steps. Until the first review it is 1."""
_REVIEW_S = 5.0
_WHOLE_STEP_COST_S = 5e-6
"""Kept free for recording the whole step, which is too little to measure in a step, and calls nothing of CUDA."""
_LEAST_SHARE = 0.0001
_MOST_SHARE = 15 / 16
"""Even where all steps seem affordable, some go untimed. Only beside those does the whole cost show."""
_LEAST_PAIRS = 8
_MOST_PAIRS = 128
_SPREAD = math.sqrt(2) - 1


class Ended(NamedTuple):
    """A step, by the host's clock."""

    number: int
    at: float
    seconds: float


def is_chosen(step: int, share: float) -> bool:
    """A hash of the number decides. A smaller share is part of each larger one, so ranks have steps in common.

    Multiples of an irrational number spread evenly, and keep no period that a checkpoint could keep too. It is not the
    hash by which readers thin a long job: they would keep just the timed steps, which timing has made longer.
    """
    return step * _SPREAD % 1 < share


def affordable_share(step_s: float, cost_s: float) -> float:
    """The share of steps that can get phases, if that costs `cost_s` for each."""
    # Phases get half of the 1%, which leaves room for an error in the cost. In the shortest steps they get less,
    # because recording the whole step takes most of it.
    allowed_s = max(0.005 * step_s - _WHOLE_STEP_COST_S, 0.00025 * step_s, 0.0)
    if cost_s * _MOST_SHARE <= allowed_s:
        return _MOST_SHARE
    return max(allowed_s / cost_s, _LEAST_SHARE)


def proven_difference(differences: Sequence[float]) -> float:
    """Their median, less twice its standard error, so that noise is not taken for a cost."""
    if len(differences) < _LEAST_PAIRS:
        return 0.0
    # Under normal noise, a median's standard error is 1.86 median deviations over the root of the count.
    middle = statistics.median(differences)
    deviation = statistics.median([abs(each - middle) for each in differences])
    return middle - 2 * 1.86 * deviation / math.sqrt(len(differences))


class Budget:
    """Owns the share of steps that get phases, and the measurements behind it. It runs on the training thread.

    The cost of a timed step is measured in two ways, and the larger counts. One is the time inside our hooks. The other
    is how much longer a timed step takes than an untimed one just before it. That is noisy, but it includes what torch
    and the driver spend on calling the hooks.

    It need not hear of every step: only of timed ones, of the step before each, and of long ones.
    """

    def __init__(self, times_all: Callable[[], bool]) -> None:
        self.share = 1.0
        self.gpu_step_s = 0.0
        """The latest step by the GPU's clock. A host that runs ahead of the GPU sees shorter ones."""
        self.has_waits = False
        self._affords_long_steps = True
        self._times_all = times_all
        self._last_untimed: Ended | None = None
        self._last_long_step: int | None = None
        self._reviewed: Ended | None = None
        self._inside_hooks_s: list[float] = []
        self._differences_s: deque[float] = deque(maxlen=_MOST_PAIRS)
        self._proven_s = 0.0

    def next_timed_step(self, first: int) -> int:
        """From `first` on."""
        step = first
        while not is_chosen(step, self.share):
            step += 1
        return step

    def after_untimed(self, step: Ended) -> None:
        self._last_untimed = step
        self._notice_long_steps(step)

    def after_timed(self, step: Ended, inside_hooks_s: float) -> float:
        """Returns what timing this step is taken to have cost."""
        if self._last_untimed and self._last_untimed.number == step.number - 1:
            self._differences_s.append(step.seconds - self._last_untimed.seconds)
        self._inside_hooks_s.append(inside_hooks_s)
        if self._reviewed is None:  # the first step includes set-up, and says nothing of the pace
            self._reviewed = step
        elif len(self._inside_hooks_s) >= REVIEW_STEPS or step.at - self._reviewed.at >= _REVIEW_S:
            self._review(step.number - self._reviewed.number, step.at - self._reviewed.at)
            self._reviewed = step
        self._notice_long_steps(step)
        return max(inside_hooks_s, self._proven_s)

    def _notice_long_steps(self, step: Ended) -> None:
        if step.seconds >= LONG_STEP_S and self._affords_long_steps:
            if self._last_long_step == step.number - 1:  # one alone may be a checkpoint
                self.share = 1.0
            self._last_long_step = step.number

    def _review(self, steps: int, seconds: float) -> None:
        self._proven_s = proven_difference(self._differences_s)
        cost_s = max(statistics.median(self._inside_hooks_s), self._proven_s)
        own_s = cost_s * len(self._inside_hooks_s)
        self._inside_hooks_s.clear()
        step_s = max(seconds / steps, self.gpu_step_s)
        self._affords_long_steps = not self.has_waits or cost_s <= _MOST_COST_OF_A_LONG_STEP * max(step_s, LONG_STEP_S)
        if self._times_all() or (step_s >= LONG_STEP_S and self._affords_long_steps):
            self.share = 1.0
            return
        self.share = affordable_share(max((seconds - own_s) / steps, self.gpu_step_s - cost_s), cost_s)

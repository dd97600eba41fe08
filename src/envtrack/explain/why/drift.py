"""Finds a run that slows down part-way, and compares it with its own earlier part."""

from __future__ import annotations

import math
from itertools import accumulate
from typing import NamedTuple

from envtrack.explain.why.speed import Speed, compare_speeds
from envtrack.explain.why.stretch import WHOLE_RUN, Stretch, chunks_of, seconds_in, steps_in

_LEAST_CHUNKS = 3
_LEAST_SHARE = 0.1
"""Of the time, on either side. A last checkpoint or evaluation is no slowdown."""
_ERRORS = 4
_LEAST_RATIO = 1.15
_LEAST_RATIO_WITHOUT_A_CAUSE = 1.5


class Drift(NamedTuple):
    step: int
    """About where the slower part begins."""
    speed: Speed

    @property
    def text(self) -> str:
        return self.speed.text.replace("Slower", f"Slower from about step {self.step:,} on", 1)


def drift_in(stretch: Stretch) -> Drift | None:
    if stretch.pace == WHOLE_RUN:
        return None
    chunks = chunks_of(stretch.periods, stretch.pace)
    seconds = [0.0, *accumulate(map(seconds_in, chunks))]
    steps = [0.0, *accumulate(steps_in(chunk, stretch.pace) for chunk in chunks)]

    def lead_at(split: int) -> float:
        """How far the run is then ahead of an even pace. That is greatest where it slows down."""
        return steps[split] / steps[-1] - seconds[split] / seconds[-1]

    splits = range(_LEAST_CHUNKS, len(chunks) - _LEAST_CHUNKS + 1)
    splits_with_time = [each for each in splits if _LEAST_SHARE <= seconds[each] / seconds[-1] <= 1 - _LEAST_SHARE]
    if not splits_with_time:
        return None
    split = max(splits_with_time, key=lead_at)
    earlier_s = seconds[split] / steps[split]
    ratio = (seconds[-1] - seconds[split]) / (steps[-1] - steps[split]) / earlier_s
    later_paces = [seconds_in(chunk) / steps_in(chunk, stretch.pace) for chunk in chunks[split:]]
    thirds = [later_paces[len(later_paces) * n // 3 : len(later_paces) * (n + 1) // 3] for n in range(3)]
    # An evaluation in the second half is over after a while.
    has_lasted = all(max(third) > _LEAST_RATIO * earlier_s for third in thirds)
    if ratio < _LEAST_RATIO or not has_lasted:
        return None
    halves = ([period for chunk in part for period in chunk] for part in (chunks[:split], chunks[split:]))
    earlier, later = (Stretch(stretch.run, stretch.pace, periods) for periods in halves)
    # The split was chosen to make the gap large, and a few checkpoints may have fallen on one side.
    if later.step_s - earlier.step_s < _ERRORS * math.hypot(earlier.error_s, later.error_s):
        return None
    speed = compare_speeds(earlier, later)
    if speed.verdict != "slower" or (not speed.causes and ratio < _LEAST_RATIO_WITHOUT_A_CAUSE):
        return None
    before_it = (period for period in stretch.run.profile.periods if period.end <= chunks[split - 1][-1].end)
    return Drift(round(steps_in(before_it, stretch.pace)), speed)

"""When an uploader next sends, and which of its rarer chores are due."""

from __future__ import annotations

import math

from envtrack.runtime import clock
from envtrack.runtime.tasks import Deadline

HEARTBEAT_S = 10.0
HEARTBEAT_FOR_S = 600.0
LONGEST_PAUSE_S = 60.0
FIRST_MINUTE_S = 60.0
_WINDOWS_A_BATCH = 6
_EARLY_S = 0.01  # a pause may end a moment too early


def pause_after_failures_s(failures: int) -> float:
    """Half a second after the first, and then twice as long each time, up to a minute."""
    return float(min(2 ** min(failures, 16) / 4, LONGEST_PAUSE_S))


def pause_between_rounds_s(age_s: float, window_s: float, *, costly_writes: bool) -> float:
    """Where writes are costly, the pauses double, up to six windows. The defaults give rounds at 10, 20, 40 and 60 s.

    There is always one when the run is a minute old, since the first note `why` and the first parcel are due then.
    """
    windows = min(max(age_s / window_s, 1), _WINDOWS_A_BATCH) if costly_writes else 1
    until_first_minute_s = FIRST_MINUTE_S - age_s if age_s < FIRST_MINUTE_S - _EARLY_S else math.inf
    return min(windows * window_s, LONGEST_PAUSE_S, until_first_minute_s)


def pause_between_end_polls_s(age_s: float) -> float:
    """Between two looks at whether another process has ended the run: a minute at first, and five at most."""
    return min(max(age_s, 60.0), 300.0)


class Chore:
    """Something that is done now and then. For one thread."""

    def __init__(self, first_in_s: float) -> None:
        self._due = Deadline(first_in_s)

    def is_due(self) -> bool:
        return self._due.left_s < _EARLY_S

    def done(self, again_in_s: float) -> None:
        self._due = Deadline(again_in_s)


class Age:
    def __init__(self) -> None:
        self._began = clock.monotonic()

    @property
    def seconds(self) -> float:
        return clock.monotonic() - self._began

"""A GPU's utilization: the share of time in which any kernel ran.

One query tells only of the last fifth of a second or so, and would miss most of a bursty load. The driver also keeps
those values in a buffer of about 14 s. Reading that takes 2 ms, however few are new, so it is read once a window, and
in between only if it would otherwise overflow. At an interval of a fifth of a second or less, it is not needed.

Nor is it needed for a steady load on a GPU with GPM, whose counters give the window's true share of busy time. A query
every few seconds is then enough, as long as the answers keep in step with that share. If they do not, the buffer still
has the whole window.
"""

from __future__ import annotations

from envtrack.collect.gpu.nvidia import nvml, queries
from envtrack.collect.gpu.nvidia.activity import Activity
from envtrack.collect.polls import Rest
from envtrack.model.window import Fold, Increment, Reading, Stats
from envtrack.runtime import clock
from envtrack.settings import Settings

_UTILIZATION_SAMPLES, _WHOLE_BUFFER = 1, 0
_SAMPLE_PERIOD_S = 0.2
_LONGEST_TRUSTED_SPAN_S = 14.0  # a jump of the driver's clock can make the buffer look longer than it is
_OVERFLOW_MARGIN_S = 0.5
_CLOCK_TOLERANCE_S = 2.0
_MOST_STEADY_SPREAD = 0.1
_MOST_STEADY_ERROR = 0.02
_LEAST_ERROR_PERCENTAGE = 0.1  # for an idle GPU


def is_even(utilization: Stats) -> bool:
    """Whether the values differ by a tenth of their mean at most."""
    return utilization.max - utilization.min <= _MOST_STEADY_SPREAD * utilization.mean


def are_confirmed(polls: list[float], expected_mean: float) -> bool:
    """Whether they are even, and their mean is within 2% of what is expected."""
    polled = _stats(polls)
    most_error = max(_MOST_STEADY_ERROR * polled.mean, _LEAST_ERROR_PERCENTAGE)
    return is_even(polled) and abs(polled.mean - expected_mean) <= most_error


class _Buffer:
    """Holds how far the driver's buffer has been read. Its Utilization's thread uses it.

    The samples' times count from 1970 on some machines and from boot on others, and may jump with the system's
    clock. So they are compared only with each other, never with a clock of ours.
    """

    def __init__(self, gpu: nvml.Device, is_needed: bool) -> None:
        self._gpu = gpu
        self._is_used = is_needed
        self._newest_us = 0
        self._read_at: float | None = None
        self._span_s = 0.0
        self.is_filling = False

    def overflows_within(self, seconds: float) -> bool:
        return self._read_at is None or clock.monotonic() + seconds + _OVERFLOW_MARGIN_S > self._read_at + self._span_s

    def pass_over(self) -> None:
        """What the buffer has gained up to now is never to be given."""
        now = clock.monotonic()
        if self._read_at is not None:
            self._newest_us += round((now - self._read_at) * 1e6)
            self._read_at = now

    def new_values(self) -> list[float]:
        now, last_read_at = clock.monotonic(), self._read_at
        if not self._is_used or (last_read_at is not None and now - last_read_at < _SAMPLE_PERIOD_S):
            return []
        self._read_at, self.is_filling = now, False
        try:
            value_type, samples = self._gpu.ask("GetSamples", _UTILIZATION_SAMPLES, _WHOLE_BUFFER)
        except nvml.NothingYet:
            return []
        except nvml.Unsupported:
            self._is_used = False
            return []
        by_time = {sample.timeStamp: sample for sample in samples}
        by_time.pop(0, None)  # a place that the driver has not filled yet
        if not by_time:
            return []
        since_us, self._newest_us = self._newest_us, max(by_time)
        self._span_s = min((self._newest_us - min(by_time)) / 1e6, _LONGEST_TRUSTED_SPAN_S)
        self.is_filling = self._newest_us != since_us
        if last_read_at is None:  # all of them are from before the run
            return []
        elapsed_s = now - last_read_at
        clock_jumped = not 0 <= (self._newest_us - since_us) / 1e6 <= elapsed_s + _CLOCK_TOLERANCE_S
        if clock_jumped:
            since_us = self._newest_us - int(elapsed_s * 1e6)
        return [nvml.value_of(value_type, sample.sampleValue) for time, sample in by_time.items() if time > since_us]


class Utilization:
    """Holds the values of the open window. One thread at a time reads a GPU."""

    def __init__(self, gpu: nvml.Device, settings: Settings, gpm: Activity | None = None) -> None:
        self._latest = queries.Query(gpu, queries.UTILIZATION).ask
        self._interval_s = settings.interval
        self._buffer = _Buffer(gpu, is_needed=settings.interval > _SAMPLE_PERIOD_S)
        self._gpm = gpm
        self._rest = Rest(settings.interval)
        self._polls: list[float] | None = None
        """Those of the open window, while they may stand in for the buffer."""
        self._above_busy = 0.0
        """By how much the buffer's last mean lay above GPM's busy time. On an H100 that was from -2 to 20 points."""
        self._window = Fold()
        self._added_at: float | None = None
        self.last_mean = 0.0
        """Of the last window, in percent."""

    def keep_up(self) -> None:
        """Call this at every interval."""
        if not self._buffer.is_filling:
            self._add([self._latest()])
        elif self._buffer.overflows_within(self._interval_s):
            self._polls = None  # GPM has counted the whole window, and cannot vouch for a part
            self._read_buffer()
        elif self._polls is not None and not self._rest.goes_on():
            self._rest.begin()
            self._polls.append(self._latest())

    def of_window(self) -> dict[str, Reading]:
        """Call this after GPM's `of_window`."""
        busy_percentage = self._gpm.busy_percentage if self._gpm else None
        polls = self._take_confirmed_polls(busy_percentage)
        if polls:
            self._buffer.pass_over()
            self._add(polls)
        else:
            self._read_buffer()
        window, self._window = self._window, Fold()
        stats = window.stats()
        utilization = stats["utilization_percentage"]
        self.last_mean = utilization.mean
        if busy_percentage is not None and is_even(utilization):
            self._polls = []
            if not polls:
                self._above_busy = utilization.mean - busy_percentage
        return {**stats, **{name: Increment(total) for name, total in window.sums.items()}}

    def _take_confirmed_polls(self, busy_percentage: float | None) -> list[float]:
        """Empty if the buffer must be read."""
        polls, self._polls = self._polls, None
        if polls is None or busy_percentage is None:
            return []
        polls = polls or [self._latest()]
        return polls if are_confirmed(polls, busy_percentage + self._above_busy) else []

    def _read_buffer(self) -> None:
        self._add(self._buffer.new_values() or [self._latest()])

    def _add(self, values: list[float]) -> None:
        now = clock.monotonic()
        elapsed_s = 0.0 if self._added_at is None else now - self._added_at
        self._added_at = now
        readings: dict[str, Reading] = {
            "utilization_percentage": _stats(values),
            "idle_seconds": Increment(elapsed_s * values.count(0) / len(values)),
        }
        self._window.add(readings, elapsed_s)


def _stats(values: list[float]) -> Stats:
    return Stats(min(values), sum(values) / len(values), max(values))

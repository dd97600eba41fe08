"""The monitor process. It takes orders from the trainer on stdin and answers on stdout, one JSON value a line.

Orders: `open` and `close` a recording, `cut` its window short, `watch` its ranks, `quit`.
Answers: `done` with an order's ticket, `problem`, the `unwritten` records that the disk refused, and after a crash
`calling`, so that the next crash has a culprit.
"""

from __future__ import annotations

import contextlib
import gc
import json
import os
import sys
from collections import deque
from functools import partial
from typing import Any, NamedTuple

import psutil

from envtrack.collect.host.cgroups import Cgroup
from envtrack.collect.sampler import Problem, Sampler
from envtrack.journal.layout import encode
from envtrack.model import ending
from envtrack.model.ending import Ending
from envtrack.model.window import Event
from envtrack.record.monitor.freezes import Freezes
from envtrack.record.monitor.recording import Recording
from envtrack.runtime import clock
from envtrack.runtime.lifetime import Lifetime
from envtrack.runtime.supervisor import ignore_job_signals
from envtrack.runtime.tasks import Deadline
from envtrack.runtime.threads import Empty, Flag, SimpleQueue, start_thread
from envtrack.settings import Settings

_SHORTEST_RECORDING_S = 0.04  # a few clock ticks, so that even the shortest run has a CPU figure
_OOM_CHECK_S = 10.0
_OOM_EVIDENCE_S = 20.0
_OTHER_RANKS_WAIT_S = 1.0
_IDLE_S = 3.0  # the next run of a sweep finds the monitor still there


class _Exit(NamedTuple):
    pid: int
    at: float
    """By the monotonic clock."""
    code: int | None


class _Watchers:
    """Owns the threads that wait: for orders, for the trainer's end, and for that of each of the node's ranks."""

    def __init__(self, trainer: int, pids: list[int]) -> None:
        self.orders: SimpleQueue[dict[str, Any]] = SimpleQueue()
        self._exits: deque[_Exit] = deque()
        self._living: dict[int, Lifetime] = {}
        self._trainer: Lifetime | None = None
        with contextlib.suppress(psutil.NoSuchProcess):
            self._trainer = Lifetime(trainer)
        self._orders_read = start_thread("orders", self._read_orders)
        start_thread("trainer", self._watch_trainer)
        self.ranks: list[Flag] = []
        if len(pids) > 1:
            self.ranks = [start_thread("rank", partial(self._watch_rank, pid)) for pid in pids]

    def _read_orders(self) -> None:
        for line in sys.stdin.buffer:
            self.orders.put(order := json.loads(line))
            if order["order"] == "quit":
                return  # Python cannot exit while a thread reads stdin
        if self._trainer and self._trainer.lives_on():
            self.orders.put({"order": "died", "ending": ending.REPLACED})

    def _watch_trainer(self) -> None:
        """By its pid, since the pipe stays open while a worker lives that was forked outside Python."""
        code = None
        if self._trainer:
            while not self._trainer.wait(3600):
                continue
            code = self._trainer.exit_code()
        self._orders_read.wait(0.5)
        self.orders.put(
            {"order": "died", "ending": ending.PROBABLY_KILLED if code is None else ending.of_exit_code(code)}
        )

    def _watch_rank(self, pid: int) -> None:
        """A launcher ends all ranks within a moment of the first, so only exact times tell which one that was."""
        with contextlib.suppress(psutil.NoSuchProcess):
            rank = self._living[pid] = Lifetime(pid)
            while not rank.wait(3600):
                continue
            self._note_exit(pid, rank.exit_code())

    def _note_exit(self, pid: int, code: int | None) -> None:
        now = clock.monotonic()
        if self._living.pop(pid, None):  # of two threads, one gets it
            self._exits.append(_Exit(pid, now, code))

    def look_for_dying_ranks(self) -> None:
        """A rank's sockets close before it has ended, so our trainer may fail and close its run in between."""
        for pid, rank in list(self._living.items()):
            if code := rank.exit_code():
                self._note_exit(pid, code)

    def new_exits(self) -> list[_Exit]:
        return [self._exits.popleft() for _ in range(len(self._exits))]


class _Monitor:
    """Owns the sampler and the recordings, on the process's main thread."""

    def __init__(self, trainer: int, settings: Settings, pids: list[int], banned: list[str], careful: bool) -> None:
        self._answers = os.dup(1)
        os.dup2(2, 1)  # a plugin may print
        self._recordings: dict[str, Recording] = {}
        self._freezes: dict[str, Freezes] = {}  # by the file of their recording
        self._new_freezes = partial(Freezes, trainer=trainer, interval_s=settings.interval)
        self._problems: list[Problem] = []
        self._cgroup = Cgroup()  # the trainer's too, and still readable when it is gone
        self._oom_kills = self._cgroup.oom_kills()
        self._oom_check, self._oom_evidence = Deadline(0), Deadline(0)
        self._watchers = _Watchers(trainer, pids)
        announce = (lambda name: self._say(calling=name)) if careful else (lambda name: None)
        self._sampler = Sampler(settings, pids, admits=lambda name: name not in banned, announce=announce)

    def _say(self, **answer: object) -> None:
        with contextlib.suppress(OSError):
            os.write(self._answers, b"\n" + json.dumps(answer).encode() + b"\n")

    def run(self) -> None:
        while True:
            try:
                order = self._watchers.orders.get(timeout=self._sampler.due_in_s if self._recordings else _IDLE_S)
            except Empty:
                if not self._recordings:
                    return
                self._sample()
                for freezes in self._freezes.values():
                    freezes.look()
                continue
            if order["order"] == "quit":
                sys.exit()  # in good order, for the plugins' sake; the supervisor kills us if that takes long
            if order["order"] == "died":
                self._on_trainer_death(order["ending"])
                return
            if order["order"] == "open":
                self._open(order)
            elif order["order"] == "watch":
                freezes = self._freezes.setdefault(order["file"], self._new_freezes(order["file"]))
                freezes.follow(order["ranks"], order["alarm"])
            elif order["file"] in self._recordings:
                self._cut(order["file"], close=order["order"] == "close")
            self._say(done=order["ticket"])

    def _open(self, order: dict[str, Any]) -> None:
        self._sample(everything=True)  # the counters' gains up to here are not the new run's
        if not self._recordings:
            self._sampler.restart()
        recording = self._recordings[order["file"]] = Recording(order["file"], order["window_s"], order["started"])
        self._problems = list(dict.fromkeys([*self._problems, *(Problem(*pair) for pair in order["problems"])]))
        for problem in self._problems:
            recording.note("problem", *problem)

    def _cut(self, file: str, *, close: bool) -> None:
        recording = self._recordings[file]
        if freezes := self._freezes.pop(file, None) if close else self._freezes.get(file):
            freezes.settle()
        clock.sleep(max(recording.opened_at + _SHORTEST_RECORDING_S - clock.monotonic(), 0))
        self._watchers.look_for_dying_ranks()
        self._sample(everything=True)
        recording.cut()
        self._pass_on_unwritten(file, recording)
        if close:
            self._recordings.pop(file).close()

    def _sample(self, *, everything: bool = False) -> None:
        samples = self._sampler.sample(everything=everything)
        if everything:
            self._sampler.report_stuck()
        problems = self._sampler.new_problems()
        self._problems += problems
        for problem in problems:
            self._say(problem=problem)
        exits = self._watchers.new_exits()
        for file, recording in self._recordings.items():
            for pid, at, code in exits:
                recording.note("exit", str(pid), "" if code is None else ending.of_exit_code(code).text, at)
            for problem in problems:
                recording.note("problem", *problem)
            recording.add(samples)
            self._pass_on_unwritten(file, recording)
        if self._oom_check.has_passed:
            self._look_for_oom_kill()

    def _pass_on_unwritten(self, file: str, recording: Recording) -> None:
        """So that a healthy tracker gets its points although the journal's disk is full."""
        if recording.refusal:
            problem = ("journal", f"it cannot be written: {recording.refusal}")
            records = [*recording.unwritten, Event(clock.wall(), "problem", *problem)]
            self._say(problem=problem, file=file, unwritten=[encode(record) for record in records])
            recording.refusal, recording.unwritten = None, []

    def _look_for_oom_kill(self) -> None:
        self._oom_check = Deadline(_OOM_CHECK_S)
        if (kills := self._cgroup.oom_kills()) != self._oom_kills:
            self._oom_kills, self._oom_evidence = kills, Deadline(_OOM_EVIDENCE_S)

    def _on_trainer_death(self, how: Ending) -> None:
        """The trainer ended without closing. Keep its last seconds, and say how it went."""
        for freezes in self._freezes.values():
            freezes.stop_alarms()
        others = Deadline(_OTHER_RANKS_WAIT_S)
        for rank_ended in self._watchers.ranks:
            rank_ended.wait(others.left_s)
        self._sample(everything=True)
        self._look_for_oom_kill()
        if not self._oom_evidence.has_passed and how.kind == "killed" and how.signal in (None, "SIGKILL"):
            how = how.with_out_of_memory()
        for recording in self._recordings.values():
            recording.cut()
            recording.note("death", "trainer", how.text)


def main(trainer: int, settings: dict[str, Any], pids: list[int], banned: list[str], careful: bool) -> None:
    ignore_job_signals()  # it must outlive the trainer, and then ends by itself
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a driver's crash must not drop a core file among the user's
    gc.set_threshold(700)  # the usual, which the start-up had raised
    _Monitor(trainer, Settings(**settings), pids, banned, careful).run()

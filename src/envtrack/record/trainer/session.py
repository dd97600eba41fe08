"""The thread behind a handle. It writes the journal and never calls a tracker, so a dead one cannot hold it up.

Beside a program that always wants the GIL, each module takes 15 ms to import. So what the monitor and the observer do
not need is imported later, where it is first used.
"""

from __future__ import annotations

import contextlib
import os
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING

from envtrack.deliver.job import Job, Target
from envtrack.journal import joining, kinds, pruning, states
from envtrack.journal.home import writable_home
from envtrack.journal.locks import FileLock
from envtrack.journal.nested import NestedRun
from envtrack.model import ending
from envtrack.model.ending import Ending
from envtrack.model.errors import Unknown
from envtrack.model.last_state import Failure
from envtrack.model.rank import Rank
from envtrack.model.snapshot import Snapshot
from envtrack.model.window import Event, Window
from envtrack.plugins.backend import Run
from envtrack.record.endings.rank_files import RankFiles
from envtrack.record.endings.watch import Watch
from envtrack.record.trainer import node_ranks
from envtrack.record.trainer.node import NodeLeader, try_to_lead
from envtrack.record.trainer.observing.observer import Observer
from envtrack.record.trainer.placing import Placing
from envtrack.record.trainer.rank_record import RankRecord
from envtrack.record.trainer.request import Request
from envtrack.record.trainer.rescue_plan import Plan, set_plan
from envtrack.record.trainer.steps import StepRecorder
from envtrack.record.trainer.uploaders import Uploaders
from envtrack.runtime import children, clock, interpreter, log
from envtrack.runtime.forks import forks_delayed
from envtrack.runtime.tasks import Deadline, reason
from envtrack.runtime.threads import Empty, Flag, SimpleQueue, stay_unlisted
from envtrack.settings import Settings

if TYPE_CHECKING:
    from envtrack.deliver.uploader import News
    from envtrack.record.trainer.nested_log import NestedLog

Order = Callable[["Session"], None]

_TICK_S = 1.0
_YOUTH_S = 30.0
_RANKS_WAIT_S = 2.0
_LATE_SETTINGS_WAIT_S = 2.0
_MOST_UNWRITTEN = 1000


class Session:
    """Owns a process's part of the journal, its lead of the node if it has that, and its uploaders.

    All methods run on the session's thread. Other threads reach it through `orders`, and may read `record` and `job`.
    """

    def __init__(
        self,
        request: Callable[[], Request],
        steps: StepRecorder,
        orders: SimpleQueue[Order],
        on_ended_elsewhere: Callable[[str], None],
    ) -> None:
        self._request = request
        self._steps = steps
        self._orders = orders
        self._on_ended_elsewhere = on_ended_elsewhere
        self._placing = Placing(request().program)
        self._uploaders = Uploaders(self.job, self._hear)
        self._extra: tuple[Mapping[str, object], Snapshot | None] = ({}, None)
        self._unwritten: deque[Window | Event] = deque(maxlen=_MOST_UNWRITTEN)
        self._nested: NestedLog | None = None
        self._flushed_at = clock.monotonic()
        self._ending: Ending | None = None
        self._observer: Observer | None = None
        self._watch: Watch | None = None
        self._troubles: tuple[int, ...] = ()
        self._troubles_due = Deadline(0)
        self.leader: NodeLeader | None = None
        self._node_lock: FileLock | None = None

    @property
    def settings(self) -> Settings:
        return self._request().settings

    def begin(self) -> None:
        """Find this process its place, which can depend on whether a run has been added."""
        self._take_place(self._placing.rank(self._uploaders.has_own_run))

    def run(self) -> None:
        try:
            while self._ending is None:
                if self._orders.empty():
                    self._guarded(self._tick)
                stay_unlisted()  # even importing psutil lists this thread
                if order := self._next_order(self._pause_s()):
                    order(self)
        finally:
            if self._observer:
                self._observer.stop()
            if self._watch:
                self._watch.pause()

    def _next_order(self, timeout_s: float) -> Order | None:
        if self._observer:
            return self._observer.wait(self._orders, timeout_s)
        try:
            return self._orders.get(timeout=timeout_s)
        except Empty:
            return None

    def _guarded(self, chore: Callable[[], object]) -> None:
        """One chore's failure, such as a damaged file of another rank, must not cost the run its ending."""
        try:
            chore()
        except Exception as error:  # noqa: BLE001
            log.warn_once(f"part of the record is missing: {reason(error)}", topic=type(error).__name__)

    def _pause_s(self) -> float:
        """Waking up is most of what an idle session costs. Steps, and a young script's changes, need it more often."""
        if not self._ranks_due.has_passed:
            return 0.1
        is_young = self._age_s < _YOUTH_S
        has_steps = self.record.has_log(kinds.STEPS)
        needs_watching = self.leader is None or self.leader.needs_watching
        return _TICK_S if is_young or has_steps or needs_watching else joining.HEARTBEAT_S

    @property
    def _age_s(self) -> float:
        return clock.monotonic() - self._request().started[1]

    def job(self) -> Job:
        request, record, leader = self._request(), self.record, self.leader
        expects_all = request.is_explicit and self._placing.is_one_job()
        return Job(
            record.attempt,
            record.rank,
            request.settings,
            self._placing.key,
            record.rank.world_size if expects_all else 0,
            None if leader and leader.snapshot else self._extra[1],
            list(self._unwritten),
            0.0 if request.is_explicit else max(_LATE_SETTINGS_WAIT_S - self._age_s, 0.0),
        )

    def _hear(self, reference: str, news: News) -> None:
        """Called on an uploader's thread."""
        if news == "run ended elsewhere":
            self._on_ended_elsewhere(reference)
        elif news == "join the job":
            self._placing.shares_rank_0s_run = True
        self._orders.put(lambda session: None)  # for a tick

    def _take_place(self, rank: Rank) -> None:
        settings, program = self.settings, self._request().program
        home = writable_home(settings)
        self._placed_for = (rank.world_size, settings.dir)
        self.record = RankRecord(home, rank, program.pid if program else os.getpid(), settings)
        self._ranks_due = Deadline(_RANKS_WAIT_S if rank.world_size > 1 else 0)
        self._trouble_files = states.trouble_files(self.record.attempt, rank.rank)
        self._follow_debug()
        if self._watch:
            self._watch.write_to(RankFiles(self.record.attempt, rank.rank))
        with contextlib.suppress(OSError, Unknown):
            if pruning.claim_pruning(home):
                helper = children.Child(interpreter.python_command("envtrack.journal.pruning"), at_end="leave")
                helper.send(children.json_line({"home": str(home)}), last=True)
                helper.leave()

    def _follow_debug(self) -> None:
        if self.settings.debug:
            path = self.record.attempt.path / "debug.log"
            if log.debug_file != str(path):
                log.debug_file = str(path)
                log.debug(f"rank {self.record.rank.rank} of {self.record.rank.world_size} records here")

    def _follow_observe(self) -> None:
        """If `observe=False` comes late, as in automatic mode, what has been observed so far is deleted."""
        start = self._request().observing
        if self._observer and self._observer.start is not start:
            self._observer.stop()
            self._observer = None
            if self._watch:
                self._watch.delete()
            self._watch = None
            self.record.delete(kinds.PROFILE)
        if start and self._observer is None:
            self._observer = Observer(start, lambda line: self.record.append(kinds.PROFILE, line))
            self._watch = Watch(start, self.settings.hang_after)
            self._watch.write_to(RankFiles(self.record.attempt, self.record.rank.rank))
            self._observer.on_sample = self._watch.on_sample

    def _follow_troubles(self) -> None:
        """By the files, since under `envtrack run` another process writes them, and the monitor writes one."""
        if self._watch:
            self._watch.hang_after_s = self.settings.hang_after
            self._watch.beat()
        if self._troubles_due.has_passed:
            self._troubles_due = Deadline(min(self.settings.hang_after / 5, joining.HEARTBEAT_S - 1))
            version = states.version_of(*self._trouble_files)
            if version != self._troubles:
                self._troubles = version
                self._uploaders.wake()

    def note_failure(self, failure: Failure) -> None:
        self._guarded(self._follow_observe)  # the program may have failed before the first tick
        if self._watch:
            self._watch.note_failure(failure)

    def _move_if_misplaced(self) -> None:
        """A process may learn its rank late, as under Lightning's launcher, or be given its `dir` late."""
        rank = self._placing.rank(self._uploaders.has_own_run)
        if (rank.world_size, self.settings.dir) == self._placed_for:
            return
        self._uploaders.abandon(self.settings.close_timeout)
        if self.leader:
            self.leader.leave()
        self._stop_leading()
        old = self.record
        old.end(ending.MOVED, self.settings)
        self._take_place(rank)
        self.record.take_over_from(old)

    def _tick(self, *, closing: bool = False) -> None:
        self._move_if_misplaced()
        self._follow_debug()
        self._follow_observe()
        if self.record.restore_if_deleted(self.settings, at_once=closing) and self.leader and self.leader.snapshot:
            self.leader.snapshot.write_again()
        self._guarded(self._write_steps)
        self.record.beat(self.settings, at_once=closing)
        self._check_extra()
        if not closing:
            self._follow_troubles()
        if self.leader is None and self._may_try_to_lead(closing):
            self._try_to_lead()
        if self.leader and not closing:
            self.leader.tick(self.settings, self.record.rank, self._extra[1])
        self._uploaders.start(search=self.leader is not None and self.record.rank.rank > 0)
        self._plan_rescue()

    def _write_steps(self) -> None:
        if line := self._steps.drain():
            self.record.append(kinds.STEPS, line)

    def _check_extra(self) -> None:
        given = self._request().extra
        if given and given is not self._extra[0]:
            with forks_delayed():
                from envtrack.record.trainer.snapshot_keeper import extra_facts
            self._extra = given, extra_facts(given, self.settings)
            self._uploaders.wake()

    def _may_try_to_lead(self, closing: bool) -> bool:
        """Local rank 0 leads its node once the others have said which GPUs they see. If it does not attach, any may."""
        record = self.record
        if record.gpus and not record.gpus.wait(self.settings.probe_timeout if closing else 0) and not closing:
            return False
        record.beat(self.settings)
        if closing:  # a journal that has just moved has its windows, but no snapshot yet
            attempt, node = record.attempt, record.rank.node
            return not (attempt.windows_file(node).exists() and attempt.snapshot_file(node).exists())
        is_its_turn = record.rank.local_rank == 0 and not self._ranks_due.has_passed
        return self._ranks_due.has_passed or (is_its_turn and node_ranks.is_complete(record.attempt, record.rank))

    def _try_to_lead(self) -> None:
        request, record = self._request(), self.record
        self._node_lock = try_to_lead(record.attempt, record.rank.node)
        if self._node_lock:
            on_snapshot, on_unwritten = self._uploaders.wake, self._unwritten.append
            self.leader = NodeLeader(record.attempt, record.rank, request, on_snapshot, on_unwritten)

    def _stop_leading(self) -> None:
        if self._node_lock:
            self._node_lock.release()
        self.leader = self._node_lock = None

    def _plan_rescue(self) -> None:
        runs, unfinished = self._uploaders.credentials(), None
        keeper = self.leader.snapshot if self.leader else None
        if keeper and keeper.is_unfinished:
            unfinished = {"settings": self.settings._asdict(), "subject": keeper.subject}
        is_needed = runs or unfinished or self._ending == ending.EXITED
        plan = Plan(str(self.record.attempt.path), self.record.rank.rank, runs, unfinished)
        set_plan(self, plan if is_needed else None)
        if self.leader and self.settings.observe and self._ending is None:
            self.leader.watch_ranks(plan)

    def add(self, run: Run, by_reference: bool, began_at: float, since: float) -> None:
        self._uploaders.targets[run.reference] = Target(run, by_reference, began_at, since)
        if self._observer and since:
            self._observer.cut()
        if self.leader and since:
            self.leader.cut()

    def move(self, done: Flag) -> None:
        self._guarded(self._move_if_misplaced)
        done.set()

    def note_nested(self, nested: NestedRun, extra: Mapping[str, object]) -> None:
        self._guarded(self._tick)  # a quick sweep leaves no pause for it
        if self._nested is None:
            with forks_delayed():
                from envtrack.record.trainer.nested_log import NestedLog
            self._nested = NestedLog()
        arguments = self.record, self.leader, self.settings, self._extra[1]
        self._guarded(partial(self._nested.note, nested, extra, *arguments))

    def wake_uploaders(self) -> None:
        self._uploaders.wake()

    def _flush(self, deadline: Deadline, *, close: bool) -> None:
        """Put into the journal everything up to this moment."""
        self._flushed_at = clock.monotonic()
        self._guarded(partial(self._tick, closing=True))
        if self._watch:
            self._watch.pause()
        if self._observer:
            self._observer.cut()
        if self.leader:
            arguments = self.settings, self.record.rank, self._extra[1], deadline
            self._guarded(partial(self.leader.flush, *arguments, close=close))

    def stop_sampling(self) -> None:
        self._flush(Deadline(self.settings.close_timeout), close=True)

    def end_run(self, reference: str, how: Ending, deadline: Deadline, done: Flag) -> None:
        """One of the runs ends, and recording goes on."""
        self._flush(deadline, close=False)
        self._uploaders.end(reference, how, deadline, done)

    def close(self, how: Ending, deadline: Deadline) -> None:
        self._flush(deadline, close=True)
        self._ending = how
        self.record.end(how, self.settings)
        self._plan_rescue()
        if self._node_lock:
            self._node_lock.release()
        self._uploaders.finish(how, deadline)
        self._uploaders.wait(None)
        if not self.needs_rescue:
            set_plan(self, None)

    @property
    def needs_rescue(self) -> bool:
        """Whether a helper that outlives this process can add something. Any thread may ask.

        It cannot if the tracker is down. It can if our own helpers were only slow, or to tell an exit code.
        """
        keeper = self.leader.snapshot if self.leader else None
        if self._ending == ending.EXITED or (keeper and keeper.is_unfinished):
            return True
        return self._uploaders.are_only_slow(since=self._flushed_at)

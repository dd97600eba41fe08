"""Seeded synchronous jobs with known stragglers, as tables and as journals. The benchmarks use them too."""

import json
from typing import NamedTuple

import numpy as np

from envtrack.journal.layout import attempt_at
from envtrack.model.rank import Rank
from envtrack.model.steps import Progress, StepTable

EPOCH = 1.8e9
WORK_S = {"data": 0.005, "forward": 0.030, "backward": 0.055, "optimizer": 0.005}
SYNC_S = 0.005


class Delay(NamedTuple):
    rank: int
    phase: str
    seconds: float
    steps: object = slice(None)


def noisy_work(random, ranks, steps, noise=0.05):
    """Jitter in each step, ranks that differ for good, slow spells of all ranks, and rare stalls of any one."""
    speed = 1 + random.normal(0, 0.015, (ranks, 1))
    spells = 1 + 0.3 * np.repeat(random.random(steps // 20 + 1) < 0.1, 20)[:steps]
    work = {name: each * speed * spells * random.lognormal(0, noise, (ranks, steps)) for name, each in WORK_S.items()}
    work["data"] += (random.random((ranks, steps)) < 0.005) * random.exponential(0.05, (ranks, steps))
    return work


def job(ranks=8, steps=300, delays=(), *, seed=0, noise=0.05, wait_in="sync"):
    """A step takes about 100 ms. All ranks leave the all-reduce together, whose wait falls in the phase `wait_in`."""
    random = np.random.default_rng(seed)
    work = noisy_work(random, ranks, steps, noise)
    for delay in delays:
        work[delay.phase][delay.rank, delay.steps] += delay.seconds
    optimizer = work.pop("optimizer")
    arrival = sum(work.values()) + np.pad(optimizer, ((0, 0), (1, 0)))[:, :-1]
    work[wait_in] = work.get(wait_in, 0) + arrival.max(0) - arrival + SYNC_S
    return table_of({**work, "optimizer": optimizer})


def table_of(phases, total=None, between=None):
    total = sum(phases.values()) if total is None else total
    between = np.zeros_like(total) if between is None else between
    ends = EPOCH + np.cumsum(total + between, axis=1, dtype=float)
    ranks, steps = total.shape
    progress = {rank: Progress(steps, steps - 1, ends[rank, -1], None) for rank in range(ranks)}
    narrow = {name: times.astype(np.float32) for name, times in phases.items()}
    total32, between32 = total.astype(np.float32), between.astype(np.float32)
    return StepTable(np.arange(ranks), np.arange(steps), ends - total, total32, between32, narrow, progress)


def write_journal(journal, table, *, node_size=8, line_steps=10, attempt=0, first=0, last=None, ended="finished"):
    """Append the steps from `first` up to `last` to a journal, as the ranks of a real job would."""
    folder = attempt_at(journal, attempt)
    folder.path.mkdir(parents=True, exist_ok=True)
    size, last = len(table.ranks), last or len(table.steps)
    for rank in range(size):
        node, local = divmod(rank, node_size)
        seen_at = float(table.start[rank, last - 1] + table.total[rank, last - 1])
        place = Rank(rank, size, local, node_size, str(node), "torchrun", f"host{node}", 1000 + rank)
        folder.write_rank(place._replace(gpu=f"GPU-{rank}", started_at=EPOCH, seen_at=seen_at, ended=ended))
        times = {"total": table.total, "between": table.between}
        own, phases = ({name: _micros(each[rank]) for name, each in part.items()} for part in (times, table.phases))
        with folder.steps_file(rank).open("a") as file:
            for at in range(first, last, line_steps):
                span, starts = slice(at, min(at + line_steps, last)), table.start[rank]
                line = {
                    "time": starts[at],
                    "step": table.steps[span].tolist(),
                    "start": _micros(starts[span] - starts[at]),
                }
                line |= {name: each[span] for name, each in own.items()}
                line["phases"] = {name: each[span] for name, each in phases.items()}
                file.write(json.dumps(line, separators=(",", ":")) + "\n")
    return folder


def _micros(seconds):
    return np.rint(seconds * 1e6).astype(int).tolist()

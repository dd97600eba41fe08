"""Real jobs over gloo. Starting torch is what takes long, so one launch runs them all, each with its own journal."""

import contextlib
import os
from pathlib import Path

import psutil

import envtrack
from support.processes import BIN, free_port, script, started, wait_for

JOBS = """\
import os, torch, torch.distributed as dist, envtrack
dist.init_process_group("gloo")
rank, one = dist.get_rank(), torch.ones(1)

def wait_for(file):
    os.read(os.open(file, os.O_RDONLY), 1)  # waits

class Data(torch.utils.data.Dataset):
    def __getitem__(self, index):
        if index == 7 and rank == 1:
            wait_for("worker-0")
            return {}["label"]  # raises
        return one

def train(tracking, batches=range(10), skips=False):
    for step, _ in enumerate(batches):
        with tracking.step():
            if skips and step == 9:
                wait_for("skip-0")
            dist.all_reduce(one)  # reduces

with envtrack.attach(dir="skip") as tracking:
    train(tracking, skips=rank == 1)

try:
    with envtrack.attach(dir="worker") as tracking:
        train(tracking, torch.utils.data.DataLoader(Data(), sampler=range(8), num_workers=2))
except KeyError:
    dist.all_reduce(one)  # so that rank 0 gets to the next job

tracking = envtrack.attach(dir="killed", hang_after=1000, window=0.5)
train(tracking)
if rank == 1:
    wait_for("killed-0"), os.kill(os.getpid(), 9)
train(tracking)
"""


def line_of(comment):
    return next(f"train.py:{n}" for n, line in enumerate(JOBS.splitlines(), 1) if line.endswith(f"# {comment}"))


def ending(job, is_complete):
    def complete():
        with contextlib.suppress(envtrack.EnvtrackError, StopIteration):
            found = envtrack.why(next(Path(job).glob("[!.]*"))).ending
            return is_complete(found) and found

    return wait_for(complete)


def test_a_rank_that_skips_a_collective_one_whose_worker_hangs_and_raises_and_one_that_is_killed():
    for name in ("skip-0", "worker-0", "killed-0"):
        os.mkfifo(name)
    launcher = BIN / "torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    with started(*launcher, script(JOBS), ENVTRACK_HANG_AFTER=0.5, OMP_NUM_THREADS=1) as process:
        try:
            found = ending("skip", lambda found: found.kind == "hung")
            assert (found.rank, found.where, found.step) == (1, line_of("waits"), 9)
            assert f"rank 0 is waiting in all_reduce (collective 10) at {line_of('reduces')}" in found.reason
            Path("skip-0").write_text("x")

            found = ending("worker", lambda found: found.kind == "hung" and "worker" in found.reason)
            assert (found.rank, found.where) == (1, line_of("waits"))
            assert "DataLoader worker 1, which is blocked" in found.reason
            Path("worker-0").write_text("x")
            found = ending("worker", lambda found: found.kind == "failed")
            assert (found.rank, found.where, found.step) == (1, line_of("raises"), 7)

            wait_for(lambda: any(Path("killed").glob("*/*/windows-*")))
            ending("killed", bool)
            Path("killed-0").write_text("x")
            assert process.wait() == 1
        finally:
            for child in psutil.Process(process.pid).children(recursive=True) if process.poll() is None else ():
                child.kill()
    assert ending("killed", lambda found: found.signal == "SIGKILL").rank == 1
    assert ending("skip", bool).kind == "finished"

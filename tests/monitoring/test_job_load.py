"""The readings of the job's own processes."""

import os
import sys

import psutil
import pytest

from envtrack.collect.host import linux, machine_memory
from envtrack.collect.host.job_load import JobLoad, JobMemory
from envtrack.collect.host.process_tree import ProcessTree
from support.processes import script, started, wait_for

GB = 10**9
FAMILY = """
import os, sys
sys.stdin.readline()
if not os.fork():
    if not (grandchild := os.fork()):
        os.read(0, 1)
        os._exit(0)
    print(os.getpid(), grandchild, flush=True)
    os.wait()
    os._exit(0)
os.wait()
os.read(0, 1)
"""


def test_the_tree_follows_new_processes_and_drops_orphans():
    with started(sys.executable, script(FAMILY)) as root:
        tree = ProcessTree([root.pid])

        def pids():
            return [process.pid for process in tree.members()]

        assert pids() == [root.pid]
        print(file=root.stdin, flush=True)
        child, grandchild = map(int, root.stdout.readline().split())
        assert pids() == [root.pid, child, grandchild]
        assert (tree.contains(grandchild), tree.contains(os.getppid())) == (True, False)
        psutil.Process(child).kill()
        wait_for(lambda: pids() == [root.pid])
        assert psutil.pid_exists(grandchild)


def test_envtracks_helpers_are_no_part_of_a_trainer_that_adopts_them():
    with started("sh", "-c", "exec 3<&0; sh -c 'echo; read line' envtrack.runtime.supervisor <&3 & wait") as root:
        root.stdout.readline()
        assert len(psutil.Process(root.pid).children()) == 1
        assert [process.pid for process in ProcessTree([root.pid]).members()] == [root.pid]


def test_the_machines_memory_is_psutils():
    meminfo = linux.KeptOpen(linux.MEMINFO)
    used, total = linux.memory_bytes(meminfo)
    assert total == psutil.virtual_memory().total
    wait_for(lambda: abs(total - psutil.virtual_memory().available - linux.memory_bytes(meminfo)[0]) < used / 100)


def test_a_trainer_that_shares_its_core_waits_and_a_sleeping_one_does_not():
    source = f"import os; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}]); print(flush=True)\n"
    busy = script(source + "while True: pass", "busy.py")
    with (
        started(sys.executable, busy) as trainer,
        started(sys.executable, busy) as rival,
        started(sys.executable, script(source + "input()")) as sleeper,
    ):
        for process in (trainer, rival, sleeper):
            process.stdout.readline()
        wait_for(lambda: psutil.Process(sleeper.pid).status() == psutil.STATUS_SLEEPING)
        loads = [JobLoad(ProcessTree([process.pid])) for process in (trainer, sleeper)]
        cpu_s = psutil.Process(trainer.pid).cpu_times().user
        assert [load.sample()["trainer_core_wait_percentage"] for load in loads] == [None, None]
        wait_for(lambda: psutil.Process(trainer.pid).cpu_times().user > cpu_s + 0.1)
        waiting, sleeping = (load.sample()["trainer_core_wait_percentage"] for load in loads)
    assert 30 < waiting <= 100
    assert sleeping == 0


class Machine:
    """Stands for /proc: counting a process's pages takes 10 ms a gigabyte."""

    def __init__(self, clock, monkeypatch):
        self.clock, self.used, self.counts = clock, 0, 0
        monkeypatch.setattr(machine_memory, "used_and_total_bytes", lambda _: (self.used, 100 * GB))

    def process(self, share):
        machine = self

        class Process:
            pss = uss = share

            def memory_full_info(self):
                machine.counts += 1
                machine.clock.spend_cpu(0.01 * self.pss / GB)
                return self

        return Process()


@pytest.fixture
def machine(clock, monkeypatch):
    return Machine(clock, monkeypatch)


def test_a_large_jobs_memory_is_in_every_window_and_seldom_counted(machine, clock):
    trainer, worker, memory = machine.process(6 * GB), machine.process(4 * GB), JobMemory()
    totals = [memory.total_bytes({trainer: 8 * GB + window * 10**6, worker: 6 * GB}) for window in range(100)]
    assert totals == [10 * GB + window * 10**6 for window in range(100)]
    for _ in range(8640):
        memory.total_bytes({trainer: 8 * GB, worker: 6 * GB})
    assert 1 < machine.counts / 2 < 25
    assert clock.cpu_s < 8740 * 0.0003


@pytest.mark.parametrize("change", ["a new worker", "copied pages"])
def test_it_is_counted_again_soon_after_a_change_that_sizes_do_not_show(machine, change):
    trainer, memory = machine.process(10 * GB), JobMemory()
    sizes = {trainer: 8 * GB}
    memory.total_bytes(sizes)
    if change == "a new worker":
        sizes = {**sizes, machine.process(3 * GB): 8 * GB}
    else:
        trainer.pss += 3 * GB
        machine.used += 3 * GB
    assert [memory.total_bytes(sizes) for _ in range(22)][-1] == 13 * GB

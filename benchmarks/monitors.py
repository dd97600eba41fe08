"""Monitors side by side: the CPU time of all their processes, with delivery, and their memory.

The GPUs are simulated, and each call costs what it did on an H100. MLflow's server is counted for neither side. W&B
runs offline, less what it takes with its own monitor off.
"""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from harness import ENVTRACK, Row, processes_with, simulated_card
from support.processes import environment, mlflow_server, run, wait_for

WARM_UP_S, SPAN_S = 70, 180
SERVER = "import mlflow; "
SQLITE = "import mlflow; mlflow.set_tracking_uri(f'sqlite:///{os.getpid()}.db'); "
OURS = "import envtrack; envtrack.attach(mlflow.start_run())"
OURS_IN_WANDB = "import wandb, envtrack; envtrack.attach(wandb.init(settings={'x_disable_stats': True}))"
NOT_OBSERVING = "os.environ['ENVTRACK_OBSERVE'] = 'false'; "
BURSTS = "os.environ['SIMNVML_FAULT'] = 'burst'; "
UNDER_BURSTS = "ours, not observing, under bursts"
MLFLOWS = "mlflow.start_run(log_system_metrics=True)"
EVERY_SECOND = "mlflow.set_system_metrics_sampling_interval(1); "
PROGRAMS = {
    "ours, into a server": SERVER + OURS,
    "ours, into sqlite": SQLITE + OURS,
    "ours, into W&B": OURS_IN_WANDB,
    "ours, not observing, into a server": SERVER + NOT_OBSERVING + OURS,
    "ours, not observing, into sqlite": SQLITE + NOT_OBSERVING + OURS,
    "ours, not observing, into W&B": NOT_OBSERVING + OURS_IN_WANDB,
    UNDER_BURSTS: SQLITE + NOT_OBSERVING + BURSTS + OURS,
    "MLflow's every second, into a server": SERVER + EVERY_SECOND + MLFLOWS,
    "MLflow's every second, into sqlite": SQLITE + EVERY_SECOND + MLFLOWS,
    "MLflow's at its default, into a server": SERVER + MLFLOWS,
    "MLflow's at its default, into sqlite": SQLITE + MLFLOWS,
    "W&B's every second": "import wandb; wandb.init(settings={'x_stats_sampling_interval': 1})",
    "W&B's at its default": "import wandb; wandb.init()",
    "W&B without a monitor": "import wandb; wandb.init(settings={'x_disable_stats': True})",
    "nvitop's collector": "import nvitop; nvitop.ResourceMetricCollector(interval=1).daemonize(lambda _: True, 10)",
}
# The least that `envtrack watch` could cost, while it reads the host through psutil.
ONLY_PSUTIL = """
import time, psutil
while not time.sleep(1):
    psutil.cpu_times(), psutil.cpu_stats(), psutil.swap_memory()
    psutil.disk_io_counters(perdisk=True, nowrap=False), psutil.net_io_counters(pernic=True, nowrap=False)
"""


class Use(NamedTuple):
    """Of a program with its helpers."""

    cpu: float
    """Milliseconds a second."""
    helpers_megabytes: float
    monitor_cpu: float
    """Of envtrack's monitor process alone."""
    monitor_megabytes: float


def _cpu_s(processes):
    """From each process's CPU clock, which is exact, and the ticks of the children that it has reaped."""
    total = 0.0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess, OSError):
            total += time.clock_gettime(~process.pid << 3 | 2) + sum(process.cpu_times()[2:4])
    return total


def _megabytes(processes):
    return sum(process.memory_info().rss for process in processes) / 1e6


def _monitors_among(processes):
    return [process for process in processes if "envtrack.record.monitor.process" in process.cmdline()]


def side_by_side(commands, variables):
    """Run all the commands at once, and return each one's Use."""
    folders = {name: Path(f"journals-{time.monotonic_ns()}").absolute() for name in commands}
    programs = {}
    try:
        for name, argv in commands.items():
            # These programs only sleep, and must not be reported as hung.
            own = environment(**variables, ENVTRACK_AUTO="off", ENVTRACK_DIR=folders[name], ENVTRACK_HANG_AFTER=3600)
            programs[name] = subprocess.Popen(argv, env=own, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        for name in commands.keys() & PROGRAMS:  # so many take a while to start on a small machine
            wait_for(Path(f"{programs[name].pid}.started").exists, timeout_s=300)
        time.sleep(WARM_UP_S)
        before = {}
        for name in commands:
            family = processes_with(folders[name])
            before[name] = time.monotonic(), _cpu_s(family), _cpu_s(_monitors_among(family))
        time.sleep(SPAN_S)
        uses = {}
        for name, (began, cpu_s, monitor_s) in before.items():
            assert programs[name].poll() is None, f"{name} has ended"
            family, span_ms = processes_with(folders[name]), (time.monotonic() - began) / 1e3
            helpers, monitors = [each for each in family if each.pid != programs[name].pid], _monitors_among(family)
            uses[name] = Use(
                (_cpu_s(family) - cpu_s) / span_ms,
                _megabytes(helpers),
                (_cpu_s(monitors) - monitor_s) / span_ms,
                _megabytes(monitors),
            )
        return uses
    finally:
        for process in [each for folder in folders.values() for each in processes_with(folder)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for program in programs.values():
            program.wait()


def monitor_commands():
    # SIMNVML_PID makes the simulator list the program as the GPU's process.
    frame = "import os, time; os.environ['SIMNVML_PID'] = str(os.getpid()); {}; "
    frame += "open(str(os.getpid()) + '.started', 'w').close(); time.sleep(1000)"
    commands = {name: [sys.executable, "-c", frame.format(source)] for name, source in PROGRAMS.items()}
    return {**commands, "a bare loop": [sys.executable, Path(__file__).with_name("bare_loop.py")]}


def _gpus(count):
    return "1 GPU" if count == 1 else f"{count} GPUs"


def monitor_rows(uses, count):
    """What is required differs between one GPU and eight."""
    gpus = _gpus(count)
    cpu = {name: use.cpu for name, use in uses.items()}
    for name in ("ours, into W&B", "ours, not observing, into W&B", "W&B's every second", "W&B's at its default"):
        cpu[name] -= cpu["W&B without a monitor"]

    def row(ours, peer, must=None):
        return Row(f"CPU of {ours}, {gpus}", cpu[ours], cpu[peer], "ms/s", peer, must)

    # The peers only monitor. Observing the trainer has a budget and a benchmark of its own, and is shown beside them.
    for store in ("a server", "sqlite", "W&B"):
        mlflow_store = "a server" if store == "W&B" else store
        peers = {
            f"MLflow's every second, into {mlflow_store}": 4 if count == 1 else None,
            "W&B's every second": 4 if count == 1 else None,
            # Into a server, the peer's work of storing goes uncounted, and it costs no more than the bare loop.
            f"MLflow's at its default, into {mlflow_store}": 0.7 if count == 1 and store == "sqlite" else None,
            "a bare loop": 0.5 if count == 8 else None,
        }
        for peer, must in peers.items():
            yield row(f"ours, not observing, into {store}", peer, must)
            yield row(f"ours, into {store}", peer)
    if UNDER_BURSTS in cpu:
        yield row(UNDER_BURSTS, "MLflow's every second, into sqlite")
        yield row(UNDER_BURSTS, "MLflow's at its default, into sqlite")
    yield row("ours, into W&B", "W&B's at its default")
    yield row("ours, into a server", "nvitop's collector")
    ours, wandb = uses["ours, into a server"], uses["W&B's every second"].helpers_megabytes
    yield Row(f"The monitor process's CPU, {gpus}", ours.monitor_cpu, cpu["a bare loop"], "ms/s", "a bare loop")
    yield Row(f"The monitor process's memory, {gpus}", ours.monitor_megabytes, wandb, "MB", "W&B's processes", 2)
    yield Row(f"All helpers' memory, into a server, {gpus}", ours.helpers_megabytes, wandb, "MB", "W&B's processes")


def measure():
    commands = monitor_commands()
    commands["watch"] = [*ENVTRACK, "watch", "-f"]
    commands["dstat"] = ["dstat", "-a"]
    commands["psutil"] = [sys.executable, "-c", ONLY_PSUTIL]
    commands["nvitop"] = ["script", "-qc", f"{Path(sys.executable).with_name('nvitop')} --interval 1", os.devnull]
    with mlflow_server(Path.cwd()) as url:
        for count in (1, 8):
            uses = side_by_side(commands, {**simulated_card(count), "MLFLOW_TRACKING_URI": url, "TERM": "xterm"})
            yield from monitor_rows(uses, count)
            watch, dstat = f"`envtrack watch -f` CPU, {_gpus(count)}", uses["dstat"].cpu
            yield Row(watch, uses["watch"].cpu, dstat, "ms/s", "dstat -a, no GPUs", 1)
            yield Row(watch, uses["watch"].cpu, uses["nvitop"].cpu, "ms/s", "nvitop")
            yield Row("Its calls of psutil alone", uses["psutil"].cpu, dstat, "ms/s", "dstat -a, no GPUs")
    yield from _commands()


def _commands():
    card = simulated_card(2)

    def seconds(*argv):
        began = time.perf_counter()
        run(*argv, **card)
        return time.perf_counter() - began

    for name in ("run", "measure"):
        wrapped = sorted(seconds(*ENVTRACK, name, "--", "sleep", "2") for _ in range(5))[2]
        yield Row(f"`envtrack {name} -- sleep 2`", wrapped, seconds("sleep", "2"), "s", "`sleep 2` alone")

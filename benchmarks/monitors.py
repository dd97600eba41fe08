"""Monitors side by side, all sampling once a second: CPU of all their processes, with delivery, and memory.

MLflow's server is not counted for either side. W&B runs offline, less what it takes with its own monitor off.
"""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from harness import ENVTRACK, Row
from support.processes import build_simulated_nvml, environment, mlflow_server, run

WARM_UP_S, SPAN_S = 45, 120
MLFLOW = "import mlflow; mlflow.set_system_metrics_sampling_interval(1); "
SQLITE = "import mlflow, os; mlflow.set_tracking_uri(f'sqlite:///{os.getpid()}.db'); "
PROGRAMS = {
    "ours in MLflow": "import mlflow, envtrack; envtrack.attach(mlflow.start_run())",
    "ours in sqlite": SQLITE + "import envtrack; envtrack.attach(mlflow.start_run())",
    "MLflow's in sqlite": SQLITE + MLFLOW + "mlflow.start_run(log_system_metrics=True)",
    "ours in W&B": "import wandb, envtrack; envtrack.attach(wandb.init(settings={'x_disable_stats': True}))",
    "MLflow's": MLFLOW + "mlflow.start_run(log_system_metrics=True)",
    "MLflow's, sending every tenth": MLFLOW + "mlflow.set_system_metrics_samples_before_logging(10); "
    "mlflow.start_run(log_system_metrics=True)",
    "W&B's": "import wandb; wandb.init(settings={'x_stats_sampling_interval': 1})",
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


def _family(process):
    return [process, *process.children(recursive=True)]


def _cpu_s(process):
    """From each process's CPU clock, which is exact, and the ticks of the children that it has reaped."""
    reaped = sum(sum(each.cpu_times()[2:4]) for each in _family(process))
    return reaped + sum(time.clock_gettime(~each.pid << 3 | 2) for each in _family(process))


def _side_by_side(commands, variables):
    """Milliseconds of CPU a second, and megabytes of background processes, for each command."""
    processes = {}
    try:
        for name, argv in commands.items():
            own = environment(ENVTRACK_AUTO="off", **variables)
            processes[name] = psutil.Popen(argv, env=own, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        time.sleep(WARM_UP_S)
        before = {name: _cpu_s(process) for name, process in processes.items()}
        time.sleep(SPAN_S)
        assert all(process.poll() is None for process in processes.values())
        cpu = {name: (_cpu_s(process) - before[name]) / SPAN_S * 1e3 for name, process in processes.items()}
        memory = {
            name: sum(each.memory_info().rss for each in _family(process)[1:]) / 1e6
            for name, process in processes.items()
        }
        return cpu, memory
    finally:
        for member in [each for process in processes.values() for each in reversed(_family(process))]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()


def measure():
    library = build_simulated_nvml(Path("nvml").absolute())
    with mlflow_server(Path.cwd()) as url:
        yield from _monitors({"LD_LIBRARY_PATH": library, "MLFLOW_TRACKING_URI": url, "TERM": "xterm"})
    yield from _commands(library)


def _monitors(variables):
    commands = {
        name: [sys.executable, "-c", source + "; import time; time.sleep(1000)"] for name, source in PROGRAMS.items()
    }
    commands |= {"watch": [*ENVTRACK, "watch", "-f"], "dstat -a": ["dstat", "-a"]}
    commands["psutil"] = [sys.executable, "-c", ONLY_PSUTIL]
    commands["nvitop"] = ["script", "-qc", f"{Path(sys.executable).with_name('nvitop')} --interval 1", os.devnull]
    for count in (1, 8):
        cpu, memory = _side_by_side(commands, {**variables, "SIMNVML_GPUS": count})
        idle, gpus = cpu["W&B without a monitor"], f"{count} GPU{'s' * (count > 1)}"
        cpu["W&B's"] -= idle
        for ours, cost in (("MLflow", cpu["ours in MLflow"]), ("W&B", cpu["ours in W&B"] - idle)):
            for peer in ("MLflow's", "W&B's"):
                yield Row(f"Monitor CPU into {ours}, {gpus}", cost, cpu[peer], "ms/s", peer, 2)
        for peer in ("MLflow's, sending every tenth", "nvitop's collector"):
            yield Row(f"Monitor CPU into MLflow, {gpus}", cpu["ours in MLflow"], cpu[peer], "ms/s", peer)
        sqlite = cpu["ours in sqlite"], cpu["MLflow's in sqlite"]
        yield Row(f"Monitor CPU into sqlite, {gpus}", *sqlite, "ms/s", "MLflow's, into sqlite", 2)
        yield Row(f"Monitor memory, {gpus}", memory["ours in MLflow"], memory["W&B's"], "MB", "W&B's processes", 2)
        yield Row(f"`envtrack watch -f` CPU, {gpus}", cpu["watch"], cpu["dstat -a"], "ms/s", "dstat -a, no GPUs", 1)
        yield Row(f"`envtrack watch -f` CPU, {gpus}", cpu["watch"], cpu["nvitop"], "ms/s", "nvitop")
        yield Row("Its calls of psutil alone", cpu["psutil"], cpu["dstat -a"], "ms/s", "dstat -a, no GPUs")


def _commands(library):
    def seconds(*argv):
        began = time.perf_counter()
        run(*argv, LD_LIBRARY_PATH=library)
        return time.perf_counter() - began

    for name in ("run", "measure"):
        wrapped = sorted(seconds(*ENVTRACK, name, "--", "sleep", "2") for _ in range(5))[2]
        yield Row(f"`envtrack {name} -- sleep 2`", wrapped, seconds("sleep", "2"), "s", "`sleep 2` alone")

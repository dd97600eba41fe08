"""What envtrack adds to the trackers' own calls, on a run of three seconds with 8 simulated GPUs."""

import statistics
import sys
from pathlib import Path

from harness import COLLECT_ENV, Row, time_commands
from support.processes import build_simulated_nvml, mlflow_server, run

WANDB = """
import time, wandb
began = time.perf_counter(); wandb.init(); taken = time.perf_counter() - began
time.sleep(3)
began = time.perf_counter(); wandb.finish(); print(taken + time.perf_counter() - began)
"""
MLFLOW = """
import time, mlflow
mlflow.start_run()
time.sleep(3)
began = time.perf_counter(); mlflow.end_run(); print("", time.perf_counter() - began)
"""


def _with_and_without(source, tracker, repeats, **variables):
    taken = {tracker: [], "off": []}
    for _ in range(repeats):
        for automatic, times in taken.items():
            times.append(
                float(run(sys.executable, "-c", source, ENVTRACK_AUTO=automatic, **variables).stdout.split()[-1])
            )
    return [statistics.median(times) * 1e3 for times in taken.values()]


def measure():
    gpus = {"LD_LIBRARY_PATH": build_simulated_nvml(Path("nvml").absolute()), "SIMNVML_GPUS": 8}
    ours, plain = _with_and_without(WANDB, "wandb", 21, **gpus)
    yield Row("Added to offline `wandb.init` and `finish`", ours - plain, plain, "ms", "the same calls alone", 2)
    collect_env_ms = time_commands(COLLECT_ENV, repeats=3)[0] * 1e3
    with mlflow_server(Path.cwd()) as url:
        for store, uri in (("sqlite", "sqlite:///mlflow.db"), ("a server", url)):
            ours, plain = _with_and_without(MLFLOW, "mlflow", 7, MLFLOW_TRACKING_URI=uri, **gpus)
            yield Row(f"Added to MLflow's `end_run`, on {store}", ours - plain, collect_env_ms, "ms", "collect_env", 8)

"""On a real NVIDIA card that nothing else uses: whether the readings are true, and what watching costs.

It repeats the comparisons that docs/performance.md quotes for an H100, on the machine's first GPU.
"""

import contextlib
import itertools
import json
import os
import statistics
import sys
import time
from pathlib import Path

import mlflow
import pynvml as nvml

import bare_loop
import monitors
from envtrack.journal.layout import attempts
from envtrack.model.window import Fold, Window
from harness import COLLECT_ENV, ENVTRACK, Row, time_commands
from support.processes import free_port, mlflow_server, run, script, started

DEVICE = "cuda"
LOAD_S, STEPPING_S, REPEATS = 95, 10, 3
MEGABYTES_A_MEBIBYTE = 2**20 / 1e6

# Each load defines `work()`, which returns how much it did: its busy seconds, or its bytes.
FULL = """
matrix = torch.randn(4096, 4096, device=DEVICE)
def work():
    began = time.perf_counter()
    (matrix @ matrix).sum().item()
    return time.perf_counter() - began
"""
BURSTS = f"""{FULL}
multiply = work
def work():
    busy_s = 0
    while busy_s < 0.4:
        busy_s += multiply()
    time.sleep(4 * busy_s)
    return busy_s
"""
COPIES = """
host = torch.empty(2**28, dtype=torch.uint8, pin_memory=DEVICE == "cuda")
card = torch.empty_like(host, device=DEVICE)
def work():
    card.copy_(host)[0].item()
    return host.numel()
"""
WATCHED = """
import json, sys, time, envtrack, mlflow, pynvml, torch
DEVICE = sys.argv[1]
{load}
work()
pynvml.nvmlInit()
joules = lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(pynvml.nvmlDeviceGetHandleByIndex(0)) / 1000
with mlflow.start_run(log_system_metrics=True) as run, envtrack.attach(metrics="links", dir=sys.argv[3]) as tracking:
    print(flush=True)
    began, joules_before, done = time.perf_counter(), joules(), 0
    while time.perf_counter() - began < float(sys.argv[2]):
        done += work()
    seconds = time.perf_counter() - began
    print(json.dumps(dict(rate=done / seconds, watts=(joules() - joules_before) / seconds, run=run.info.run_id)))
"""
NEIGHBOUR = f"import sys, time, torch\nDEVICE = sys.argv[1]\n{FULL}\nwork(); print(flush=True)\nwhile True: work()"
TRAINING = """
import contextlib, sys, time, torch
from torch import nn
device, size, tool, seconds, result = sys.argv[1:]
if size == "GPT":
    layer = nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True)
    model, batch = nn.TransformerEncoder(layer, 12), torch.randn(16, 1024, 768)
else:
    model, batch = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)), torch.randn(8, 64)
model, batch, around = model.to(device), batch.to(device), contextlib.nullcontext
optimizer = torch.optim.AdamW(model.parameters())
if tool == "TraceML":
    import traceml_ai
    traceml_ai.init()
    around = lambda: traceml_ai.trace_step(model)
elif tool != "nothing":
    import envtrack, envtrack_torch
    tracking = envtrack.attach()
    if tool == "instrument":
        envtrack_torch.instrument(tracking, model, optimizer)

def milliseconds_a_step(seconds):
    began, steps = time.perf_counter(), 0
    while time.perf_counter() - began < seconds:
        with around():
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16):
                loss = model(batch).square().mean()
            loss.backward()
            optimizer.step()
        loss.item()
        steps += 1
    return (time.perf_counter() - began) / steps * 1e3

milliseconds_a_step(float(seconds) / 3)
with open(result, "w") as file:
    file.write(str(milliseconds_a_step(float(seconds))))
"""


def _smi(*fields):
    printed = run("nvidia-smi", "--id=0", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits").stdout
    return [float(value) for value in printed.split(", ")]


class Watched:
    """Runs a load under envtrack's monitor and MLflow's, and holds what they and nvidia-smi saw of it."""

    def __init__(self, load, seconds, smi_fields=()):
        journals, seen = Path(f"journals-{time.monotonic_ns()}").absolute(), []
        with started(sys.executable, script(WATCHED.format(load=load)), DEVICE, seconds, journals) as program:
            assert program.stdout.readline(), program.stderr.read()
            until = time.monotonic() + seconds * 0.9
            while smi_fields and time.monotonic() < until:
                seen.append(_smi(*smi_fields))
                time.sleep(1)
            printed, errors = program.communicate()
        assert program.returncode == 0, errors
        self.truth = json.loads(next(line for line in printed.splitlines() if line.startswith("{")))
        self.smi = [statistics.mean(values) for values in zip(*seen, strict=True)]
        (attempt,) = [attempt for journal in journals.glob("[!.]*") for attempt in attempts(journal)]
        # The last window is left out: the load ends in it.
        windows = [record for record in attempt.records("0") if isinstance(record, Window)][:-1]
        fold = Fold()
        for window in windows:
            fold.add_window(window)
        self.means = {name.removeprefix("gpu_0_"): stats.mean for name, stats in fold.stats().items()}
        self.watts = fold.sums["gpu_0_energy_joules"] / sum(window.duration_s for window in windows)

    def mlflows_utilization(self):
        history = mlflow.MlflowClient().get_metric_history(self.truth["run"], "system/gpu_0_utilization_percentage")
        return statistics.mean(metric.value for metric in history)


def _readings():
    full = Watched(FULL, LOAD_S / 3, ("utilization.gpu", "memory.used", "power.draw", "temperature.gpu", "clocks.sm"))
    utilization, mebibytes, watts, celsius, megahertz = full.smi
    for name, theirs, unit, within in (
        ("utilization_percentage", utilization, "%", 5),
        ("memory_usage_megabytes", mebibytes * MEGABYTES_A_MEBIBYTE, "MB", 32),
        ("power_usage_watts", watts, "W", watts / 10),
        ("temperature_celsius", celsius, "°C", 3),
        ("sm_clock_megahertz", megahertz, "MHz", megahertz / 10),
    ):
        yield Row(f"`{name}` under full load", full.means[name], theirs, unit, "nvidia-smi", within=within)

    bursts = Watched(BURSTS, LOAD_S)
    busy, counted = 100 * bursts.truth["rate"], bursts.truth["watts"]
    mean = bursts.means["utilization_percentage"]
    yield Row("Mean utilization of a bursty load", mean, busy, "%", "the truth", within=2)
    yield Row("Mean utilization of a bursty load", mean, bursts.mlflows_utilization(), "%", "MLflow's at its default")
    yield Row("Its energy a second", bursts.watts, counted, "W", "the driver's counter", within=counted * 0.03)

    copies = Watched(COPIES, LOAD_S / 3)
    if rate := copies.means.get("pcie_receive_megabytes_per_second"):  # it needs GPM
        copied = copies.truth["rate"] / 1e6
        yield Row("PCIe rate of a copy to the GPU", rate, copied, "MB/s", "the bytes copied", within=copied / 10)

    with started(sys.executable, script(NEIGHBOUR, "neighbour.py"), DEVICE) as neighbour:
        assert neighbour.stdout.readline(), neighbour.stderr.read()
        share = Watched(FULL, LOAD_S / 3).means.get("other_processes_percentage", float("nan"))
    yield Row("The share of a neighbour with the same load", share, 50, "%", "half", within=10)


def _call_costs():
    """The simulator's costs are the H100's, so these rows show how well it stands for this card."""
    nvml.nvmlInit()
    gpu = nvml.nvmlDeviceGetHandleByIndex(0)
    calls = {
        "GetPowerUsage": (lambda: nvml.nvmlDeviceGetPowerUsage(gpu), 10),
        "GetUtilizationRates": (lambda: nvml.nvmlDeviceGetUtilizationRates(gpu), 50),
        "GetMemoryInfo": (lambda: nvml.nvmlDeviceGetMemoryInfo(gpu), 95),
        "GetComputeRunningProcesses": (lambda: nvml.nvmlDeviceGetComputeRunningProcesses(gpu), 120),
        "GetSamples": (lambda: nvml.nvmlDeviceGetSamples(gpu, 1, 0), 2100),
        "GetTotalEnergyConsumption": (lambda: nvml.nvmlDeviceGetTotalEnergyConsumption(gpu), 3500),
        "GetFieldValues of throttling": (lambda: nvml.nvmlDeviceGetFieldValues(gpu, [269, 270, 271]), 1000),
        "GetProcessUtilization": (lambda: nvml.nvmlDeviceGetProcessUtilization(gpu, 0), 2100),
    }
    if bare_loop.has_gpm(gpu):
        older = nvml.nvmlGpmSampleGet(gpu, nvml.nvmlGpmSampleAlloc())
        time.sleep(0.2)
        newer = nvml.nvmlGpmSampleGet(gpu, nvml.nvmlGpmSampleAlloc())
        calls["GpmMetricsGet"] = (lambda: bare_loop.compare_activity(older, newer), 2400)
    for name, (call, on_h100) in calls.items():
        began = time.thread_time()
        for _ in range(50):
            with contextlib.suppress(nvml.NVMLError):  # "not found" has its cost too
                call()
        yield Row(f"NVML's {name}", (time.thread_time() - began) / 50 * 1e6, on_h100, "µs", "on an H100")


def _milliseconds_a_step(size, tool):
    program, result = script(TRAINING), Path("step.txt").absolute()
    arguments = [DEVICE, size, tool, STEPPING_S, result]
    if tool == "TraceML":
        ports = [f"--aggregator-port={free_port()}", f"--master-port={free_port()}", "--master-addr=127.0.0.1"]
        run(Path(sys.executable).with_name("traceml"), "run", program, *ports, "--args", *arguments)
    else:
        run(sys.executable, program, *arguments)
    return float(result.read_text())


def _steps():
    for size in ("GPT", "launch-bound"):
        taken = {tool: [] for tool in ("nothing", "the monitor", "instrument", "TraceML")}
        for _, tool in itertools.product(range(REPEATS), taken):
            taken[tool].append(_milliseconds_a_step(size, tool))
        plain, monitored, instrumented, traced = map(statistics.median, taken.values())
        alone = f"without envtrack (from {min(taken['nothing']):.4g} to {max(taken['nothing']):.4g})"
        yield Row(f"A {size} step beside the monitor", monitored, plain, "ms", alone)
        yield Row(f"A {size} step with `instrument`", instrumented, plain, "ms", alone)
        yield Row(f"A {size} step with `instrument`", instrumented, traced, "ms", "with TraceML")


def measure():
    os.environ.update(CUDA_DEVICE_ORDER="PCI_BUS_ID", ENVTRACK_AUTO="off")  # so that cuda:0 is NVML's first GPU
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    ours, theirs = time_commands([*ENVTRACK, "snapshot", "--json"], COLLECT_ENV)
    yield Row("`envtrack snapshot --json`", ours * 1e3, theirs * 1e3, "ms", "collect_env")
    yield from _call_costs()
    with mlflow_server(Path.cwd()) as url:
        os.environ["MLFLOW_TRACKING_URI"] = url
        yield from _readings()
        commands = monitors.monitor_commands()
        del commands[monitors.UNDER_BURSTS]  # only the simulator makes those
        uses = monitors.side_by_side(commands, {})
        yield from monitors.monitor_rows(uses, nvml.nvmlDeviceGetCount())
    yield from _steps()

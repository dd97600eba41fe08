"""What timing adds to a training step of about 0.5 ms, beside TraceML (`pip install traceml-ai`).

Each figure is CPU time, and the median of five processes. A few microseconds drown in a machine's noise, so the cost
of `instrument` is the sum of three medians. Run it on an idle machine: the budget goes by the wall clock.

- What it adds to a usual step, from short rounds with and without it that take turns.
- What the rare steps with phases take beyond that, times their share in a long round.
- Turning a second's steps into a line, for each of them.
"""

import contextlib
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

STEP_S = 0.0005
ROUNDS = 1000
SETTLING_STEPS, ROUND_STEPS = 4, 8
FIRST_STEPS = 600
"""Not measured, since the first steps all get phases, and their batches are digested."""
PROCESSES = 5
AFFECTED_STEPS = 20
"""A step with phases leaves the next few a little slower too."""
SECONDS = 10
H100_COST_S = 290e-6
"""What timing one step's phases cost release 0.1.0 on an H100."""


def microseconds(step, count, at_the_end=lambda: None):
    start = time.process_time()
    for _ in range(count):
        step()
    at_the_end()
    return (time.process_time() - start) / count * 1e6


def training():
    """The narrowest model whose step takes STEP_S on this machine, its optimizer, and a function that takes a step."""
    import torch

    def train():
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    torch.set_num_threads(1)
    for width in range(16, 2048, 8):
        model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(4)))
        optimizer, inputs = torch.optim.SGD(model.parameters(), lr=0.0), torch.randn(32, width)
        if min(microseconds(train, 20) for _ in range(5)) >= STEP_S * 1e6:
            break
    return model, optimizer, train


def spin(seconds):
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        pass


@contextlib.contextmanager
def without_hooks(model):
    """For a moment. Instrumenting anew would time the first steps again, and observing anew would digest them."""
    from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

    saved = [(hooks, dict(hooks)) for hooks in (_global_optimizer_pre_hooks, _global_optimizer_post_hooks)]
    for hooks, _ in saved:
        hooks.clear()
    call = vars(model).pop("_compiled_call_impl")
    yield
    vars(model)["_compiled_call_impl"] = call
    for hooks, kept in saved:
        hooks.update(kept)


def added_by_instrument(phases, on_costly_gpu=False, with_observer=False):
    import envtrack
    from envtrack_torch import instrument
    from support.stand_in_cuda import StandInCuda

    model, optimizer, train = training()
    if on_costly_gpu:
        gpu = StandInCuda(setattr, time.perf_counter, spin)
        gpu.costs_s["record"] = H100_COST_S / 5  # a step records five events

    def each_step(count):
        return [microseconds(train, 1) for _ in range(count)]

    def usual_microseconds():
        return statistics.median(each_step(SETTLING_STEPS + ROUND_STEPS)[SETTLING_STEPS:])

    if with_observer:
        envtrack.attach()
    tracking = envtrack.Tracking(envtrack.Settings(phases=phases))
    instrument(tracking, model, optimizer)
    each_step(FIRST_STEPS)
    tracking.steps.drain()
    times, lines, writing = [], [], []
    for _ in range(SECONDS):
        times += each_step(round(1 / STEP_S))
        start = time.process_time()
        lines.append(tracking.steps.drain())
        json.dumps(lines[-1])
        writing.append((time.process_time() - start) * 1e6 * STEP_S)
    has_phases = [flag for line in lines for flag in line.get("has_phases", [0] * len(line["step"]))]
    excess = [
        sum(times[step : step + AFFECTED_STEPS]) - sum(times[step - AFFECTED_STEPS : step])
        for step in range(AFFECTED_STEPS, len(has_phases) - AFFECTED_STEPS)
        if has_phases[step]
    ]
    rare_steps = statistics.median(excess) * len(excess) / len(has_phases) if excess else 0.0

    differences = []
    for _ in range(ROUNDS):
        with without_hooks(model):
            plain = usual_microseconds()
        differences.append(usual_microseconds() - plain)
    return statistics.median(differences) + rare_steps + statistics.median(writing)


def added_by_traceml():
    import traceml_ai

    def traced():
        with traceml_ai.trace_step(model):
            train()

    model, _, train = training()
    before = min(microseconds(train, 2000) for _ in range(3))
    assert not traceml_ai.init().disabled
    return min(microseconds(traced, 2000) for _ in range(3)) - before


def cost_of_bare_step():
    """Too little to see beside a model. Past a million steps, fewer would be written."""
    import envtrack

    def bare():
        with tracking.step():
            pass

    with contextlib.closing(envtrack.attach()) as tracking:
        return statistics.mean(microseconds(bare, 50_000, lambda: time.sleep(1)) for _ in range(10))


CASES = {
    "traceml": added_by_traceml,
    "cpu": lambda: added_by_instrument("auto"),
    "costly-cuda": lambda: added_by_instrument("auto", on_costly_gpu=True),
    "observed": lambda: added_by_instrument("auto", with_observer=True),
    "all": lambda: added_by_instrument("all"),
    "step": cost_of_bare_step,
}


def in_own_process(case):
    from support.processes import free_port

    result = Path(f"{case}.txt").absolute()
    command = [sys.executable, __file__, case, result]
    if case == "traceml":
        ports = [f"--aggregator-port={free_port()}", f"--master-port={free_port()}", "--master-addr=127.0.0.1"]
        command = [Path(sys.executable).with_name("traceml"), "run", __file__, *ports, "--args", case, result]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return float(result.read_text())


def measure():
    from harness import Row

    turns = [{case: in_own_process(case) for case in CASES} for _ in range(PROCESSES)]
    added = {case: statistics.median(each[case] for each in turns) for case in CASES}
    traceml, budget = added["traceml"], STEP_S * 1e6 / 100
    yield Row("`instrument`, added to a step of 0.5 ms", added["cpu"], traceml, "µs", "TraceML", 3)
    yield Row("The same, against its budget", added["cpu"], budget, "µs", "1% of the step", 1)
    yield Row("The same, where a step's phases cost 290 µs", added["costly-cuda"], budget, "µs", "1% of the step", 1)
    yield Row("`instrument` and the observer's hooks together", added["observed"], traceml, "µs", "TraceML", 3)
    yield Row('With `phases="all"`', added["all"], traceml, "µs", "TraceML", 2)
    yield Row("A bare `step()`", added["step"], traceml, "µs", "TraceML", 20)


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    Path(sys.argv[2]).write_text(str(CASES[sys.argv[1]]()))

"""What timing adds to a training step, beside TraceML (`pip install traceml-ai`).

Each tool runs in a process of its own, which times a tiny model first without it and then with it. The figure is CPU
time over all threads, in rounds long enough to hold the background work of writing the steps.
"""

import contextlib
import statistics
import subprocess
import sys
import time
from pathlib import Path

REPEATS = 3
ROUNDS = 3
ROUND_S = 1.1


def microseconds(step):
    """For one call, in the least disturbed round."""
    rounds = []
    for _ in range(ROUNDS):
        count, start, until = 0, time.process_time(), time.perf_counter() + ROUND_S
        while time.perf_counter() < until:
            for _ in range(100):
                step()
            count += 100
        rounds.append((time.process_time() - start) / count * 1e6)
    return min(rounds)


def added_by(tool):
    import torch

    torch.set_num_threads(1)
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1))
    optimizer, inputs = torch.optim.SGD(model.parameters(), lr=0.01), torch.randn(8, 16)

    def train():
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    def traced():
        with traceml_ai.trace_step(model):
            train()

    def bare():
        with tracking.step():
            pass

    if tool == "traceml":
        import traceml_ai

        before = microseconds(train)
        assert not traceml_ai.init().disabled
        return microseconds(traced) - before

    import envtrack
    from envtrack_torch import instrument

    with contextlib.closing(envtrack.attach()) as tracking:
        if tool == "step":  # too little to see beside a model; past a million steps, fewer are written
            start = time.process_time()
            for _ in range(10):
                for _ in range(50_000):
                    bare()
                time.sleep(1)
            return (time.process_time() - start) / 500_000 * 1e6
        before = microseconds(train)
        instrument(tracking, model, optimizer)
        return microseconds(train) - before


def in_own_process(tool):
    from support.processes import free_port

    result = Path(f"{tool}.txt").absolute()
    command = [sys.executable, __file__, tool, result]
    if tool == "traceml":
        ports = [f"--aggregator-port={free_port()}", f"--master-port={free_port()}", "--master-addr=127.0.0.1"]
        command = [Path(sys.executable).with_name("traceml"), "run", __file__, *ports, "--args", tool, result]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return float(result.read_text())


def measure():
    from harness import Row

    repeats = [[in_own_process(tool) for tool in ("traceml", "instrument", "step")] for _ in range(REPEATS)]
    traceml, instrumented, bare = map(statistics.median, zip(*repeats, strict=True))
    yield Row("`instrument`, added to a step", instrumented, traceml, "µs", "TraceML", 3)
    yield Row("A bare `step()`", bare, traceml, "µs", "TraceML", 20)


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(str(added_by(sys.argv[1])))

"""How much a real training loop slows down: under envtrack's monitor, and under two of torch's debugging settings."""

import statistics
import sys
from pathlib import Path

from harness import Row
from support.processes import build_simulated_nvml, free_port, run, script

LOOP = """
import os, sys, time, torch
torch.set_num_threads(1)
model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer, batch = torch.optim.SGD(model.parameters(), 0.001), torch.randn(64, 256)
if os.environ.get("TRACK"):
    import mlflow
    mlflow.start_run()

def train(steps):
    began = time.perf_counter()
    for _ in range(steps):
        optimizer.zero_grad(); model(batch).square().mean().backward(); optimizer.step()
    return (time.perf_counter() - began) / steps * 1e3

train(100)
taken = train(int(sys.argv[1]))
if os.environ.get("RANK", "0") == "0":
    open("taken", "w").write(str(taken))
"""


def _in_turns(command, variants, repeats):
    """The mean milliseconds a step of each variant, and the spread between its runs as text."""
    taken = {name: [] for name in variants}
    for _ in range(repeats):
        for name, variables in variants.items():
            run(*command(), **variables)
            taken[name].append(float(Path("taken").read_text()))
    return {
        name: (statistics.mean(each), f"±{statistics.stdev(each) / statistics.mean(each):.1%}")
        for name, each in taken.items()
    }


def measure():
    loop = script(LOOP)
    common = {"LD_LIBRARY_PATH": build_simulated_nvml(Path("nvml").absolute()), "SIMNVML_GPUS": 8, "TRACK": 1}
    variants = {automatic: {**common, "ENVTRACK_AUTO": automatic} for automatic in ("mlflow", "off")}
    (ours, noise), (plain, plain_noise) = _in_turns(lambda: [sys.executable, loop, 12_000], variants, 5).values()
    yield Row(f"A training step beside the monitor ({noise})", ours, plain, "ms", f"without envtrack ({plain_noise})")

    def two_ranks():
        return [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            f"--master-port={free_port()}",
            loop,
            600,
        ]

    settings = [{"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}, {"TORCH_CPP_LOG_LEVEL": "INFO"}]
    variants = {
        " ".join(f"{name}={value}" for name, value in each.items()): each
        for each in [{}, *settings, settings[0] | settings[1]]
    }
    taken = _in_turns(two_ranks, variants, 4)
    plain, plain_noise = taken.pop("")
    for name, (slowed, noise) in taken.items():
        yield Row(f"A two-rank DDP step ({plain_noise})", plain, slowed, "ms", f"with {name} ({noise})")

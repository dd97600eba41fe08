"""A DDP job that records which rank is slow. It runs on GPUs, or else on CPUs.

torchrun --nproc-per-node 4 train.py --slow-rank 2
envtrack ranks mlflow:RUN_ID
"""

import argparse
import contextlib
import os
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import envtrack
from envtrack_torch import instrument

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--tracker", choices=["mlflow", "wandb", "none"], default="mlflow")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--slow-rank", type=int, help="delay this rank by 10 ms a step")
parser.add_argument("--slow-in", choices=["data", "forward"], default="forward")
options = parser.parse_args()

on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
if on_gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpu else "gloo")
rank = dist.get_rank()


def delay(phase):
    time.sleep(0.010 if (rank, phase) == (options.slow_rank, options.slow_in) else 0)


class Net(torch.nn.Sequential):
    def forward(self, inputs):
        time.sleep(0.050)  # stands for the work of a real model
        delay("forward")
        return super().forward(inputs)


def batches():
    for _ in range(options.steps):
        delay("data")
        yield torch.randn(32, 16, device=device), torch.randn(32, 1, device=device)


def start_run():
    """Only rank 0 has a run."""
    if rank == 0 and options.tracker == "mlflow":
        import mlflow

        return mlflow.start_run()
    if rank == 0 and options.tracker == "wandb":
        import wandb

        return wandb.init(project="envtrack-example")
    return contextlib.nullcontext()


with start_run() as run:
    tracking = envtrack.attach(run)  # the same line on every rank
    layers = torch.nn.Linear(16, 32), torch.nn.BatchNorm1d(32), torch.nn.Linear(32, 1)
    model = DistributedDataParallel(Net(*layers).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    instrument(tracking, model, optimizer)

    for inputs, targets in batches():
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()

if rank == 0:
    print(f"envtrack ranks {tracking.directory}")
dist.destroy_process_group()

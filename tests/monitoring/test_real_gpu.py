"""Checks against nvidia-smi on a real card. They need neither MLflow nor wandb."""

import shutil
import statistics
import sys

import pytest

from support.processes import envtrack_json, run, script, started
from support.runs import tracked

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs a real NVIDIA GPU")]
LOAD = """
import torch
matrix = torch.randn(8192, 8192, device="cuda")
for count in range(10**9):
    (matrix @ matrix).sum().item()
    if count == 100: print(flush=True)
"""


def smi(*fields):
    lines = run("nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits").stdout.splitlines()
    return [line.split(", ") for line in lines]


def test_facts_agree_with_nvidia_smi():
    values = envtrack_json("snapshot")["values"]
    cards = smi("name", "uuid", "driver_version", "compute_cap", "memory.total", "enforced.power.limit")
    assert values["gpu.count"] == len(cards)
    for number, (name, uuid, driver, capability, mebibytes, watts) in enumerate(cards):
        own = {key.removeprefix(f"gpu.{number}."): value for key, value in values.items()}
        assert (own["name"], own["uuid"], own["gpu.driver"], own["compute_capability"]) == (
            name,
            uuid,
            driver,
            capability,
        )
        assert own["memory_bytes"] / 2**20 == pytest.approx(float(mebibytes), abs=1)
        assert own["power_limit_watts"] == pytest.approx(float(watts), abs=1)


def test_readings_under_load_agree_with_nvidia_smi():
    fields = ("utilization.gpu", "memory.used", "power.draw", "temperature.gpu", "clocks.sm")
    with started(sys.executable, script(LOAD, "load.py"), CUDA_DEVICE_ORDER="PCI_BUS_ID") as load:
        assert load.stdout.readline(), load.stderr.read()
        around = [smi(*fields)[0]]
        result = tracked("until(lambda: run.points)", ENVTRACK_WINDOW=5, ENVTRACK_METRICS="all")
        around.append(smi(*fields)[0])
    utilization, mebibytes, watts, celsius, megahertz = (
        statistics.mean(map(float, each)) for each in zip(*around, strict=True)
    )
    point = result.points[0]
    assert point["gpu_0_utilization_percentage"] == pytest.approx(utilization, abs=10)
    assert point["gpu_0_memory_usage_megabytes"] * 1e6 / 2**20 == pytest.approx(mebibytes, abs=16)
    assert point["gpu_0_power_usage_watts"] == pytest.approx(watts, rel=0.15)
    assert point["gpu_0_temperature_celsius"] == pytest.approx(celsius, abs=6)
    assert point["gpu_0_sm_clock_megahertz"] == pytest.approx(megahertz, rel=0.15)
    assert point["gpu_0_energy_joules"] / 5 == pytest.approx(watts, rel=0.2)

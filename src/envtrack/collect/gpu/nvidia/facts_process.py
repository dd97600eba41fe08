"""The child process that reads the facts of NVIDIA's GPUs."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial

from envtrack.collect.gpu import answering
from envtrack.collect.gpu.nvidia import choosing, nvml
from envtrack.collect.gpu.nvidia.queries import SM_CLOCK, total_memory_bytes
from envtrack.collect.gpu.nvidia.visibility import VARIABLE
from envtrack.model.errors import Unknown
from envtrack.runtime.tasks import Deadline, Task

Reader = Callable[[nvml.Device], object]
_MOST_NVLINKS = 18


def _active_nvlinks(gpu: nvml.Device) -> int:
    active = gpu.ask("GetNvLinkState", 0)
    for link in range(1, _MOST_NVLINKS):
        try:
            active += gpu.ask("GetNvLinkState", link)
        except nvml.Unsupported:
            break
    return int(active)


def _pci_bus(gpu: nvml.Device) -> str:
    return os.fsdecode(gpu.ask("GetPciInfo").busId)


def _if_it_has_any(read: Reader) -> Reader:
    """Many GPUs are built without NVLink or ECC. The fact is then left out, and that is no problem."""

    def read_or_none(gpu: nvml.Device) -> object:
        try:
            return read(gpu)
        except nvml.NoSuchFeature:
            return None

    return read_or_none


_FACTS: dict[str, Reader] = {
    "name": lambda gpu: gpu.ask("GetName", own=True),
    "uuid": lambda gpu: gpu.ask("GetUUID", own=True),
    "index": lambda gpu: gpu.ask("GetIndex"),
    "memory_bytes": total_memory_bytes,
    "compute_capability": lambda gpu: "{}.{}".format(*gpu.ask("GetCudaComputeCapability")),
    "power_limit_watts": lambda gpu: gpu.ask("GetEnforcedPowerLimit") / 1000,
    "max_sm_clock_megahertz": lambda gpu: gpu.ask("GetMaxClockInfo", SM_CLOCK),
    "ecc": _if_it_has_any(lambda gpu: bool(gpu.ask("GetEccMode")[0])),
    "mig": lambda gpu: gpu.is_mig,
    "pci_bus": _pci_bus,
    "pcie_generation": lambda gpu: gpu.ask("GetCurrPcieLinkGeneration"),
    "pcie_width": lambda gpu: gpu.ask("GetCurrPcieLinkWidth"),
    "pcie_max_generation": lambda gpu: gpu.ask("GetMaxPcieLinkGeneration"),
    "pcie_max_width": lambda gpu: gpu.ask("GetMaxPcieLinkWidth"),
    "nvlinks": _if_it_has_any(_active_nvlinks),
}


def _driver_cuda() -> str:
    try:
        version = nvml.query("SystemGetCudaDriverVersion_v2")
    except Unknown:  # that call needs libcuda, which a container may lack
        version = nvml.query("SystemGetCudaDriverVersion")
    return f"{version // 1000}.{version % 1000 // 10}"


def _machine_models() -> str | None:
    """Only if they are mixed, as CUDA then numbers them differently. Another job's GPU that fails is passed over."""
    deadline = Deadline(answering.PATIENCE_S)
    tasks = [Task("gpu", partial(gpu.ask, "GetName")) for gpu in choosing.choose("all", None)]
    names = {name for task in tasks if isinstance(name := task.outcome(deadline), str)}
    return ", ".join(sorted(names)) if len(names) > 1 else None


def main(selection: str, first: int) -> None:
    """Report the driver, and the chosen GPUs from number `first` on."""
    try:
        nvml.library()
        answering.report("gpu.driver", partial(nvml.query, "SystemGetDriverVersion"))
        answering.report("gpu.driver_cuda", _driver_cuda)
        answering.report("gpu.machine_count", partial(nvml.query, "DeviceGetCount"))
        gpus = choosing.choose(selection, os.environ.get(VARIABLE))
    except Unknown as why:
        answering.report_failure(why)
        return
    answering.report_gpus(gpus, first, _FACTS)
    if first == 0 and len(gpus) < nvml.query("DeviceGetCount"):  # no GPU has crashed a child, and there are others
        answering.say(key="gpu.machine_models", value=_machine_models())

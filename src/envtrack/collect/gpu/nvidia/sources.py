"""The sources of one NVIDIA GPU: one that polls the cheap readings, and one that gives all readings of a window."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from functools import partial

from envtrack.collect.gpu.nvidia import activity, gauges, nvml, queries
from envtrack.collect.gpu.nvidia.health import Health
from envtrack.collect.gpu.nvidia.link import Link
from envtrack.collect.gpu.nvidia.memory import Memory
from envtrack.collect.gpu.nvidia.power import Power
from envtrack.collect.gpu.nvidia.processes import Processes
from envtrack.collect.gpu.nvidia.throttling import Throttling
from envtrack.collect.gpu.nvidia.utilization import Utilization
from envtrack.collect.gpu.vendor import GpuFunction
from envtrack.collect.host.process_tree import ProcessTree
from envtrack.collect.schedule import WindowSource
from envtrack.model.errors import Unknown
from envtrack.plugins.hookspecs import Source
from envtrack.settings import Settings

Reader = Callable[[], Mapping[str, object] | None]
"""A poll returns None. Its values come with the window's."""
_EXPECTED = ("utilization", "memory", "power", "temperature")  # many GPUs lack the other readings


class NvidiaGpu:
    """Implements `vendor.Gpu`."""

    def __init__(self, device: nvml.Device) -> None:
        self._device = device
        self.number = device.number
        self._name = f"gpu_{device.number}"

    def sources(self, settings: Settings, job: ProcessTree | None) -> list[Source]:
        gpu = self._device
        requested = [group for group in activity.GROUPS if group in settings.metrics]
        activity_name, gpm = " or ".join(requested) or "activity", activity.Activity(gpu, requested)
        utilization, power = Utilization(gpu, settings, gpm), Power(gpu, settings.interval)
        memory, throttling, health = Memory(gpu, settings.interval, power), Throttling(gpu), Health(gpu)
        temperature, sm_clock = gauges.Gauge(gpu, queries.CELSIUS), gauges.Gauge(gpu, queries.SM_MEGAHERTZ)
        each_interval: dict[str, Reader] = {
            "utilization": utilization.keep_up,
            "power": power.poll,
            "memory": memory.poll,
            "temperature": temperature.poll,
            "clock": sm_clock.poll,
            "throttling": throttling.gauge.poll,
        }
        each_window: dict[str, Reader] = {
            activity_name: gpm.of_window,  # first, because the utilization is checked against it
            "utilization": utilization.of_window,
            "memory": memory.of_window,
            "power": power.of_window,
            "temperature": partial(temperature.of_window, "temperature_celsius"),
            "clock": partial(sm_clock.of_window, "sm_clock_megahertz"),
            "energy": power.counted_energy,
            "throttling": throttling.of_window,
            "link": Link(gpu, utilization).check,
            "xid": health.xids,
            "ecc": health.ecc,
        }
        if "clocks" in settings.metrics:
            each_window["memory clock"] = partial(gauges.memory_clock, gpu)
        if job:
            processes = Processes(gpu, job, memory)
            each_window |= {"job memory": processes.job_memory, "other processes": processes.others_share}
        return [
            Source(self._name, _Readers(self._name, each_interval, _EXPECTED).sample),
            WindowSource(self._name, _Readers(self._name, each_window, [activity_name] if requested else []).sample),
        ]

    def utilization_sources(self, settings: Settings) -> list[Source]:
        utilization = Utilization(self._device, settings)
        each_interval = _Readers(self._name, {"utilization": utilization.keep_up}, _EXPECTED)
        each_window = _Readers(self._name, {"utilization": utilization.of_window})
        memory = _Readers(self._name, {"memory": Memory(self._device, settings.interval).now})
        return [
            Source(self._name, each_interval.sample),
            WindowSource(self._name, lambda: each_window.sample() or memory.sample()),  # MIG has no utilization
        ]

    def call(self, function: GpuFunction) -> float:
        return function(nvml.library(), self._device.handle)


class _Readers:
    """Calls each reader by itself, and drops one that the GPU cannot answer. One thread at a time reads a GPU."""

    def __init__(self, gpu_name: str, readers: Mapping[str, Reader], expected: Collection[str] = ()) -> None:
        """Dropping a reader is a problem to report only if it is `expected`."""
        self._prefix = gpu_name + "_"
        self._readers = tuple(readers.items())
        self._expected = expected

    def sample(self) -> dict[str, object]:
        """Under the name "" is what went wrong with the whole GPU."""
        readings: dict[str, object] = {}
        for name, read in self._readers:
            try:
                if values := read():
                    for quantity, value in values.items():
                        readings[self._prefix + quantity if quantity else ""] = value
            except nvml.Unsupported as why:
                self._readers = tuple(each for each in self._readers if each[0] != name)
                if name in self._expected:
                    readings[name] = why
            except nvml.Lost as why:
                readings.setdefault("", why)  # an Xid says more
            except Unknown as why:
                readings[name] = why
        return readings

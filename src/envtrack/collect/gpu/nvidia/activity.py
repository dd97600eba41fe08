"""What a GPU's parts were busy with, and the traffic of its links. NVML calls this GPM; Hopper and later have it.

The links' byte counters are no use instead: they have 32 bits, and a fast copy wraps them a dozen times a second.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

from envtrack.collect.counters import MEGABYTE
from envtrack.collect.gpu.nvidia import nvml
from envtrack.collect.gpu.remembered import remembered
from envtrack.runtime import clock

_LEAST_GAP_S = 0.11  # the driver needs two samples more than 100 ms apart
_MEGABYTES_A_MEBIBYTE = 2**20 / MEGABYTE


class _Metric(NamedTuple):
    id: int
    scale: float = 1.0
    group: str | None = None
    """The group of the `metrics` setting that asks for it; None if it is always read."""


_METRICS = {
    "graphics_activity_percentage": _Metric(1),
    "sm_activity_percentage": _Metric(2),
    "tensor_activity_percentage": _Metric(5),
    "dram_activity_percentage": _Metric(10),
    "fp32_activity_percentage": _Metric(12),
    "sm_occupancy_percentage": _Metric(3, group="activity"),
    "memory_bandwidth_percentage": _Metric(10, group="activity"),  # the DRAM share, as a series
    "pcie_transmit_megabytes_per_second": _Metric(20, _MEGABYTES_A_MEBIBYTE, "links"),
    "pcie_receive_megabytes_per_second": _Metric(21, _MEGABYTES_A_MEBIBYTE, "links"),
    "nvlink_receive_megabytes_per_second": _Metric(60, _MEGABYTES_A_MEBIBYTE, "links"),
    "nvlink_transmit_megabytes_per_second": _Metric(61, _MEGABYTES_A_MEBIBYTE, "links"),
}
GROUPS = ("activity", "links")


class Activity:
    """Holds two of the driver's samples, and the last figures. One thread at a time reads a GPU."""

    def __init__(self, gpu: nvml.Device, groups: Collection[str]) -> None:
        self._gpu = gpu
        self._metrics = {name: each for name, each in _METRICS.items() if each.group is None or each.group in groups}
        self._ids = sorted({metric.id for metric in self._metrics.values()})
        self._sampled_at: float | None = None
        self._figures: dict[str, float] = {}

    @remembered
    def _samples(self) -> list[Any]:
        """The older and the newer."""
        if self._gpu.is_mig or not self._gpu.query("GpmQueryDeviceSupport", self._gpu.board).isSupportedDevice:
            raise nvml.Unsupported("not supported")
        return [nvml.query("GpmSampleAlloc"), nvml.query("GpmSampleAlloc")]

    @property
    def busy_percentage(self) -> float | None:
        """The share of the last window in which the GPU had any work."""
        return self._figures.get("graphics_activity_percentage")

    def of_window(self) -> dict[str, float]:
        """A window too short for the driver, as a run's last can be, repeats the figures before."""
        is_first = self._sampled_at is None
        if self._sampled_at is not None and clock.monotonic() - self._sampled_at < _LEAST_GAP_S:
            return self._figures
        self._figures = {}
        self._gpu.query("GpmSampleGet", self._gpu.board, self._samples[0])
        self._samples.reverse()
        self._sampled_at = clock.monotonic()
        if not is_first:
            values = self._compare_samples()
            self._figures = {
                name: values[each.id] * each.scale for name, each in self._metrics.items() if each.id in values
            }
        return self._figures

    def _compare_samples(self) -> dict[int, float]:
        """By metric. One that the GPU lacks, such as NVLink's, is left out."""
        request = nvml.library().c_nvmlGpmMetricsGet_t()
        request.version, request.numMetrics = nvml.library().NVML_GPM_METRICS_GET_VERSION, len(self._ids)
        request.sample1, request.sample2 = self._samples
        answers = request.metrics[: len(self._ids)]
        for answer, metric_id in zip(answers, self._ids, strict=True):
            answer.metricId = metric_id
        self._gpu.query("GpmMetricsGet", request)
        return {answer.metricId: answer.value for answer in answers if not answer.nvmlReturn}

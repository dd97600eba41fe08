"""The queries that are made at every interval. They call NVML's C library directly, with a buffer that is made once.

pynvml makes and checks a new buffer for each call, which costs about as much as the driver takes to answer.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from ctypes import Structure, c_int, c_uint, c_ulonglong
from functools import partial
from typing import Any, NamedTuple

from envtrack.collect.gpu.nvidia import nvml

_CORE_SENSOR = 0
SM_CLOCK, MEMORY_CLOCK = 1, 2


# The layouts are those of nvml.h. The number that a query is for is always named `value`, as in ctypes' own types.
class _Memory(Structure):
    _fields_ = (("total", c_ulonglong), ("free", c_ulonglong), ("value", c_ulonglong))


class _Memory2(Structure):
    _fields_ = (("version", c_uint), *((name, c_ulonglong) for name in ("total", "reserved", "free", "value")))


class _Temperature(Structure):
    _fields_ = (("version", c_uint), ("sensor", c_uint), ("value", c_int))


class _Utilization(Structure):
    _fields_ = (("value", c_uint), ("memory", c_uint))


def _with_version(layout: type[Structure], version: int) -> Structure:
    return layout(version=ctypes.sizeof(layout) | version << 24)


class Call(NamedTuple):
    """`nvmlDevice<function>(handle, *arguments, &buffer)`."""

    function: str
    new_buffer: Callable[[], Any]
    arguments: tuple[int, ...] = ()
    own: bool = False
    """Whether it asks for the job's share of the GPU, and not for the whole."""


# Of two calls, the first that works is used. Old drivers lack the first, and future ones may lack the second.
USED_BYTES = (  # version 2 leaves out what the driver reserves, as nvidia-smi does
    Call("GetMemoryInfo_v2", partial(_with_version, _Memory2, 2), own=True),
    Call("GetMemoryInfo", _Memory, own=True),
)
CELSIUS = (
    Call("GetTemperatureV", partial(_with_version, _Temperature, 1)),
    Call("GetTemperature", c_uint, (_CORE_SENSOR,)),
)
THROTTLING_REASONS = (
    Call("GetCurrentClocksEventReasons", c_ulonglong),
    Call("GetCurrentClocksThrottleReasons", c_ulonglong),
)
MILLIWATTS = (Call("GetPowerUsage", c_uint),)
SM_MEGAHERTZ = (Call("GetClockInfo", c_uint, (SM_CLOCK,)),)
UTILIZATION = (Call("GetUtilizationRates", _Utilization),)


class Query:
    """Owns the buffer for one query of one GPU. One thread at a time reads a GPU."""

    def __init__(self, gpu: nvml.Device, calls: tuple[Call, ...]) -> None:
        self._gpu = gpu
        self._calls = calls
        self._working_call: Callable[[], int] | None = None
        self.buffer: Any = None
        """It holds the latest answer."""

    def ask(self) -> int:
        """Every failure is an Unknown."""
        if self._gpu.is_lost:
            raise nvml.Lost
        if self._working_call is None:
            self._working_call = self._first_that_works()
        elif code := self._working_call():
            raise self._gpu.failure(code)
        value: int = self.buffer.value
        return value

    def _first_that_works(self) -> Callable[[], int]:
        for call in self._calls[:-1]:
            try:
                return self._try(call)
            except nvml.Unsupported:
                continue
        return self._try(self._calls[-1])

    def _try(self, call: Call) -> Callable[[], int]:
        handle, self.buffer = self._gpu.handle if call.own else self._gpu.board, call.new_buffer()
        prepared = partial(
            nvml.c_function("Device" + call.function), handle, *call.arguments, ctypes.byref(self.buffer)
        )
        if code := prepared():
            raise self._gpu.failure(code)
        return prepared


def total_memory_bytes(gpu: nvml.Device) -> int:
    query = Query(gpu, USED_BYTES)
    query.ask()
    return int(query.buffer.total)

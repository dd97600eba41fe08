"""All use of NVML: starting it, calling it, and turning its errors into reasons.

Any call may hang or crash its process, so no process that trains ever imports this module.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from envtrack.collect.gpu.remembered import remembered
from envtrack.collect.gpu.vendor import NoDriver
from envtrack.model.errors import Unknown

_INVALID_ARGUMENT, _NOT_SUPPORTED, _NO_PERMISSION, _NOT_FOUND, _TIMEOUT, _NO_FUNCTION, _LOST = 2, 3, 4, 6, 10, 13, 15
_NO_DRIVER = {
    9: "the NVIDIA driver is not loaded",
    12: "no NVIDIA driver is installed (its NVML library was not found)",
}
_MISMATCH, _WRONG_VERSION = 18, 25
_LIBRARY = "nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1"
_starting = threading.Lock()


class Unsupported(Unknown):
    """This GPU, driver or binding will never answer the query."""


class NoSuchFeature(Unsupported):
    """The driver understood the query, and says that this GPU lacks the feature."""


class NothingYet(Unknown):
    """The query found nothing, or timed out."""


class Lost(Unknown):
    """The GPU is gone. Using its handle again can crash the process."""

    def __init__(self) -> None:
        super().__init__("the GPU is lost")


def library() -> Any:
    """The `pynvml` module, started once."""
    with _starting:
        return _started()


@cache
def _started() -> Any:
    try:
        import pynvml

        pynvml.nvmlInit()
    except Exception as error:  # noqa: BLE001 - a foreign or old pynvml may raise anything
        code = getattr(error, "value", None)
        if code in _NO_DRIVER:
            raise NoDriver(_NO_DRIVER[code]) from None
        if code == _MISMATCH:
            raise Unknown("NVML cannot start: driver/library version mismatch") from None
        raise Unknown(f"NVML cannot start: {type(error).__name__}: {error}") from None
    return pynvml


def query(function: str, *arguments: object) -> Any:
    """Call `pynvml.nvml<function>`. Every failure is an Unknown, and text is always a str."""
    try:
        answer = getattr(_started(), "nvml" + function)(*arguments)
    except Exception as error:  # noqa: BLE001 - not all of pynvml's errors are NVMLErrors
        raise _failure(getattr(error, "value", None)) from None
    return answer.decode(errors="replace") if isinstance(answer, bytes) else answer


def c_function(function: str) -> Callable[..., int]:
    """`nvml<function>` of the C library. It returns NVML's code, which is 0 for success."""
    _started()
    try:
        # This finds the library that pynvml has loaded. Packages named pynvml keep theirs under different names.
        return ctypes.CDLL(_LIBRARY)["nvml" + function]
    except (AttributeError, OSError):
        raise _failure(_NO_FUNCTION) from None


def _failure(code: int | None) -> Unknown:
    if code == _LOST:
        return Lost()
    if code in (_NOT_FOUND, _TIMEOUT):
        return NothingYet("not found")
    if code == _NOT_SUPPORTED:
        return NoSuchFeature("not supported")
    if code == _NO_PERMISSION:
        return Unsupported("not permitted")
    if code in (None, _INVALID_ARGUMENT, _NO_FUNCTION, _WRONG_VERSION):
        return Unsupported("not supported")
    return Unknown(f"NVML: {_started().NVMLError(code)}")


def handle_by_uuid(uuid: str) -> Any:
    return query("DeviceGetHandleByUUID", os.fsencode(uuid))  # nvidia-ml-py took only bytes before 11.515


def driver_branch() -> int:
    return int(query("SystemGetDriverVersion").partition(".")[0])


def value_of(value_type: int, union: Any) -> float:
    """The member of an `nvmlValue_t` that its type names."""
    value: float = getattr(union, ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")[value_type])
    return value


class Device:
    """Holds the handles of one of the job's GPUs, for whichever thread is reading that GPU.

    Nothing is asked of the driver until the GPU is used, so that a dead one costs only itself.
    """

    def __init__(self, number: int, identity: int | str) -> None:
        self.number = number
        self._identity = identity
        self.is_lost = False

    @remembered
    def handle(self) -> Any:
        """What CUDA would use: for a GPU in MIG mode, its first instance."""
        if isinstance(self._identity, int):
            handle = self.query("DeviceGetHandleByIndex", self._identity)
        else:
            handle = handle_by_uuid(self._identity)
        return next(instances(handle), handle)

    @remembered
    def board(self) -> Any:
        """The whole GPU, which alone has power, temperature and clocks."""
        try:
            return self.ask("GetDeviceHandleFromMigDeviceHandle", own=True) if self.is_mig else self.handle
        except Unsupported:
            return self.handle

    @remembered
    def is_mig(self) -> bool:
        try:
            return bool(self.ask("IsMigDeviceHandle", own=True))
        except Unsupported:
            return False

    def query(self, function: str, *arguments: object) -> Any:
        """A query about this GPU. Once the GPU is lost, the driver is not asked again."""
        if self.is_lost:
            raise Lost
        try:
            return query(function, *arguments)
        except Lost:
            self.is_lost = True
            raise

    def ask(self, function: str, *arguments: object, own: bool = False) -> Any:
        """Call `nvmlDevice<function>` on the whole GPU or, with `own`, on the job's share of it."""
        return self.query("Device" + function, self.handle if own else self.board, *arguments)

    def failure(self, code: int) -> Unknown:
        """What to raise if a `c_function` has returned that code for this GPU."""
        self.is_lost |= code == _LOST
        return _failure(code)

    def fields(self, *ids: int) -> list[float | None]:
        """Field values in one call. Each is None if it alone failed."""
        answers = self.ask("GetFieldValues", list(ids))
        return [None if field.nvmlReturn else value_of(field.valueType, field.value) for field in answers]


def instances(handle: Any) -> Iterator[Any]:
    """The handles of a GPU's MIG instances."""
    try:
        slots = query("DeviceGetMaxMigDeviceCount", handle) if query("DeviceGetMigMode", handle)[0] else 0
    except Unsupported:
        return
    for slot in range(slots):
        try:
            yield query("DeviceGetMigDeviceHandleByIndex", handle, slot)
        except (NothingYet, Unsupported):
            continue

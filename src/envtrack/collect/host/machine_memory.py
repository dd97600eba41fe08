"""How much of the machine's memory is in use."""

from __future__ import annotations

import psutil

from envtrack.collect.host import linux


def used_and_total_bytes(meminfo: linux.KeptOpen) -> tuple[int, int]:
    if sizes := linux.memory_bytes(meminfo):
        return sizes
    ram = psutil.virtual_memory()
    return ram.total - ram.available, ram.total

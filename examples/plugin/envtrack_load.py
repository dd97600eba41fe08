"""An envtrack plugin: one fact about the machine, and one number to sample."""

import os
from pathlib import Path

import envtrack

GOVERNOR = Path("/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor")


def cpu_policy():
    governor = GOVERNOR.read_text().strip() if GOVERNOR.exists() else envtrack.Unknown("the kernel does not say")
    return {"policy.governor": governor, "policy.niceness": os.nice(0)}


@envtrack.hookimpl
def envtrack_probes():
    yield envtrack.Probe("policy", cpu_policy)


@envtrack.hookimpl
def envtrack_sources():
    yield envtrack.Source("load", lambda: {"load_average_tasks": os.getloadavg()[0]})

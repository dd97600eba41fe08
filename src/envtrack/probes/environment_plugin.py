"""The built-in probes that need nothing from the live process, and so can run outside it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from envtrack.guard import Deadline, Task
from envtrack.hookspecs import Probe, Subject, hookimpl
from envtrack.probes import distributions, frameworks, gpu, machine, packages, tools
from envtrack.settings import Settings

_PROGRAM_SHARE = 0.75  # a late program is killed before its probe's deadline, so the probe's other facts survive


@hookimpl
def envtrack_probes(settings: Settings, subject: Subject) -> Iterator[Probe]:
    programs = Deadline(settings.probe_timeout * _PROGRAM_SHARE)
    yield Probe("gpu", partial(gpu.facts, settings.gpus, programs), complete=("gpu",))
    yield Probe("tools", partial(tools.facts, programs))
    yield Probe("os", machine.operating_system)
    yield Probe("cpu", machine.cpu)
    yield Probe("memory", machine.memory)
    yield Probe("limits", machine.limits)
    yield Probe("disk", machine.disk)
    yield Probe("host", partial(machine.host, settings))
    if settings.external_address_url:
        yield Probe("external address", partial(machine.external_address, settings.external_address_url, programs))
    if subject.python:
        yield from _python_probes(subject.python, Deadline(settings.probe_timeout), programs)


def _python_probes(python: Mapping[str, Any], deadline: Deadline, programs: Deadline) -> Iterator[Probe]:
    installed, prefix = (
        partial(Task("scan", partial(distributions.scan, python["path"])).result, deadline),
        python["prefix"],
    )
    yield Probe("python", partial(machine.python, python))
    yield Probe("packages", lambda: packages.facts(installed(), prefix, programs), complete=("pkg", "build", "conda"))
    yield Probe("frameworks", lambda: frameworks.facts(installed(), prefix))

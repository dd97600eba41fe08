"""Record each run's environment and GPU behaviour, and find out what changed.

Names load on first use, so that importing envtrack costs a training script next to nothing.
"""

TYPE_CHECKING = False  # importing `typing` would cost more than the rest of this module
if TYPE_CHECKING:
    from envtrack.analysis.diff import Diff
    from envtrack.backend import Backend, Point, Run, RunSummary
    from envtrack.capture import snapshot
    from envtrack.hookspecs import Probe, Source, hookimpl
    from envtrack.model.errors import EnvtrackError, Unknown
    from envtrack.model.snapshot import Fact, Scalar, Snapshot
    from envtrack.model.window import Increment
    from envtrack.monitor.measure import Measurement, measure, read_gpus
    from envtrack.readers.references import load
    from envtrack.redaction import redact
    from envtrack.settings import Settings
    from envtrack.tracking.announce import log_environment
    from envtrack.tracking.attaching import attach
    from envtrack.tracking.automatic import attach_automatically, autolog
    from envtrack.tracking.comparing import diff
    from envtrack.tracking.handle import Tracking

__all__ = [
    "Backend",
    "Diff",
    "EnvtrackError",
    "Fact",
    "Increment",
    "Measurement",
    "Point",
    "Probe",
    "Run",
    "RunSummary",
    "Scalar",
    "Settings",
    "Snapshot",
    "Source",
    "Tracking",
    "Unknown",
    "attach",
    "attach_automatically",
    "autolog",
    "diff",
    "hookimpl",
    "load",
    "log_environment",
    "measure",
    "read_gpus",
    "redact",
    "snapshot",
]

_EXPORTS = {
    "analysis.diff": ("Diff",),
    "backend": ("Backend", "Point", "Run", "RunSummary"),
    "capture": ("snapshot",),
    "hookspecs": ("Probe", "Source", "hookimpl"),
    "model.errors": ("EnvtrackError", "Unknown"),
    "model.snapshot": ("Fact", "Scalar", "Snapshot"),
    "model.window": ("Increment",),
    "monitor.measure": ("Measurement", "measure", "read_gpus"),
    "readers.references": ("load",),
    "redaction": ("redact",),
    "settings": ("Settings",),
    "tracking.announce": ("log_environment",),
    "tracking.attaching": ("attach",),
    "tracking.automatic": ("attach_automatically", "autolog"),
    "tracking.comparing": ("diff",),
    "tracking.handle": ("Tracking",),
}

if not TYPE_CHECKING:  # hidden from type checkers, which would otherwise accept any misspelt name

    def __getattr__(name: str) -> object:
        if name == "__version__":
            from importlib.metadata import version

            return version("envtrack")
        for module, names in _EXPORTS.items():
            if name in names:
                globals()[name] = getattr(__import__(f"envtrack.{module}", fromlist=[name]), name)
                return globals()[name]
        raise AttributeError(f"module 'envtrack' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]

"""Sees runs end. MLflow announces no end, but every local one goes through the public `set_terminated`."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import mlflow

_watchers: dict[str, Callable[[str], None]] = {}
created: set[str] = set()
"""The runs that automatic mode saw this process create."""


def watch(run_id: str, on_end: Callable[[str], None]) -> None:
    _wrap_set_terminated()
    _watchers[run_id] = on_end


@functools.cache
def _wrap_set_terminated() -> None:
    original = mlflow.MlflowClient.set_terminated

    @functools.wraps(original)
    def set_terminated(self: Any, run_id: str, status: Any = None, *arguments: Any, **named: Any) -> Any:
        try:
            created.discard(run_id)
            if on_end := _watchers.pop(run_id, None):
                on_end(str(status or "finished").lower())
        finally:  # Ctrl-C during our wait must not leave the run open
            answer = original(self, run_id, status, *arguments, **named)
        return answer

    mlflow.MlflowClient.set_terminated = set_terminated


def is_ours(run_id: str) -> bool:
    """Whether this process would have ended the run. Under an elastic launcher, its successor may resume it."""
    active = mlflow.active_run()
    restarts = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    return not restarts and (run_id in created or (active is not None and active.info.run_id == run_id))


def has_own_monitor(run_id: str) -> bool:
    """Whether MLflow's system monitor serves this run. The variable also covers the other nodes that share it."""
    monitors = getattr(sys.modules.get("mlflow.tracking.fluent"), "run_id_to_system_metrics_monitor", ())
    return run_id in monitors or os.environ.get("MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING", "").lower() in ("true", "1")

"""The `envtrack.auto` entry point: attaches to every run that this process creates or resumes."""

from __future__ import annotations

import functools
from typing import Any

import mlflow

import envtrack
from envtrack_mlflow import lifecycle


def enable() -> None:
    """Classes are wrapped, not `start_run`, which a script may have imported by name already."""
    create_run, begin_fluent_run = mlflow.MlflowClient.create_run, mlflow.ActiveRun.__init__

    @functools.wraps(create_run)
    def create_and_attach(self: Any, *arguments: Any, **named: Any) -> Any:
        run = create_run(self, *arguments, **named)
        lifecycle.created.add(run.info.run_id)
        envtrack.attach_automatically(run, self)
        return run

    @functools.wraps(begin_fluent_run)
    def begin_and_attach(self: Any, *arguments: Any, **named: Any) -> None:
        begin_fluent_run(self, *arguments, **named)
        lifecycle.created.add(self.info.run_id)
        envtrack.attach_automatically(self)  # a resumed run is not created

    mlflow.MlflowClient.create_run = create_and_attach
    mlflow.ActiveRun.__init__ = begin_and_attach

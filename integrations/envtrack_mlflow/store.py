"""An MLflow tracking store, fixed at the moment of attaching: a run object does not say where it lives."""

from __future__ import annotations

import inspect
import os
import re
from typing import Any

import envtrack


def _import_mlflow() -> Any:
    try:
        import mlflow
    except ImportError:
        raise envtrack.EnvtrackError("MLflow is not installed; run `pip install mlflow`") from None
    return mlflow


def _absolute(uri: str) -> str:
    """A relative path would name another store once the script, or `envtrack sync`, works in another folder."""
    if sqlite := re.fullmatch(r"(sqlite:///)([^/:].*)", uri):
        return sqlite[1] + os.path.abspath(sqlite[2])
    if relative := re.fullmatch(r"file:(?!/)(.+)|(?!databricks)([^:]+)", uri):
        return os.path.abspath(relative[1] or relative[2])
    return uri


class Store:
    def __init__(self, client: Any = None, uri: str | None = None) -> None:
        mlflow = _import_mlflow()
        if client is not None and not isinstance(client, mlflow.MlflowClient):
            raise TypeError(f"client must be an MlflowClient, not {type(client).__name__}")
        self._client = client
        self.uri = _absolute(str(client.tracking_uri if client else uri or mlflow.get_tracking_uri()))

    @property
    def client(self) -> Any:
        """Made on first use, and so not on the user's thread."""
        self._client = self._client or _import_mlflow().MlflowClient(self.uri)
        return self._client

    def require(self) -> None:
        """Before a read: MLflow would create an empty store where there is none."""
        path = self.uri.removeprefix("sqlite:///").partition("?")[0]
        if self.uri.startswith("sqlite:///") and not os.path.exists(path):
            raise envtrack.EnvtrackError(f"there is no MLflow store at {path}; set MLFLOW_TRACKING_URI")

    def artifacts(self, run_id: str) -> Any:
        """A run's artifact repository. MLflow 2 would look for a server's at the global URI, and not at this store."""
        from mlflow.store.artifact.http_artifact_repo import HttpArtifactRepository
        from mlflow.store.artifact.mlflow_artifacts_repo import MlflowArtifactsRepository

        if "tracking_uri" not in inspect.signature(MlflowArtifactsRepository).parameters:
            uri = self.client.get_run(run_id).info.artifact_uri
            if uri.startswith("mlflow-artifacts:"):
                return HttpArtifactRepository(MlflowArtifactsRepository.resolve_uri(uri, self.uri))
        return self.client._tracking_client._get_artifact_repo(run_id)

    def current_experiment(self) -> str:
        """The one that MLflow's variables name, created if need be, or else the default."""
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if not name:
            return os.environ.get("MLFLOW_EXPERIMENT_ID") or "0"
        found = self.client.get_experiment_by_name(name)
        return str(found.experiment_id if found else self.client.create_experiment(name))

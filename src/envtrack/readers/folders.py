"""Puts together the files that a run or a model's folder holds."""

from __future__ import annotations

from collections.abc import Callable

from envtrack.model.errors import EnvtrackError
from envtrack.model.snapshot import Scalar, Snapshot
from envtrack.readers.content import read_content

WANDB_METADATA = "wandb-metadata.json"
_OWN = "envtrack/snapshot.json"
_WANDB_CONDA = "conda-environment.yaml"
_OF_MODELS = ("conda.yaml", "model/conda.yaml")


def read_files(read: Callable[[str], bytes | None], *, own_first: bool = True) -> Snapshot | None:
    """envtrack's own snapshot if there is one, else what W&B or an MLflow model recorded, else None."""
    if own_first and (content := read(_OWN)) is not None:
        return read_content(content)
    parts, problems = [], {}
    for name in (WANDB_METADATA, "requirements.txt", _WANDB_CONDA, *_OF_MODELS):
        if (content := read(name)) is None:
            continue
        try:
            parts.append(read_content(content))
        except EnvtrackError as error:
            # When conda fails, W&B keeps whatever it printed.
            if name != _WANDB_CONDA:
                raise EnvtrackError(f"{name}: {error}") from None
            problems["conda"] = f"{name}: {error}"
    if not parts:
        return None
    values: dict[str, Scalar] = {}
    agreeing = []
    for part in parts:
        # W&B asks whichever conda is on the PATH, and that may describe another environment than the run's.
        if (
            part.get("python.version")
            and values.get("python.version", part["python.version"]) != part["python.version"]
        ):
            continue
        agreeing.append(part)
        # The interpreter's own list of packages is truer than conda's, which adds only the builds.
        listed = any(key.startswith("pkg.") for key in values)
        for key, value in part.items():
            namespace, _, name = key.partition(".")
            if not (listed and namespace in ("pkg", "build")) or values.get(f"pkg.{name}") == part.get(f"pkg.{name}"):
                values.setdefault(key, value)
    problems |= {topic: why for part in agreeing for topic, why in part.problems.items() if topic not in values}
    complete = {name for part in agreeing for name in part.complete}
    if parts[0].source == "W&B" and len(agreeing) > 1:
        complete.add("pkg")
    if "pkg" in complete:
        problems.pop("pkg", None)
    return Snapshot(values, problems, complete=complete, source=parts[0].source, taken_at=parts[0].taken_at)

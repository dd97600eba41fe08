"""Queries over many runs."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any

import envtrack
from envtrack_mlflow import keys
from envtrack_mlflow.store import Store

_PAGE_SIZE = 1000
_NEWEST_FIRST = ["attributes.start_time DESC"]


def previous_run(store: Store, info: Any) -> str | None:
    """The latest tracked run of the experiment that began before this one."""
    tracked = f"tags.`{keys.NOTE_PREFIX}fingerprint` != '' AND attributes.start_time < {int(info.start_time)}"
    found = store.client.search_runs([info.experiment_id], tracked, max_results=1, order_by=_NEWEST_FIRST)
    return str(found[0].info.run_id) if found else None


def runs_with_note(store: Store, note: str, value: str) -> list[str]:
    if not re.fullmatch(r"[\w.-]+", note + value):
        raise envtrack.EnvtrackError("only plain words can be searched for: MLflow's filters have no escapes")
    experiments = store.client.search_experiments(max_results=_PAGE_SIZE, order_by=["last_update_time DESC"])
    ids, marked = [each.experiment_id for each in experiments], f"tags.`{keys.NOTE_PREFIX}{note}` = '{value}'"
    return [run.info.run_id for run in store.client.search_runs(ids, marked, max_results=5, order_by=_NEWEST_FIRST)]


def summaries(store: Store, experiment: str, open_run: Callable[[str], envtrack.Run]) -> Iterator[envtrack.RunSummary]:
    store.require()
    found = store.client.get_experiment_by_name(experiment)
    if found is None:
        names = ", ".join(each.name for each in store.client.search_experiments(max_results=10))
        raise envtrack.EnvtrackError(
            f"{envtrack.redact(store.uri)} has no experiment named {experiment!r}; it has {names}"
        )
    token = None
    while True:
        page = store.client.search_runs([found.experiment_id], max_results=_PAGE_SIZE, page_token=token)
        for run in page:
            yield summary(run, open_run(run.info.run_id))
        if not (token := page.token):
            return


def summary(run: Any, opened: envtrack.Run) -> envtrack.RunSummary:
    params = {name: text for name, text in run.data.params.items() if not name.startswith(keys.FACT_PREFIX)}
    started_at = run.info.start_time and run.info.start_time / 1000
    name = run.info.run_name or run.info.run_id
    return envtrack.RunSummary(opened, name, started_at, keys.notes_in(run.data.tags), params, run.data.metrics)

"""The `envtrack.auto` entry point: attaches to every run that `wandb.init` returns."""

from __future__ import annotations

import functools
import sys
from typing import Any

import wandb

import envtrack


def enable() -> None:
    original = wandb.init

    @functools.wraps(original)
    def init(*arguments: Any, **named: Any) -> Any:
        run = original(*arguments, **named)
        if not getattr(run, "disabled", True) and envtrack.attach_automatically(run):
            wandb.termlog("envtrack records this run's environment and GPU metrics (ENVTRACK_AUTO=off stops that)")
        return run

    # wandb's own three names for it and, after autolog(), the script's `from wandb import init`.
    for name in ("wandb", "wandb.sdk", "wandb.sdk.wandb_init", "__main__"):
        names = vars(sys.modules[name]) if name in sys.modules else {}
        names.update({alias: init for alias, value in list(names.items()) if value is original})

"""What the commands share: data goes to stdout, messages and progress to stderr."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

import click

T = TypeVar("T")

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def print_json(data: object) -> None:
    click.echo(json.dumps(data, indent=1, allow_nan=False))


def say(message: str) -> None:
    click.echo(message, err=True)


def progress(items: Iterable[T], label: str, total: int | None = None) -> Iterator[T]:
    """Count items on stderr once the work proves slow: in place on a terminal, a line now and then in a log."""
    terminal = sys.stderr.isatty()
    due, shown = 0.0, False
    for done, item in enumerate(items, 1):
        due = due or time.monotonic() + 0.5  # from the first item, which may have had to import a tracker
        yield item
        if time.monotonic() >= due:
            count = f"{label}: {done}" + (f" of {total}" if total else "")
            click.echo("\r" + count if terminal else count, err=True, nl=not terminal)
            due, shown = time.monotonic() + (0.1 if terminal else 5), True
    if shown and terminal:
        click.echo("\r\x1b[K", err=True, nl=False)

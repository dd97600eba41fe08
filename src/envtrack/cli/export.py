"""`envtrack export`."""

from __future__ import annotations

import click

from envtrack.cli.output import json_option, print_json, say
from envtrack.model.errors import EnvtrackError
from envtrack.readers.references import load, name_of
from envtrack.render.requirements import conda_text, pin, requirements_text
from envtrack.render.table import printable


@click.command("export")
@click.argument("reference", metavar="REF")
@click.option("--format", "form", type=click.Choice(["pip", "conda"]), default="pip", help="Default: pip.")
@json_option
def command(reference: str, form: str, as_json: bool) -> None:
    """Print pinned requirements, or a conda file, that rebuild an environment.

    What cannot be pinned is said on standard error, and in the file's comments.
    """
    snapshot = load(reference)
    pins = pin(snapshot, conda=form == "conda")
    if not any(key.startswith(("pkg.", "build.", "conda.")) for key in snapshot):
        raise EnvtrackError(f"{name_of(reference)} records no packages")
    if as_json:
        print_json(pins._asdict())
        return
    click.echo(conda_text(snapshot) if form == "conda" else requirements_text(snapshot), nl=False)
    for why, names in pins.by_caveat().items():
        say(printable(f"{', '.join(names)}: {why}"))

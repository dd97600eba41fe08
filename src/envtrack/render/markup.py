"""Builds self-contained HTML in which all text is escaped unless it was built here."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

_ASSETS = Path(__file__).with_name("assets")
# Should a value ever get past the escaping, it still cannot reach the network.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:"


class Html(str):
    """Markup that is safe to include as it is."""


def join(children: Iterable[str]) -> Html:
    return Html("".join(child if isinstance(child, Html) else escape(child) for child in children))


def tag(name: str, /, *children: str, **attributes: object) -> Html:
    """An element. `name` may carry classes, as in `td.number`; `_` in an attribute's name stands for `-`."""
    name, *classes = name.split(".")
    if classes:
        attributes["class"] = " ".join(classes)
    written = "".join(f' {key.replace("_", "-")}="{escape(str(value))}"' for key, value in attributes.items())
    return Html(f"<{name}{written}>{join(children)}</{name}>")


def table(header: Sequence[str], rows: Iterable[Sequence[str]], kind: str = "plain") -> Html:
    head = tag("thead", tag("tr", *(tag("th", cell) for cell in header)))
    body = tag("tbody", *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))
    return tag("div.scroll", tag(f"table.{kind}", head, body))


def section(title: str, *children: str) -> Html:
    """A titled part of a page, or nothing if it would be empty."""
    return tag("section", tag("h2", title), *children) if any(children) else Html()


def page(title: str, *children: str) -> str:
    style, script = ((_ASSETS / name).read_text(encoding="utf-8") for name in ("page.css", "page.js"))
    text = (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width,initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"{tag('title', title)}<style>{style}</style></head>"
        f"<body>{tag('main', *children)}<script>{script}</script></body></html>\n"
    )
    # W&B's panel and a redirected Windows console do not keep to the declared encoding.
    return text.encode("ascii", "xmlcharrefreplace").decode()

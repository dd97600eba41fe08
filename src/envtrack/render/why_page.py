"""`envtrack why` as the opening of a page."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from envtrack.explain.why.answer import Why
from envtrack.explain.why.cause import Cause
from envtrack.explain.why.speed import Speed
from envtrack.explain.why.wording import duration, signed
from envtrack.render import why as words
from envtrack.render.markup import Html, asset, folded, join, link, tag
from envtrack.render.why_ending import ending_html
from envtrack.render.why_flames import flames_html
from envtrack.render.why_result import result_html

_CODE_COLOURS = 4
_WIDE_ENOUGH_FOR_A_LABEL = 0.12


def verdict_html(why: Why) -> Html:
    """It brings its own style and script. The verdict and the first cause fit into the first 150 pixels."""
    speed = why.speed
    answer: list[str] = [_headline(why.with_baselines_name(why.speed_text), speed), _causes(speed)]
    if why.drift and why.before:
        answer += [
            _headline(why.drift.text, why.drift.speed),
            _causes(why.drift.speed) if words.has_new_causes(why) else "",
        ]
    answer.append(result_html(why.result))
    if why.findings and not speed.causes:
        answer += [tag("h3", words.FINDINGS_TITLE), *_listed(why.findings, duration)]
    against = ["The earlier run is ", link(why.before.name, why.before.link), ". "] if why.before else []
    remarks = [*(tag("p", remark) for remark in words.closing_remarks(why)), tag("p", *against, words.basis_text(why))]
    title = "Flame graph of the difference" if len(speed.stretches) == 2 else "Flame graph"
    flames = folded(title, flames_html(speed.stretches)) if speed.parts else ""
    body = join(
        [ending_html(why.ending), tag("div.why", tag("div", *answer), _picture(why), tag("div.remarks", *remarks))]
    )
    return join([Html(f"<style>{asset('why.css')}</style>"), body, flames, Html(f"<script>{asset('why.js')}</script>")])


def _headline(text: str, speed: Speed) -> Html:
    first, _, rest = text.partition("). ")
    tone = {"slower": ".serious", "faster": ".good"}.get(speed.verdict, "")
    return tag("p.headline", tag(f"strong{tone}", f"{first})." if rest else first), f" {rest}" if rest else "")


def _causes(speed: Speed) -> Html:
    rest = words.unexplained(speed)
    return join(_listed([*speed.causes, rest] if rest else speed.causes, signed))


def _listed(causes: Sequence[Cause], size_of: Callable[[float, float], str]) -> Iterator[Html]:
    for cause in causes:
        size = tag("span.size", size_of(cause.seconds_per_step, causes[0].seconds_per_step))
        lines = [tag("p", tag("strong", cause.title), " ", tag("code", cause.location))]
        if cause.changes:
            lines.append(tag("p", "Changed: ", *(tag("mark", change) for change in cause.changes)))
        if cause.evidence:
            lines.append(tag("p.muted", "; ".join(cause.evidence)))
        if cause.advice:
            lines.append(tag("p", f"Try: {cause.advice}"))
        yield tag("div.cause" if cause.kind else "div.cause.muted", size, tag("div", *lines))


def _picture(why: Why) -> Html:
    speed = why.speed
    if not speed.parts and not speed.gpus:
        return Html()
    longest_s, sides = max(each.step_s for each in speed.stretches), words.side_names(why)
    code_parts = [part for part in speed.parts if part.kind == "code"]
    host = [
        (part.name, f"code{code_parts.index(part) % _CODE_COLOURS}" if part.kind == "code" else part.kind, part.seconds)
        for part in speed.parts
    ]
    gpu = [
        ("GPU busy", "busy", tuple(each.busy_s for each in speed.gpus)),
        ("GPU idle", "rest", tuple(each.idle_s for each in speed.gpus)),
    ]
    bars = []
    for whose, segments in (("GPU", gpu if speed.gpus else []), ("host" if speed.gpus else "", host)):
        for side, name in enumerate(sides if segments else ()):
            drawn = (_segment(label, colour, seconds[side], longest_s) for label, colour, seconds in segments)
            label = ", ".join(filter(None, (whose, name)))
            total = duration(speed.stretches[side].step_s, longest_s)
            bars += [tag("span", label), tag("div.stacked", *drawn), tag("span.total", total)]
    places = [None] * len(gpu if speed.gpus else []) + [part.where for part in speed.parts]
    rows = (
        tag(
            "tr",
            tag("td", tag(f"span.key.is-{colour}"), name, " ", tag("code.muted", where or "")),
            *(tag("td", duration(each, longest_s)) for each in seconds),
        )
        for (name, colour, seconds), where in zip([*(gpu if speed.gpus else []), *host], places, strict=True)
    )
    head = tag("tr", tag("th"), *(tag("th", side) for side in sides)) if len(sides) == 2 else ""
    return tag("figure", tag("figcaption", words.parts_title(speed)), tag("div.bars", *bars), tag("table", head, *rows))


def _segment(name: str, colour: str, seconds: float, longest_s: float) -> Html:
    share = seconds / longest_s
    label = name if share >= _WIDE_ENOUGH_FOR_A_LABEL else ""
    return tag(f"span.is-{colour}", label, title=f"{name}: {duration(seconds)}", style=f"width:{share:.2%}")

"""`envtrack why` as text."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from envtrack.explain.why.answer import Why
from envtrack.explain.why.cause import Cause
from envtrack.explain.why.speed import Speed
from envtrack.explain.why.stretch import WHOLE_RUN
from envtrack.explain.why.wording import duration, signed
from envtrack.model.run_info import RunInfo
from envtrack.render.table import cut, printable, some_of
from envtrack.render.times import moment
from envtrack.render.why_ending import ending_lines
from envtrack.render.why_result import result_lines

Tone = Literal["slower", "faster", "strong", "muted"]
Style = Callable[[str, Tone], str]

FINDINGS_TITLE = "What holds it back"

_WIDEST = 100
_BAR = 20
_LEAST_SHOWN = 0.05
"""Of the gap."""


def unexplained(speed: Speed) -> Cause | None:
    gap_s = abs((speed.after_s or 0) - (speed.before_s or 0))
    if not speed.causes or abs(speed.unexplained_s) < _LEAST_SHOWN * gap_s:
        return None
    return Cause("", speed.unexplained_s, "not explained")


def parts_title(speed: Speed) -> str:
    whose = "the run's" if speed.stretches[-1].pace == WHOLE_RUN else "a step's"
    return f"Where {whose} time goes"


def side_names(why: Why) -> tuple[str, ...]:
    if len(why.speed.stretches) < 2:
        return ("",)
    return ("before", "after") if why.before else ("earlier", "later")


def has_new_causes(why: Why) -> bool:
    """Whether the slowdown within the run has other causes than that against the earlier run."""
    known = {(cause.kind, cause.where) for cause in why.speed.causes}
    return why.drift is not None and any((each.kind, each.where) not in known for each in why.drift.speed.causes)


def closing_remarks(why: Why) -> list[str]:
    """Beside causes, findings get only a line, so that they are not taken for the answer."""
    remarks = list(why.remarks)
    if why.findings and why.speed.causes:
        costs = (f"{each.in_brief} ({duration(each.seconds_per_step)})" for each in why.findings)
        remarks.insert(0, f"It also loses time to {', '.join(costs)}.")
    if changes := why.speed.other_changes:
        remarks.insert(0, f"{'Also changed' if why.speed.causes else 'Changed'}: {some_of(changes, 4)}.")
    return remarks


def basis_text(why: Why) -> str:
    """What the answer rests on, and what getting it has cost."""
    stretches, sentences = why.speed.stretches, []
    if stretches and stretches[-1].pace != WHOLE_RUN:
        sentences.append(f"Means of {' and '.join(f'{each.steps:,.0f}' for each in stretches)} steps after warm-up.")
    if why.observing_share is not None:
        sentences.append(f"Observing took {why.observing_share:.2%} of a core.")
    return " ".join(sentences)


def why_text(
    why: Why, now: float | None = None, width: int | None = None, style: Style = lambda text, tone: text
) -> str:
    return _Text(min(width or _WIDEST, _WIDEST), style).of(why, now)


class _Text:
    """Lays out text for one width. It never changes."""

    def __init__(self, width: int, style: Style) -> None:
        self._width, self._style = width, style

    def of(self, why: Why, now: float | None) -> str:
        names = [_run(each, now) for each in (why.after, why.before) if each]
        head = " against ".join(names) if why.before else f"{names[0]}, with no earlier run to compare it with"
        ending = ending_lines(why.ending, self._wrapped, self._style)
        blocks = [self._wrapped(head), ending, self._verdict(why.speed_text, why.speed)]
        blocks.append(self._causes(why.speed))
        if why.drift and why.before:
            blocks.append(self._verdict(why.drift.text, why.drift.speed))
            blocks.append(self._causes(why.drift.speed) if has_new_causes(why) else [])
        blocks.append(result_lines(why.result, self._wrapped, lambda text: self._style(text, "strong")))
        blocks.append(list(self._parts(why)))
        if why.findings and not why.speed.causes:
            blocks.append([self._style(FINDINGS_TITLE, "strong"), *self._listed(why.findings, duration)])
        remarks = [line for remark in closing_remarks(why) for line in self._wrapped(remark)]
        blocks.append([*remarks, *(self._style(line, "muted") for line in self._wrapped(basis_text(why)))])
        return "\n\n".join("\n".join(block) for block in blocks if block)

    def _wrapped(self, text: str, indent: int = 0) -> list[str]:
        # Each value stays on a line with its unit, and with what it changed to.
        kept = printable(text).replace(" → ", "\0→\0")
        for unit in (" ms", " µs", " s ", " min", " MHz"):
            kept = kept.replace(unit, "\0" + unit[1:])
        lines = textwrap.wrap(kept, self._width - indent, break_on_hyphens=False)
        return [" " * indent + line.replace("\0", " ") for line in lines]

    def _verdict(self, text: str, speed: Speed) -> list[str]:
        tone: Tone = speed.verdict if speed.verdict in ("slower", "faster") else "strong"
        return [self._style(line, tone) for line in self._wrapped(text)]

    def _causes(self, speed: Speed) -> list[str]:
        rest = unexplained(speed)
        return self._listed([*speed.causes, rest] if rest else speed.causes, signed)

    def _listed(self, causes: Sequence[Cause], size_of: Callable[[float, float], str]) -> list[str]:
        sizes = [size_of(cause.seconds_per_step, causes[0].seconds_per_step) for cause in causes]
        indent, lines = max(map(len, sizes), default=0) + 4, []
        for cause, size in zip(causes, sizes, strict=True):
            title, location = printable(cause.title), printable(cause.location)
            fits = indent + len(title) + 3 + len(location) <= self._width
            head = self._style(f"{size.rjust(indent - 2)}  {title}", "strong" if cause.kind else "muted")
            lines += [f"{head}   {location}".rstrip()] if fits else [head, *self._wrapped(location, indent)]
            lines += self._wrapped("; ".join(cause.evidence), indent)
            lines += self._wrapped(f"Changed: {', '.join(cause.changes)}" if cause.changes else "", indent)
            lines += self._wrapped(f"Try: {cause.advice}" if cause.advice else "", indent)
        return lines

    def _parts(self, why: Why) -> Iterator[str]:
        speed = why.speed
        if not speed.parts and not speed.gpus:
            return
        longest_s = max(stretch.step_s for stretch in speed.stretches)
        on_the_gpu = [
            ("GPU busy", [gpu.busy_s for gpu in speed.gpus]),
            ("GPU idle", [gpu.idle_s for gpu in speed.gpus]),
        ]
        rows = [(name, seconds, "") for name, seconds in on_the_gpu if seconds]
        on_the_host = "host: " if speed.gpus else ""
        rows += [(on_the_host + printable(each.name), list(each.seconds), each.where or "") for each in speed.parts]
        title, sides = parts_title(speed), side_names(why)
        name_width = min(max(len(title) - 2, *(len(name) for name, _, _ in rows)), 28)
        bar_width = max(min(_BAR, self._width - name_width - 9 * len(sides) - 20), 0)
        yield self._style((title.ljust(name_width + 2) + "".join(side.rjust(9) for side in sides)).rstrip(), "strong")
        for name, seconds, where in rows:
            times = "".join(duration(each, longest_s).rjust(9) for each in seconds)
            bar = ("█" * round(bar_width * seconds[-1] / longest_s)).ljust(bar_width)
            line = f"  {cut(name, name_width).ljust(name_width)}{times}  {bar}"
            room = self._width - len(line) - 1
            shown = printable(where) if len(where) <= room else printable(where.rpartition("/")[2])
            yield f"{line} {self._style(shown, 'muted')}" if shown and len(shown) <= room else line.rstrip()


def _run(info: RunInfo, now: float | None) -> str:
    return f"{info.name} ({moment(info.started_at, now)})" if info.started_at else info.name

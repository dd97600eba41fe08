"""The whole answer of `envtrack why`: speed, result and ending."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from envtrack.explain.endings.answer import how_it_ended
from envtrack.explain.endings.how_it_ended import HowItEnded
from envtrack.explain.results.result import Result, compare_results
from envtrack.explain.why.activities import TITLES
from envtrack.explain.why.cause import Cause
from envtrack.explain.why.describing import line_of, most_grown
from envtrack.explain.why.drift import Drift, drift_in
from envtrack.explain.why.findings import findings_in
from envtrack.explain.why.growth import items_of
from envtrack.explain.why.pair import Pair
from envtrack.explain.why.speed import Speed, compare_speeds, speed_alone
from envtrack.explain.why.stragglers import about_the_job, job_findings
from envtrack.explain.why.stretch import WHOLE_RUN, Stretch, common_pace, seconds_in
from envtrack.explain.why.wording import duration, signed, where
from envtrack.model.observed_run import ObservedRun
from envtrack.model.run_info import RunInfo

_LEAST_SECONDS_OUTSIDE_STEPS = 2.0
_MOST_NOTE_LENGTH = 450


class Why(NamedTuple):
    """What `envtrack.why` returns. `to_dict()` is what `envtrack why --json` prints, and `note` the tracker's note."""

    before: RunInfo | None
    after: RunInfo
    speed: Speed
    """Against `before`. Without one it is against the run's own earlier part, if the run has slowed down."""
    result: Result
    ending: HowItEnded
    drift: Drift | None = None
    findings: Sequence[Cause] = ()
    """What holds `after` back, apart from the causes."""
    remarks: Sequence[str] = ()
    observing_share: float | None = None
    """The share of a core that observing `after` took."""

    def __repr__(self) -> str:
        return f"<Why: {self.note}>"

    def __str__(self) -> str:
        from envtrack.render.why import why_text

        return why_text(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def with_baselines_name(self, verdict: str) -> str:
        """For a place in which the two runs have not been named yet."""
        return verdict.replace(", against ", f", against {self.before.name[:60]}'s ", 1) if self.before else verdict

    @property
    def speed_text(self) -> str:
        """A run with no other to compare with is compared with its own earlier part, if it has slowed down."""
        return self.drift.text if self.drift and self.before is None else self.speed.text

    @property
    def note(self) -> str:
        """The verdict in a sentence or two."""
        speed, sentences = self.speed, []
        verdict = self.speed_text.partition(". ")[0].removesuffix(".")
        if self.before:
            verdict = self.with_baselines_name(verdict)
        sentences.append(f"{verdict}.")
        if speed.causes:
            cause = speed.causes[0]
            changes = f" ({', '.join(cause.changes[:2])})" if cause.changes else ""
            sentences.append(f"{signed(cause.seconds_per_step)} from {cause.in_brief}{changes}.")
        elif self.drift and self.before:
            sentences.append(f"It slowed down from about step {self.drift.step:,} on.")
        elif speed.verdict in ("slower", "faster"):
            sentences.append("No cause was found.")
        elif self.findings:
            sentences.append(f"{duration(self.findings[0].seconds_per_step)} go to {self.findings[0].in_brief}.")
        if self.result.note:
            sentences.append(self.result.note)
        return self.ending.before(" ".join(sentences), _MOST_NOTE_LENGTH)

    def to_dict(self) -> dict[str, Any]:
        def run(info: RunInfo) -> dict[str, Any]:
            return {"reference": info.reference, "name": info.name, "started_at": info.started_at}

        return {
            "before": run(self.before) if self.before else None,
            "after": run(self.after),
            "note": self.note,
            "speed": self.speed.to_dict(),
            "result": self.result.to_dict(),
            "ending": self.ending.to_dict(),
            "drift": {"step": self.drift.step, **self.drift.speed.to_dict()} if self.drift else None,
            "findings": [
                *(each.to_dict() for each in self.findings),
                *(each.to_dict() for each in self.ending.growths),
            ],
            "remarks": list(self.remarks),
            "observing_share": self.observing_share,
        }


def explain(before: ObservedRun | None, after: ObservedRun) -> Why:
    """Without `before`, the run is explained by itself."""
    ending, remarks = how_it_ended(after.info, after.last_state, after.profile), list(about_the_job(after))
    result = compare_results(before, after)
    own = _stretch(after, common_pace(after))
    if own is None:
        speed = Speed("unknown", "Its speed is unknown: too little was recorded.")
        return Why(before.info if before else None, after.info, speed, result, ending, remarks=remarks)
    alone, drift = speed_alone(own), drift_in(own)
    speed = drift.speed if drift and before is None else alone
    if before:
        pace = common_pace(before, after)
        earlier, later = _stretch(before, pace), own if pace == own.pace else _stretch(after, pace)
        if earlier is None or later is None or (pace == WHOLE_RUN and not _both_finished(before, after)):
            speed = alone._replace(text=f"{alone.text} {_why_not_comparable(before, after, earlier)}")
        else:
            speed = compare_speeds(earlier, later)
            remarks += _about_the_comparison(earlier, later)
    named = {cause.kind for each in (speed, drift and drift.speed) if each for cause in each.causes}
    found = [*job_findings(own, speed.causes), *findings_in(own, alone.gpus[0] if alone.gpus else None)]
    findings = [each for each in found if each.kind not in named]
    observing_s = own.per_step("observing_s")
    share = None if observing_s is None else observing_s / own.step_s
    return Why(before.info if before else None, after.info, speed, result, ending, drift, findings, remarks, share)


def _stretch(run: ObservedRun, pace: str) -> Stretch | None:
    stretch = Stretch(run, pace)
    return stretch if stretch.step_s > 0 else None


def _both_finished(*runs: ObservedRun) -> bool:
    return all(run.info.ending is not None and run.info.ending.is_success for run in runs)


def _why_not_comparable(before: ObservedRun, after: ObservedRun, earlier: Stretch | None) -> str:
    if earlier is None:
        return "The earlier run has no record of its speed."
    unfinished = "this one" if _both_finished(before) else "the earlier one"
    return f"The runs have no steps in common and {unfinished} has not finished, so their speeds cannot be compared."


def _about_the_comparison(before: Stretch, after: Stretch) -> Iterator[str]:
    if before.run.world_size != after.run.world_size:
        yield f"The number of ranks changed: {before.run.world_size} → {after.run.world_size}."
    if after.pace == WHOLE_RUN:
        return
    if after.pace in ("logged", "rows"):
        yield "No optimizer was seen, so steps are counted by the program's logging."
    starts = [
        [each for each in stretch.run.profile.periods if each.end <= stretch.start + 1e-4]
        for stretch in (before, after)
    ]
    ends = [
        [each for each in stretch.run.profile.periods if each.start >= stretch.end - 1e-4]
        for stretch in (before, after)
    ]
    outside = {"Start-up and warm-up": starts}
    if _both_finished(before.run, after.run):
        outside["What follows the last step"] = ends
    for title, (earlier, later) in outside.items():
        earlier_s, later_s = seconds_in(earlier), seconds_in(later)
        if earlier and later_s - earlier_s >= max(_LEAST_SECONDS_OUTSIDE_STEPS, earlier_s / 2, after.total_s / 10):
            pair = Pair(Stretch(before.run, WHOLE_RUN, earlier), Stretch(after.run, WHOLE_RUN, later))
            yield f"{title} took {duration(later_s)}, against {duration(earlier_s)}{_mostly(pair)}."


def _mostly(pair: Pair) -> str:
    items = items_of(pair)
    activity, grown_s = most_grown(items, lambda item: item.place.activity)
    line = line_of([item for item in items if item.place.activity == activity])
    of_the_line_s = sum(item.slow_s - item.quick_s for item in items if item.place.line == line)
    if activity in TITLES and grown_s >= pair.gap_s / 2:
        return f", mostly for {TITLES[activity]}" + (f" at {where(line)}" if line else "")
    return f", mostly at {where(line)}" if line and of_the_line_s >= pair.gap_s / 2 else ""

"""What a run gets over hours and days, and through outages, deaths and resumptions."""

from itertools import pairwise
from pathlib import Path

import pytest

import envtrack
from envtrack.deliver import recovery
from envtrack.deliver.schedule import pause_after_failures_s, pause_between_rounds_s
from envtrack.journal.cursor import read_cursor
from envtrack.testing import MemoryBackend
from support.simulated_job import CountingRun, SimulatedJob

HOUR, DAY = 3600, 86400
CPU = "cpu_utilization_percentage"


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setattr("envtrack.plugins.loader.backend_named", lambda name: MemoryBackend())
    return CountingRun()


def rows(run):
    return sum(len(point.values) for point in run.points)


def test_eight_gpus_take_under_half_the_rows_of_mlflows_monitor_and_few_writes(clock, run):
    job = SimulatedJob(clock, run, means={f"gpu_{gpu}_reading_{n}": 1.0 for gpu in range(8) for n in range(17)})
    job.run_for(3 * HOUR)
    while clock.elapsed_s < 3 * DAY:
        assert rows(run) <= (8 + 8 * 5) * clock.elapsed_s / 10 / 2
        job.run_for(HOUR)
    job.end()
    assert 20_000 < rows(run) <= 50_000  # the job's own few series come on top
    assert len(run.batch_times) < 300
    assert [point.step for point in run.points] == list(range(len(run.points)))
    assert run.points[-1].values["joules"] == pytest.approx(run.points[-1].time - job.began)


def test_a_thinned_point_is_the_mean_of_its_windows(clock, run):
    job = SimulatedJob(clock, run, means={CPU: 10.0, **{f"other_{n}": 0.0 for n in range(100)}}).run_for(HOUR)
    job.means = {**job.means, CPU: 90.0}
    job.run_for(HOUR).end()
    starts = [job.began, *(point.time for point in run.points)]
    area = sum(point.values[CPU] * (point.time - start) for start, point in zip(starts, run.points, strict=False))
    assert area / (starts[-1] - job.began) == pytest.approx(run.summary["cpu_utilization_mean_percentage"])
    assert len(run.points) < 200


def test_a_run_whose_writes_are_cheap_gets_every_window(clock, run):
    run.costly_writes = False
    SimulatedJob(clock, run, means={f"reading_{n}": 0.0 for n in range(100)}).run_for(HOUR).end()
    assert len(run.points) == 360


def test_costly_rounds_come_at_doubling_ages_and_then_on_the_minute():
    ages = [0]
    while ages[-1] < 180:
        ages.append(ages[-1] + pause_between_rounds_s(ages[-1], 10, costly_writes=True))
    assert ages == [0, 10, 20, 40, 60, 120, 180]


def test_pauses_after_failures_double_up_to_a_minute():
    assert [pause_after_failures_s(count) for count in (1, 2, 3, 8, 9, 10**6)] == [0.5, 1, 2, 60, 60, 60]


def test_two_days_of_a_read_only_artifact_store_stop_nothing_else(clock, run):
    run.refuses = {"write_files"}
    job = SimulatedJob(clock, run).run_for(2 * DAY)
    assert run.points[-1].time > job.began + 2 * DAY - HOUR
    run.refuses = set()
    job.run_for(61)
    assert "environment.html" in run.files


def test_after_a_day_without_the_tracker_it_has_the_same_points_as_one_that_never_failed(clock, run):
    healthy = CountingRun()
    SimulatedJob(clock, healthy).run_for(DAY + 100).end()
    clock.elapsed_s, run.refuses = 0, {"write_batch"}
    job = SimulatedJob(clock, run).run_for(DAY)
    assert {later - earlier for earlier, later in pairwise(sorted(set(run.refusal_times))[10:])} == {60}
    run.refuses = set()
    job.run_for(100).end()
    assert run.points == healthy.points


def test_one_refused_part_of_a_batch_does_not_hold_back_the_others(clock, run):
    run.refuses = {"write_facts"}
    SimulatedJob(clock, run).run_for(100)
    assert (run.facts, bool(run.points), "fingerprint" in run.notes) == ({}, True, True)


def test_sync_goes_on_from_the_cursor_with_the_points_that_the_job_would_have_sent(clock, run):
    healthy, means = CountingRun(), {f"reading_{n}": n / 7 for n in range(100)}
    SimulatedJob(clock, healthy, means=means).run_for(2 * HOUR).end()
    clock.elapsed_s = 0
    job = SimulatedJob(clock, run, means=means).run_for(HOUR)
    run.refuses = {"write_batch"}
    job.run_for(HOUR).end()
    run.refuses = set()
    assert recovery.deliver(job.cursor_path).status == "delivered"
    assert (run.points, run.summary) == (healthy.points, healthy.summary)


@pytest.mark.parametrize("damage", ["", "{}", "[1]", '{"format": 2}', "\0" * 40])
def test_a_damaged_cursor_starts_again_or_names_its_file(clock, run, damage):
    job = SimulatedJob(clock, run).run_for(100)
    clock.advance(100)
    job.cursor_path.write_text(damage)
    assert list(recovery.undelivered([job.attempt.path.parent])) == [job.cursor_path]
    assert recovery.deliver(job.cursor_path).status == "delivered"
    assert (len(run.points), run.notes["ended"].startswith("ended without a trace")) == (10, True)
    assert "resumed_changes" not in run.notes
    job.cursor_path.write_text(damage)
    job.cursor_path.with_suffix(".lock").unlink()
    assert f"{job.cursor_path.name} is damaged" in recovery.deliver(job.cursor_path).reason


def test_a_deleted_run_is_given_up_once(clock, run):
    run.refuses, run.is_deleted = {"write_batch"}, lambda: True
    job = SimulatedJob(clock, run).run_for(30).end()
    assert recovery.deliver(job.cursor_path).status == "deleted"
    assert not list(recovery.undelivered(Path("journals").iterdir()))
    assert read_cursor(job.cursor_path).run_is_deleted


def test_a_resumed_runs_summary_covers_all_its_attempts(clock, run):
    for driver, cpu, how in (("550", 90.0, "killed"), ("560", 10.0, "killed"), ("570", 20.0, "finished")):
        SimulatedJob(clock, run, {"gpu.driver": driver}, {CPU: cpu}).run_for(100).end(how)
    assert (run.summary["cpu_utilization_mean_percentage"], run.summary["cpu_utilization_peak_percentage"]) == (40, 90)
    assert (run.summary["joules_total"], run.notes["seconds"], run.facts["gpu.driver"]) == (300, 300, "570")
    assert "560 → 570" in run.notes["resumed_changes"]


def test_an_attempt_that_is_delivered_after_its_successor_adds_to_the_summary_and_replaces_nothing(clock, run):
    run.refuses = {"write_batch", "write_files"}
    first = SimulatedJob(clock, run, {"gpu.driver": "550"}, {CPU: 90.0}).run_for(100).end("killed")
    run.refuses = set()
    SimulatedJob(clock, run, {"gpu.driver": "570"}, {CPU: 10.0}).run_for(100).end()
    assert recovery.deliver(first.cursor_path).status == "delivered"
    assert (run.facts["gpu.driver"], run.notes["ended"]) == ("570", "finished")
    assert run.summary["cpu_utilization_mean_percentage"] == 50


@pytest.mark.parametrize(
    ("ended", "command", "seconds", "takes_over"),
    [
        ("finished", "train.py", 20, False),
        ("finished", "train.py", 80, True),
        ("finished", "train.py --only-evaluate", 300, False),
        ("finished", "train.py --more-epochs", 700, True),
        ("finished", "score.py", 1500, False),
        ("finished", "finetune.py", 2000, True),
        ("killed", "train.py --resume", 20, True),
        ("killed", "score.py", 20, False),
    ],
)
def test_a_run_that_is_reopened_keeps_its_trainings_record_unless_it_trains_on(
    clock, run, ended, command, seconds, takes_over
):
    SimulatedJob(clock, run, {"gpu.driver": "550"}, {CPU: 90.0}).run_for(HOUR).end(ended)
    before = dict(run.facts), dict(run.notes), dict(run.summary), list(run.points), run.files["envtrack/snapshot.json"]
    SimulatedJob(clock, run, {"gpu.driver": "570", "process.command": command}, {CPU: 1.0}).run_for(seconds).end()
    after = run.facts, run.notes, run.summary, run.points, run.files["envtrack/snapshot.json"]
    assert [old != new for old, new in zip(before, after, strict=True)] == [takes_over] * 5
    visits = [content for name, content in run.files.items() if name.startswith("envtrack/visits/")]
    assert any(b'"570"' in content for content in visits) == (not takes_over)


def test_a_resumed_run_counts_the_steps_of_all_its_attempts(run):
    for seconds, count in ((0.3, 4), (0.1, 3)):
        with envtrack.attach(run) as tracking:
            for _ in range(count):
                tracking.record_step(seconds)
    assert (run.summary["steps"], run.summary["step_time_p50_seconds"]) == (7, pytest.approx(0.3))

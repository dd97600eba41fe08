import json
import signal
import sys
from pathlib import Path

import pytest

import envtrack
from support.processes import envtrack as envtrack_command
from support.processes import python, run, script, started, wait_for
from support.read_wandb_run import read_run
from support.runs import our_processes, windows
from support.sites import distribution
from support.wandb_mock import wandb_mock

pytestmark = pytest.mark.usefixtures("gpus")
TEMPERATURE = "envtrack/gpu_1_temperature_celsius"


def offline_runs():
    return [read_run(log.parent) for log in sorted(Path("wandb").glob("offline-run-*/*.wandb"))]


def is_complete(run):
    return (
        run["config"].get("_envtrack", {}).get("gpu", {}).get("driver") == "580.95.05"
        and any(row.get(TEMPERATURE) == 41 for row in run["stats"])
        and run["summary"]["envtrack/gpu_temperature_peak_celsius"] == 41
        and {"envtrack/snapshot.json", "envtrack/requirements.txt", "environment.html"} <= set(run["files"])
    )


def test_an_unchanged_script_is_enriched_and_keeps_its_config_and_footer():
    done = python(
        """
        import time, wandb
        run = wandb.init(config={"lr": 0.1})
        while not run.config["_envtrack"]: time.sleep(0.01)
        assert dict(wandb.config) == {"lr": 0.1} and (lambda lr: lr)(**wandb.config)
        run.log({"loss": 0.25})
        run.finish()
        """
    )
    (tracked,) = offline_runs()
    assert is_complete(tracked)
    assert tracked["config"]["_envtrack"]["pkg"]["pluggy"]
    assert tracked["summary"]["envtrack/ended"] == "finished"
    assert tracked["summary"]["envtrack/environment"]["_type"] == "html-file"
    assert [row["_step"] for row in tracked["history"]] == [0]
    assert done.stderr.count("envtrack records this run") == 1
    assert ("loss 0.25" in done.stderr, "envtrack/" in done.stderr) == (True, False)


def test_every_way_to_start_and_end_a_run():
    python(
        """
        import wandb, envtrack
        from wandb import init
        from wandb.sdk.wandb_init import init as deep
        init(); wandb.finish()
        with deep() as run:
            assert init() is run and envtrack.attach(run) is envtrack.attach()
        first, second = (wandb.sdk.init(reinit="create_new") for _ in range(2))
        first.finish(); second.finish(exit_code=1)
        init(); init(reinit="finish_previous"); wandb.teardown()
        init()
        raise KeyError
        """,
        code=1,
    )
    runs = offline_runs()
    assert [is_complete(each) for each in runs] == [True] * 7
    assert sorted(each["summary"]["envtrack/ended"] for each in runs) == [
        "failed",
        "failed: KeyError",
        *["finished"] * 5,
    ]
    assert [each["exit_code"] for each in runs if each["summary"]["envtrack/ended"] == "failed: KeyError"] == [1]


@pytest.mark.parametrize(("step", "stride"), [("", 1), (", step=3 * i", 3), (", step=3 * i, commit=True", 3)])
def test_the_users_rows_keep_their_steps_and_values(quick, step, stride):
    python(
        f"""
        import time, wandb
        with wandb.init() as run:
            for i in range(40):
                row = {{"loss": i}}
                wandb.log(row{step})
                assert row == {{"loss": i}}
                time.sleep(0.05)
            time.sleep(0.6)  # windows that find no row to ride on
        """
    )
    (tracked,) = offline_runs()
    assert [(row["_step"], row["loss"]) for row in tracked["history"]] == [(stride * i, i) for i in range(40)]
    assert any(row.get(TEMPERATURE) == 41 for row in tracked["history"])
    times = [row["_timestamp"] for row in tracked["stats"] if TEMPERATURE in row]
    assert times == pytest.approx(
        [window.end for window in windows() if "gpu_1_temperature_celsius" in window.means], abs=1e-3
    )


@pytest.mark.parametrize(
    ("source", "variables", "runs"),
    [
        ("wandb.init()", {"ENVTRACK_AUTO": "off"}, [False]),
        ("os.environ['ENVTRACK_AUTO'] = 'off'; wandb.init()", {}, [False]),
        ("envtrack.attach(wandb.init())", {"ENVTRACK_AUTO": "off"}, [True]),
        ("envtrack.autolog(); init()", {"ENVTRACK_AUTO": "off"}, [True]),
        ("envtrack.attach(wandb.init(mode='disabled')); wandb.log({'a': 1}); wandb.finish()", {}, []),
    ],
)
def test_switching_on_and_off(source, variables, runs):
    python("import os, wandb, envtrack; from wandb import init\n" + source, **variables)
    assert [is_complete(each) for each in offline_runs()] == runs


def test_if_wandbs_private_parts_vanish_only_their_features_go():
    done = python(
        """
        import wandb
        from wandb.sdk.interface.interface_shared import InterfaceShared
        del InterfaceShared._make_stats
        wandb.init().finish()
        """
    )
    (tracked,) = offline_runs()
    assert tracked["summary"]["envtrack/gpu_temperature_peak_celsius"] == 41
    assert done.stderr.count("metrics cannot go to the system stream") == 1


def test_offline_runs_say_what_changed():
    for driver in ("550.54", "570.86"):
        python("import wandb; wandb.init(project='p').finish()", SIMNVML_DRIVER=driver)
    assert "550.54 → 570.86" in offline_runs()[1]["summary"]["envtrack/changes"]


def test_a_resumed_run_loses_no_row_and_no_removed_package_lingers(quick):
    source = """
        import sys, time, wandb
        with wandb.init(id="again", project="project", resume="allow", config={"lr": 1}) as run:
            assert dict(run.config) == {"lr": 1}
            run.log({"loss": 1}, step=int(sys.argv[1]))
            time.sleep(0.6)
    """
    distribution("site", "timm", "1.0")
    with wandb_mock() as mock:
        python(source, 0, PYTHONPATH="site", **mock.variables)
        assert mock.runs["again"].config["_envtrack"]["pkg"]["timm"] == "1.0"
        python(source, 1, **mock.variables)
    resumed = mock.runs["again"]
    assert "timm" not in resumed.config["_envtrack"]["pkg"]
    assert "timm" in resumed.summary["envtrack/resumed_changes"]
    assert [row["_step"] for row in resumed.history] == [0, 1]
    assert len([name for name in resumed.files if name.startswith("envtrack/snapshot")]) == 2
    assert any(row.get("system." + TEMPERATURE) == 41 for row in resumed.events)


def test_a_sweeps_runs_are_enriched_and_keep_their_parameters():
    source = """
        import wandb
        def train():
            with wandb.init() as run:
                run.log({"seen": dict(run.config)["lr"], "keys": len(dict(run.config))})
        wandb.agent("team/project/sweep", function=train, count=2)
    """
    with wandb_mock() as mock:
        mock.sweep_configs += [{"lr": 1}, {"lr": 2}]
        python(source, **mock.variables)
    seen = [
        (each.summary["seen"], each.summary["keys"], each.config["_envtrack"]["gpu"]["count"])
        for each in mock.runs.values()
    ]
    assert sorted(seen) == [(1, 1, 2), (2, 1, 2)]


def kill_once_recording(**variables):
    source = "import sys, wandb; run = wandb.init(id='killed', project='project'); sys.stdin.read()"
    with started(sys.executable, script(source), **variables) as trainer:
        wait_for(lambda: list(Path("wandb").glob("*run-*/files/environment.html")))
        trainer.send_signal(signal.SIGKILL)
        wait_for(lambda: not our_processes())


def test_a_killed_offline_run_gets_its_end_as_files():
    kill_once_recording()
    summary = json.loads(Path("wandb/latest-run/files/envtrack/summary.json").read_text())
    assert (summary["envtrack/ended"], summary["envtrack/gpu_temperature_peak_celsius"]) == ("killed by SIGKILL", 41)
    assert envtrack.load("wandb/latest-run")["gpu.count"] == 2
    assert envtrack_command("sync").stdout == "Nothing to deliver.\n"


def test_a_killed_online_run_gets_its_end_through_the_api():
    with wandb_mock() as mock:
        kill_once_recording(**mock.variables)
    killed = mock.runs["killed"]
    assert killed.summary["envtrack/ended"] == "killed by SIGKILL"
    assert any(name.startswith("envtrack/journal/") for name in killed.files)
    assert {"envtrack/snapshot.json", "environment.html"} <= set(killed.files)


def test_the_backend_keeps_the_contract():
    source = """
        import wandb
        from envtrack.testing import check_backend
        from envtrack_wandb.plugin import WandbBackend
        run = wandb.init()
        check_backend(WandbBackend(), run, run.finish)
    """
    python(source, ENVTRACK_AUTO="off")
    assert offline_runs()[0]["summary"]["envtrack/ended"] == "finished"


def test_the_example():
    run(sys.executable, Path(__file__).parents[2] / "examples/wandb/train.py")
    (tracked,) = offline_runs()
    assert is_complete(tracked)
    assert (len(tracked["history"]), tracked["summary"]["loss"] < 0.01) == (300, True)


def test_looking_for_the_previous_run_asks_for_no_login(tmp_path):
    source = """
        import sys, time, wandb
        with wandb.init(id=sys.argv[1], project="project", settings={"api_key": "0123456789" * 4}) as run:
            while sys.argv[1] == "second" and "envtrack/changes" not in run.summary.keys(): time.sleep(0.1)
    """
    with wandb_mock() as mock:
        variables = {**mock.variables, "WANDB_API_KEY": "", "HOME": tmp_path, "timeout": 60}
        python(source, "first", SIMNVML_DRIVER="550.54", **variables)
        done = python(source, "second", SIMNVML_DRIVER="570.86", **variables)
    assert "550.54 → 570.86" in mock.runs["second"].summary["envtrack/changes"]
    assert "wandb.Api" not in done.stderr

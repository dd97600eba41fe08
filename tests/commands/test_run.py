import signal
import sys
from pathlib import Path

import pytest

from envtrack import load
from support.processes import BIN, envtrack, script, started, wait_for
from support.read_wandb_run import read_run
from support.runs import all_attempts, everything_on_disk, mlflow_runs, our_processes, windows

pytestmark = pytest.mark.usefixtures("gpus")


def test_streams_arguments_and_exit_code_pass_through():
    done = envtrack("run", "--", "sh", "-c", 'cat; echo "$1" >&2; exit 7', "sh", "--to", stdin="in\n", code=7)
    assert done.stdout == "in\n"
    assert done.stderr.startswith("--to\n")
    assert load(done.stderr.split()[-1])["gpu.count"] == 2
    assert (all_attempts()[0].ranks()[0].ended, len(windows()), our_processes()) == ("exited with code 7", 1, [])


@pytest.mark.parametrize(
    ("program", "code"), [("trap 'exit 9' TERM; echo; while :; do sleep 0.1; done", 9), ("echo; exec sleep 99", -15)]
)
def test_a_signal_reaches_the_command(program, code):
    with started(BIN / "envtrack", "run", "--", "sh", "-c", program) as wrapper:
        wrapper.stdout.readline()
        wait_for(all_attempts)
        wrapper.send_signal(signal.SIGTERM)
        assert wrapper.wait(60) == code


def test_a_missing_command_or_tracker_is_a_plain_error():
    assert "No such file" in envtrack("run", "--", "no-such-program", code=127).stderr
    assert "there are: mlflow, wandb" in envtrack("run", "--to", "nowhere", "--", "true", code=2).stderr


def test_to_creates_the_run_that_the_command_does_not(sqlite_store):
    envtrack("run", "--to", "mlflow", "--", "sh", "-c", "exit 3", code=3)
    (created,) = mlflow_runs(sqlite_store)
    assert (created.info.run_name, created.info.status, created.data.tags["envtrack.ended"]) == (
        "sh",
        "FAILED",
        "exited with code 3",
    )
    assert (created.data.params["env.gpu.count"], created.data.metrics["system/gpu_0_temperature_celsius"]) == ("2", 40)


def test_a_commands_own_run_is_enriched_and_no_other_is_made(sqlite_store):
    program = script("import mlflow\nwith mlflow.start_run(run_name='own'): pass")
    envtrack("run", "--to", "mlflow", "--", sys.executable, program)
    assert [(each.info.run_name, each.data.params["env.gpu.count"]) for each in mlflow_runs(sqlite_store)] == [
        ("own", "2")
    ]


def test_to_wandb():
    assert envtrack("run", "--to", "wandb", "--", "sh", "-c", "echo out", "--token", "Zq9xsecret").stdout == "out\n"
    run = read_run(Path("wandb/latest-run"))
    assert (run["config"]["_envtrack"]["gpu"]["count"], run["exit_code"]) == (2, 0)
    assert run["stats"][0]["envtrack/gpu_0_temperature_celsius"] == 40
    assert (
        b"Zq9xsecret"
        not in everything_on_disk("wandb/latest-run/files", "journals")
        + next(Path("wandb/latest-run").glob("*.wandb")).read_bytes()
    )

import csv
import io
import json
import os
import pty
import signal
import subprocess

import pytest

from support.processes import BIN, envtrack, run, started
from support.sites import plugin

pytestmark = pytest.mark.usefixtures("gpus")


def test_sixteen_gpus_stay_aligned_and_a_pipe_gets_plain_text():
    lines = envtrack("watch", "-f", "0.1", "2", SIMNVML_GPUS=16).stdout.splitlines()
    assert len(lines) == 4
    assert {len(line) for line in lines} == {131}
    assert lines[1].startswith("usr sys idl wai| read  writ| recv  send|   in   out|  int   csw|all   0   1")
    assert lines[2].split("|")[-1].split()[:3] == ["43", "11", "21"]


def test_a_terminal_gets_colour():
    ours, theirs = pty.openpty()
    subprocess.run([BIN / "envtrack", "watch", "0.1", "1"], stdout=theirs, check=True)
    assert b"\x1b[32m 16" in os.read(ours, 9999)
    os.close(ours)
    os.close(theirs)


def test_csv_and_json_carry_the_numbers_and_leave_the_unknown_empty():
    (row,) = csv.DictReader(io.StringIO(envtrack("watch", "-f", "--csv", "0.1", "1", SIMNVML_FAULT="mig").stdout))
    assert (row["gpu_0_utilization_percentage"], row["gpu_utilization_percentage"]) == ("", "21")
    rows = [
        json.loads(line) for line in envtrack("watch", "--json", "1", "2", SIMNVML_FAULT="burst").stdout.splitlines()
    ]
    assert rows[1]["gpu_utilization_percentage"] == pytest.approx(20, abs=15)
    assert rows[1]["context_switches_per_second"] > 0


def test_a_plugins_source_gets_its_column_even_if_named_like_a_built_in_one():
    source = """
        @envtrack.hookimpl
        def envtrack_sources(): return [envtrack.Source("disk", lambda: {"scratch_files": 7})]
    """
    done = envtrack("watch", "--csv", "0.2", "1", PYTHONPATH=plugin("scratch", source))
    (row,) = csv.DictReader(io.StringIO(done.stdout))
    assert row["scratch_files"] == "7"
    assert "" not in (row["interrupts_per_second"], row["network_receive_megabytes_per_second"])


def test_without_gpus_there_is_no_gpu_column():
    assert "gpu" not in envtrack("watch", "0.1", "1", CUDA_VISIBLE_DEVICES="").stdout


def test_ctrl_c_and_a_closed_pipe_end_it_quietly():
    assert run("sh", "-c", f"{BIN / 'envtrack'} watch 0.05 | head -3").stderr == ""
    with started(BIN / "envtrack", "watch", "0.05") as watching:
        watching.stdout.readline()
        watching.send_signal(signal.SIGINT)
        assert (watching.communicate(timeout=30)[1], watching.returncode) == ("", 0)

import io
import os
import time
import zipfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envtrack import EnvtrackError
from envtrack.journal import parcels
from envtrack.journal.cursor import Cursor, cursor_file
from envtrack.journal.files import Appender, Tail
from envtrack.journal.joining import join, start_alone
from envtrack.journal.pruning import prune
from envtrack.model import ending
from envtrack.model.rank import Rank
from envtrack.record.trainer.launchers import detect


def test_a_reader_waits_for_an_unfinished_line_and_skips_a_torn_one():
    log = Path("log.jsonl")
    tail = Tail(log)
    assert list(tail) == []
    log.write_bytes(b'1\n{"half')
    assert list(tail) == [1]
    Appender(log).append(2)
    assert list(tail) == [2]


@given(st.lists(st.binary(max_size=20), max_size=6), st.booleans())
def test_parcels_rebuild_a_growing_log_also_when_applied_twice(tmp_path_factory, pieces, twice):
    folder = tmp_path_factory.mktemp("parcels")
    log, sent = folder / "steps-0.jsonl", {}
    log.write_bytes(b"start")
    for piece in [*pieces, b""]:
        with log.open("ab") as file:
            file.write(piece)
        content, sent, _ = parcels.pack([log], sent)
        for _ in range(1 + twice if content else 0):
            parcels.unpack(content, folder / "copy")
    assert (folder / "copy" / log.name).read_bytes() == log.read_bytes()


def test_a_parcel_cannot_write_outside_its_folder():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as parcel:
        parcel.writestr("../rank-0.json@0", "{}")
    with pytest.raises(EnvtrackError, match="damaged"):
        parcels.unpack(buffer.getvalue(), Path("inside"))
    assert not Path("rank-0.json").exists()


def test_only_old_delivered_journals_are_pruned(tmp_path):
    made = {name: start_alone(tmp_path) for name in ("delivered", "undelivered", "local", "recent")}
    for name in ("delivered", "undelivered"):
        Cursor("x:1", {}, "lead", 0, "0", "t", done=name == "delivered").save(cursor_file(made[name], "x:1", "lead"))
    Path("users-own/attempt-0").mkdir(parents=True)
    for folder in [*(made[name].path for name in made if name != "recent"), Path("users-own/attempt-0")]:
        for each in (folder, folder.parent):
            os.utime(each, (0, 0))
    prune(tmp_path)
    assert [name for name, attempt in made.items() if attempt.path.exists()] == ["undelivered", "local", "recent"]
    assert Path("users-own").exists()


def arrive(rank, agent, *, restarts=0, age_s=1, ended=None):
    attempt = join(
        Path.cwd(), "job-0123456789ab", rank, started_at=time.time() - age_s, parent=agent, restarts=restarts
    )
    attempt.write_rank(Rank(rank, 4, seen_at=time.time(), ended=ended))
    return attempt.path


@pytest.mark.parametrize("earlier", [1799999999.123456, 1799999999.125, 1799999999.5, None, "deleted"])
def test_a_sign_of_life_changes_only_the_ranks_time(earlier):
    attempt, rank = start_alone(Path("home")), Rank(host='"seen_at": 1111111111.111,')
    if earlier != "deleted":
        attempt.write_rank(rank._replace(seen_at=earlier))
    attempt.renew_sign_of_life(rank._replace(seen_at=1800000004.25))
    assert attempt.ranks() == [rank._replace(seen_at=1800000004.25)]


def test_two_jobs_with_one_key_never_mix():
    first = {arrive(rank, f"first {rank // 2}") for rank in (3, 0, 1, 2)}
    second = {arrive(rank, f"second {rank // 2}") for rank in (2, 1, 3, 0)}
    assert len(first) == len(second) == 1
    assert first.pop().parent != second.pop().parent


def test_a_free_place_in_a_job_that_ended_earlier_is_not_taken():
    earlier = arrive(0, "earlier", ended="finished")
    assert arrive(3, "later", age_s=0).parent != earlier.parent


def test_a_restart_is_a_new_attempt_of_the_same_job():
    first = {arrive(rank, "agent") for rank in (0, 1)}.pop()
    assert {arrive(rank, "agent", restarts=1) for rank in (2, 1, 0)} == {first.with_name("attempt-1")}
    assert {arrive(rank, "agent", restarts=1) for rank in (1, 0)} == {first.with_name("attempt-2")}  # the nodes changed


TORCH = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}
SLURM = {"SLURM_PROCID": "5", "SLURM_NTASKS": "8", "SLURM_LOCALID": "1", "SLURM_NODEID": "1", "SLURM_STEP_ID": "0"}
MPI = {f"OMPI_COMM_WORLD_{name}": value for name, value in {"RANK": "5", "SIZE": "8", "LOCAL_RANK": "1"}.items()}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({**TORCH, "GROUP_RANK": "1", "TORCHELASTIC_RUN_ID": "none"}, (5, 8, 1, "torchrun")),
        (
            {**SLURM, "SLURM_PROCID": "1", "SLURM_NTASKS": "2", **TORCH, "TORCHELASTIC_RUN_ID": "x"},
            (5, 8, 1, "torchrun"),
        ),
        ({**TORCH, "ACCELERATE_MIXED_PRECISION": "no"}, (5, 8, 1, "accelerate")),
        ({**TORCH, "NODE_RANK": "1", "RAY_JOB_ID": "01"}, (5, 8, 1, "ray")),
        ({"LOCAL_RANK": "1", "NODE_RANK": "0", "WORLD_SIZE": "2"}, (1, 2, 1, "lightning")),
        (SLURM, (5, 8, 1, "slurm")),
        (MPI, (5, 8, 1, "openmpi")),
        ({"PMI_RANK": "5", "PMI_SIZE": "8", "MPI_LOCALRANKID": "1"}, (5, 8, 1, "mpi")),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_JOB_NODELIST": "a"}, (0, 1, 0, None)),
        ({"RANK": "nine", "WORLD_SIZE": "8"}, (0, 1, 0, None)),
        ({"RANK": "8", "WORLD_SIZE": "8"}, (0, 1, 0, None)),
    ],
)
def test_launchers_are_recognised(variables, expected):
    rank = detect(variables)
    assert (rank.rank, rank.world_size, rank.local_rank, rank.launcher) == expected


def test_under_mpirun_slurms_number_for_a_node_is_not_trusted():
    assert detect({**TORCH, **MPI, "SLURM_NODEID": "0"}).node == detect(MPI).node != "0"


@pytest.mark.parametrize(
    ("name", "content"),
    [("rank-0.json", "{}"), ("rank-0.json", "[1]"), ("rank-0.json", "nul"), ("snapshot-0.json", "[" * 200_000),
     ("snapshot-0.json", "{}"), ("rank-0.json", '{"format": 2, "visible_gpus": [], "rank": "a"}')],
    ids=range(6),
)  # fmt: skip
def test_a_damaged_file_is_named(name, content):
    attempt = start_alone(Path("journals"))
    (attempt.path / name).write_text(content)
    with pytest.raises(EnvtrackError, match=name):
        attempt.ranks(), attempt.snapshots()


@given(st.sampled_from([-9, -15, -200, 0, 3]), st.booleans(), st.text(min_size=1))
def test_an_ending_reads_back_from_its_text(code, out_of_memory, other_text):
    for how in (ending.of_exit_code(code), ending.of_exception(KeyError()), ending.PROBABLY_KILLED, ending.EXITED):
        how = how.with_out_of_memory() if out_of_memory else how
        assert ending.parse(how.text) == how
    assert ending.parse(other_text).text == other_text

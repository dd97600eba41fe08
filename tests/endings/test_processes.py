"""Real programs that fail, hang and pause, with a local journal."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest

import envtrack
from envtrack.journal import kinds
from envtrack.runtime.lifetime import Lifetime
from support.processes import BIN, python, run, script, started, wait_for
from support.runs import all_attempts, everything_on_disk

TRAIN = """\
import ctypes, os, sys, threading, time, envtrack
tracking = envtrack.attach()
def steps(count):
    for _ in range(count):
        with tracking.step():
            time.sleep(0.002)
def when_seen_at(line):
    def text_of(kind): return "".join(path.read_text() for path in tracking.directory.glob(f"*/{kind}-*"))
    while not (text_of("windows") and f'"train.py",{line},' in text_of("seen")):
        time.sleep(0.02)
steps(5)
"""
FIRST_LINE = TRAIN.count("\n") + 1


def ending(kind):
    def of_that_kind():
        try:
            found = envtrack.why().ending
        except envtrack.EnvtrackError:  # its journal is not there yet
            return None
        return found if found.kind == kind else None

    return wait_for(of_that_kind)


def line(offset):
    return f"train.py:{FIRST_LINE + offset}"


def test_an_exception_is_explained_and_the_users_hooks_stderr_and_exit_code_stay():
    source = """\
        import faulthandler, signal, sys
        sys.excepthook = lambda *error: (print("hook", file=sys.stderr), sys.__excepthook__(*error))
        if len(sys.argv) > 1: import envtrack; envtrack.attach().record_step(0.1)
        def load(private="a local" + " variable"):
            raise OSError("no access with " + "hf_" + "a1B2" * 9)  # words in the source
        print(faulthandler.is_enabled(), [signal.getsignal(each) for each in signal.valid_signals()], file=sys.stderr)
        try:
            load()
        except OSError as error:
            raise RuntimeError("no data") from error
    """
    assert python(source, code=1).stderr == python(source, "tracked", code=1).stderr
    found = ending("failed")
    assert found.headline == "Failed in step 1, at train.py:10: RuntimeError: no data."
    assert found.reason == "It was caused by OSError at train.py:5 in load: no access with [redacted]."
    stored = everything_on_disk("journals")
    assert not any(secret in stored for secret in (b"a1B2", b"local variable", b"words in the source"))


def test_an_error_that_is_printed_before_sys_exit_is_the_cause_also_under_envtrack_run():
    source = "import sys\ntry:\n    {}['label']\nexcept KeyError:\n    sys.exit(3)\n"
    run(BIN / "envtrack", "run", "--", sys.executable, script(source), code=3)
    assert ending("failed").headline == "Failed before any step had ended, at train.py:3: KeyError: 'label'."


def test_an_error_in_a_child_of_multiprocessing_is_explained():
    source = """\
        import multiprocessing, envtrack
        multiprocessing.get_context("fork").Process(target=lambda: (envtrack.attach(), {}[1])).start()
    """
    python(source)
    is_forgotten_by_then = sys.version_info >= (3, 12, 4)
    explained = "Failed before any step had ended, at train.py:2: KeyError: 1."
    assert ending("failed").headline in ((explained, "Exited with code 1.") if is_forgotten_by_then else (explained,))


def test_without_observing_no_message_or_line_is_kept():
    python("import envtrack; envtrack.attach(observe=False); raise KeyError('private')", code=1)
    assert ending("failed").text == "failed: KeyError" and b"private" not in everything_on_disk("journals")


@pytest.mark.parametrize(
    ("death", "number", "words"),
    [
        ("ctypes.string_at(0)", signal.SIGSEGV, "Crashed in native code"),
        ("os.kill(os.getpid(), 15)", 15, "Slurm's time"),
    ],
)
def test_a_death_has_its_signal_and_last_line_and_the_users_faulthandler_still_prints(death, number, words, quick):
    source = f"{TRAIN}when_seen_at({FIRST_LINE}), {death}"
    variables = {"PYTHONFAULTHANDLER": 1, "SLURM_JOB_END_TIME": int(time.time())}
    with started(sys.executable, script(source), **variables) as process:
        found = ending("killed")  # before it is reaped, after which an older Linux forgets the signal
        assert process.wait() == -number
        assert ("Fatal Python error: Segmentation fault" in process.stderr.read()) == (number == signal.SIGSEGV)
    assert (found.signal, found.step) == (signal.Signals(number).name, 5) and words in found.note
    assert found.traces[0].stack[0].line == FIRST_LINE


def test_a_gpu_that_fell_off_the_bus_is_named_beside_the_error(gpus, quick):
    source = """\
while not any("Xid" in path.read_text() for path in tracking.directory.glob("*/windows-*")):
    time.sleep(0.02)
raise RuntimeError("CUDA error: unspecified launch failure")
"""
    python(TRAIN + source, code=1, SIMNVML_FAULT="lost", SIMNVML_FAULT_AFTER_MS=200)
    assert "GPU 1 reported Xid 79" in ending("failed").note


def test_a_hang_has_every_threads_stack_is_taken_back_and_stays_the_cause_of_a_ctrl_c():
    source = """\
def fetch():
    threading.Event().wait()
threading.Thread(target=fetch, name="fetcher", daemon=True).start()
os.read(0, 1)
while not os.path.exists("hang again"): steps(5)
threading.Event().wait()
"""
    with started(sys.executable, script(TRAIN + source), ENVTRACK_HANG_AFTER=0.5) as process:
        found = ending("hung")
        assert (found.where, found.step) == (line(3), 5) and found.since < time.time()
        (thread,) = found.to_dict()["stacks"][1:]
        assert thread["title"] == "Thread fetcher" and f"{line(1)} in fetch" in thread["frames"]
        print(file=process.stdin, flush=True)
        ending("running")
        Path("hang again").touch()
        wait_for(lambda: ending("hung").where == line(5))
        process.send_signal(signal.SIGINT)
        assert process.wait() == -signal.SIGINT
    assert "and then was interrupted" in ending("hung").text


@pytest.mark.parametrize(
    "source",
    [
        "try: raise KeyError('label')\nfinally: threading.Event().wait()",
        "threading.Thread(target=threading.Event().wait).start(); raise KeyError('label')",
    ],
)
def test_a_hang_on_the_way_out_has_the_error_that_came_before(source):
    with started(sys.executable, script(TRAIN + source), ENVTRACK_HANG_AFTER=0.3):
        assert f"It had raised an error at {line(0)}: KeyError: 'label'." in ending("hung").note


def test_a_hang_before_the_first_step_is_noticed_under_envtrack_run():
    argv = BIN / "envtrack", "run", "--", sys.executable, script("import os\nos.read(0, 1)")
    with started(*argv, ENVTRACK_HANG_AFTER=0.3) as process:
        assert "before any step had ended, at train.py:2" in ending("hung").headline
        process.communicate("\n")
    ending("finished")


def test_an_evaluation_a_checkpoint_a_debugger_and_a_stop_are_no_hang():
    source = """\
def evaluate():
    for _ in range(15): time.sleep(0.1)
def save_checkpoint():
    time.sleep(1.5)
evaluate(), steps(5), save_checkpoint(), steps(5)
print(flush=True)
breakpoint()
steps(5)
os.kill(os.getpid(), 19)
steps(5)
"""
    variables = {"ENVTRACK_HANG_AFTER": 0.4, "ENVTRACK_INTERVAL": 0.1, "ENVTRACK_WINDOW": 0.2}
    with started(sys.executable, script(TRAIN + source), **variables) as process:
        process.stdout.readline()
        time.sleep(1.5)
        print("continue", file=process.stdin, flush=True)
        wait_for(lambda: ") T " in Path(f"/proc/{process.pid}/stat").read_text())
        time.sleep(1.5)
        process.send_signal(signal.SIGCONT)
        assert process.wait() == 0
    (attempt,) = all_attempts()
    assert attempt.files(kinds.SEEN.name) and not attempt.files(kinds.TROUBLE.name) | attempt.files(kinds.FROZEN.name)


@pytest.mark.parametrize(("is_exiting", "status", "code"), [(True, 9, -9), (True, 0, None), (False, 19, None)])
def test_a_process_that_is_still_dying_already_gives_its_signal(monkeypatch, is_exiting, status, code):
    """A main thread may exit by itself with 0, and a stopped process shows the signal that stopped it."""
    lifetime = Lifetime(os.getpid())
    fields = lifetime._status_fields()
    fields[6], fields[49] = b"4194308" if is_exiting else b"4194304", b"%d" % status
    monkeypatch.setattr(lifetime, "_status_fields", lambda: fields)
    assert lifetime.exit_code() == code
    lifetime.close()

"""Programs that change what a process can take for granted."""

import os
import signal
import sys
from pathlib import Path

import pytest

import envtrack
from support.processes import BIN, python, run, script, started, wait_for
from support.runs import all_attempts, events, mlflow_runs, our_processes, tracked, windows
from support.sites import plugin


def test_a_limit_on_the_address_space_leaves_the_program_its_room():
    source = """
        import mmap, resource, psutil
        resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
        import envtrack
        envtrack.snapshot()
        with envtrack.attach() as tracking:
            while not list(tracking.directory.glob("*/windows*")): pass
        mmap.mmap(-1, 1600 << 20)
    """
    python(source, ENVTRACK_WINDOW=0.5, ENVTRACK_INTERVAL=0.25)
    assert "pkg.envtrack" in all_attempts()[0].snapshots()["0"]


@pytest.mark.parametrize(
    "patch", ["from gevent import monkey; monkey.patch_all()", "import eventlet; eventlet.monkey_patch()"]
)
def test_a_compute_loop_under_green_threads_is_monitored(patch, quick):
    attach = f"{patch}; import envtrack.testing; run = envtrack.testing.MemoryRun(); tracking = envtrack.attach(run)"
    source = (
        f"{attach}\nwhile len(run.points) < 3 or not run.facts:\n    with tracking.step(): sum(range(1500))\nrun.end()"
    )
    done = python(source + "\nprint(run.notes['ended'], run.summary['steps'] > 0)", timeout=100)
    assert (done.stdout, "envtrack:" in done.stderr) == ("finished True\n", False)


def test_the_monitor_does_not_wait_for_the_imports_of_probes_delivery_and_explanations():
    """Beside a loop that holds the GIL, each module takes 15 ms to import."""
    later = ["envtrack.explain", "envtrack.readers", "envtrack.render", "envtrack.deliver.uploader", "pluggy"]
    done = python(f"import sys, envtrack.record.trainer.session; print(sys.modules.keys() & {later})")
    assert done.stdout == "set()\n"


def test_with_sigchld_ignored_a_failing_git_is_no_clean_checkout():
    identity = "-c user.name=a -c user.email=a@b.example"
    run("sh", "-c", f"git init -q . && git {identity} commit -qm a --allow-empty && echo junk > .git/index")
    attach = "import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN); direct = envtrack.snapshot()"
    result = tracked("assert 'git.commit' in direct and 'git.dirty' not in direct", attach + "; envtrack.attach(run)")
    assert "git.dirty" not in result.snapshot["values"]
    assert "git.dirty (git: exited with code 128)" in result.snapshot["problems"]["git"]


def test_an_application_that_embeds_python_is_not_started_again_and_is_still_recorded():
    Path("app").write_text("#!/bin/sh\ntouch relaunched\n")
    Path("app").chmod(0o755)
    attach = "sys.executable = os.path.abspath('app'); os.environ['PYTHONHOME'] = '/nowhere'; envtrack.attach(run)"
    result = tracked("", attach)
    assert (Path("relaunched").exists(), bool(result.points), "pkg.numpy" in result.facts) == (False, True, True)


def test_a_frozen_application_gets_its_own_facts_and_the_reason_for_the_rest():
    result = tracked("", "sys.frozen = True; envtrack.attach(run)")
    assert "no Python interpreter" in result.snapshot["problems"]["environment"]
    assert "no Python interpreter" in result.notes["problems"]
    assert "process.command" in result.snapshot["values"]


def test_helpers_ignore_what_an_isolated_program_ignores():
    Path("other").mkdir()
    Path("other/psutil.py").write_text("open('ran', 'w')")
    run(sys.executable, "-I", script("import envtrack; envtrack.attach()"), PYTHONPATH="other")
    assert (Path("ran").exists(), len(windows())) == (False, 1)


def test_a_program_that_closes_all_descriptors_keeps_the_files_that_it_opens_next(quick):
    body = """
        until(lambda: run.points and run.facts)
        os.closerange(3, 100)
        files = [open(f"own-{number}", "w") for number in range(30)]
        run.end()
        for file in files:
            print("mine", file=file, flush=True)
    """
    tracked(body)
    assert {path.read_text() for path in Path().glob("own-*")} == {"mine\n"}


def test_a_program_that_adopts_orphans_can_end_and_await_all_its_children(quick):
    """As the first process of a container does."""
    attach = "import ctypes, psutil; ctypes.CDLL(None).prctl(36, 1); envtrack.attach(run)"
    body = """
        until(lambda: run.points and run.facts)
        children = psutil.Process().children(recursive=True)
        for child in children: child.terminate()
        assert children and not psutil.wait_procs(children, timeout=20)[1]
    """
    assert tracked(body, attach).notes["ended"] == "finished"


def test_exec_is_no_death(sqlite_store):
    source = """
        import os, mlflow, envtrack
        tracking = envtrack.attach(mlflow.start_run())
        while not list(tracking.directory.glob("*/windows*")): pass
        os.execvp("cat", ["cat"])
    """
    with started(sys.executable, script(source), ENVTRACK_WINDOW=1) as program:
        (live,) = wait_for(lambda: [each for each in mlflow_runs(sqlite_store) if "envtrack.ended" in each.data.tags])
        wait_for(lambda: not our_processes())
        assert (program.poll(), mlflow_runs(sqlite_store)[0].info.status) == (None, "RUNNING")
    assert live.data.tags["envtrack.ended"] == events()[-1].text == "replaced by another program (exec)"


def test_where_python_starts_too_slowly_the_helpers_complete_the_run_afterwards(sqlite_store):
    run_id = sqlite_store.create_run("0").info.run_id
    Path("python-slow").write_text(f'#!/bin/sh\nwhile [ ! -e go ]; do sleep 0.05; done\nexec {sys.executable} "$@"\n')
    Path("python-slow").chmod(0o755)
    source = f"""
        import os, sys, time, envtrack
        from envtrack.record.trainer.session import Session
        begin = Session.begin
        Session.begin = lambda self: (time.sleep(1.5), begin(self))  # the session's thread is late too
        sys.executable = os.path.abspath("python-slow")
        envtrack.attach("mlflow:{run_id}")
    """
    assert "not everything reached the tracker" in python(source, ENVTRACK_CLOSE_TIMEOUT=5).stderr
    Path("go").touch()
    wait_for(lambda: "envtrack.ended" in sqlite_store.get_run(run_id).data.tags)  # no process shows during an exec
    wait_for(lambda: not our_processes())
    data = sqlite_store.get_run(run_id).data
    assert (data.tags["envtrack.ended"], "env.pkg.numpy" in data.params) == ("finished", True)


@pytest.mark.parametrize(
    ("source", "at_once", "in_the_end"),
    [
        ("attach(); sys.exit(3)", "exited with code 3", None),
        ("attach(); sys.exit('no data')", "exited with code 1", None),
        ("attach()\ntry: sys.exit(3)\nexcept SystemExit: pass", "finished", None),
        ("attach(); threading.Thread(target=sys.exit, args=[3]).start()", "finished", None),
        ("with attach(): raise SystemExit(4)", "exited with code 4", None),
        ("attach(); raise SystemExit(3)", "exited", "exited with code 3"),
        ("sys.exit(attach() and 0)", "exited", "finished"),
        ("child = Process(target=lambda: attach() and sys.exit(2)); child.start()", "exited with code 2", None),
    ],
)
def test_an_exit_code_is_recorded_and_kept(source, at_once, in_the_end):
    opening = "import sys, threading; from multiprocessing import Process; from envtrack import attach\n"
    with started(sys.executable, script(opening + source)) as program:
        os.waitid(os.P_PID, program.pid, os.WEXITED | os.WNOWAIT)  # before Linux 6.15, only a zombie shows its code
        assert all_attempts()[0].ranks()[0].ended in (at_once, in_the_end)
        wait_for(lambda: not our_processes())
    assert all_attempts()[0].ranks()[0].ended == (in_the_end or at_once)


@pytest.mark.parametrize("to", ["the group", "the wrapper"])
def test_under_envtrack_run_a_signal_arrives_once(to):
    source = """
        import signal, sys
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        print(flush=True)
        signal.sigwait([signal.SIGTERM])
        print("again" if signal.sigtimedwait([signal.SIGTERM], 0.7) else "once")
    """
    with started(BIN / "envtrack", "run", "--", sys.executable, script(source)) as wrapper:
        wrapper.stdout.readline()
        wait_for(all_attempts)
        (os.killpg if to == "the group" else os.kill)(wrapper.pid, signal.SIGTERM)
        assert wrapper.communicate(timeout=60)[0] == "once\n"


def test_a_signal_that_is_blocked_right_after_attaching_stays_with_the_program():
    source = """
        import os, signal, time, envtrack
        envtrack.attach()
        assert not signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.2)
        print(signal.sigwait([signal.SIGTERM]))
    """
    assert python(source).stdout == "15\n"


def test_a_deleted_journal_comes_back_whole(quick):
    body = """
        import shutil
        until(lambda: len(run.points) > 2 and run.facts)
        tracking.record_step(0.1)
        until(lambda: list(tracking.directory.glob("*/steps*")))
        shutil.rmtree(os.environ["ENVTRACK_DIR"])
        count = len(run.points)
        until(lambda: len(run.points) > count + 3)
    """
    result = tracked(body)
    assert result.times[:-1] == [window.end for window in windows()]  # the last point is the steps'
    assert (result.summary["steps"], result.notes["ended"]) == (1, "finished")
    assert "pkg.numpy" in envtrack.load(all_attempts()[0].path.parent)


def test_on_a_disk_that_stays_full_the_tracker_still_gets_its_points_and_the_reason(quick):
    body = """
        import resource
        until(lambda: run.points)
        monitors()[0].rlimit(resource.RLIMIT_FSIZE, (1, -1))
        count = len(run.points)
        until(lambda: len(run.points) > count + 4)
    """
    result = tracked(body)
    assert len(result.points) > len(windows()) + 2
    assert "journal: it cannot be written" in result.notes["problems"]


def test_settings_that_come_late_still_hold():
    body = """
        time.sleep(0.3)
        assert envtrack.attach(run, hostname=False, dir="later").directory.parent.name == "later"
    """
    result = tracked(body, "envtrack.attach_automatically(run)", ENVTRACK_AUTO="")
    assert ("host" in result.notes, "host.name" in result.snapshot["values"], all_attempts()) == (False, False, [])
    assert result.points


def test_the_debug_log_has_every_processes_tracebacks_and_stderr_without_secrets(quick):
    source = """
        import sys

        def fail_in_plugin():
            print("noise with password=Zq9xsecret1", file=sys.stderr, flush=True)
            raise RuntimeError("https://me:Zq9xsecret2@db.example/x")

        @envtrack.hookimpl
        def envtrack_sources():
            return [envtrack.Source("failing", fail_in_plugin)]

        @envtrack.hookimpl
        def envtrack_probes():
            return [envtrack.Probe("dividing", lambda: 1 / 0)]
    """
    site = plugin("noisy", source)
    tracked("until(lambda: run.points)", PYTHONPATH=site)
    assert not list(Path("journals").rglob("debug.log"))
    tracked("until(lambda: run.points)", PYTHONPATH=site, ENVTRACK_DEBUG=1)
    (text,) = (path.read_text() for path in Path("journals").rglob("debug.log"))
    for part in ("in fail_in_plugin", "ZeroDivisionError", "envtrack.record.monitor.process wrote: noise with"):
        assert part in text
    assert "Zq9xsecret" not in text

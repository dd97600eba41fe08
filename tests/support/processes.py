"""Running real programs, and waiting for what they do."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
import urllib.request
from pathlib import Path

BIN = Path(sys.executable).parent
QUIET_TRACKERS = {
    "DO_NOT_TRACK": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "offline",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def environment(**variables):
    return {**os.environ, **{name: str(value) for name, value in variables.items()}}


def run(*argv, code=0, stdin=None, timeout=200, **variables):
    """Run a program to its end, with extra variables, and check its exit code unless `code` is None."""
    done = subprocess.run(
        [str(each) for each in argv], env=environment(**variables), input=stdin, text=True, capture_output=True,
        timeout=timeout,
    )  # fmt: skip
    assert code is None or done.returncode == code, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def envtrack(*arguments, **options):
    return run(BIN / "envtrack", *arguments, **options)


def envtrack_json(command, *arguments, **options):
    return json.loads(envtrack(command, "--json", *arguments, **options).stdout)


def script(source, name="train.py"):
    """Write a script into the working directory, which is the test's own."""
    path = Path(name).absolute()
    path.write_text(textwrap.dedent(source))
    return path


def python(source, *arguments, **options):
    return run(sys.executable, script(source), *arguments, **options)


@contextlib.contextmanager
def started(*argv, **variables):
    """A running program with pipes for its streams. It is killed on the way out if it still runs."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    # A shell starts a background job, as the tests may be, with Ctrl-C ignored.
    alone = {"start_new_session": True, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    argv = [str(each) for each in argv]
    with subprocess.Popen(argv, env=environment(**variables), text=True, **alone, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for(condition, timeout_s=60):
    """Poll until `condition()` is true, and return what it gave."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def build_simulated_nvml(folder, *flags):
    """Compile the simulated driver library, and return the folder to put in LD_LIBRARY_PATH."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    source = Path(__file__).with_name("simnvml.c")
    run("cc", "-shared", "-fPIC", "-O1", *flags, "-o", Path(folder) / "libnvidia-ml.so.1", source)
    return str(folder)


@contextlib.contextmanager
def mlflow_server(folder):
    """A real `mlflow server` on loopback. Yields its URL. The matrix sets SERVER_PROGRAM and SERVER_STORE."""
    import psutil

    url = f"http://127.0.0.1:{(port := free_port())}"
    argv = [
        os.environ.get("SERVER_PROGRAM", BIN / "mlflow"),
        "server",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--workers",
        "1",
    ]
    argv += ["--backend-store-uri", os.environ.get("SERVER_STORE", f"sqlite:///{folder}/server.db")]
    argv += ["--artifacts-destination", f"{folder}/artifacts"]
    variables = environment(**QUIET_TRACKERS, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false", ENVTRACK_AUTO="off")

    def healthy():
        assert server.poll() is None, Path(folder, "server.log").read_text()
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
            return True

    with Path(folder, "server.log").open("w") as log:
        server = psutil.Popen(argv, cwd=folder, env=variables, stdout=log, stderr=log)
    try:
        wait_for(healthy, 180)
        yield url
    finally:
        for process in [*server.children(recursive=True), server]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        server.wait()

"""What every benchmark shares: the row that it reports, and timing of whole processes side by side."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

COLLECT_ENV = [sys.executable, "-m", "torch.utils.collect_env"]
ENVTRACK = [str(Path(sys.executable).with_name("envtrack"))]


class Row(NamedTuple):
    """One cost, ours and a peer's. `must` is the least that peer / ours may be."""

    cost: str
    ours: float
    peer: float
    unit: str
    peer_name: str
    must: float | None = None


def time_commands(*argvs, repeats=5, env=None):
    """Median seconds of each command. They take turns, after one warm-up each, so that noise falls on all alike."""
    variables = {**os.environ, **(env or {})}
    times = [[] for _ in argvs]
    for _ in range(repeats + 1):
        for argv, taken in zip(argvs, times, strict=True):
            start = time.perf_counter()
            done = subprocess.run(argv, env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
            taken.append(time.perf_counter() - start)
            # 1 is how diff and doctor say "different" and "serious".
            assert done.returncode in (0, 1) and "Traceback" not in done.stderr, f"{argv}: {done.stderr}"
    return [statistics.median(taken[1:]) for taken in times]

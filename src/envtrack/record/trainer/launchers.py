"""Recognises a launcher from its variables: which rank is this, and of which job?"""

from __future__ import annotations

import os
import re
import socket
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from envtrack.model.rank import Rank


class _Launcher(NamedTuple):
    name: str
    rank: tuple[str, ...]
    world_size: tuple[str, ...]
    local_rank: tuple[str, ...]
    local_size: tuple[str, ...]
    node: tuple[str, ...]


# The innermost launcher comes first: torchrun is often started by srun.
_LAUNCHERS = (
    _Launcher("torch", ("RANK",), ("WORLD_SIZE",), ("LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK"),
              ("LOCAL_WORLD_SIZE", "LOCAL_SIZE"), ("GROUP_RANK", "NODE_RANK", "CROSS_RANK", "SLURM_NODEID")),
    _Launcher("openmpi", ("OMPI_COMM_WORLD_RANK",), ("OMPI_COMM_WORLD_SIZE",), ("OMPI_COMM_WORLD_LOCAL_RANK",),
              ("OMPI_COMM_WORLD_LOCAL_SIZE",), ()),
    _Launcher("mpi", ("PMI_RANK",), ("PMI_SIZE",), ("MPI_LOCALRANKID", "SLURM_LOCALID"), ("MPI_LOCALNRANKS",), ()),
    _Launcher("slurm", ("SLURM_PROCID",), ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"), ("SLURM_LOCALID",),
              ("SLURM_NTASKS_PER_NODE",), ("SLURM_NODEID",)),
)  # fmt: skip
_SLURM_STEP = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_CLUSTER_NAME")
_MPI_JOB = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")
_RENDEZVOUS = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "RAY_JOB_ID")


def _number(variables: Mapping[str, str], *names: str) -> int | None:
    """The value of the first of these variables that holds a number."""
    for name in names:
        if (text := variables.get(name)) and re.fullmatch(r"[0-9]{1,9}", text):
            return int(text)
    return None


def _node_number(variables: Mapping[str, str], *names: str) -> int | None:
    """Under mpirun, SLURM_NODEID counts the nodes of Open MPI's daemons, without the head node: two nodes are "0"."""
    is_under_mpi = "OMPI_COMM_WORLD_RANK" in variables or "MPI_LOCALRANKID" in variables
    return _number(variables, *(name for name in names if not (is_under_mpi and name == "SLURM_NODEID")))


def _process_group() -> tuple[int, int] | None:
    """The rank and size that torch.distributed has, if the program has set it up."""
    distributed: Any = sys.modules.get("torch.distributed")
    try:
        return (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else None
    except (AttributeError, RuntimeError, ValueError):  # not imported, or being set up or torn down on another thread
        return None


def _refined_name(variables: Mapping[str, str]) -> str:
    if any(name.startswith("ACCELERATE_") for name in variables):
        return "accelerate"
    if "TORCHELASTIC_RUN_ID" in variables:
        return "torchrun"
    if "RAY_JOB_ID" in variables:
        return "ray"
    return "torch" if "RANK" in variables else "lightning"


def may_be_independent(rank: Rank) -> bool:
    """Slurm and MPI also start tasks that have nothing to do with each other, such as the trials of a sweep."""
    return rank.launcher in ("slurm", "openmpi", "mpi")


def communicates() -> bool:
    """Whether the program has set up a way of talking to other ranks."""
    jax_state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    has_library = any(name in sys.modules for name in ("mpi4py.MPI", "horovod"))
    return _process_group() is not None or getattr(jax_state, "client", None) is not None or has_library


def detect(variables: Mapping[str, str] = os.environ) -> Rank:
    """Rank 0 of 1, unless a launcher or torch's process group says that there are several."""
    launched, group = _from_launcher(variables), _process_group()
    if group is None or group[1] <= launched.world_size:
        return launched
    # torch.multiprocessing.spawn sets no variables, and Lightning's own launcher no RANK.
    local_rank, node = _number(variables, "LOCAL_RANK"), _node_number(variables, "NODE_RANK", "SLURM_NODEID")
    return Rank(*group, group[0] if local_rank is None else local_rank, None, _node_name(node), "torch")


def _from_launcher(variables: Mapping[str, str]) -> Rank:
    for launcher in _LAUNCHERS:
        size = _number(variables, *launcher.world_size)
        if size is None:
            continue
        rank = _number(variables, *launcher.rank)
        is_torch = launcher.name == "torch"
        if is_torch and rank is None and not _number(variables, *launcher.node):
            rank = _number(variables, "LOCAL_RANK")  # Lightning's own launcher, on node 0
        if rank is None or rank >= size:
            continue
        # A batch script has Slurm's variables too, but is one process.
        in_batch_script = "SLURM_JOB_NODELIST" in variables and "SLURM_STEP_ID" not in variables
        if size == 1 or (launcher.name == "slurm" and in_batch_script):
            break
        local_rank, node = _number(variables, *launcher.local_rank), _node_number(variables, *launcher.node)
        return Rank(
            rank,
            size,
            rank if local_rank is None else local_rank,
            _number(variables, *launcher.local_size),
            _node_name(node),
            _refined_name(variables) if is_torch else launcher.name,
        )
    return Rank()


def _node_name(number: int | None) -> str:
    """It becomes part of file names."""
    return re.sub(r"[^A-Za-z0-9_.-]", "_", socket.gethostname()) if number is None else str(number)


def _digest(*parts: object) -> str:
    import hashlib

    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def _job_variables(world_size: int) -> tuple[str, ...]:
    """A scheduler's own ids where it started the ranks, since scripts and trainers set MASTER_ADDR only later."""
    variables = os.environ
    if "TORCHELASTIC_RUN_ID" not in variables:
        if _number(variables, "OMPI_COMM_WORLD_SIZE") == world_size and variables.keys() & _MPI_JOB:
            return _MPI_JOB
        if _number(variables, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS") == world_size and "SLURM_STEP_ID" in variables:
            return _SLURM_STEP
    return _RENDEZVOUS


def job_key(rank: Rank) -> str:
    """The same on all ranks of a job, and different for any two jobs that run at the same time."""
    ids = {name: os.environ[name] for name in _job_variables(rank.world_size) if name in os.environ}
    on_one_host = not ids or ids.get("MASTER_ADDR", "").startswith(("localhost", "127.", "::1"))
    host = socket.gethostname() if on_one_host else False
    parent = False if ids else os.getppid()
    return "job-" + _digest(ids, rank.world_size, host, parent)


def restarts() -> int:
    return _number(os.environ, "TORCHELASTIC_RESTART_COUNT") or 0


def lasting_parent() -> str:
    """Names the process that outlives an attempt: torchrun's agent, which restarts its workers, or else this one."""
    import psutil

    process = psutil.Process(os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else os.getpid())
    return _digest(socket.gethostname(), process.pid, process.create_time(), os.environ.get("TORCHELASTIC_RUN_ID"))

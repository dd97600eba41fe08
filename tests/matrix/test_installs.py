"""Every way to install, with pip and with uv, used from outside the checkout. Slow: see docs/architecture.md."""

import sys
from pathlib import Path

import pytest

from support.processes import BIN, run, script

CHECKOUT = Path(__file__).parents[2]
MAIN_JOB = """
import mlflow, wandb
with wandb.init() as run:
    run.log({"loss": 1})
import envtrack
with mlflow.start_run() as run:
    envtrack.attach(run)
data = mlflow.get_run(run.info.run_id).data
assert data.params["env.gpu.count"] == "2" and data.metrics["system/gpu_0_temperature_celsius"] == 40
print("mlflow:" + run.info.run_id)
"""


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Of the last commit, so that nothing untracked can hide a missing file."""
    folder = tmp_path_factory.mktemp("sources")
    run("git", "clone", "-q", CHECKOUT, folder / "clone")
    run(sys.executable, "-m", "build", "--outdir", folder, folder / "clone")
    return {
        "wheel": [next(folder.glob("*.whl"))],
        "sdist": [next(folder.glob("*.tar.gz"))],
        "editable": ["--editable", folder / "clone"],
        "git": [f"git+{(folder / 'clone').as_uri()}"],
    }


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("installer", ["pip", "uv"])
@pytest.mark.parametrize("kind", ["wheel", "sdist", "editable", "git"])
def test_the_main_job_runs_and_uninstalling_leaves_python_clean(sources, gpus, kind, installer):
    run(sys.executable, "-m", "venv", "env")
    python, uv = Path("env/bin/python").absolute(), [BIN / "uv", "pip"]
    run(*uv, "install", "--python", python, "mlflow-skinny", "sqlalchemy", "alembic", "wandb", timeout=900)
    tool, target = ([python, "-m", "pip"], []) if installer == "pip" else (uv, ["--python", python])
    run(*tool, "install", *target, *sources[kind], timeout=900)

    reference = run(python, script(MAIN_JOB)).stdout.strip()
    assert "No differences" in run("env/bin/envtrack", "diff", reference, "wandb/latest-run", "--only", "pkg").stdout
    assert "<svg" in run("env/bin/envtrack", "report", reference, "-o", "-").stdout
    assert (
        "snapshot"
        in run("env/bin/envtrack", _ENVTRACK_COMPLETE="bash_complete", COMP_WORDS="envtrack sn", COMP_CWORD=1).stdout
    )
    run(python, "-c", "import importlib.resources as r; assert (r.files('envtrack') / 'py.typed').is_file()")

    run(*tool, "uninstall", *target, *["--yes"] * (installer == "pip"), "envtrack")
    assert not [path for path in Path("env").rglob("*envtrack*") if path.suffix != ".pyc"]
    assert run(python, "-c", "import wandb").stderr == ""

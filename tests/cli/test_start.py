"""A simulation imports only what it uses, since imports are most of a short run's time."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import umbel

LIBRARIES = {
    *(
        "datasets",
        "dp_accounting",
        "matplotlib",
        "pandas",
        "peft",
        "pyarrow",
        "ray",
        "scipy",
        "sympy",
        "sklearn",
        "sqlalchemy",
    ),
    *("tensorboard", "torch._dynamo", "torch._inductor", "torchvision", "transformers", "wandb"),
}
TASKS = {f"umbel.tasks.{name}" for name in ("causal_lm", "docvqa", "image", "segmentation", "tabular", "text")}

# The sites train in the same process, so that what they import shows too. Two rounds give the report its curves.
PROGRAM = """
import contextlib, json, pathlib, sys
from umbel.cli.main import main

for name, experiment in (("own", ["experiment.toml"]), ("default", [])):
    sys.argv[1:] = ["simulate", *experiment, "--set=rounds=2", "--set=simulation.engine=local", f"--out={name}"]
    with contextlib.suppress(SystemExit):
        main()
    pathlib.Path(name, "modules.json").write_text(json.dumps(list(sys.modules)))
"""
LEAVES_A_FILE_OPEN = """
LOG = open("own.log", "w")
LOG.write("never closed")
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A folder in which one new process has simulated a user's own task, and then the default experiment."""
    folder = tmp_path_factory.mktemp("start")
    umbel.init(folder)
    with (folder / "my_task.py").open("a") as file:
        file.write(LEAVES_A_FILE_OPEN)
    subprocess.run([sys.executable, "-c", PROGRAM], cwd=folder, check=True)
    return folder


@pytest.mark.parametrize(("name", "used"), [("own", set()), ("default", {"umbel.tasks.image"})])
def test_a_simulation_imports_no_other_task_and_no_library_that_it_does_without(folder, name, used):
    assert "<svg" in Path(folder, name, "report.html").read_text()
    imported = set(json.loads(Path(folder, name, "modules.json").read_text()))
    assert imported & {"torch", *LIBRARIES, *TASKS} == {"torch", *used}


def test_a_file_that_the_users_code_leaves_open_is_flushed_at_exit(folder):
    assert (folder / "own.log").read_text() == "never closed"

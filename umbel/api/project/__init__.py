"""Starting a project with the user's own task."""

from importlib.resources import files
from pathlib import Path

from umbel.api.arguments import PathLike
from umbel.common.errors import UsageError
from umbel.common.storage.files import write_atomic
from umbel.deployment.provisioning import template


def init(folder: PathLike) -> list[Path]:
    """Start a project for your own model and data, and return the files written. Nothing is overwritten.

    The project has a small working task, an experiment file that names the task, a README and a pyproject.toml.

    Args:
        folder: The project's folder, which is created if need be.

    Example:
        umbel.init("my-project")
        umbel.simulate("my-project/experiment.toml")
    """
    root = Path(folder)
    own = files(__name__)
    texts = {name: (own / f"{name}.in").read_text("utf-8") for name in ("my_task.py", "experiment.toml", "README.md")}
    texts["pyproject.toml"] = template("app.toml")
    if taken := [root] if root.is_file() else [root / name for name in texts if (root / name).exists()]:
        raise UsageError(f"{taken[0]} is there already. Choose another folder.", code="out-is-taken")
    for name, text in texts.items():
        write_atomic(root / name, text.encode())
    return [root / name for name in texts]

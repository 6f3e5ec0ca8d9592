"""Starting a project with the user's own task."""

from importlib.resources import files
from pathlib import Path

from umbel.api.arguments import PathLike
from umbel.common.errors import UsageError
from umbel.common.storage.files import write_atomic
from umbel.deployment.provisioning import template


def init(folder: PathLike) -> list[Path]:
    """Write a small working project, and return its files. It overwrites nothing."""
    root = Path(folder)
    own = files(__name__)
    texts = {name: (own / f"{name}.in").read_text("utf-8") for name in ("my_task.py", "experiment.toml", "README.md")}
    texts["pyproject.toml"] = template("app.toml")
    if taken := [path for path in (root / name for name in texts) if path.exists()] or [root] * root.is_file():
        raise UsageError(f"{taken[0]} is there already. Choose another folder.")
    for name, text in texts.items():
        write_atomic(root / name, text.encode())
    return [root / name for name in texts]

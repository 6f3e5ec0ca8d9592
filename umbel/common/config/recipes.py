"""The recipes: experiment files that ship with Umbel. The first line of each file describes the recipe."""

from pathlib import Path

from umbel.common.config.settings import suggest
from umbel.common.errors import UsageError

DEFAULT_RECIPE = "digits"
_FOLDER = Path(__file__).parents[2] / "recipes"


def recipes() -> dict[str, str]:
    """Return the TOML text of every built-in experiment, by the name that `umbel.simulate` takes.

    Example:
        print(umbel.recipes()["digits"])
    """
    return {path.stem: path.read_text(encoding="utf-8") for path in sorted(_FOLDER.glob("*.toml"))}


def recipe_path(name: str) -> Path:
    if name not in recipes():
        raise UsageError(
            f"There is no recipe or file named {name!r}. {suggest(name, recipes())}", code="unknown-recipe"
        )
    return _FOLDER / f"{name}.toml"


def study_path(name: str) -> Path:
    """Return the file of a study that ships with Umbel."""
    studies = {path.stem: path for path in _FOLDER.glob("studies/*.toml")}
    if name not in studies:
        raise UsageError(f"There is no study or file named {name!r}. {suggest(name, studies)}", code="unknown-recipe")
    return studies[name]

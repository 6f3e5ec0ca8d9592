"""The hooks with which a task fits its settings to the user's files, and shows what it has read."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from numpy.typing import NDArray
from PIL import Image

from umbel.common.config.catalog import Plugin
from umbel.common.config.schema import CONVENTIONS

if TYPE_CHECKING:
    from umbel.tasks.base import Data


class ReadingHooks(Plugin):
    """Lets a task infer its settings (keys) from its data, and describe the data so that its owner can check it.

    A new simulation calls `for_new_run`, `resolved` and `for_simulation`, in that order, and stores the resulting keys.

    Attributes:
        reading_keys: The keys that `for_new_run` fills in. `umbel site --check` prints their values, so that a site's
            operator can pass them to a server that has no data.
        split_keys: The keys that say how the data is split. They are dropped when a model is scored on other data.
        unsplit_values: The values that split keys take for such scoring, where their defaults would still split.
    """

    reading_keys: ClassVar[tuple[str, ...]] = ()
    split_keys: ClassVar[frozenset[str]] = frozenset()
    unsplit_values: ClassVar[Mapping[str, Any]] = {}

    _conventions: int = CONVENTIONS

    @property
    def conventions(self) -> int:
        """The version of the rules by which the run trains. A stored run keeps the one that it began with."""
        return self._conventions

    @classmethod
    def takes_accept(cls, options: Mapping[str, Any]) -> bool:
        """Return whether a new run with these `[task]` keys gets the key `accept`, so that findings can stop it.

        Args:
            options: The task's keys.
        """
        return False

    def for_new_run(self) -> Self:
        """Return a copy of the task with settings for decoding its files, such as a pixel range, inferred from them.

        Only a new run calls this hook, so a stored run goes on reading its files as it did at first.
        """
        return self

    def resolved(self) -> Self:
        """Return a copy of the task with the settings that depend on the data filled in, such as the class names.

        Only the server calls this hook. The sites receive the filled-in settings.
        """
        return self

    def for_simulation(self) -> Self:
        """Return a copy of the task with defaults that only a new simulation needs, such as a test split's share."""
        return self

    @classmethod
    def recognise(cls, path: Path) -> dict[str, Any]:
        """Infer task settings from a site's data files, so that `umbel site --check` can read them with no experiment.

        Args:
            path: The site's `task.path`.
        """
        return {}

    def layout_advice(self) -> str:
        """Return a sentence on how the files should be laid out. It is added to the error that no data was found."""
        return ""

    def class_members(self, data: "Data") -> Mapping[str, NDArray[Any]]:
        """Return, for each class's name, a boolean array that marks the examples of that class.

        Umbel then logs each site's class counts. With `example_thumbnail` it also draws a contact sheet.

        Args:
            data: What `load` returned.
        """
        return {}

    def example_thumbnail(self, example: Any) -> Image.Image | None:
        """Return an image of one example as the model sees it, for the contact sheet, or None for no sheet.

        Args:
            example: One item of `Data.examples`.
        """
        return None

    def positive_class_name(self) -> str:
        """Return the name of the class that a two-class task's sensitivity and F1 refer to, for the log, or ""."""
        return ""

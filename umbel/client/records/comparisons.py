"""How often a real site has said whether its rare categories are among those that a server has listed.

Each answer tells one bit about labels that the site withholds, so a server that asked with ever new lists could spell
them out.
"""

import hashlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path

from umbel.client.records.store import storage_errors
from umbel.common.storage.files import PRIVATE, safe_name
from umbel.common.storage.state import load_state, save_state

logger = logging.getLogger(__name__)

COMPARISONS_FORMAT = 1
MOST_LISTS = 3  # for each column, which lets a study be mended twice


class LabelQuestions:
    """The lists of labels that one of a site's data sets has been compared with, kept in the site's `state` folder."""

    def __init__(self, state: Path, data_set: str | None) -> None:
        name = "task" if data_set is None else f"data-{safe_name(data_set)}"
        self._path = state / "compared" / f"{name}.safetensors"
        with storage_errors():
            self._asked = load_state(self._path, version=COMPARISONS_FORMAT) if self._path.exists() else {}

    def may_answer(self, column: str, labels: Sequence[str]) -> bool:
        """Return whether the site may compare a column with this list, and record the list before it does."""
        asked = self._asked.get(column, "").split()
        question = hashlib.sha256(json.dumps(labels).encode()).hexdigest()
        if not labels or question in asked:
            return True
        if len(asked) >= MOST_LISTS:
            logger.warning(
                "%r has been compared with %d lists of categories, so its rare ones now count as unknown to the study. "
                "The study can list them in task.categories. To allow more comparisons, delete %s.",
                column,
                MOST_LISTS,
                self._path,
            )
            return False
        self._asked[column] = " ".join([*asked, question])
        with storage_errors():
            save_state(self._path, self._asked, version=COMPARISONS_FORMAT, mode=PRIVATE)
        return True

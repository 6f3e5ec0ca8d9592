"""What the study and the site have declared about a column's values."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Meaning:
    """All that is declared about one column. A column about which nothing is declared is typed by its cells.

    Attributes:
        is_identifier: The column names the site or the patient, so its cells are text and are never respelt.
        is_text: Its cells are categories, even if they are numbers.
        is_number: The model takes or predicts it as a number.
        is_outcome: It holds the class or the event.
        listed: The values that the study expects. They are never missing.
        is_settled: A run has fixed the column's categories, so no further value is inferred.
        missing: The study's codes for an unknown value.
        own_missing: The site's codes for an unknown value, as its file has them.
        respelt: The study's value for each of the file's values that differs.
        scale: The factor that gives the study's unit.
        offset: What is added after that factor.
    """

    is_identifier: bool = False
    is_text: bool = False
    is_number: bool = False
    is_outcome: bool = False
    listed: Collection[str] = ()
    is_settled: bool = False
    missing: Collection[str] = ()
    own_missing: Collection[str] = ()
    respelt: Mapping[str, str] = field(default_factory=dict)
    scale: float = 1.0
    offset: float = 0.0

    @property
    def is_converted(self) -> bool:
        return self.scale != 1 or self.offset != 0

    @property
    def words(self) -> list[str]:
        """Every value that is named for this column, in the file's spelling or in the study's."""
        return [*self.listed, *self.missing, *self.own_missing, *self.respelt]

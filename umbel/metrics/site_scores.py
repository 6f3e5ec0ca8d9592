"""The payload that goes with a site's metrics."""

from typing import Annotated

from pydantic import Field

from umbel.common.wire.details import Details
from umbel.data.tables.cells import Cells, Count
from umbel.metrics.intervals import Interval, intervals_of, patients_of

__all__ = ["ScoreDetails", "intervals_of", "patients_of"]


class ScoreDetails(Details):
    """The payload of a reply with scores. Its keys are the metrics' names with their prefixes."""

    causes: dict[str, Annotated[str, Field(max_length=200)]] = Field(default_factory=dict)
    # By the name of an AUROC. It is None where the site may not tell its counts.
    histograms: dict[str, list[tuple[Cells, Cells]] | None] = Field(default_factory=dict)
    intervals: dict[str, Interval] = Field(default_factory=dict)
    test_examples: Count | None = None

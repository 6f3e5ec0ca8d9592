"""The description of a cohort, as cohort.json and `umbel stats --json` have it."""

from typing import Literal

from pydantic import BaseModel

COHORT_FORMAT = 1


class Share(BaseModel):
    """The rows that have one level of a variable, and their percentage of the rows in which the variable is filled."""

    count: int
    percent: float | None


class Summary(BaseModel):
    """One variable in one group, or overall.

    Attributes:
        count: The rows in which the variable is filled.
        missing: The other rows.
        quartiles: The first quartile, the median and the third quartile. Only a simulation without masks has them.
        levels: Each level's share. A level that is withheld has None.
    """

    count: int
    missing: int
    mean: float | None = None
    std: float | None = None
    quartiles: tuple[float, float, float] | None = None
    levels: dict[str, Share | None] = {}


class Characteristic(BaseModel):
    """One variable of the baseline table.

    Attributes:
        kind: A `binary` variable is a column of zeros and ones.
        counted: The value in the user's table that a binary variable's ones stand for, such as the event's code.
        overall: The summary over all groups, or None if the variable is withheld.
        groups: The summary in each of the cohort's groups, in their order.
        smd: The absolute standardised difference. With more than two groups it is the mean over their pairs.
        largest_smd: The largest of those pairs' differences.
        withheld: Why the variable has no summaries, if it has none.
    """

    name: str
    kind: Literal["number", "binary", "category"]
    counted: str = "1"
    overall: Summary | None = None
    groups: list[Summary] = []
    smd: float | None = None
    largest_smd: float | None = None
    withheld: str = ""


class Group(BaseModel):
    """The rows that have one value of the grouping column. The `name` is None for those that have no value."""

    name: str | None
    rows: int


class Curve(BaseModel):
    """One group's Kaplan-Meier curve. Each list has an entry for each interval, which ends at its entry in `times`.

    Attributes:
        rows: The group's size.
        total_events: All the group's events, also those after the last interval.
        at_risk: The rows that are still followed when the interval begins.
        survival: The estimate at the interval's end, with its 95% interval from `lower` to `upper`. Those two are
            empty if some patients have several rows, since Greenwood's variance takes the rows as independent.
        median: The median time, with its 95% interval. Each is None if the curve or its band stays over one half.
    """

    group: str
    rows: int
    total_events: int
    times: list[float]
    at_risk: list[int]
    events: list[int]
    censored: list[int]
    survival: list[float]
    lower: list[float]
    upper: list[float]
    median: float | None
    median_lower: float | None
    median_upper: float | None


class LogRank(BaseModel):
    """The log-rank test of all the groups, with each of `strata` sites as a stratum."""

    chi_squared: float
    degrees_of_freedom: int
    p_value: float
    strata: int


class Survival(BaseModel):
    """The survival curves of a cohort.

    Attributes:
        time: The name of the column with the times.
        resolution: Whether the times are the rows' own, those of a public grid, or what is left of that grid once its
            small intervals have been merged.
    """

    time: str
    resolution: Literal["exact", "grid", "merged"]
    curves: list[Curve]
    log_rank: LogRank | None


class Cohort(BaseModel):
    """The rows that a study uses, for training and for testing together.

    Attributes:
        sites: The sites whose patients are covered. It is empty for a simulation of a table that names no sites.
        declined: Each site that is not covered, with the reason.
        problem: Why nothing is described, if nothing is. All the counts are None then.
        left_out: The rows that the study doesn't use, because they lack the outcome or an input that it requires.
        complete_rows: The used rows in which every input is filled, or None if a site withholds that count.
        outcomes: The rows of each class, or of "event" and "censored". It is empty if there are none to tell.
        by: The column that the groups are of.
        by_site: Whether that column names the sites, or None if the stored cohort doesn't say.
        least: The largest `policy.min_cell_size` of the sites, or 1 in a simulation.
    """

    format: int = COHORT_FORMAT
    sites: list[str] = []
    declined: dict[str, str] = {}
    problem: str = ""
    rows: int | None = None
    patients: int | None = None
    left_out: int | None = None
    complete_rows: int | None = None
    outcomes: dict[str, int] = {}
    by: str | None = None
    by_site: bool | None = None
    least: int = 1
    groups: list[Group] = []
    baseline: list[Characteristic] = []
    survival: Survival | None = None

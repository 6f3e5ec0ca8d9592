"""The fixed list of failures that a site may report. What caused one stays in the site's own log."""

from enum import Enum

from umbel.common.errors import UsageError

_SEE_LOG = "the site's own log says more"


class Failure(Enum):
    """The fixed list of errors that a site may report to the server, in place of free text that could quote its data.

    A member's name is sent, and its value is the message that the server shows.
    """

    OTHER = "it failed; the site's own log says why"
    AWAITS_APPROVAL = "its operator has yet to approve this run, with `umbel site --pending` and then `--approve ID`"
    SITE_FILE = "its site.toml needs attention; its log says why"
    LEFT = "its operator has taken it out of the federation"
    STORAGE = "its state folder is full or can't be written"
    INSTRUCTION = f"it can't read the instruction; {_SEE_LOG}"
    DIVERGED = "its answer turned NaN or infinite, so it keeps its last good state; if it trains, lower train.lr"
    UNREPEATABLE = "it can't give its input to this secure sum again, and gives no second one"
    AHEAD = "it has gone on to later rounds of this run, and no longer has its state from the coordinator's round"
    SCORES_WITHHELD = "policy.figures: its scores stay at the site"
    STATISTICS_WITHHELD = "its policy, or this run's kind of privacy or split, lets no statistics leave it"
    SITE_UNDER_MASKS = "a table by site would show its own sums, which this run masks"
    # The rest depend on the data, so a run that hides a part of the site gets OTHER in their place.
    DATA = f"its data or its model doesn't suit this experiment; {_SEE_LOG}"
    NO_TRAINING_DATA = "it has no training data"
    TOO_FEW_PATIENTS = "it has fewer patients for this than its policy.min_cell_size"
    TOO_MANY_COEFFICIENTS = "it has too few patients for so many coefficients (policy.max_coefficients_per_patient)"
    RARE_OUTCOME = "it has an outcome for fewer patients than its policy.min_cell_size, which only a secure sum hides"
    RARE_LEVEL = (
        "it has an input's value for fewer patients than its policy.min_cell_size, which only a secure sum hides"
    )
    SMALL_GROUP = "a group there has fewer patients, events or censorings than its policy.min_cell_size"
    FEW_HELD_OUT = "it, or a group there, has fewer test patients than its policy.min_cell_size; set task.test_share=0"
    NEAR_EARLIER_GROUP = f"a group there differs by a few patients from one that it has described before; {_SEE_LOG}"
    OTHER_TEST_PATIENTS = "the two runs have different test patients there"
    PATIENTS_UNKNOWN = "its task names no patients, and its own file doesn't say task.one_row_per_patient = true"
    UNKNOWN_CLASS = f"it has a class that is not among task.classes; {_SEE_LOG}"
    IDENTIFIER = f"a column's values each belong to about one patient, so it is no category; {_SEE_LOG}"
    PATIENT_IN_BOTH_SPLITS = f"it has a patient in both the training and the test split; {_SEE_LOG}"


class DataError(UsageError):
    """A fault in a site's data. The message may quote a record, so a real site sends only the code `failure`.

    The error's own `code` is that failure's name, unless a more exact one is given.
    """

    def __init__(self, message: str, failure: Failure = Failure.DATA, *, code: str = "") -> None:
        super().__init__(message, code=code or failure.name.lower().replace("_", "-"))
        self.failure = failure

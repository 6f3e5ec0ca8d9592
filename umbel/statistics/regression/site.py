"""A site's part in Newton's method: its sums, and the guards that keep those from describing a few patients."""

import logging
from functools import cached_property

import numpy as np

from umbel.common.errors import WireError
from umbel.common.failures import Failure
from umbel.statistics.regression.families import Derivatives, GeneralisedLinear, with_own_intercept
from umbel.statistics.regression.model import LARGEST_COEFFICIENT, OVERFLOW, Asked, Regression, Sums, stacked
from umbel.statistics.solver import Array, Arrays, Guards, SiteRows, SolverSite, are_few, few_stand_out

logger = logging.getLogger(__name__)


class NewtonSite(SolverSite):
    """Computes the sums of a regression on one site's rows, for the fit on all rows and that on the complete ones."""

    def __init__(self, regression: Regression, rows: SiteRows, guards: Guards | None) -> None:
        self._regression = regression
        self._rows = rows
        self._guards = guards
        self._complete = regression.design.are_complete(rows.inputs)

    def objection(self) -> Failure | None:
        return self._too_many_coefficients(self._rows) or self._small_group(self._rows) or self._small_rest()

    def answer(self, question: Arrays) -> Arrays:
        asked, coefficients = self._checked(question)
        of_all = self._sums(self._rows, asked[0], coefficients[0])
        if asked[1] is Asked.NOTHING:
            of_complete = self._regression.no_sums()
        elif asked[1] is Asked.GAPS or self._withholds_complete_rows:
            flags = [0, 0, not self._complete.all(), self._withholds_complete_rows]
            of_complete = self._regression.no_sums()._replace(sizes=np.array(flags))
        else:
            of_complete = self._sums(self._rows.take(self._complete), asked[1], coefficients[1])
        return stacked([of_all, of_complete])

    def _checked(self, question: Arrays) -> tuple[list[Asked], Array]:
        """Return what is asked for each fit, and its coefficients. Huge ones could give one patient all the weight."""
        try:
            asked = [Asked(each) for each in question["asked"].reshape(2).tolist()]
            coefficients = question["coefficients"].astype(np.float64).reshape(2, *self._regression.shape)
        except (KeyError, ValueError):
            raise WireError("its question is not one of this regression") from None
        bound = np.finfo(np.float32).max if self._regression.is_least_squares else LARGEST_COEFFICIENT
        if not (np.abs(coefficients) <= bound).all():
            raise WireError("its coefficients are larger than a site takes")
        return asked, coefficients

    def _sums(self, rows: SiteRows, asked: Asked, coefficients: Array) -> Sums:
        regression = self._regression
        nothing = regression.no_sums()
        if asked is Asked.NOTHING or not len(rows.inputs):
            return nothing
        design = regression.design.matrix(rows.inputs)
        patients, patient_of_row = np.unique(rows.patients, return_inverse=True)
        counts = nothing._replace(
            sizes=np.array([len(design), len(patients), 1, 0]),
            totals=design.sum(0),
            squares=np.einsum("ij,ij->j", design, design),
            events=regression.family.events(rows.targets).T @ design,
        )
        try:
            with np.errstate(all="ignore"):
                deviance, score, matrix, row_scores = self._derivatives(design, rows.targets, coefficients, asked)
        except np.linalg.LinAlgError:  # the weights are not finite
            return counts._replace(deviance=np.array(OVERFLOW))
        if row_scores is not None:
            patient_scores = np.zeros((len(patients), len(score)))
            np.add.at(patient_scores, patient_of_row, row_scores)
            matrix = patient_scores.T @ patient_scores
        if not all((np.abs(each) < OVERFLOW).all() for each in (deviance, score, matrix)):
            return counts._replace(deviance=np.array(OVERFLOW))
        return counts._replace(deviance=np.array(deviance), score=score, matrix=matrix[np.triu_indices(len(score))])

    def _derivatives(self, design: Array, targets: Array, coefficients: Array, asked: Asked) -> Derivatives:
        family = self._regression.family
        by_row = asked is Asked.PATIENT_SCORES
        if self._regression.site_intercepts and isinstance(family, GeneralisedLinear):
            return with_own_intercept(family, design, targets, coefficients, by_row=by_row)
        return family.derivatives(design, targets, coefficients, by_row=by_row)

    @cached_property
    def _withholds_complete_rows(self) -> bool:
        """Whether the sums over the complete rows would expose a few patients.

        The server can subtract them from the sums over all rows, so the incomplete rows are held to the same rules.
        """
        if self._guards is None or self._complete.all():
            return False
        least = self._guards.policy.min_cell_size
        for rows in (self._rows.take(self._complete), self._rows.take(~self._complete)):
            if are_few(rows.patients, least) or (len(rows.inputs) and self._small_group(rows)):
                return True
        return bool(self._complete.any() and self._too_many_coefficients(self._rows.take(self._complete)))

    def _too_many_coefficients(self, rows: SiteRows) -> Failure | None:
        """With nearly as many coefficients as patients, the sums can be solved for the rows."""
        if self._guards is None:
            return None
        policy = self._guards.policy
        if are_few(rows.patients, policy.min_cell_size):
            return Failure.TOO_FEW_PATIENTS
        coefficients = self._regression.family.equations * self._regression.design.usual_coefficients
        if coefficients > policy.max_coefficients_per_patient * len(np.unique(rows.patients)):
            return Failure.TOO_MANY_COEFFICIENTS
        return None

    def _small_rest(self) -> Failure | None:
        """Object if the table's statistics, less the fit's sums, would be the records of a few patients."""
        if (guards := self._guards) is None:
            return None
        if 0 < guards.held_out < guards.least_in_sums:
            return Failure.FEW_HELD_OUT
        if guards.has_changed and not guards.held_out:
            logger.warning(
                "The study's rows differ by fewer than %d patients from those that the site has described before. To "
                "fit them anyway, which would show those patients, delete described/ in the site's state.",
                guards.policy.min_cell_size,
            )
            return Failure.NEAR_EARLIER_GROUP
        return None

    def _small_group(self, rows: SiteRows) -> Failure | None:
        """Object to a rare level or outcome, since the sums include the total of each input over its patients."""
        if self._guards is None or (least := self._guards.least_in_sums) == 1:
            return None
        family = self._regression.family
        classes = family.events(rows.targets).T > 0
        if few_stand_out(family.outcome_values(rows.targets), rows.patients, least) or any(
            are_few(rows.patients[members], least) for members in classes
        ):
            return Failure.RARE_OUTCOME
        if any(few_stand_out(column, rows.patients, least) for column in self._regression.design.matrix(rows.inputs).T):
            return Failure.RARE_LEVEL
        return None

"""Newton's method as a solver. The server fits all the rows and, beside them, the complete cases."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from umbel.common.storage.state import State
from umbel.statistics.regression.estimates import estimates_of
from umbel.statistics.regression.fit import FIT_NOTE, Fit
from umbel.statistics.regression.iteration import Iteration, Progress
from umbel.statistics.regression.model import (
    ALL_ROWS,
    COMPLETE_ROWS,
    MOST_COLUMNS,
    MOST_ROUNDS,
    OVERFLOW,
    Asked,
    Regression,
    Sums,
    stacked,
    sums_of,
)
from umbel.statistics.regression.site import NewtonSite
from umbel.statistics.solver import Arrays, Coverage, FitError, Guards, SiteRows, Solver, SolverServer

_NOTHING_FILLED = "no cell is missing"


class Newton(Solver):
    """Fits a regression exactly. The sites send the likelihood's derivatives, whose totals are those of pooled rows."""

    title = "Newton's method"
    sends = (
        "a regression's sums over its training rows: its counts of rows, patients and events, each input's total and "
        "that among the events, and the weighted sum of each pair of inputs"
    )

    def __init__(self, build_regression: Callable[[], Regression], *, depends_on_sites: bool) -> None:
        self._build_regression = build_regression
        self.depends_on_sites = depends_on_sites

    @cached_property
    def _regression(self) -> Regression:
        return self._build_regression()

    @property
    def most_rounds(self) -> int:
        return MOST_ROUNDS

    def why_too_large(self) -> str:
        equations, width = self._regression.shape
        if equations * width <= MOST_COLUMNS:
            return ""
        return f"This regression has {equations * width:,} columns, and Newton's method takes {MOST_COLUMNS:,}."

    def parts(self, question: Arrays) -> Arrays:
        return stacked([self._regression.no_sums()] * 2)

    def at_site(self, rows: SiteRows, guards: Guards | None) -> NewtonSite:
        return NewtonSite(self._regression, rows, guards)

    def at_server(self) -> "NewtonServer":
        return NewtonServer(self._regression)


class NewtonServer(SolverServer):
    """The server's side of Newton's method."""

    def __init__(self, regression: Regression) -> None:
        self._regression = regression
        self._main = Iteration(regression)
        self._complete = Iteration(regression)
        self._complete.progress.asked = Asked.GAPS
        self._rounds = 0
        self._complete_rows: int | None = None  # unknown if a site withholds its number

    @property
    def is_done(self) -> bool:
        return all(fit.progress.asked == Asked.NOTHING for fit in (self._main, self._complete))

    def question(self) -> Arrays:
        fits = self._main, self._complete
        return {
            "asked": np.array([int(fit.progress.asked) for fit in fits]),
            "coefficients": np.stack([fit.full_coefficients() for fit in fits]),
        }

    def advance(self, total: Arrays) -> dict[str, float]:
        self._rounds += 1
        main = self._main
        if main.progress.asked != Asked.NOTHING:
            main.advance(sums_of(ALL_ROWS, total))
        if self._complete.progress.asked != Asked.NOTHING:
            self._advance_complete_cases(sums_of(COMPLETE_ROWS, total))
        if self._rounds >= MOST_ROUNDS and not self.is_done:
            problem = f"Newton's method has not converged in {MOST_ROUNDS} rounds."
            if not main.progress.has_converged:
                raise FitError(f"{problem} Look for extreme values, or set task.penalty = 1.", code="not-converged")
            self._complete.give_up(problem)
        if main.progress.deviance >= OVERFLOW:
            return {}
        return {"train_loss": float(f"{main.progress.deviance / 2 / main.progress.sizes[0]:.7g}")}

    def _advance_complete_cases(self, sums: Sums) -> None:
        """Take a step of the complete-case fit. That fit only checks the model's own, so it never stops a run.

        Its sums are asked for only once no site withholds them. Otherwise their masked total would lack that site, and
        the total over all rows, less this one, would be the site's own sums.
        """
        rows, _, sites, withheld = sums.sizes.tolist()
        if withheld:
            self._complete.give_up("A site's complete or incomplete rows are too few for its least sizes.")
            return
        if self._complete.progress.asked == Asked.GAPS:
            if sites:
                self._complete.progress.asked = Asked.DERIVATIVES
            else:
                self._complete.give_up(_NOTHING_FILLED)
            return
        self._complete_rows = rows
        try:
            self._complete.advance(sums)
        except FitError as error:
            self._complete.give_up(str(error).partition(". ")[0].removesuffix(".") + ".")

    def write_into(self, model: nn.Module) -> None:
        """Set a linear layer's weights. Its inputs mark no missing category, so that one's coefficient is the base."""
        assert isinstance(model, nn.Linear)
        design = self._regression.design
        full = self._main.full_coefficients()
        for levels, missing in design.factors.values():
            full[:, levels] -= full[:, [missing]]
            full[:, 0] += full[:, missing]
        if model.out_features > len(full):  # with several classes, the first one has a logit of zero
            full = np.vstack([np.zeros(design.width), full])
        with torch.no_grad():
            model.weight.copy_(torch.from_numpy(full[:, 1 : design.starts[-1]]))
            if model.bias is not None:
                model.bias.copy_(torch.from_numpy(full[:, 0]))

    def notes(self, coverage: Coverage) -> dict[str, str]:
        regression = self._regression
        complete = self._complete.progress
        fit = Fit(
            family=regression.family.name,
            ratio=regression.family.ratio,
            converged=self._main.progress.has_converged,
            rounds=self._rounds,
            penalty=regression.penalty,
            site_intercepts=regression.site_intercepts,
            sites=list(coverage.sites),
            declined=dict(coverage.declined),
            estimates=estimates_of(regression, self._main.progress),
            complete_cases=estimates_of(regression, complete) if complete.has_converged else None,
            notes=[*self._notes_on_errors(), *self._notes_on_inputs()],
        )
        return {FIT_NOTE: fit.model_dump_json()}

    def _notes_on_errors(self) -> Iterator[str]:
        regression = self._regression
        progress = self._main.progress
        if not progress.has_converged:
            yield "The fit has not converged, so it has no ratios and no standard errors."
        elif regression.penalty:
            yield "The ridge penalty shrinks the coefficients towards zero, so they have no usual standard errors."
        elif progress.has_repeated_patients:
            yield "Some patients have several rows, so the standard errors are robust ones, clustered by patient."
        elif progress.is_robust:
            yield "The counts vary more than Poisson's law allows, so the standard errors are robust ones."
        if regression.site_intercepts:
            yield "Each site has an intercept of its own. The one shown, which predictions use, fits all together."
        elif not regression.family.has_intercept and progress.sizes[2] > 1:
            yield "The fit is stratified by site: each has its own baseline hazard. Ties are handled by Efron's method."

    def _notes_on_inputs(self) -> Iterator[str]:
        design = self._regression.design
        progress = self._main.progress
        constant = [column for column in range(1, design.width) if not design.is_level(column)]
        if constant := [column for column in constant if column not in progress.estimated]:
            named = ", ".join(map(design.name_of, constant))
            yield f"These columns have one value only, and so no coefficient: {named}."
        if (reason := self._complete.progress.given_up) == _NOTHING_FILLED:
            return
        known = "Not all" if self._complete_rows is None else f"{self._complete_rows:,} of the"
        yield (
            f"{known} {progress.sizes[0]:,} rows are complete. A missing number is filled in with the mean, and a "
            "missing category is a level of its own where it can be estimated. That biases coefficients and shrinks "
            "their errors."
        )
        if reason:
            yield f"There is no complete-case fit to compare. {reason}"

    def state(self) -> State:
        fits = [asdict(fit.progress) | {"asked": int(fit.progress.asked)} for fit in (self._main, self._complete)]
        stored = [
            {name: torch.tensor(each) if isinstance(each, np.ndarray) else each for name, each in fit.items()}
            for fit in fits
        ]
        return {"fits": stored, "rounds": self._rounds, "complete_rows": self._complete_rows}

    def restore(self, state: State) -> None:
        for fit, stored in zip((self._main, self._complete), state["fits"], strict=True):
            fields = {name: each.numpy().copy() if isinstance(each, Tensor) else each for name, each in stored.items()}
            fit.progress = Progress(**fields)  # type: ignore[arg-type]
        self._rounds = state["rounds"]
        self._complete_rows = state["complete_rows"]

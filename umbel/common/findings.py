"""Findings: what a reader or a check has noticed in the user's data, shown all at once before any work begins."""

import logging
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import tomli_w

from umbel.common.errors import UsageError

logger = logging.getLogger(__name__)

_MOST_SHOWN = 30  # a table of thousands of columns can have thousands of findings


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One thing that was noticed in the data.

    A finding either tells a fact that leaves the result right, or stops the run because the result could be wrong.

    Attributes:
        code: A short name for the kind of finding, such as "likely-missing-code".
        found: What was found, as whole sentences.
        where: The file, row or sites that it was found in, if that is known.
        column: The column that it is about, if it is about one.
        remedy: What settles it, with the lines to paste into the experiment or the site's file.
        stops: Whether the run stops until the user has settled or accepted it.
        acceptable: Whether `task.accept` can settle it. It can't if no right result could follow.
        setting: The key that settles it by naming the column: "ignore", "missing" or none.
        values: The numbers that `task.missing` would list.
        spellings: The values that some site must replace, each with the study's value, or with "" if that is unknown.
        lines: Lines of TOML for `[task]` that settle it, once the user has confirmed or completed them.
        sites: The sites that differ from the others, if that is what was found.
        patients: How many patients it rests on, if it is about some of them. A real site's least sizes go by this.
    """

    code: str
    found: str
    where: str = ""
    column: str = ""
    remedy: str = ""
    stops: bool = False
    acceptable: bool = True
    setting: str = ""
    values: tuple[float, ...] = ()
    spellings: tuple[tuple[str, str], ...] = ()
    lines: tuple[str, ...] = ()
    sites: tuple[str, ...] = ()
    patients: int | None = None

    @property
    def key(self) -> str:
        """The entry of `task.accept` that accepts this finding and no other column's, such as "id-as-input:number"."""
        return f"{self.code}:{self.column}" if self.column else self.code

    def is_accepted(self, accepted: Collection[str]) -> bool:
        """Return whether `task.accept` lists this finding, by its code alone or by its code and its column."""
        return self.acceptable and (self.code in accepted or self.key in accepted)

    def __str__(self) -> str:
        place = f"{self.where}: " if self.where else ""
        return f"{place}{self.found} {self.remedy}".strip()


class Unsettled(UsageError):
    """Raised for the findings that stop a run. The error's `code` is that of the first one.

    Attributes:
        findings: Every finding that stops the run.
    """

    def __init__(self, findings: Iterable[Finding]) -> None:
        self.findings = list(findings)
        shown = self.findings[:_MOST_SHOWN]
        lines = ["The data could give a wrong result, so Umbel has stopped before any work."]
        for each in shown:
            lines += [f"- {each} [{each.code}]", *(f"    {line}" for line in each.lines)]
        if len(self.findings) > len(shown):
            lines.append(f"`umbel stats` lists the other {len(self.findings) - len(shown)}.")
        if keys := settling_keys(shown):
            lines += ["To follow this advice, add under [task]:", *(f"    {line}" for line in toml_lines(keys))]
        if harmless := list(dict.fromkeys(each.key for each in shown if each.acceptable)):
            lines.append("If you have checked a finding and it is harmless, list it under [task] instead:")
            lines += [f"    {line}" for line in toml_lines({"accept": harmless})]
        super().__init__("\n".join(lines), code=self.findings[0].code)

    def __reduce__(self) -> tuple[type["Unsettled"], tuple[list[Finding]]]:
        return type(self), (self.findings,)


def settling_keys(findings: Iterable[Finding]) -> dict[str, Any]:
    """Return the values of `task.ignore` and `task.missing` that would settle as many of the findings as they can."""
    findings = list(findings)
    ignored = dict.fromkeys(each.column for each in findings if each.setting == "ignore")
    missing = {
        each.column: [int(value) if value == int(value) else value for value in each.values]
        for each in findings
        if each.values and each.column not in ignored
    }
    return {key: value for key, value in (("ignore", list(ignored)), ("missing", missing)) if value}


def toml_lines(keys: Mapping[str, Any], prefix: str = "") -> list[str]:
    """Return one line of TOML for each list in `keys`, with dotted keys, so that the lines fit into any section."""
    lines = []
    for key, value in keys.items():
        name = prefix + tomli_w.dumps({key: 0}).removesuffix(" = 0\n")
        if isinstance(value, Mapping):
            lines += toml_lines(value, f"{name}.")
        else:
            items = (tomli_w.dumps({"_": each}).removeprefix("_ = ").removesuffix("\n") for each in value)
            lines.append(f"{name} = [{', '.join(items)}]")
    return lines


def settle(findings: Iterable[Finding], accepted: Collection[str]) -> list[Finding]:
    """Log the findings that only tell, and raise `Unsettled` for those that stop the run and are not `accepted`.

    Return the findings that would have stopped the run, and that the user has accepted.
    """
    distinct = list(dict.fromkeys(findings))
    for finding in [each for each in distinct if not each.stops][:_MOST_SHOWN]:
        logger.warning("%s", finding, extra={"code": finding.code})
    stopping = [each for each in distinct if each.stops]
    if unsettled := [each for each in stopping if not each.is_accepted(accepted)]:
        raise Unsettled(unsettled)
    return stopping

"""The description of a conflict between a run's settings, with its fix, and the error that lists all conflicts."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from umbel.common.errors import UsageError

# Overrides by dotted key, as `--set` takes them, where None unsets a key. A remedy that is not just a change of
# settings, or needs values that only the user knows, is given in words.
Fix = Mapping[str, Any] | str


@dataclass(frozen=True)
class Conflict:
    """Settings that can't be used together, and how to change them.

    Attributes:
        code: The name of the rule, for programs and tests to check.
        reason: A sentence that says why the settings don't combine.
        fix: The nearest change that removes the conflict. It never gives up a privacy unit or secure aggregation.
        alternative: Another change that removes the conflict, or "" for none.
        liftable: Whether the combination can run and is refused only for its theory, so that
            `simulation.allow_unsound` lets it pass. A rule that protects data or a guarantee is never liftable.
    """

    code: str
    reason: str
    fix: Fix
    alternative: Fix = ""
    _: KW_ONLY
    liftable: bool = False

    def __str__(self) -> str:
        remedies = ", or ".join(_in_words(fix) for fix in (self.fix, self.alternative) if fix)
        message = f"{self.reason} The nearest sound choice is {remedies}."
        if self.liftable:
            message += " To simulate it anyway, set simulation.allow_unsound=true."
        return message


class UnsoundCombination(UsageError):
    """The error raised when a run has settings that can't be used together. `conflicts` says why, with fixes."""

    def __init__(self, conflicts: Sequence[Conflict]) -> None:
        self.conflicts = list(conflicts)
        message = str(conflicts[0])
        if len(conflicts) > 1:
            message = "\n- ".join([f"These settings have {len(conflicts)} conflicts:", *map(str, conflicts)])
        super().__init__(message, code="unsound-combination")

    def __reduce__(self) -> tuple[Any, ...]:
        """Let the error pass between processes. By default it would be rebuilt from its message alone."""
        return type(self), (self.conflicts,)


def _in_words(fix: Fix) -> str:
    if isinstance(fix, str):
        return fix
    return " with ".join(f"{key}={_as_typed(value)}" for key, value in fix.items())


def _as_typed(value: Any) -> str:
    """Return a value as it is written after `--set key=`."""
    if value is None:
        return " (unset)"
    return str(value).lower() if isinstance(value, bool) else str(value)

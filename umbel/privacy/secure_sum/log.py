"""The server's durable record of a run's secure sums, and the statement of what they hid."""

from typing import Any

from umbel.common.config.schema import Config
from umbel.privacy.budget import RunLog
from umbel.privacy.secure_sum.thresholds import Thresholds

_KEY = "secure_aggregation"


class SumLog:
    """Counts a run's tries at secure aggregation, and records how the sites were secured, for the privacy statement.

    The record is in the run's status file, which unlike the checkpoint is never rolled back. So an attempt's number is
    never used twice.
    """

    def __init__(self, run: RunLog) -> None:
        self._run = run
        self.attempts = 0  # the attempts that this process has begun

    def begin(self, *, roster: str, demanded: bool, provisioned: bool) -> int:
        """Record on disk that a new try at secure aggregation begins, and return its number.

        Args:
            roster: The fingerprint of the sites' list of trusted peers, or "" if they have none.
            demanded: Whether every site's policy demands secure aggregation.
            provisioned: Whether that list has a key that its site didn't make itself.
        """
        before = self._saved()
        number = before["attempts"] + 1
        rosters = sorted({*before["rosters"], roster})
        weakest = {"demanded": before["demanded"] and demanded, "provisioned": before["provisioned"] or provisioned}
        self._run.set_status(**{_KEY: {"attempts": number, "rosters": rosters, **weakest}})
        self.attempts += 1
        return number

    def skip(self, count: int) -> None:
        """Leave the next `count` numbers unused, since attempts that the log has forgotten may have had them."""
        saved = self._saved()
        self._run.set_status(**{_KEY: saved | {"attempts": saved["attempts"] + count}})

    def describe(self, config: Config) -> list[str]:
        """Return the paragraphs of the run's privacy statement that say what the server could and could not see."""
        limits = Thresholds.of(config)
        saved = self._saved()
        beside = "" if config.privacy.on else ", counts of examples, buffers and training metrics"
        seen = (
            f"Secure aggregation: the server saw each round's sum of the updates{beside} of at least "
            f"{limits.threshold} sites. It also saw who was in it, when each answered, whether and why one failed, and "
            f"any scores that a site gave. It was sent no site's own update, as long as at most {limits.colluders} "
            "site(s) collude with it."
        )
        limit = (
            "Masks hide only what sums don't tell. Two sums over different sites can single one out, and a server that "
            "lies can do so exactly, by repeating a round without one site or with its state rolled back. Only noise "
            "stops that."
        )
        always_pinned = bool(saved["rosters"]) and all(saved["rosters"])
        reasons = {
            "the sites didn't agree on each round's survivors": not limits.lying,
            "the coordinator listed the sites' keys, and so could have invented peers": not always_pinned,
            "whoever provisioned the federation has seen keys in its roster": saved["provisioned"],
            "not every site's policy demands secure aggregation": not saved["demanded"],
        }
        if caveats := "; ".join(reason for reason, applies in reasons.items() if applies):
            return [seen, f"The masks hold against a server that follows the protocol, but {caveats}.", limit]
        return [
            seen,
            "A server that lies can't take the masks off either. Every site says that its policy demands them, and "
            f"that it has pinned the roster {' or '.join(saved['rosters'])}. Compare that by another channel.",
            limit,
        ]

    def _saved(self) -> dict[str, Any]:
        return {"attempts": 0, "rosters": [], "demanded": True, "provisioned": False} | self._run.status().get(_KEY, {})

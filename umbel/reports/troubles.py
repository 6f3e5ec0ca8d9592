"""What went wrong in a run, in the few words that a row of a table has room for."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from umbel.common.storage.metrics import IMAGINED_EPSILON, SCORED_ON
from umbel.server.folder import RunFolder

UNSOUND = "unsound: "  # begins the note of a run that simulation.allow_unsound let through
UNSCORED = "some of the sites' scores are missing or undefined"
_FAILURES = ("failed", "no fit")
_EVENTS = {
    "set aside": "updates were set aside",
    "refused": "sites refused or were turned away",
    "skipped": "sites had no data",
    "unscored": UNSCORED,
    "differs": "the code changed within the run",
    "reset": "state was reset",
    "wrapped": "the secure sum wrapped around",
}


def troubles(run: RunFolder) -> list[str]:
    """Return short notes on what a reader of a run's metrics should know, such as a failure or rejected updates."""
    status = run.status()
    state = status.get("state", "not started")
    if not run.ended_well():
        return [": ".join(filter(None, [state, status.get("message")])), *unsound_notes(status)]
    found = unsound_notes(status)
    if state == "stopped":
        found.append(status["message"])
    found += dict.fromkeys(_EVENTS[event.kind] for event in run.events() if event.kind in _EVENTS)
    last = (run.metrics() or [{}])[-1]
    if IMAGINED_EPSILON in last:
        found.append("epsilon is that of an imagined deployment (privacy.noise_cohort), and the run has no guarantee")
    if undefined := [name for name, value in last.items() if name.startswith(SCORED_ON) and value is None]:
        found.append(f"{', '.join(undefined)} ended up not finite")
    return found


def unsound_notes(status: Mapping[str, Any]) -> list[str]:
    """Return a warning for each conflict between settings that a run overrode with `simulation.allow_unsound`."""
    return [UNSOUND + reason.rstrip(".") for reason in status.get("unsound", ())]


def counted(notes: Iterable[Iterable[str]]) -> list[str]:
    """Count how many runs have each caveat, as "2 of 3 run(s): ...". All failures share the first failure's text."""
    runs = [list(own) for own in notes]
    failure = next((note for own in runs for note in own if note.startswith(_FAILURES)), "")  # shown for every failure
    counts = Counter(
        (failure if note.startswith(_FAILURES) else note).strip().rstrip(".") for own in runs for note in own
    )
    return [f"{count} of {len(runs)} run(s): {' '.join(note.split())}" for note, count in counts.items()]

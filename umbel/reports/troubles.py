"""What went wrong in a run, in the few words that a row of a table has room for."""

from collections import Counter
from collections.abc import Iterable

from umbel.common.storage.metrics import SCORED_ON
from umbel.server.folder import RunFolder

_EVENTS = {
    "set aside": "updates were set aside",
    "refused": "sites refused or were turned away",
    "skipped": "sites had no data",
    "unscored": "sites gave no scores",
    "differs": "the code changed within the run",
    "reset": "state was reset",
    "wrapped": "the secure sum wrapped around",
}


def troubles(run: RunFolder) -> list[str]:
    status = run.status()
    state = status.get("state", "not started")
    if not run.ended_well():
        return [": ".join(filter(None, [state, status.get("message")]))]
    found = [status["message"]] if state == "stopped" else []
    found += dict.fromkeys(_EVENTS[event.kind] for event in run.events() if event.kind in _EVENTS)
    last = (run.metrics() or [{}])[-1]
    if undefined := [name for name, value in last.items() if name.startswith(SCORED_ON) and value is None]:
        found.append(f"{', '.join(undefined)} ended up not finite")
    return found


def counted(notes: Iterable[Iterable[str]]) -> list[str]:
    """Join the notes on several runs, each with the number of runs that it holds for."""
    runs = [list(own) for own in notes]
    failure = next((note for own in runs for note in own if note.startswith("failed")), "")  # it stands for the rest
    counts = Counter(
        (failure if note.startswith("failed") else note).strip().rstrip(".") for own in runs for note in own
    )
    return [f"{count} of {len(runs)} run(s): {' '.join(note.split())}" for note, count in counts.items()]

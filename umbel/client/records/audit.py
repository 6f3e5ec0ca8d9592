"""A real site's own record of everything that it has sent. A line is on the disk before its message leaves."""

import contextlib
import datetime
import json
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from umbel.client.records.sent_values import SentValues
from umbel.client.request import SiteRequest
from umbel.common.errors import WireError
from umbel.common.round import Answer
from umbel.common.storage.files import append_synced
from umbel.common.storage.migrations.sites import upgrade_audit_line
from umbel.common.wire.frames import Reply, Status

AUDIT_FORMAT = 1


class Audit:
    """Writes and reads sent.jsonl in the folder `state`, which has a line for each reply that a site has sent.

    With no `site`, it reads the lines of every site name that has used the folder.
    """

    def __init__(self, state: Path, site: str | None) -> None:
        self.path = state / "sent.jsonl"
        self._site = site
        self._values = SentValues(state)

    def keep_values(self, request: SiteRequest, raw: bytes) -> None:
        """Store the values in the reply `raw`. Do so before storing the reply, which may leave after a crash."""
        if request.values:
            run = request.plan.run if request.plan else "no-run"
            request.values_file = self._values.keep(run, request.instruction.token, raw, request.values)

    def record(self, request: SiteRequest, answer: Answer, raw: bytes) -> dict[str, Any]:
        """Append a line on the outgoing reply `raw` to the site's audit log, and return that line."""
        reply = Reply.decode(raw)
        plan = request.plan
        instruction = None
        with contextlib.suppress(WireError):
            instruction = request.instruction
        line = {
            "format": AUDIT_FORMAT,
            "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "site": self._site,
            "run": plan and plan.run,
            "round": instruction and instruction.round,
            "action": instruction and instruction.action.name.lower(),
            "status": reply.status.name.lower(),
            "bytes": len(raw),
            "noised": answer.noised,
            "masked": request.masking is not None,
            "voids": answer.voids,
            "examples": reply.examples,
            "figures": list(reply.metrics),
            "reason": "" if reply.status is Status.OK else reply.reason,
            "values_file": request.values_file if reply.status is Status.OK else "",
        }
        start = "\n" if self._is_torn() else ""  # a crash may have cut the last line short
        append_synced(self.path, f"{start}{json.dumps(line)}\n")
        return line

    def replies(self, run: str | None = None) -> Iterator[dict[str, Any]]:
        """Yield the line of each reply, or of those in one `run`, with what the reply held under `values`.

        `values` is None if they were not kept, or if their file is lost. For a masked reply they are the site's own
        values before masking, and `before_masking` says so.
        """
        for line in self._lines():
            if run in (None, line["run"]):
                name = line.get("values_file")
                if name is None:  # the line is from before values were kept
                    values = None
                elif name:
                    values = self._values.read(name)
                else:
                    values = {}
                yield line | {"values": values, "before_masking": bool(values) and line["masked"]}

    def history(self) -> tuple[Counter[str], dict[str, str]]:
        """Return what the audit log shows of the site's privacy spending, to check the privacy ledger against.

        That is each run's count of noised updates and, for each way that the guarantee broke, the first run to do so.
        """
        releases = set[tuple[str, int]]()
        voids: dict[str, str] = {}
        for line in self._lines():
            if (line["action"], line["status"]) == ("train", "ok") and line["noised"]:
                releases.add((line["run"], line["round"]))  # a stored reply may have left twice
            if reason := line["voids"]:
                voids.setdefault(reason, line["run"])
        return Counter(run for run, _ in releases), voids

    def summary(self) -> str:
        """Return one sentence on the updates that have left the site, for `umbel site --check`."""
        updates = [line for line in self._lines() if (line["action"], line["status"]) == ("train", "ok")]
        if not updates:
            return "no update has left this site"
        bare = sum(not line["noised"] for line in updates)
        masked = sum(line["masked"] for line in updates)
        runs = {line["run"] for line in updates}
        return (
            f"{len(updates)} update(s) in {len(runs)} run(s), {bare} of them without noise"
            f"{f' and {masked} masked' if masked else ''}; "
            f"{decimal(sum(line['bytes'] for line in updates))}, the last at {updates[-1]['time']}. See {self.path}"
        )

    def _lines(self) -> Iterator[dict[str, Any]]:
        for raw in self.path.read_bytes().splitlines() if self.path.exists() else []:
            with contextlib.suppress(ValueError):  # cut short by a crash, so its message never left
                if self._site in (None, (line := json.loads(raw))["site"]):
                    yield upgrade_audit_line(line)

    def _is_torn(self) -> bool:
        with contextlib.suppress(OSError), self.path.open("rb") as file:
            file.seek(-1, os.SEEK_END)
            return file.read() != b"\n"
        return False

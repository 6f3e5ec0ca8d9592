"""The `umbel` command, for a site whose updates are noted by a witness that doesn't depend on the site's own records.

The file that $UMBEL_TEST_WITNESS names gets a line for each update: the instruction's token and the reply's digest.
"""

import hashlib
import json
import os
from collections import Counter
from pathlib import Path

from umbel.cli.main import main

VARIABLE = "UMBEL_TEST_WITNESS"


def unpaid_updates(witness, ledger):
    """Return how many different updates the witness saw, and how many of them lack a ledger line of their own."""
    updates = Counter(line.split()[0] for line in set(witness.read_text().splitlines()))
    committed = ledger.path.read_bytes()[: ledger.head()["bytes"]]
    charges = Counter(json.loads(line)["release_id"].partition("-")[0] for line in committed.splitlines())
    return updates.total(), (updates - charges).total()


def answer_and_note(site, instruction, body):
    raw = honest(site, instruction, body)
    read = Instruction.decode(instruction)
    reply = Reply.decode(raw)
    if read.action is Action.TRAIN and reply.status is Status.OK:
        with Path(os.environ[VARIABLE]).open("a") as file:
            file.write(f"{read.token.hex()} {hashlib.sha256(reply.payload).hexdigest()}\n")
    return raw


if __name__ == "__main__":
    from umbel.client.site import Site
    from umbel.common.wire.frames import Action, Instruction, Reply, Status

    honest = Site.answer
    Site.answer = answer_and_note
    main()

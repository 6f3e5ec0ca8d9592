"""The `umbel` command, for a site that dies or stalls between making one reply and sending it.

A file in the site's folder, named as in `die-UNMASK-2` or `stall-TRAIN-1`, gives the action and the round.
"""

import os
import signal
import sys
import time
from pathlib import Path

from umbel.cli.main import main


def answer_and_maybe_stop(site, instruction, body):
    reply = honest(site, instruction, body)
    read = Instruction.decode(instruction)
    die, stall = (Path(sys.argv[-1], f"{fate}-{read.action.name}-{read.round}") for fate in ("die", "stall"))
    if die.exists():
        die.unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    while stall.exists():
        stall.with_name("stalling").touch()
        time.sleep(0.05)
    return reply


if __name__ == "__main__":
    from umbel.client.site import Site
    from umbel.common.wire.frames import Instruction

    honest = Site.answer
    Site.answer = answer_and_maybe_stop
    main()

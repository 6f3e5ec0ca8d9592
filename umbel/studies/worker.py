"""Carries out one run of a study in a process of its own, or in a worker of Ray's."""

import json
import logging
import os
import sys
from pathlib import Path

from umbel.common.preload import preload


def carry_out(job_json: str) -> None:
    """Run the job that `job_json` describes, in the working folder and with the import path of the study."""
    given = json.loads(job_json)
    sys.path += [folder for folder in given["search"] if folder not in sys.path]
    os.environ["HOME"] = given["home"]  # Ray sets an empty home, and pretrained models are cached in the user's
    os.chdir(given["folder"])
    from umbel.studies.jobs import Job

    Job(Path(given["path"]), given["source"], given["changes"]).carry_out()


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("umbel").setLevel(logging.INFO)
    preload("umbel.studies.jobs")
    carry_out(Path(sys.argv[1]).read_text(encoding="utf-8"))

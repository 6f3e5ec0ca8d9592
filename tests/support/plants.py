"""Hospitals' tables and folders with unique names, ids and values planted in them, and the search for those."""

import re
import struct
from pathlib import Path

import numpy as np

from .hospitals import write_patients
from .provisioned import COLUMNS, patients, table_keys

MARK = b"zqx"  # in every planted text, and in nothing that Umbel writes
DOSE = 7731.625  # one patient's, in a column in which everyone else has 0
OFFERED = (*COLUMNS, "diagnosis", "dose")
SITE_KEYS = table_keys(OFFERED) | {"task.one_row_per_patient": None, "task.provider_column": "patient"}


def planted_table(site, seed, count=120):
    """Each patient has six visits. One has a diagnosis and a dose that nobody else has."""
    people = patients(count, seed).assign(
        patient=[f"zqx-id-{site}-{number}" for number in range(count)],
        name=[f"zqx Name {site} {number}" for number in range(count)],
        diagnosis=[f"zqx rare {site}", *np.resize(["asthma", "gout", "none"], count - 1)],
        dose=[DOSE] + [0] * (count - 1),
    )
    return people.loc[people.index.repeat(6)]


def plant_folders(root, site):
    """Patients' folders are named after them, and so is a class that no study lists."""
    write_patients(root, {f"zqx-folder-{site}-{number}": 2 for number in range(12)})
    first = min(Path(root, "train/light").iterdir())
    (stray := Path(root, "train", f"zqx-class-{site}")).mkdir()
    first.rename(stray / first.name)


def has_plant(content):
    # The mark and a separator are only four bytes, which turn up by chance among megabytes of masked numbers.
    has_text = re.search(MARK + rb"[- ](id-|name|rare|folder|class)", content, re.IGNORECASE) is not None
    return has_text or str(DOSE).encode() in content or struct.pack("<d", DOSE) in content


def files_with_plants(*roots):
    return [path for root in roots for path in Path(root).rglob("*") if path.is_file() and has_plant(path.read_bytes())]

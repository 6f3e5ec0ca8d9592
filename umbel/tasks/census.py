"""Summaries with which a data owner checks what was loaded: counts by site and class, and a grid of sample images."""

import io
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from umbel.common.storage.files import PRIVATE, write_atomic
from umbel.data.folders import Remarks, spelt_alike
from umbel.tasks.base import Data, Task
from umbel.tasks.splits.partition import Indices

SHEET_NAME = "contact-sheet.png"
_LISTED = 12  # the most sites or classes that are listed or drawn
_COLUMNS = 8
_SIDE = 112
_CAPTION = 14


def census(task: Task, data: Data, sites: Mapping[str, Indices], *, natural: bool) -> Iterator[str]:
    """Yield log lines with each site's number of examples in each class, if the task has `class_members`.

    Also tell of site or provider names that differ only in spelling and, if the sites are the data's own (`natural`),
    of a class that some site lacks.
    """
    remarks = Remarks()
    for kind, names in (("sites", data.sites), ("providers", data.providers)):
        if names is not None and isinstance(next(iter(names), None), str):
            for name in spelt_alike(map(str, names)):
                remarks.add(f"{kind} are kept apart, though only case or spaces set them apart", name, "names-alike")
    members = task.class_members(data)
    if members:
        more = f" and {len(members) - _LISTED} more classes" if len(members) > _LISTED else ""
        for site, rows in list(sites.items())[:_LISTED]:
            counts = [f"{name} {own[rows].sum()}" for name, own in list(members.items())[:_LISTED]]
            yield f"{site}: {len(rows)} examples; {', '.join(counts)}{more}"
        if len(sites) > _LISTED:
            yield f"and {len(sites) - _LISTED} more sites"
    if positive := task.positive_class_name():
        yield f"Sensitivity and F1 are for {positive!r}, the second of task.classes."
    if natural:
        for name, own in members.items():
            for site in (site for site, rows in sites.items() if not own[rows].any()):
                remarks.add(f"site(s) have no training example of {name!r}", site, "class-missing-at-site")
    remarks.warn()


def write_contact_sheet(task: Task, data: Data, sites: Mapping[str, Indices], path: Path) -> bool:
    """Write a PNG of sample images from each site, so that the data's owner can see what the model will see.

    Return False, and write nothing, if the task lacks `class_members` or `example_thumbnail`.
    """
    shown = [(site, rows) for site, rows in sites.items() if len(rows)][:_LISTED]
    if not (shown and task.class_members(data) and task.example_thumbnail(data.examples[0])):
        return False
    members = task.class_members(data)
    height = max(1, 3 // len(shown))  # rows for each site
    sheet = Image.new("RGB", (_COLUMNS * (_SIDE + 4), len(shown) * height * (_SIDE + _CAPTION + 4)), "lightgrey")
    draw = ImageDraw.Draw(sheet)
    for number, (site, rows) in enumerate(shown):
        for place, (index, label) in enumerate(_picks(members, rows, height * _COLUMNS)):
            row, column = divmod(number * height * _COLUMNS + place, _COLUMNS)
            left = column * (_SIDE + 4) + 2
            top = row * (_SIDE + _CAPTION + 4) + 2
            if thumbnail := task.example_thumbnail(data.examples[index]):
                fitted = ImageOps.contain(thumbnail, (_SIDE, _SIDE), Image.Resampling.NEAREST)
                sheet.paste(fitted, (left, top + _CAPTION))
            draw.text((left, top), ascii(f"{site[:9]}: {label[:10]}")[1:-1], "black")
    sheet.save(content := io.BytesIO(), "PNG")
    write_atomic(path, content.getvalue(), mode=PRIVATE)
    return True


def _picks(members: Mapping[str, np.ndarray], rows: Indices, count: int) -> list[tuple[int, str]]:
    """Choose up to `count` of a site's examples, taking its classes in turn. Return each one's index and class."""
    present = {name: rows[own[rows]] for name, own in members.items() if own[rows].any()} or {"": rows}
    each = -(-count // len(present))
    spread = {name: own[:: max(1, len(own) // each)][:each] for name, own in present.items()}
    picked = {int(own[turn]): name for turn in range(each) for name, own in spread.items() if turn < len(own)}
    return list(picked.items())[:count]

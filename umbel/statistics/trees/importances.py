"""How much the trees use each of the table's columns."""

from collections.abc import Sequence

import numpy as np

from umbel.statistics.trees.forest import NO_SPLIT, Forest

IMPORTANCES_NOTE = "importances"  # the key, in the metadata of the model's file, of this table as JSON


def importances(forest: Forest, columns: Sequence[str]) -> list[list[object]]:
    """Return a table, with its header, of each column's splits and their total gain. The largest gain comes first.

    `columns` names each input's column, so a column's categories count together.
    """
    names = list(dict.fromkeys(columns))
    is_split = forest.inputs != NO_SPLIT
    owners = np.array([names.index(name) for name in columns])[forest.inputs[is_split]]
    gains = np.bincount(owners, forest.gains[is_split], len(names))
    shares = gains / (gains.sum() or 1)
    splits = np.bincount(owners, minlength=len(names))
    rows: list[list[object]] = [
        [names[place], float(f"{gains[place]:.6g}"), float(f"{shares[place]:.6g}"), int(splits[place])]
        for place in np.argsort(-gains, kind="stable")
    ]
    return [["column", "gain", "share", "splits"], *rows]

"""Writing trees in XGBoost's JSON format, which `xgboost.Booster(model_file=...)` loads."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from umbel.data.tables.preprocessing import Encoding
from umbel.statistics.trees.forest import NO_SPLIT, Forest

_VERSION = [2, 0, 0]  # of the format
_NO_PARENT = 2**31 - 1
_NO_CHILD = -1
_NOT_IN_NAMES = set("[]<")


def xgboost_model(forest: Forest, names: Sequence[str], target: Encoding) -> dict[str, Any]:
    """Return the model whose inputs have these names. A numeric target is predicted in its own units."""
    count, outputs, _ = forest.values.shape
    values = forest.values.astype(np.float64)
    values[0] += forest.base[:, None]  # XGBoost's releases differ in how they store a base, so the first trees hold it
    objective: dict[str, Any]
    if target.categories is None:
        values *= target.scale
        values[0] += target.mean
        objective = {"name": "reg:squarederror", "reg_loss_param": {"scale_pos_weight": "1"}}
    elif outputs == 1:
        objective = {"name": "binary:logistic", "reg_loss_param": {"scale_pos_weight": "1"}}
    else:
        objective = {"name": "multi:softprob", "softmax_multiclass_param": {"num_class": str(outputs)}}
    forest = forest._replace(values=values)
    trees = [
        _tree(forest, index, len(names)) | {"id": number} for number, index in enumerate(np.ndindex(count, outputs))
    ]
    takes_names = len(set(names)) == len(names) and _NOT_IN_NAMES.isdisjoint("".join(names))
    learner = {
        "attributes": {},
        "feature_names": list(names) if takes_names else [],
        "feature_types": [],
        "gradient_booster": {
            "name": "gbtree",
            "model": {
                "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(len(trees))},
                "iteration_indptr": list(range(0, len(trees) + 1, outputs)),
                "tree_info": list(range(outputs)) * count,
                "trees": trees,
            },
        },
        "learner_model_param": {
            "base_score": "0.5" if objective["name"] == "binary:logistic" else "0",  # a margin of zero
            "boost_from_average": "0",
            "num_class": str(outputs if outputs > 1 else 0),
            "num_feature": str(len(names)),
            "num_target": "1",
        },
        "objective": objective,
    }
    return {"learner": learner, "version": _VERSION}


def _tree(forest: Forest, index: tuple[int, ...], width: int) -> dict[str, Any]:
    """Return one tree, with only the nodes that a row can reach."""
    inputs, thresholds, missing_left, values, covers, gains = (each[index].tolist() for each in forest[1:])
    # The list grows as it is read. Each entry has a node of the full tree, its parent's number and its leaves.
    reached = [(0, _NO_PARENT, range(len(values)))]
    nodes = []
    for number, (node, parent, leaves) in enumerate(reached):
        is_split = node < len(inputs) and inputs[node] != NO_SPLIT
        nodes.append(
            {
                "parents": parent,
                "left_children": len(reached) if is_split else _NO_CHILD,
                "right_children": len(reached) + 1 if is_split else _NO_CHILD,
                "split_indices": inputs[node] if is_split else 0,
                "split_conditions": thresholds[node] if is_split else values[leaves[0]],
                "split_type": 0,
                "default_left": int(is_split and missing_left[node]),
                "loss_changes": gains[node] if is_split else 0.0,
                "base_weights": 0.0 if is_split else values[leaves[0]],
                "sum_hessian": sum(covers[leaf] for leaf in leaves),
            }
        )
        if is_split:
            half = len(leaves) // 2
            reached += [(2 * node + 1, number, leaves[:half]), (2 * node + 2, number, leaves[half:])]
    sizes = {"num_deleted": "0", "num_feature": str(width), "num_nodes": str(len(nodes)), "size_leaf_vector": "1"}
    return {
        **{key: [node[key] for node in nodes] for key in nodes[0]},
        **{key: [] for key in ("categories", "categories_nodes", "categories_segments", "categories_sizes")},
        "tree_param": sizes,
    }

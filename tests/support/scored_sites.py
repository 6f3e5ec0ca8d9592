"""Three hospitals with unlike data for each built-in task, and a record of the examples that each one scores."""

import json
from pathlib import Path
from typing import ClassVar

import numpy as np
import pandas as pd
import torch
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.utils.data import TensorDataset

import umbel
from umbel.common.config.overrides import apply_overrides
from umbel.queries import evaluate as queries
from umbel.tasks import TASKS

from . import hospitals, pages, volumes
from .language import tiny_language_model
from .provisioned import CHOSEN, NAMES, provision, study, table_keys


def ward(number, count=None):
    """Return a table whose size, ages, share of the ill and noise all depend on the hospital's `number`."""
    count = count or (500, 350, 700)[number]
    generator = np.random.default_rng(number)
    age = generator.normal(52 + 8 * number, 12, count).round(1)
    marker = generator.normal(5, 1.5, count).round(2)
    risk = (age - 60) / 12 + (marker - 5) / 2
    return pd.DataFrame(
        {
            "age": age,
            "marker": marker,
            "disease": (risk + generator.logistic(size=count) > 0).astype(int),
            "grade": np.array(["low", "mid", "high"])[np.digitize(risk + generator.logistic(size=count), [-1, 1])],
            "level": (40 + 3 * risk + generator.normal(size=count) * (9, 1, 1)[number]).round(2),
            "time": np.ceil(generator.exponential(300 / np.exp(risk / 2))),
            "status": (generator.random(count) < 0.7).astype(int),
        }
    )


class Flagging(umbel.Task):
    """A user's task whose precision comes from sums of its own. The last 30% of the table is the test split."""

    headline: ClassVar[str] = "precision"

    def build_model(self):
        return torch.nn.Linear(2, 1)

    def load(self, split):
        table = pd.read_csv(self.path)
        table = table[(table.index % 10 >= 7) == (split == "test")]
        inputs = torch.tensor(((table[["age", "marker"]] - [60, 5]) / [12, 1.5]).to_numpy()).float()
        return umbel.Data(TensorDataset(inputs, torch.tensor(table.disease.to_numpy())), sites=table.get("hospital"))

    def loss(self, model, batch):
        return binary_cross_entropy_with_logits(model(batch[0])[:, 0], batch[1].float())

    def metric_sums(self, model, batch):
        flagged = model(batch[0])[:, 0] > 0
        return {"hits": (flagged & (batch[1] == 1)).sum(), "false alarms": (flagged & (batch[1] == 0)).sum()}

    def metrics_from_sums(self, sums):
        return {"precision": sums["hits"] / (sums["hits"] + sums["false alarms"])}


_INPUTS = {"name": "tabular", "features": ["age", "marker"], "site_column": "hospital", "test_share": 0.4}
TABLE_TASKS = {
    "binary": _INPUTS | {"target": "disease"},
    "classes": _INPUTS | {"target": "grade"},
    "regression": _INPUTS | {"target": "level", "kind": "regression"},
    "survival": _INPUTS | {"kind": "survival", "time": "time", "event": "status"},
    "own": {"name": f"{__name__}:Flagging"},
}


def table_study(kind, changes=None):
    return apply_overrides(study() | {"task": TABLE_TASKS[kind]}, changes or {})


def table_hospitals(kind, policy, tables=None):
    """Provision a hospital for each table, which by default are three wards."""
    tables = tables or {name: ward(number) for number, name in enumerate(NAMES)}
    sites = provision(tables, CHOSEN | table_keys(tables[NAMES[0]].columns) | policy)
    if kind == "own":
        sites.edit({"task": {"path": "patients.csv"}, "allow.tasks": [TABLE_TASKS[kind]["name"]]})
    return sites


def other_hospitals(name, policy):
    """Provision three hospitals for a built-in task that reads no table. Return them, and the experiment."""
    sites = provision(changes=CHOSEN | policy)
    shared = _shared_keys(name, Path.cwd())
    paths = {key: value for key, value in shared.items() if key.endswith("_path")}
    kind = TASKS.builtin[name]
    pretrained = [model for key in kind.pretrained_keys if (model := kind.model_fields[key].default)]
    for number, file in enumerate(sites.files):
        own = _write_data(name, file.with_name("data"), number)
        hospitals.edit(file, {"task": own | paths, "allow.tasks": [name], "allow.pretrained": pretrained})
    changes = {"rounds": 1, "train.steps": 2, "train.batch_size": 2, "clients.holdout": 0.8 if name == "image" else 0}
    return sites, apply_overrides(study() | {"task": {"name": name, **shared}, "clients": {"count": 3}}, changes)


def _shared_keys(name, folder):
    match name:
        case "image":
            return {"dataset": "folder", "hidden": [4], **hospitals.IMAGES}
        case "text":
            (folder / "words.txt").write_text("<end>\n<unknown>\nto\nbe\nor\nnot\n")
            return {"vocabulary_path": str(folder / "words.txt"), "window": 5, "width": 8, "test_share": 0.5}
        case "causal-lm":
            return {"pretrained_path": tiny_language_model(folder / "lm"), "tokens": 16, "test_share": 0.5}
        case "segmentation":
            return {"pretrained_path": volumes.tiny_sam(folder / "sam"), "size": 32, "classes": 2}
        case "docvqa":
            models = {key.removeprefix("task."): path for key, path in pages.tiny_models(folder).items()}
            return models | {"answer_tokens": 3}


def _write_data(name, folder, number):
    """Write the data of the hospital `number`, and return the keys that its site.toml needs for it."""
    folder.mkdir()
    match name:
        case "image":
            hospitals.write_patients(folder, {f"{number}-{each}": 2 + number for each in range(50)})
            return {"path": "data", "providers": "folders"}
        case "text" | "causal-lm":
            phrase = ("to be or not ", "not not or ", "be ")[number]
            lines = [f"{each % 30},{phrase * (2 + each % 5)}{each}\n" for each in range(60 + 30 * number)]
            (folder / "texts.csv").write_text("user,text\n" + "".join(lines))
            return {"path": "data/texts.csv"}
        case "segmentation":
            volumes.write_cases(folder, range(5))
            volumes.write_cases(folder, range(10 * number + 10, 11 * number + 15), folders=("imagesTs", "labelsTs"))
        case "docvqa":
            pages.write_receipts(folder)
            pages.write_lines(folder / "test.jsonl", (pages.record(100 + 4 * n + number) for n in range(6 + number)))
    return {"path": "data"}


class Scored:
    """Notes the test batches that each site scores, and the model that it has loaded for them."""

    def __init__(self, monkeypatch):
        self.batches = {}
        load_model = queries._load_model

        def noting(session, request, keeps_model):
            splits = load_model(session, request, keeps_model)
            data, indices = splits["test"]
            self.task, self.model = session.context.task, session.context.model
            parts = torch.from_numpy(indices).split(16) if len(indices) else []
            self.batches[request.site] = [
                (self.task.batch(data.examples, part, training=False), len(part)) for part in parts
            ]
            return splits

        monkeypatch.setattr(queries, "_load_model", noting)

    def predictions(self, sites=None):
        """Return the model's outputs and the targets for the test examples of these sites, or else of all."""
        batches = [batch for site in sites or self.batches for batch, _ in self.batches[site]]
        with torch.no_grad():
            outputs = torch.cat([self.model.eval()(batch[0]) for batch in batches])
        return outputs.double().numpy(), torch.cat([batch[1] for batch in batches]).numpy()

    def in_one_evaluation(self):
        """Return the task's metrics of all the sites' test examples, as if one site held them."""
        with torch.no_grad():
            return dict(self.task.evaluate(self.model.eval(), [each for own in self.batches.values() for each in own]))

    @property
    def count(self):
        return sum(size for own in self.batches.values() for _, size in own)


def stored(folder):
    """Return a run's last line of metrics.jsonl, and its sites.json."""
    last = Path(folder, "metrics.jsonl").read_text().splitlines()[-1]
    return json.loads(last), json.loads(Path(folder, "sites.json").read_text())

"""A key that changes nothing is never shown as tuned."""

import pytest
import torch
from torch.utils.data import DataLoader

from tests.support.runs import CLIENT_DP, blobs, same_bits, simulate, weights
from tests.support.studies import planned, quick_study
from tests.support.tasks import Blobs
from umbel.common.config.schema import Config
from umbel.common.config.settings import parse
from umbel.compatibility.unread import unread_keys

RATES = {"train.lr": [0.001, 0.01, 1.0]}


class Loop(Blobs):
    """A ported script, with a rate and a batch size of its own for the keys that it doesn't read."""

    reads: tuple[str, ...] = ()
    first_batch: int = 4

    def fit(self, model, data, config):
        print(f"training at {config['lr']}")
        given = {"lr": 0.1, "batch_size": self.first_batch, "epochs": 1} | {key: config[key] for key in self.reads}
        for _ in range(given["epochs"]):
            for batch in DataLoader(data.examples, given["batch_size"], drop_last=True):
                model.zero_grad()
                self.loss(model, batch)["loss"].backward()
                for weight in model.parameters():
                    weight.data -= given["lr"] * weight.grad


class OwnParts(Blobs):
    reads: bool

    def build_optimizer(self, model, lr):
        return torch.optim.SGD(model.parameters(), lr if self.reads else 0.1)

    def build_loader(self, data, batch_size):
        return DataLoader(data.examples, batch_size if self.reads else 8)


def test_a_rate_that_fit_ignores_is_neither_tried_nor_shown():
    (line,) = quick_study({"task.name": f"{__name__}:Loop"}, tune=RATES)
    assert ("train.lr" in line, "no effect" in line["notes"], "edge" in line["notes"]) == (False, True, False)


@pytest.mark.parametrize(
    ("task", "unread"),
    [
        ({"name": "Loop", "reads": []}, {"lr", "epochs", "batch_size"}),
        ({"name": "Loop", "reads": ["lr"]}, {"epochs", "batch_size"}),
        ({"name": "Loop", "reads": ["epochs", "batch_size"]}, {"lr"}),
        ({"name": "Loop", "reads": ["lr"], "first_batch": 64}, set()),  # too few examples for a step show nothing
        ({"name": "OwnParts", "reads": False}, {"lr", "batch_size"}),
        ({"name": "OwnParts", "reads": True}, set()),
    ],
    ids=str,
)
@pytest.mark.slow
def test_what_a_tasks_hooks_ignore_is_known_without_runs_that_repeat(task, unread):
    changes = {f"task.{key}": value for key, value in task.items()} | {"task.name": f"{__name__}:{task['name']}"}
    tune = {"train": {"lr": [0.1, 0.2], "epochs": [1, 2], "batch_size": [8, 16]}}
    (line,) = planned(changes | CLIENT_DP, tune=tune)
    assert line.candidates[0].unread == {f"train.{key}" for key in unread}
    assert len(line.candidates) == 2 ** (3 - len(unread))


def test_a_key_is_tuned_only_in_the_rows_and_settings_that_read_it():
    rows = {"FedAvg": {}, "FedAdam": {"strategy.optimizer": "adam"}}
    rows["either"] = {"tune": {"strategy.optimizer": ["sgd", "yogi"]}}
    lines = planned(rows=rows, tune={"strategy.beta2": [0.9, 0.99, 0.999]})
    assert [len(line.candidates) for line in lines] == [1, 3, 4]


def test_the_keys_that_are_listed_as_unread_change_no_bit():
    timed = {"rounds": 2, "speed.latency": 1.0}
    keys = unread_keys(parse(Config, blobs(timed))) - {"faults.deviations", "adapt.methods"}
    fractions = ("train.gamma", "strategy.beta2", "adapt.distil_alpha", "adapt.significance")
    odd = {key: 0.5 if key in fractions else 3 for key in keys} | {"train.milestones": [1]}
    odd |= {"adapt.prefer": "ewc", "adapt.match_alone": False}
    plain, other = simulate(timed), simulate(timed | odd)
    assert same_bits(weights(plain.folder), weights(other.folder))
    assert plain.metrics[-1]["clock"] == other.metrics[-1]["clock"]


def test_a_plugins_key_is_found_out_by_its_runs_while_the_rate_beside_it_is_tuned():
    tune = {"task.raising_groups": [[900], [901]], "train.lr": [0.001, 0.3]}
    (line,) = quick_study(tune=tune, table={"metric": "loss"})
    assert (line["train.lr"], "task.raising_groups" in line) == (0.3, False)
    assert line["notes"].startswith("task.raising_groups has no effect")


def test_the_better_of_two_values_is_at_the_edge_too():
    (line,) = quick_study(tune={"train.lr": [0.001, 0.3]}, table={"metric": "loss"})
    assert "train.lr = 0.3 is at the edge" in line["notes"]


def test_a_tie_on_validation_data_is_not_called_an_edge():
    (line,) = quick_study(tune={"train.lr": [1e-6, 2e-6, 3e-6]}, table={"metric": "accuracy"})
    assert ("just as well" in line["notes"], "edge" in line["notes"]) == (True, False)


def test_a_grid_key_or_a_row_with_no_effect_gets_a_note():
    rows = {"FedAvg": {}, "FedProx": {"algorithm": {"name": "fedprox", "mu": 0}}}
    first, same_row, same_point, _ = quick_study(rows=rows, grid={"task.raising_groups": [[900], [901]]})
    assert (first["notes"], "row FedAvg" in same_row["notes"], "no effect" in same_point["notes"]) == ("", True, True)
    assert all("no effect" in line["notes"] for line in quick_study(grid={"clients.alpha": [0.1, 10.0]}))

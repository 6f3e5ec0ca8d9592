import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import umbel
from tests.support.errors import raises
from tests.support.runs import participation
from tests.support.zoo import INPUTS, Zoo
from umbel import Data
from umbel.common.config.schema import ClientsConfig
from umbel.tasks.splits.partition import hold_out, partition

LABELS = np.arange(6000) % 10


def shares(**clients):
    return list(partition(Data(LABELS, labels=LABELS), ClientsConfig(**clients), seed=0).sites.values())


@pytest.mark.parametrize("kind", ["iid", "dirichlet", "shards"])
@given(st.integers(1, 200), st.integers(1, 30), st.sampled_from([0, 0.2]), st.booleans())
def test_each_example_goes_to_one_place_and_no_provider_is_split(kind, size, count, validation, grouped):
    providers = np.arange(size) // 3 if grouped else None
    data = Data(range(size), labels=np.arange(size) % 4, providers=providers)
    dealt = partition(data, ClientsConfig(count=count, partition=kind), seed=size, validation=validation)
    parts = [*dealt.sites.values(), dealt.validation]
    assert (len(dealt.sites), sorted(np.concatenate(parts))) == (count, list(range(size)))
    if grouped:
        assert sum(len(set(providers[part])) for part in parts) == len(set(providers))


def test_alpha_sets_how_unlike_the_sites_are():
    def top_share(alpha):
        parts = shares(partition="dirichlet", alpha=alpha)
        return np.mean([np.bincount(LABELS[part]).max() / len(part) for part in parts if len(part)])

    assert top_share(0.05) > 0.5 > top_share(1) > 0.15 > top_share(1000)


def test_iid_is_even_and_shards_give_two_classes():
    assert {len(part) for part in shares(partition="iid")} == {600}
    assert max(len(set(LABELS[part])) for part in shares(partition="shards")) == 2


def test_natural_sites_keep_their_names_and_a_split_provider_is_named():
    clients = ClientsConfig(count=2, partition="natural")
    dealt = partition(Data(range(3), sites=["b", "a", "b"]), clients, seed=0).sites
    assert {name: part.tolist() for name, part in dealt.items()} == {"a": [1], "b": [0, 2]}
    with raises("provider-at-two-sites", "acme"):
        partition(Data(range(3), sites=["b", "a", "b"], providers=["acme", "acme", "x"]), clients, seed=0)


def test_holdout_is_disjoint_and_leaves_a_tiny_site_something_to_train_on():
    parts = hold_out(np.arange(100), None, 0.2, "key")
    assert ([len(part) for part in parts], sorted(np.concatenate(parts))) == ([80, 10, 10], list(range(100)))
    assert [len(part) for part in hold_out(np.arange(1), None, 0.9, "key")] == [1, 0, 0]


FORMS = {
    "column": LABELS[:, None],
    "names": [f"class {label}" for label in LABELS],
    "bfloat16": torch.tensor(LABELS, dtype=torch.bfloat16),
    "one-hot": np.eye(10)[9 - LABELS],
    "lists": [[label] * (1 + label % 2) for label in LABELS],
    "with-none": [None if label == 9 else str(label) for label in LABELS],
}


@pytest.mark.parametrize("form", FORMS)
def test_labels_of_any_form_are_dealt_by_their_classes(form):
    clients = ClientsConfig(count=10, partition="shards", shards=1)
    sites = partition(Data(LABELS, labels=FORMS[form]), clients, seed=0).sites.values()
    assert sorted(tuple(set(LABELS[site])) for site in sites) == [(label,) for label in range(10)]


def test_labels_that_make_no_classes_are_refused():
    with raises("labels-make-no-classes"):
        partition(Data(INPUTS, labels=INPUTS), ClientsConfig(count=2, partition="dirichlet"), seed=0)


def test_continuous_labels_are_binned_so_that_alpha_counts():
    def spread(alpha):
        clients = ClientsConfig(count=10, partition="dirichlet", alpha=alpha, bins=10)
        sites = partition(Data(values, labels=values), clients, seed=0).sites.values()
        return np.std([values[site].mean() for site in sites if len(site)])

    values = np.random.default_rng(0).normal(size=6000)
    assert spread(1000) < 0.1 < 0.5 < spread(0.05)


class Measured(Zoo):
    def load(self, split):
        return Data(super().load(split).examples, labels=INPUTS[:, 0])


def test_a_new_run_finds_that_its_labels_are_continuous():
    table = {"rounds": 1, "task": {"name": Measured, "model": "tied"}, "clients": {"partition": "dirichlet"}}
    found, told = (umbel.simulate(table, overrides=more) for more in ({}, {"clients.bins": 10}))
    assert "bins = 10" in (found.folder / "config.toml").read_text()
    assert participation(found.folder) == participation(told.folder)

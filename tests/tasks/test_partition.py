import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from umbel import Data, UsageError
from umbel.common.config.schema import ClientsConfig
from umbel.tasks.partition import hold_out, partition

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
    with pytest.raises(UsageError, match="'acme' has records at two sites"):
        partition(Data(range(3), sites=["b", "a", "b"], providers=["acme", "acme", "x"]), clients, seed=0)


def test_holdout_is_disjoint_and_leaves_a_tiny_site_something_to_train_on():
    parts = hold_out(np.arange(100), None, 0.2, "key")
    assert ([len(part) for part in parts], sorted(np.concatenate(parts))) == ([80, 10, 10], list(range(100)))
    assert [len(part) for part in hold_out(np.arange(1), None, 0.9, "key")] == [1, 0, 0]

"""Dividing pooled data among simulated sites, and holding out parts of it for validation and testing.

What gets assigned is a unit: a provider with all its examples or, in data without providers, one example.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from umbel.common.config.schema import ClientsConfig
from umbel.common.config.settings import suggest
from umbel.common.errors import UsageError
from umbel.common.seeding import Part, derive_seed, numpy_generator
from umbel.data.folders import some
from umbel.tasks.base import Data
from umbel.tasks.splits.given_partition import given_partition
from umbel.tasks.splits.labels import as_array, classes_of, label_classes

Indices = NDArray[np.int64]
MAX_EMPTY_SITES = 100_000
MAX_EMPTY_SHARDS = 10_000_000


@dataclass(frozen=True)
class Partition:
    """The indices of each site's examples, and of the server's validation set."""

    sites: Mapping[str, Indices]
    validation: Indices  # kept by the server
    unused: int  # examples that a user's partition gives to nobody


def seed_of(clients: ClientsConfig, seed: int) -> int:
    """Return the seed for dividing the data: `clients.seed` if it is set, or else the run's seed."""
    return seed if clients.seed is None else clients.seed


def strata_of(data: Data, clients: ClientsConfig) -> Indices | None:
    """Return each example's class if `clients.stratify` asks held-out parts to keep the class balance, else None."""
    return label_classes(data.labels, clients.bins) if clients.stratify and len(data) else None


def require_named_sites(clients: ClientsConfig, sites: Collection[str]) -> None:
    """Refuse a name in `clients.sites` that is not among the `sites` that the data has."""
    for name in clients.sites or ():
        if name not in sites:
            problem = f"clients.sites has {name!r}, and the data has no such site."
            raise UsageError(f"{problem} {suggest(name, list(sites)[:50])}", code="unknown-site")


def partition(data: Data, clients: ClientsConfig, *, seed: int, validation: float = 0.0) -> Partition:
    """Give every example to one site, or to the server's validation set. A provider is never split."""
    units = _codes(data.providers) if data.providers is not None else np.arange(len(data))
    count = int(units.max(initial=-1)) + 1
    if clients.count > count + MAX_EMPTY_SITES:
        raise UsageError(
            f"clients.count = {clients.count:,}, and the data is enough for {count:,} sites. Lower it.",
            code="too-many-sites",
        )
    generator = numpy_generator(seed_of(clients, seed), "partition")
    order = generator.permutation(count)
    kept = order[: round(validation * count)]
    if validation and (strata := strata_of(data, clients)) is not None:
        kept = _interleaved(order, _commonest(strata, units, count), generator)[: len(kept)]
    dealt = order[~np.isin(order, kept)]
    names = [f"site-{index}" for index in range(clients.count)]
    owners = np.full(count, clients.count)  # one past the last site stands for the server, and two for nobody
    if clients.count == 1 or clients.partition == "iid":
        owners[dealt] = np.arange(len(dealt)) % clients.count
    elif clients.partition == "natural":
        names = natural_sites(data)
        if len(names) != clients.count:
            raise UsageError(
                f"The data names {len(names)} sites ({some(names)}) and clients.count is {clients.count}. "
                f"Set clients.count={len(names)}, or 1 to pool them.",
                code="wrong-site-count",
            )
        owners[dealt] = _site_of_each_unit(data, _codes(data.sites), units, count)[dealt]
    elif clients.partition == "file" or clients.has_own_partition:
        names, sites = given_partition(data, clients, names, generator, validates=bool(validation))
        dealt = order if (sites == clients.count).any() else dealt  # a file may have the validation set too
        owners[dealt] = _site_of_each_unit(data, sites, units, count)[dealt]
    elif clients.partition == "quantity":
        owners[dealt] = _dirichlet(np.zeros_like(dealt), clients, generator)
    else:
        if data.labels is None:
            raise UsageError(
                f"clients.partition = {clients.partition!r} needs labels, and the data has none. Use iid.",
                code="no-labels",
            )
        deal = {"dirichlet": _dirichlet, "shards": _shards, "classes": _few_classes}[clients.partition]
        owners[dealt] = deal(_commonest(classes_of(data.labels, clients.bins), units, count)[dealt], clients, generator)
    *shares, kept, unused = group(owners[units], clients.count + 2)
    return Partition(dict(zip(names, shares, strict=True)), kept, len(unused))


def natural_sites(data: Data) -> list[str]:
    """Return the sorted names of the sites that the data itself assigns its examples to."""
    if data.sites is None:
        raise UsageError(
            "clients.partition = 'natural' needs data that names its sites, and this doesn't. Use iid.",
            code="no-site-names",
        )
    names = [str(name) for name in np.unique(as_array(data.sites))]
    for name in names:
        if not (name.isprintable() and 0 < len(name.encode()) < 256):
            raise UsageError(
                f"The data has a site whose name is empty, too long or unprintable: {name!r:.80}. Rename it.",
                code="bad-site-name",
            )
    return names


def hold_out(
    indices: Indices,
    providers: NDArray[Any] | None,
    share: float,
    *key: Part,
    private: bool = True,
    strata: Indices | None = None,
) -> list[Indices]:
    """Split a site's examples into training, validation and test indices, with `share` going to the last two.

    A provider's examples stay together. If the run is `private`, each provider is placed by a random draw of its own,
    since its place must not depend on who else is in the data; the shares are then only met on average. Otherwise each
    part keeps the balance of `strata`, if given: the class of every example in the data. `key` seeds the split.
    """
    if not share:
        return [indices, indices[:0], indices[:0]]
    names, codes = np.unique(indices if providers is None else providers[indices], return_inverse=True)
    if private and providers is not None:
        ranks = np.array([derive_seed(*key, str(name)) / 2**63 for name in names])
        half = share / 2
        kept = share
    else:
        kept = min(max(1, round(share * len(names))), max(0, len(names) - 1))
        generator = numpy_generator(*key)
        order = generator.permutation(len(names))
        if strata is not None and len(indices):
            order = _interleaved(order, _commonest(strata[indices], codes, len(names)), generator)
        ranks = order.argsort()
        half = kept // 2
    ranks = ranks[codes]
    return [indices[ranks >= kept], indices[ranks < half], indices[(ranks >= half) & (ranks < kept)]]


def group(codes: Indices, count: int) -> list[Indices]:
    """Group positions by value: return, for each number below `count`, the positions in `codes` that hold it."""
    return np.split(np.argsort(codes, kind="stable"), np.bincount(codes, minlength=count).cumsum())[:-1]


def _codes(column: Any) -> Indices:
    return np.unique(as_array(column), return_inverse=True)[1]


def _commonest(labels: Indices, units: Indices, count: int) -> Indices:
    """Return the most frequent label in each of `count` groups, such as patients. `units` is each example's group."""
    pairs, tallies = np.unique(np.stack([units, labels]), axis=1, return_counts=True)
    order = np.lexsort((tallies, pairs[0]))
    return pairs[1, order][np.searchsorted(pairs[0, order], np.arange(count), side="right") - 1]


def _interleaved(order: Indices, classes: Indices, generator: np.random.Generator) -> Indices:
    """Reorder the indices in `order` so that any stretch of them has about the overall class balance."""
    places = np.empty(len(order))
    for members in group(classes[order], 0):
        places[members] = (np.arange(len(members)) + generator.random()) / max(1, len(members))
    return order[places.argsort(kind="stable")]


def _site_of_each_unit(data: Data, sites: Indices, units: Indices, count: int) -> Indices:
    owners = _commonest(sites, units, count)
    if len(split := np.flatnonzero(owners[units] != sites)):
        provider = as_array(data.providers)[split[0]]
        raise UsageError(
            f"Provider {str(provider)!r} has records at two sites. A provider must be at one site only.",
            code="provider-at-two-sites",
        )
    return owners


def _dirichlet(labels: Indices, clients: ClientsConfig, generator: np.random.Generator) -> Indices:
    """Return a site for each label, spreading each class over the sites in Dirichlet proportions (Hsu et al. 2019)."""
    owners = np.empty_like(labels)
    for members in group(labels, 0):
        edges = generator.dirichlet(np.full(clients.count, clients.alpha)).cumsum()[:-1] * len(members)
        owners[members] = np.searchsorted(edges, np.arange(len(members)) + 0.5)
    return owners


def _shards(labels: Indices, clients: ClientsConfig, generator: np.random.Generator) -> Indices:
    """Return a site for each label: sort them, cut them into equal shards, and deal those out (McMahan et al. 2017)."""
    shards = clients.count * clients.shards
    if shards > len(labels) + MAX_EMPTY_SHARDS:
        raise UsageError(
            f"clients.shards = {clients.shards:,} cuts {len(labels):,} examples too finely. Lower it.",
            code="too-many-shards",
        )
    owners = np.empty_like(labels)
    shard_of_rank = np.arange(len(labels)) * shards // max(1, len(labels))
    owners[np.argsort(labels, kind="stable")] = generator.permutation(shards)[shard_of_rank] // clients.shards
    return owners


def _few_classes(labels: Indices, clients: ClientsConfig, generator: np.random.Generator) -> Indices:
    """Return a site for each label, such that each site holds `clients.classes` classes and shares them evenly."""
    classes = [members for members in group(labels, 0) if len(members)]
    if not clients.classes <= len(classes) <= clients.classes * clients.count:
        raise UsageError(
            f"{clients.count} sites with clients.classes = {clients.classes} can't hold the data's {len(classes)} "
            f"classes. Set it from {-(-len(classes) // clients.count)} to {len(classes)}.",
            code="classes-out-of-range",
        )
    holders: list[list[int]] = [[] for _ in classes]
    for site in range(clients.count):  # each site takes the least-held classes, so that every class is held
        rarest = np.argsort(generator.random(len(classes)) + np.array(list(map(len, holders))))
        for each in rarest[: clients.classes]:
            holders[each].append(site)
    owners = np.empty_like(labels)
    for members, sites in zip(classes, holders, strict=True):
        owners[members] = np.resize(sites, len(members))
    return owners

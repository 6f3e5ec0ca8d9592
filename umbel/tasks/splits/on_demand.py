"""Simulated sites whose data `Task.load_site` gives when they are sampled, so that there may be millions of them."""

import itertools
from collections.abc import Iterator, Mapping

from umbel.common.config.schema import SharedConfig
from umbel.common.errors import UsageError
from umbel.common.lazy import LazySequence
from umbel.common.seeding import seeded_globals
from umbel.tasks.base import Data, Task
from umbel.tasks.context import Loaded, checked_data, load_split
from umbel.tasks.splits.partition import seed_of
from umbel.tasks.splits.roles import Roles

_PREFIX = "site-"
_LOOKED_AT = 16  # the sites with data that stand for all, when the engine and the backend are chosen
_MOST_EMPTY = 1000  # the sites that are read at most, in search of those


def load_site(task: Task, config: SharedConfig, index: int) -> Data:
    """Return the examples of the site with this index. Every process gets the same, in every round."""
    with seeded_globals(seed_of(config.clients, config.seed), "load site", index):
        return checked_data(task, "load_site", lambda: task.load_site(index)) or Data([])


class OnDemandSites(Mapping[str, int]):
    """The number of examples at each site that trains, by the site's name. Looking one up loads that site's data.

    Attributes:
        names: The names of the sites that train. A site's position here is its address in the transport.
    """

    def __init__(self, task: Task, config: SharedConfig) -> None:
        self._task = task
        self._config = config
        self._roles = roles = Roles(config.clients.count, config.clients, config.seed)
        self.names = LazySequence(len(roles.training), lambda place: f"{_PREFIX}{roles.training[place]}")

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self.place(name) is not None

    def __getitem__(self, name: str) -> int:
        return len(self.load(name))

    def place(self, name: str) -> int | None:
        """Return a site's position in `names`, or None if no site of that name trains."""
        digits = name.removeprefix(_PREFIX)
        if not (digits.isdecimal() and name == f"{_PREFIX}{int(digits)}" and int(digits) < self._config.clients.count):
            return None
        place = self._roles.training_place(int(digits))
        return place if place >= 0 else None

    def load(self, name: str) -> Data:
        """Return a training site's examples, or raise `KeyError` for any other name."""
        if name not in self:
            raise KeyError(name)
        return load_site(self._task, self._config, int(name.removeprefix(_PREFIX)))

    def with_data(self) -> Iterator[tuple[str, Data]]:
        """Yield the name and the examples of the first sites that have any, or raise `UsageError` if none has."""
        is_empty = True
        for name in itertools.islice(self.names, _MOST_EMPTY):
            if data := self.load(name):
                is_empty = False
                yield name, data
        if is_empty:
            raise UsageError(
                f"{type(self._task).__name__}.load_site gave no examples for any of the {min(len(self), _MOST_EMPTY)} "
                "sites that were tried. Check task.path and clients.count.",
                code="no-training-data",
            )


def sizes_to_plan_by(sites: Mapping[str, int]) -> Mapping[str, int]:
    """Return the sites' sizes or, if their data comes on demand, the sizes of a few random ones."""
    if not isinstance(sites, OnDemandSites):
        return sites
    return {name: len(data) for name, data in itertools.islice(sites.with_data(), _LOOKED_AT)}


def largest_site(sites: Mapping[str, int]) -> str:
    """Return the name of the site with the most examples, among those of `sizes_to_plan_by`."""
    sizes = sizes_to_plan_by(sites)
    return max(sizes, key=sizes.__getitem__)


def some_training_data(task: Task, config: SharedConfig, loaded: Loaded) -> Data | None:
    """Return the pooled training data or, if the sites' data comes on demand, one site's, which stands for it."""
    if config.clients.on_demand:
        return next(OnDemandSites(task, config).with_data())[1]
    return load_split(task, "train", loaded, seed=config.seed)

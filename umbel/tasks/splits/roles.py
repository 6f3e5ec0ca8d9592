"""Which simulated sites train, and which are held out whole as validation users and test users."""

from collections.abc import Sequence

from umbel.common.config.schema import ClientsConfig
from umbel.common.errors import UsageError
from umbel.common.lazy import LazySequence, Shuffle
from umbel.tasks.splits.partition import seed_of


class Roles:
    """Deals `count` sites at random to testing, validation and training, without making a list of them.

    A site is known here by its index. The test users are dealt first, so their number alone decides who they are.

    Attributes:
        held_out: The indices of the users of "val" and of "test", in a random order.
        training: The indices of the sites that train, in a random order.
    """

    def __init__(self, count: int, clients: ClientsConfig, seed: int) -> None:
        if clients.held_out >= count:
            raise UsageError(
                f"clients.validation_users and clients.test_users hold out {clients.held_out:,} of the {count:,} "
                "sites, which leaves none to train. Lower them.",
                code="all-sites-held-out",
            )
        self._shuffle = Shuffle(count, seed_of(clients, seed), "held-out users")
        self._first_training = clients.held_out
        tested = clients.test_users or 0
        self.held_out = {"val": self._between(tested, clients.held_out), "test": self._between(0, tested)}
        self.training = self._between(clients.held_out, count)

    def training_place(self, index: int) -> int:
        """Return a site's position in `training`, or a negative number if the site is held out."""
        return self._shuffle.position_of(index) - self._first_training

    def _between(self, start: int, end: int) -> Sequence[int]:
        return LazySequence(end - start, lambda place: self._shuffle.at(start + place))


def held_out_names(names: Sequence[str], clients: ClientsConfig, seed: int) -> dict[str, str]:
    """Return the split, "val" or "test", of each held-out site, by name. `names` lists all a partition's sites."""
    if not clients.held_out:
        return {}
    roles = Roles(len(names), clients, seed)
    return {names[index]: split for split, indices in roles.held_out.items() for index in indices}

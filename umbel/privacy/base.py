"""The privacy interface: who is hidden from whom."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import ClassVar, Literal, Protocol

from torch import Tensor

from umbel.common.codecs.linear import RoundMap
from umbel.common.config.schema import Config, SharedConfig
from umbel.common.seeding import Part, numpy_generator
from umbel.privacy.accounting import Release
from umbel.privacy.adaptive import AdaptiveSum
from umbel.privacy.budget import Budget, RunLog
from umbel.privacy.ledger import Ledger
from umbel.privacy.mechanism import Mechanism, PrivateSum
from umbel.privacy.randomness import SecureGenerator

# Beside the update: whether the site has data, its count of examples, its training metrics, a failure's kind, the
# model's buffers, and an algorithm's parts; and the clip that its earlier releases have led to.
SiteFact = Literal["presence", "examples", "loss", "cosine", "errors", "buffers", "parts", "clip"]
# Who took part, with all that hints at it, such as bytes and times; and each site's number of steps.
RunFact = Literal["sample", "steps"]


class LocalWork(Protocol):
    """A site's data and weights in one round, as a kind of privacy may use them."""

    start: Tensor
    key: bytes  # of the sample and the noise, where the site adds that
    privacy_state: dict[str, Tensor]  # what the site's last release left; this one may change it

    @property
    def round_map(self) -> RoundMap | None:
        """The way into the secure sum, if there is one."""

    def train_site(self) -> Tensor:
        """Return the delta from training on all the site's data."""

    def train_site_in_silence(self) -> Iterator[Tensor]:
        """Yield the same, or nothing if the training fails."""

    def providers(self) -> Sequence[str]: ...

    def train_providers(self, names: Sequence[str]) -> Iterator[Tensor]:
        """Yield each provider's own delta. One whose training fails is left out."""

    def example_count(self) -> int: ...

    def add_gradients(self, total: PrivateSum, positions: Sequence[int], *seed: Part) -> None:
        """Add the gradient of each of these examples at the present weights. One that fails is left out."""

    def train_on(self, gradient: Callable[[], Tensor]) -> Tensor:
        """Return the delta from steps that never see the data. Each calls `gradient` at most once."""

    def on_data(self) -> AbstractContextManager[None]:
        """Mark work whose time depends on the data."""


class Privacy(ABC):
    """One kind of privacy for one run. Every default is the one that discloses and permits the least."""

    unit: ClassVar[str]
    satisfies: ClassVar[frozenset[str]] = frozenset({"none"})  # the units of a site's policy that it meets
    leaves_site: ClassVar[frozenset[SiteFact]] = frozenset()
    published: ClassVar[frozenset[RunFact]] = frozenset()
    noise_at_site: ClassVar[bool] = False  # the site then pays for each update from its own ledger
    noise_at_server: ClassVar[bool] = False  # on a sum, over a sample that must stay secret
    shares_noise: ClassVar[bool] = False  # a site adds a part of it, to integers that only a secure sum may hold
    hides_part_of_site: ClassVar[bool] = True  # nothing of one unit's data may then reach another's update
    needs_providers: ClassVar[bool] = False
    noises_steps: ClassVar[bool] = False  # every step's gradient is private, so anything may be built on it
    adds_noise: ClassVar[bool] = True

    def __init__(self, config: SharedConfig) -> None:
        self.config = config

    @property
    def sample_rate(self) -> float:
        """The chance that a unit is in a release."""
        return 1.0

    @property
    def divisor(self) -> float:
        """The public number that stands for the size of a sample."""
        return 1.0

    @property
    def mechanism(self) -> Mechanism:
        """The settings of one release, whose `release.event` is what it spends."""
        return Mechanism.of(self.config.privacy, sample_rate=self.sample_rate, divisor=self.divisor)

    def releases(self, noise_multiplier: float, rounds: int) -> dict[Release, int]:
        """Return what so many rounds cost a unit at the most."""
        return {Release(noise_multiplier, self.sample_rate, discrete=self.shares_noise): rounds}

    def new_sum(self, key: bytes, like: Tensor, state: dict[str, Tensor]) -> PrivateSum:
        """Begin a round's noised sum. Taking its result brings `state` up to date."""
        generator = SecureGenerator(key, "noise")
        if quantile := self.config.privacy.clip_quantile:
            return AdaptiveSum(self.mechanism, generator, like, quantile, state)
        return PrivateSum(self.mechanism, generator, like)

    def sample(self, count: int, size: int, *key: Part) -> list[int]:
        """Return which of `count` sites are asked, in order. `key` names the draw."""
        generator = numpy_generator(self.config.seed, *key, "sample")
        return sorted(generator.choice(count, min(size, count), False))

    @abstractmethod
    def at_client(self, work: LocalWork) -> Tensor:
        """Return the update that a site may send."""

    def at_server(self, number: int, like: Tensor, state: dict[str, Tensor]) -> PrivateSum | None:
        """Return the sum that takes the aggregator's place in round `number`, if there is one."""
        return None

    @abstractmethod
    def open_budget(self, config: Config, run: RunLog, open_ledger: Callable[[], Ledger]) -> Budget:
        """Return the server's account of the run."""

"""`Privacy`, the interface of a kind of differential privacy. The kinds themselves are in units/.

A unit is what the guarantee hides: a site, a provider such as a patient, or an example. A release is one noised result
that is paid for from a privacy budget. Other modules call the methods of `Privacy`. Only this package, the combination
check and `assembly` read its flags, which tests/privacy/test_one_place.py holds.
"""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from umbel.common.codecs.linear import RoundMap
from umbel.common.config.schema import Config, SharedConfig
from umbel.common.errors import UsageError
from umbel.common.model.updates import Updates
from umbel.common.round import Fact
from umbel.common.seeding import Part, numpy_generator
from umbel.privacy.accounting import Release, calibrate, epsilon
from umbel.privacy.adaptive import CLIP, AdaptiveSum, update_multiplier
from umbel.privacy.budget import Budget, RunLog
from umbel.privacy.ledger import Ledger
from umbel.privacy.mechanism import Mechanism, PrivateSum
from umbel.privacy.randomness import SecureGenerator

if TYPE_CHECKING:
    from umbel.tasks import Data, Task

Indices = NDArray[np.int64]
R = TypeVar("R", covariant=True)
# What a run's folder may show: who took part, with all that hints at it, such as bytes and times; each site's number of
# steps; the text of an exception, which may quote a record; and the sites' sizes and classes.
RunFact = Literal["sample", "steps", "exceptions", "mix"]


class LocalWork(Protocol):
    """The operations on a site's data from which a kind of privacy builds the site's update in one round.

    Attributes:
        key: The secret key of the round's sample and noise, where the site adds the noise.
        privacy_state: The state from the site's last release, such as an adaptive clipping norm. Changed in place.
    """

    key: bytes
    privacy_state: dict[str, Tensor]

    @property
    def start(self) -> Tensor:
        """The weights that the site trains from."""

    @property
    def round_map(self) -> RoundMap | None:
        """The linear map, such as a random rotation, applied to an update before secure aggregation, or None."""

    @property
    def hides_time(self) -> bool:
        """Whether the site pads its `on_data` blocks to a fixed time, so that no other work may overlap with them."""

    def train_site(self) -> Tensor:
        """Train on all the site's data, and return the change in the weights."""

    def train_site_hiding_errors(self) -> Iterator[Tensor]:
        """Yield the result of `train_site`, or nothing if training fails, so that the server learns of no failure."""

    def providers(self) -> Sequence[str]:
        """Return the names of the providers, such as patients, that the site has training examples of."""

    def train_providers(self, names: Sequence[str]) -> Iterator[Tensor]:
        """Train apart on the examples of each named provider, such as a patient, and yield the updates that succeed."""

    def example_count(self) -> int:
        """Return the number of the site's training examples."""

    def add_gradients(self, total: PrivateSum, positions: Sequence[int], *seed: Part) -> None:
        """Add the gradient of each example at these `positions` to `total`. An example that fails is left out."""

    def train_on(self, gradient: Callable[[], Tensor]) -> Tensor:
        """Train with gradients from the function `gradient`, as in DP-SGD, and return the change in the weights."""

    def on_data(self) -> AbstractContextManager[None]:
        """Return a context for work on private data, whose duration a site can pad so that its timing leaks nothing."""


class Batching(Protocol[R]):
    """The ways in which a simulation can vectorise training: over sites, over providers or over examples.

    `Privacy.choose_batching` calls the method that suits its unit, with the expected number of units in a batch.
    """

    def of_sites(self, count: int) -> R: ...

    def of_providers(self, count: int) -> R: ...

    def of_examples(self, count: int) -> R: ...


class WorkTimer(Protocol):
    """Times training on made-up examples, so that a site can tell whether a round fits in its fixed reply time."""

    def seconds_for_a_provider(self) -> float: ...

    def seconds_for_examples(self, sampled: int) -> float: ...


class HoldoutDraw(NamedTuple):
    """The rule by which a site picks the examples that it holds out of training.

    Attributes:
        units: A group for each example, or None for no groups. A group is held out whole or not at all.
        independent: Whether each group is drawn by itself, so that adding or removing a group moves no other.
    """

    units: NDArray[Any] | None
    independent: bool


class Privacy(ABC):
    """A run's kind of differential privacy: what it hides, who clips and adds the noise, and what else may be told.

    The defaults of this base class disclose and permit the least, so that a new kind is safe until it says otherwise.

    Attributes:
        unit: Whose presence is hidden, as `privacy.unit` names it.
        satisfies: The values of a site's `policy.unit` under which the site may accept this kind.
        leaves_site: The facts about its training data that a site may send beside its update.
        published_facts: The facts that the run's folder may show.
        noise_at_site: Each site adds noise, and pays for each update from its own ledger.
        noise_at_server: The server adds noise to the sum of the updates.
        shares_noise: Each site adds a share of the noise, to integers that only a secure sum may hold.
        hides_part_of_site: The unit is smaller than a site, so no unit's data may reach the work on another.
        needs_providers: Each record must name its provider.
        noises_steps: Each local step's gradient is clipped and noised, as in DP-SGD.
        adds_noise: The run has differential privacy at all.
    """

    unit: ClassVar[str]
    satisfies: ClassVar[frozenset[str]] = frozenset({"none"})
    leaves_site: ClassVar[frozenset[Fact]] = frozenset()
    published_facts: ClassVar[frozenset[RunFact]] = frozenset()
    noise_at_site: ClassVar[bool] = False
    noise_at_server: ClassVar[bool] = False
    shares_noise: ClassVar[bool] = False
    hides_part_of_site: ClassVar[bool] = True
    needs_providers: ClassVar[bool] = False
    noises_steps: ClassVar[bool] = False
    adds_noise: ClassVar[bool] = True

    def __init__(self, config: SharedConfig) -> None:
        self.config = config

    # The mechanism, and what it costs.

    @property
    def sample_rate(self) -> float:
        """The probability that any one unit is sampled for a noised sum."""
        return 1.0

    @property
    def divisor(self) -> float:
        """The public number that a noised sum is divided by, in place of the secret size of its sample."""
        return 1.0

    @property
    def accounted_cohort(self) -> float:
        """The expected number of units in the noised sum that the epsilon is computed for."""
        return self.divisor

    @property
    def mechanism(self) -> Mechanism:
        """The clipping bound, the noise and the sampling rate of one release."""
        return Mechanism.of(self.config.privacy, sample_rate=self.sample_rate, divisor=self.divisor)

    def releases(self, noise_multiplier: float, rounds: int) -> dict[Release, int]:
        """Return the noised results that `rounds` rounds reveal, as counts by noise setting, for computing epsilon."""
        return {Release(noise_multiplier, self.sample_rate, discrete=self.shares_noise): rounds}

    def new_sum(self, key: bytes, like: Tensor, state: dict[str, Tensor]) -> PrivateSum:
        """Return an empty sum that clips each update, and adds noise drawn from the secret `key` to its result.

        The sum has the shape of `like`. Taking its result updates `state`, which carries over to the next round.
        """
        generator = SecureGenerator(key, "noise")
        if quantile := self.config.privacy.clip_quantile:
            return AdaptiveSum(self.mechanism, generator, like, quantile, state)
        return PrivateSum(self.mechanism, generator, like)

    def lets_leave(self, fact: Fact) -> bool:
        """Return whether differential privacy lets a site send a kind of information, such as its loss, as it is."""
        return fact in self.leaves_site

    def publishes(self, fact: RunFact) -> bool:
        """Return whether the run's shareable output files may show a kind of information, such as who took part."""
        if fact == "mix" and self.config.secure_aggregation.enabled:
            return False
        return fact in self.published_facts

    # The experiment's settings.

    def defaults(self) -> dict[str, Any]:
        """Return the settings whose default differs under this kind of privacy, by dotted key, with that default."""
        return {"strategy.weighting": "uniform"}

    def table(self) -> dict[str, Any]:
        """Return the `[privacy]` settings as a plain dict, for the run's saved config."""
        return self.config.privacy.table()

    def shown_table(self) -> dict[str, Any]:
        """Return the `[privacy]` settings as a report, a model card or a tracker shows them."""
        return self.config.privacy.table()

    def note_from_data(self, keys: Collection[str]) -> list[str]:
        """Return the settings that the privacy statement must warn of, among the `keys` that were set from the data.

        Their values reveal the data without noise. Raise `UsageError` for a setting that must not depend on the data.
        """
        return sorted(set(keys))

    def calibrated(self, config: Config) -> Config:
        """Return the config with `privacy.noise_multiplier` set, if need be to the least that stays within epsilon.

        Raise `UsageError` if the config gives both, and the first round alone would cost more than its epsilon.
        """
        privacy = config.privacy
        noise = privacy.noise_multiplier
        if noise is None:
            assert privacy.epsilon is not None
            spent = partial(self.releases, rounds=config.rounds)  # a site may be asked in every round
            noise = calibrate(spent, target=privacy.epsilon, delta=privacy.delta, accountant=privacy.accountant)
        elif privacy.epsilon is not None:
            first = epsilon(self.releases(noise, 1), delta=privacy.delta, accountant=privacy.accountant)
            if first > privacy.epsilon:
                raise UsageError(
                    f"One round at privacy.noise_multiplier = {noise:g} costs epsilon {first:.3g}, which is over "
                    f"privacy.epsilon = {privacy.epsilon:g}. Raise one, or set only one.",
                    code="first-round-over-budget",
                )
        if privacy.clip_quantile:
            update_multiplier(noise, self.accounted_cohort)  # which refuses too small a sample
        return config.model_copy(update={"privacy": privacy.model_copy(update={"noise_multiplier": noise})})

    # The task, the model and the data.

    def require_suitable(self, task: "Task", model: nn.Module) -> None:
        """Raise `UsageError` if the task or model mixes examples, so that clipping can't bound one person's effect."""
        if self.hides_part_of_site and (reason := task.why_examples_mix()):
            raise UsageError(reason, code="examples-mix")

    def why_unsuitable(self, data: "Data") -> str:
        """Return a message on what this kind of privacy needs that `data` lacks, such as providers, or else ""."""
        return ""

    def protects_nobody(self, data: "Data") -> bool:
        """Return whether the providers (say, patients) in `data` are random groups of records, and not real people."""
        return False

    def require_whole_site_use(self, what: str) -> None:
        """Refuse an operation on all of a site's data at once if privacy protects single providers or examples.

        Its result would bypass their clipping and noise. `what` describes the operation, for the `UsageError`.
        """
        if self.hides_part_of_site:
            raise UsageError(
                f"{what}, which reads the data past the clipping and noise. The nearest sound choice is "
                "privacy.unit=client.",
                code="reads-past-noise",
            )

    def holdout_draw(self, providers: NDArray[Any] | None, count: int) -> HoldoutDraw:
        """Return the rule for holding out some of `count` examples. `providers` names each one's provider, if any."""
        if self.hides_part_of_site and providers is None:
            return HoldoutDraw(np.arange(count), independent=True)
        return HoldoutDraw(providers, independent=self.hides_part_of_site)

    def holdout_secret(self) -> str:
        """Return a new secret seed for picking a site's held-out examples, or "" if a public seed leaks nothing."""
        by_position = self.noises_steps and not self.config.privacy.seeded and self.config.clients.split == "folds"
        return secrets.token_hex(32) if by_position else ""  # one example less would shift all the others' places

    def training_groups(self, examples: Indices, providers: Callable[[], Mapping[str, Indices]]) -> list[Indices]:
        """Split a site's `examples` into groups that train apart: just one, or one for each provider (say, patient)."""
        return [examples]

    def round_cost(self, examples: int) -> int:
        """Return the relative work of a round at a site with so many examples, to balance a simulation's workers."""
        return 1 if self.config.train.steps and not self.hides_part_of_site else examples

    def usual_steps(self, examples: float) -> float:
        """Return the typical number of local steps in a round at a site of this size, to simulate its training time."""
        return self.config.train.steps_for(max(1, round(examples)))

    def choose_batching(self, batching: Batching[R]) -> R:
        """Call the method of `batching` that suits this privacy: to vectorise over sites, providers or examples."""
        return batching.of_sites(self.config.clients.cohort)

    def worst_case_seconds(self, timer: WorkTimer, sampled: int) -> float:
        """Estimate the seconds that a site works on its data in a round that samples `sampled` units."""
        return sampled * timer.seconds_for_a_provider()

    # A round at a site.

    def first_site_state(self) -> dict[str, Tensor]:
        """Return a site's privacy state before its first round: the first norm of an adaptive clip, or nothing."""
        if self.noise_at_site and self.config.privacy.clip_quantile:
            return {CLIP: torch.tensor(self.config.privacy.clip, dtype=torch.float64)}
        return {}

    @abstractmethod
    def at_client(self, work: LocalWork) -> Tensor:
        """Train, and return the site's update, with any noise that the site adds."""

    def clip_at_sites(self, updates: Updates) -> Updates:
        """Return whole sites' updates as they go on to the codec, clipped if this kind of privacy has sites do that."""
        return updates

    def weights_in_sum(self, updates: Updates, weights: Tensor) -> Tensor:
        """Return the factor of each decoded update in the server's sum, given the sites' `weights` in a plain mean.

        A simulation's worker builds its partial sum with these factors.
        """
        return weights

    # A round at the server.

    def sample(self, count: int, size: int, *key: Part) -> list[int]:
        """Sample about `size` of `count` sites, and return their sorted indices. `key`, such as the round, seeds it."""
        generator = numpy_generator(self.config.seed, *key, "sample")
        return sorted(generator.choice(count, min(size, count), False))

    def quorum(self, wanted: int) -> int:
        """Return how many updates a round needs to succeed: `wanted`, or 0 if failing would reveal a secret sample."""
        return wanted

    def public_sample(self, count: int, share: float) -> tuple[int, float]:
        """Return a round's `count` of updates and their `share` of all the sites' weight, as an algorithm may see them.

        Where the sample is secret, the expected values take the place of the true ones.
        """
        return count, share

    def at_server(self, number: int, like: Tensor, state: dict[str, Tensor]) -> PrivateSum | None:
        """Return an empty sum that clips and noises round `number`'s updates, or None if the server adds no noise."""
        return None

    @abstractmethod
    def open_budget(self, config: Config, run: RunLog, open_ledger: Callable[[], Ledger]) -> Budget:
        """Return the server's tracker of the epsilon spent. `open_ledger` is called only if the run adds noise."""

"""How long simulated sites take on the virtual clock. Every random draw depends only on the seed, round and site."""

from collections.abc import Mapping

import numpy as np

from umbel.common.config.schema import Config, PerSite
from umbel.common.seeding import numpy_generator


class Speeds:
    """The simulated training times, transfer times and dropouts of each site."""

    def __init__(self, config: Config, sites: Mapping[str, int]) -> None:
        """Pick the slow sites. `sites` gives the number of examples at each site."""
        self._config = config
        self._speed = config.speed
        self._examples = sites
        self._index = {site: index for index, site in enumerate(sites)}
        order = numpy_generator(config.seed, "slow").permutation(len(sites))
        self._slow = set(order[: round(config.speed.slow_share * len(sites))].tolist())

    def down(self, site: str, size: int) -> float:
        return self._transfer(site, size, self._speed.downlink_mbps)

    def up(self, site: str, size: int) -> float:
        return self._transfer(site, size, self._speed.uplink_mbps)

    def drops(self, site: str, number: int) -> bool:
        chance = self._for_site(self._speed.dropout, site)
        return chance > 0 and numpy_generator(self._config.seed, number, site, "dropout").random() < chance

    def training(self, site: str, number: int) -> float:
        """Return the seconds that `site` takes for all the steps of round `number`."""
        steps = self._steps(site)
        mean = self._step_time(site)
        if self._speed.distribution == "fixed":
            return steps * mean
        return self._generator(site, number).gamma(steps, mean)  # a sum of exponential times

    def steps_within(self, site: str, number: int, seconds: float) -> int:
        """Return how many of the steps of round `number` the site has finished after `seconds`."""
        steps = int(self._steps(site))
        mean = self._step_time(site)
        if self._speed.distribution == "fixed":
            return int(np.clip(seconds / mean + 1e-9, 0, steps))
        return min(steps, self._generator(site, number).poisson(np.clip(seconds / mean, 0, 1e15)))

    def _steps(self, site: str) -> float:
        config = self._config
        privacy = self._config.privacy
        examples = self._examples[site] * (1 - config.clients.holdout)
        if privacy.sample_rate and privacy.providers_per_round:  # assume an average sample, as the real one is secret
            each = examples * privacy.sample_rate / privacy.providers_per_round
            return privacy.providers_per_round * config.train.steps_for(max(1, round(each)))
        return config.train.steps_for(max(1, round(examples)))

    def _step_time(self, site: str) -> float:
        factor = self._speed.slow_factor if self._index[site] in self._slow else 1
        return factor * self._for_site(self._speed.step_time or 1.0, site)

    def _transfer(self, site: str, size: int, mbps: PerSite | None) -> float:
        return self._for_site(self._speed.latency, site) + (8e-6 * size / self._for_site(mbps, site) if mbps else 0)

    def _for_site(self, setting: PerSite, site: str) -> float:
        return setting[self._index[site]] if isinstance(setting, tuple) else setting

    def _generator(self, site: str, number: int) -> np.random.Generator:
        return numpy_generator(self._config.seed, number, site, "speed")

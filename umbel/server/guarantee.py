"""A run's privacy guarantee, in plain words."""

import math

from umbel.common.config import Config
from umbel.common.privacy.accounting import Release, epsilon, filter_epsilon
from umbel.strategies.budget import Budget
from umbel.tasks import TASKS

_FLOATS = "attacks on the floating-point form of the noise"


def describe_guarantee(config: Config, budget: Budget | None) -> list[str]:
    """A few short paragraphs."""
    leak = TASKS.find(config.task, section="task").leak(config.task.options) if budget else ""
    return [*_describe(config, budget), *([f"Outside any guarantee: {leak}."] if leak else [])]


def _describe(config: Config, budget: Budget | None) -> list[str]:
    privacy = config.privacy
    if budget is None:
        return ["No differential privacy. The data stays at the sites, but updates and the model can reveal it."]
    figures = f"epsilon {_up(budget.epsilon())} at delta {privacy.delta:g}"
    if privacy.seeded:
        return [
            "No guarantee holds: with privacy.seeded, anyone who knows the seed can subtract the noise. "
            f"With secret noise this run would have had {privacy.unit}-level {figures}."
        ]
    mechanism = budget.mechanism
    method = (
        f"{budget.releases} releases with noise multiplier {mechanism.noise_multiplier:g}, clip {mechanism.clip:g} and "
        f"sampling rate {mechanism.sample_rate:.4g}; {privacy.accountant.upper()} accountant"
    )
    inherited = "; whatever the weights in start_from had learned" if config.start_from else ""
    if privacy.unit == "client":
        lines = [
            f"Client-level differential privacy: {figures} ({method}). The unit is one site, with all its data.",
            "It holds against anyone who sees the models, as long as who took part stays secret. It does not hold "
            "against the server, which sees each update, or against someone who can watch the traffic.",
            "Not covered: evaluation on a site's data; a site that fails, if whether it answers can be seen; "
            f"the rounds' timings, which hint at the sample; {_FLOATS}; settings tuned on the same data; "
            f"other runs{inherited}.",
        ]
        if (lifetime := budget.lifetime()).total() > budget.releases:
            total = _up(filter_epsilon(lifetime, delta=privacy.delta))
            lines.append(
                f"With the earlier runs in the coordinator's ledger, the Renyi filter stands at epsilon {total}."
            )
        return lines
    lines = [
        f"Provider-level differential privacy: {figures} at the worst site ({method}). "
        "The unit is one provider, with all its records.",
        "It holds against the server, the other sites and anyone who sees the traffic or the model, "
        "as long as each provider is at one site only.",
        f"Not covered: evaluation on a site's data; how long a site takes to answer; {_FLOATS}; "
        f"settings tuned on the same data; other runs, which each site's ledger adds up{inherited}.",
    ]
    if config.strategy.name == "sync" and config.clients.cohort < config.clients.count:
        rate = mechanism.sample_rate * config.clients.cohort / config.clients.count
        releases = {Release(mechanism.noise_multiplier, rate): config.rounds}
        credited = epsilon(releases, delta=privacy.delta, accountant=privacy.accountant)
        lines.append(
            "For comparison only, and no guarantee against the server: taking credit for the sampling of sites, as "
            f"PFL-DocVQA does, gives epsilon {_up(credited)} over {config.rounds} rounds."
        )
    return lines


def _up(value: float) -> str:
    """Rounded up, so that the words never claim more than the accountant."""
    return f"{math.ceil(value * 1000 - 1e-6) / 1000:g}" if math.isfinite(value) else "infinity"

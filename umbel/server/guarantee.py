"""A run's privacy guarantee, in plain words. It says what the sites enforce, and names all that escaped it."""

import math

from umbel.common.config.schema import Config
from umbel.privacy.accounting import Release, epsilon, filter_epsilon, known_sample_epsilon
from umbel.privacy.assurances import NAMED, Assurances
from umbel.privacy.budget import Budget
from umbel.privacy.terms import Gap
from umbel.server.folder import RunFolder
from umbel.tasks import TASKS

_SCORES = "evaluation on a site's data, or on any records of the same units; adaptation, with its models and scores"
_FLOATS = "attacks on the floating-point form of the noise"
_LETS_A_SERVER_CHEAT = {
    Gap.POLICY: "no policy is known to demand provider-level privacy with a total budget",
    Gap.POOLED: "the data is dealt from a pool by the run's seed",
    Gap.STACKED: "the simulation trains providers in one stack, so the clip holds only up to rounding",
    Gap.VOID: "the ledger's total is void",
}


def describe_guarantee(run: RunFolder, config: Config, budget: Budget | None) -> list[str]:
    """Return a few short paragraphs."""
    privacy = config.privacy
    if budget is None:
        return ["No differential privacy. The data stays at the sites, but updates and the model can reveal it."]
    if privacy.seeded:
        lines = [
            "No guarantee holds: with privacy.seeded, anyone who knows the seed can subtract the noise. "
            f"With secret noise this run would have had {privacy.unit}-level {_spent(config, budget)}."
        ]
    elif privacy.unit == "client":
        lines = _client_level(run, config, budget)
    else:
        lines = _provider_level(config, budget)
    if leak := TASKS.find(config.task, section="task").leak(config.task.options):
        lines.append(f"Outside any guarantee: {leak}.")
    if config.from_data:
        lines.append(f"Outside any guarantee: {', '.join(config.from_data)} came from the data, with no noise.")
    if config.evaluate.validation:
        lines.append("Outside any guarantee: the training records that evaluate.validation kept at the server.")
    return lines


def timing_leaks(config: Config) -> list[str]:
    """Return the settings that publish a client-level run's times, and so hint at its secret sample."""
    leaks = {
        "time_limit makes the number of rounds depend on who was sampled": config.time_limit,
        "tracking.wandb sees when each round ends": config.tracking.wandb,
    }
    return [leak for leak, value in leaks.items() if value and config.privacy.unit == "client"]


def _client_level(run: RunFolder, config: Config, budget: Budget) -> list[str]:
    lines = [
        f"Client-level differential privacy: {_spent(config, budget)} ({_method(config, budget)}). "
        "The unit is one site, with all its data.",
        "It holds against anyone who sees the models, as long as who took part stays secret. It does not hold "
        "against the server, which sees each update, or against someone who can watch the traffic or the run's pace.",
        f"Not covered: {_SCORES}; a site that fails, if whether it answers can be seen; {_always_uncovered(config)}; "
        "other runs.",
    ]
    leaks = run.status().get("timing_leaks", [])
    if any(line["seconds"] is not None for line in run.metrics()):
        leaks.append("metrics.jsonl holds the times of its first rounds")
    if leaks:
        lines.append(f"Timing can show the sample: {'; '.join(leaks)}. {_known_sample(config, budget)}")
    if (lifetime := budget.lifetime()).total() > budget.releases:
        total = _up(filter_epsilon(lifetime, delta=config.privacy.delta))
        lines.append(f"With the earlier runs in the coordinator's ledger, the Renyi filter stands at epsilon {total}.")
    return lines


def _provider_level(config: Config, budget: Budget) -> list[str]:
    privacy = config.privacy
    gaps = budget.assurances.gaps
    lines = [
        f"Provider-level differential privacy: {_spent(config, budget)} at the worst site "
        f"({_method(config, budget)}). The unit is one provider, with all its records.",
        _adversary(budget.assurances),
        f"Not covered: {_SCORES}; whether a site's data loads at all; a crash of a site or its GPU; "
        f"{_always_uncovered(config)}; other runs, which each site's ledger adds up.",
    ]
    if sites := gaps.get(Gap.RANDOM_PROVIDERS):
        lines.append(
            f"No guarantee holds for any person or record at {_listed(sites)}, where the providers are random groups "
            "of records, as with a number in task.providers. The figure is what real providers would get."
        )
    if sites := gaps.get(Gap.TIMING):
        lines.append(
            f"Timing is not covered at {_listed(sites)}: how long a site takes to answer can show which providers it "
            f"holds, and which it sampled. {_known_sample(config, budget)}"
        )
    if sites := gaps.get(Gap.LOADING):
        lines.append(f"At {_listed(sites)} the server sets task keys, and can see under which of them the data loads.")
    if config.strategy.name == "sync" and config.clients.cohort < config.clients.count:
        rate = budget.mechanism.sample_rate * config.clients.cohort / config.clients.count
        releases = {Release(budget.mechanism.noise_multiplier, rate): config.rounds}
        credited = epsilon(releases, delta=privacy.delta, accountant=privacy.accountant)
        lines.append(
            "For comparison only, and no guarantee against the server: taking credit for the sampling of sites, as "
            f"PFL-DocVQA does, gives epsilon {_up(credited)} over {config.rounds} rounds."
        )
    return lines


def _adversary(assurances: Assurances) -> str:
    others = (
        "the other sites and anyone who sees the traffic or the model, as long as each provider is at one site only"
    )
    reasons = [
        f"at {_listed(sites)}, {_LETS_A_SERVER_CHEAT.get(Gap(gap), 'there is a gap that only a newer Umbel can name')}"
        for gap, sites in sorted(assurances.gaps.items())
        if gap not in (Gap.TIMING, Gap.LOADING, Gap.RANDOM_PROVIDERS)
    ]
    total, delta = assurances.largest_budget
    if reasons or not total:
        because = "; ".join(reasons) or "no site has said what it enforces"
        return (
            f"It holds against a server that follows the protocol, {others}. "
            f"A server that cheats could learn more: {because}."
        )
    return (
        f"It holds against the server, {others}. Every site says that it enforces this itself. A server that asks for "
        f"more is held to a site's total over all runs, which is at most epsilon {total:g} at delta {delta:g}."
    )


def _always_uncovered(config: Config) -> str:
    inherited = "; whatever the weights in start_from had learned" if config.start_from else ""
    return f"the task's settings; {_FLOATS}; settings tuned on the same data{inherited}"


def _known_sample(config: Config, budget: Budget) -> str:
    known = known_sample_epsilon(budget.mechanism.release, budget.reported_releases, delta=config.privacy.delta)
    return f"Against someone who knows the sample, epsilon is {_up(known)}."


def _spent(config: Config, budget: Budget) -> str:
    return f"epsilon {_up(budget.epsilon())} at delta {config.privacy.delta:g}"


def _method(config: Config, budget: Budget) -> str:
    mechanism = budget.mechanism
    return (
        f"{budget.reported_releases} releases with noise multiplier {mechanism.noise_multiplier:g}, clip "
        f"{mechanism.clip:g} and sampling rate {mechanism.sample_rate:.4g}; "
        f"{config.privacy.accountant.upper()} accountant"
    )


def _listed(sites: list[str]) -> str:
    return ", ".join(sites[:NAMED]) + " and others" * (len(sites) > NAMED)


def _up(value: float) -> str:
    """Round up, so that the words never claim more than the accountant."""
    return f"{math.ceil(value * 1000 - 1e-6) / 1000:g}" if math.isfinite(value) else "infinity"

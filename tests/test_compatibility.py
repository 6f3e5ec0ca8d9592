"""Every pair of choices works or is refused with a remedy that works, and no module goes by a choice's name."""

import ast
import pickle
from typing import ClassVar, get_args

import pytest
import torch

import umbel
from scripts import combinations
from tests.support.errors import raises
from tests.support.runs import CLIENT_DP, EXAMPLE_DP, FEDBUFF, PROVIDER_DP, QUAFL, ROOT, blobs, lines, weights
from tests.support.sites import Line
from tests.support.tasks import Blobs
from umbel.algorithms import ALGORITHMS
from umbel.common.config.overrides import apply_overrides
from umbel.common.config.schema import PrivacyConfig, StrategyName
from umbel.compatibility import (
    Choices,
    Conflict,
    UnsoundCombination,
    check_sites,
    require_no_simulation_keys,
    unsound_reasons,
)
from umbel.experiment import load_experiment, make_plan
from umbel.privacy.base import Privacy
from umbel.privacy.units import KINDS
from umbel.tasks.context import ModelContext

NAMES = {
    "unit": (set(get_args(PrivacyConfig.model_fields["unit"].annotation)), ("privacy/", "client/settings.py")),
    "strategy": (set(get_args(StrategyName)), ("strategies/",)),
    "algorithm": (set(ALGORITHMS.builtin), ("algorithms/",)),
}


def with_hooks(*hooks):
    """Return the override for a task that overrides these hooks. The checks never call them."""
    members = {hook: lambda *_: None for hook in hooks} | {"__module__": __name__}
    return {"task.name": type("_".join(["Own", *hooks]), (Blobs, umbel.ScriptTask), members)}


class Counting(umbel.Algorithm):
    """Sends a part that follows from the number of steps, and leaves the steps as they are."""

    uplink: ClassVar = {"steps": umbel.Part(shape=(), from_steps=True)}

    def client_update(self, state, delta, client):
        return state, {"steps": 1}


class Counts(umbel.Query):
    """Is never run. The checks read only what it declares."""

    own_models: ClassVar = True

    def parts(self, model):
        return {"count": torch.zeros(())}

    def answer(self, question, site):
        return {"count": 1}

    def finish(self, state, total, server):
        return {}


QUERY = {"query.name": Counts}
_PUBLIC_TABLE = {"name": "tabular", "target": "ill", "classes": ["0", "1"], "public": True, "ranges": {"age": [0, 99]}}
NEWTON = {"task": _PUBLIC_TABLE | {"solver": "newton"}, "train": {}}
POWER_OF_CHOICE = {"clients.selection": "power-of-choice", "clients.per_round": 3}
ON_DEMAND = {"clients.partition": "on-demand"}
ALLOW = {"simulation.allow_unsound": True}
MASKS = {"secure_aggregation.enabled": True}
DISTRIBUTED = CLIENT_DP | MASKS | {"privacy.noise": "distributed"}
CORRELATED = CLIENT_DP | {"privacy.noise": "correlated"}
SCAFFOLD = {"algorithm.name": "scaffold"}
FEDDYN = {"algorithm.name": "feddyn"}
MEDIAN = {"strategy.aggregate": "median"}
MIXING = {"strategy.nearest_neighbor_mixing": 1}
COLLUDING = {"faults.share": 0.4, "faults.kind": "alie", "faults.deviations": 1}
LABEL_FLIP = {"faults.share": 0.4, "faults.kind": "label-flip"}
TOKENS = {"task.name": "tests.support.tasks:Tokens"}
ALTERNATE = {"lora.rank": 2, "lora.alternate": True}
RANKS = {"lora.rank": 2, "lora.ranks": [1, 2], "strategy.aggregate": "lora-svd"}
FIT = with_hooks("fit")
LOADER = with_hooks("build_loader")
OPTIMIZER = with_hooks("build_optimizer")

# For each rule's code, the changes to `blobs()` that break the rule. Those under LIFTABLE break no other.
LIFTABLE = {
    "algorithm-bypasses-aggregator": [SCAFFOLD | MEDIAN, FEDDYN | MIXING],
    "coupled-state-with-error-feedback": [SCAFFOLD | {"uplink.codec": "topk", "uplink.error_feedback": True}],
    "distance-needs-sgd": [SCAFFOLD | {"train.optimizer": "adamw"}],
    "distance-with-kept-momentum": [SCAFFOLD | {"train.momentum": 0.5, "train.keep_optimizer": True}],
    "quafl-with-other-server-rule": [QUAFL | MEDIAN | {"strategy.lr": 0.5}, QUAFL | {"strategy.optimizer": "nesterov"}],
    "refactoring-with-stale-updates": [FEDBUFF | {"strategy.aggregate": "lora-svd", "lora.rank": 2}],
    "second-proximal-term": [{"algorithm.name": "fedprox", "train.proximal": 0.1}],
    "server-optimizer-with-fixed-rule": [FEDDYN | {"strategy.optimizer": "yogi", "strategy.lr": 0.01}],
    "server-rule-with-stale-updates": [FEDBUFF | SCAFFOLD, FEDBUFF | {"algorithm.name": "fednova"}],
}
BINDING = {
    "adaptive-clip-needs-independent-noise": [DISTRIBUTED | {"privacy.clip_quantile": 0.5}],
    "adaptive-clip-with-projection": [
        CLIENT_DP | {"privacy.clip_quantile": 0.5, "privacy.project": True, "clients.count": 100}
    ],
    "aggregator-needs-more-updates": [{"strategy.aggregate": "krum", "strategy.faulty": 1}],
    "algorithm-needs-whole-rounds": [QUAFL | SCAFFOLD, QUAFL | {"algorithm.name": "ditto"}],
    "algorithm-with-own-fit": [FIT | {"algorithm.name": "fedprox", "algorithm.mu": 1}],
    "client-privacy-needs-mean": [CLIENT_DP | MEDIAN, CLIENT_DP | MIXING],
    "client-privacy-needs-sync": [CLIENT_DP | FEDBUFF | {"strategy.concurrency": 3}],
    "client-privacy-with-collusion": [CLIENT_DP | COLLUDING],
    "client-privacy-with-quorum": [CLIENT_DP | {"strategy.quorum": 9}],
    "client-privacy-with-reading-algorithm": [CLIENT_DP | FEDDYN, CLIENT_DP | {"algorithm.name": "fednova"}],
    "codec-needs-masks": [{"uplink.codec": "rotation"}, MASKS | {"downlink.codec": "shared-lowrank"}],
    "codec-reads-private-data": [PROVIDER_DP | {"uplink.codec": "fedsynth", "uplink.batches": 2}],
    "correlated-noise-needs-more-sites": [
        CORRELATED,
        CORRELATED | {"clients.count": 1},
        CORRELATED | {"privacy.separation": 3},
        CORRELATED | {"privacy.separation": 7},
    ],
    "held-out-users-with-personal-layers": [{"clients.test_users": 1, "algorithm.name": "fedper"}],
    "held-out-users-without-global-model": [QUERY | {"clients.validation_users": 1}],
    "noise-cohort-below-cohort": [CLIENT_DP | {"privacy.noise_cohort": 2, "privacy.population": 100}],
    "on-demand-needs-concurrency": [ON_DEMAND | FEDBUFF],
    "on-demand-with-all-sites": [
        ON_DEMAND | POWER_OF_CHOICE,
        ON_DEMAND | {"faults.share": 0.5, "clients.holdout": 0.2},
    ],
    "on-demand-with-busy-sites": [ON_DEMAND | QUAFL],
    "on-demand-with-personal-models": [ON_DEMAND | {"algorithm.name": "ditto"}],
    "on-demand-with-query": [ON_DEMAND | QUERY],
    "on-demand-with-records-of-sites": [ON_DEMAND | MASKS, ON_DEMAND | PROVIDER_DP],
    "on-demand-with-total-weight": [ON_DEMAND | SCAFFOLD],
    "distance-with-own-optimizer": [OPTIMIZER | SCAFFOLD],
    "distributed-noise-needs-masks": [CLIENT_DP | {"privacy.noise": "distributed"}],
    "distributed-noise-needs-rdp": [DISTRIBUTED | {"privacy.accountant": "pld"}],
    "distributed-noise-with-algorithm": [DISTRIBUTED | FEDDYN],
    "distributed-noise-with-bits": [DISTRIBUTED | {"secure_aggregation.bits": 4}],
    "distributed-noise-with-error-feedback": [
        DISTRIBUTED | {"uplink.codec": "random-k", "uplink.error_feedback": True}
    ],
    "distributed-noise-with-faults": [DISTRIBUTED | {"faults.share": 0.4}, DISTRIBUTED | LOADER | COLLUDING],
    "downlink-codec-needs-data": [{"downlink.codec": "fedsynth"}],
    "downlink-trains-from-residual": [{"downlink.train_from_residual": True}],
    "example-privacy-needs-steps": [EXAMPLE_DP | {"train.steps": None, "train.epochs": 2}],
    "example-privacy-replaces-key": [EXAMPLE_DP | {"train.accumulate": 2}],
    "example-privacy-with-extra-gradients": [EXAMPLE_DP | {"algorithm.name": "fedsam"}],
    "example-privacy-with-float16": [EXAMPLE_DP | {"train.precision": "float16"}],
    "example-privacy-with-own-batches": [EXAMPLE_DP | LOADER, EXAMPLE_DP | FIT],
    "gpus-exceed-batch": [{"train.gpus": 4, "train.batch_size": 3}],
    "hook-replaces-key": [OPTIMIZER | {"train.momentum": 0.5}, FIT | {"train.keep_optimizer": True}],
    "label-flip-with-own-batches": [LOADER | LABEL_FLIP, LOADER | LABEL_FLIP | DISTRIBUTED],
    "lora-portion-needs-sync": [ALTERNATE | FEDBUFF],
    "lora-portion-with-algorithm": [ALTERNATE | SCAFFOLD],
    "lora-portion-with-codec": [ALTERNATE | {"uplink.codec": "subset", "uplink.tensors": ["lora_B"]}],
    "lora-portion-with-query": [ALTERNATE | QUERY],
    "mixed-ranks-need-svd": [RANKS | MEDIAN, RANKS | {"strategy.momentum": 0.9}],
    "mixed-ranks-with-carried-state": [RANKS | {"train.keep_optimizer": True, "downlink.codec": "qsgd"}],
    "mixed-ranks-with-protected-sum": [RANKS | MASKS, RANKS | CLIENT_DP],
    "masks-cohort-size": [
        MASKS | {"clients.count": 2},
        MASKS | {"clients.count": 2, "clients.per_round": 2},
        MASKS | {"clients.count": 9, "clients.per_round": 2},
        MASKS | {"clients.count": 400},
        MASKS | {"clients.sites": ["site-0", "site-1"]},
    ],
    "masks-hide-total-weight": [MASKS | SCAFFOLD | {"clients.count": 6, "clients.per_round": 3}],
    "masks-need-linear-codec": [MASKS | {"uplink.codec": "topk", "uplink.fraction": 0.5}],
    "masks-need-mean": [MASKS | MEDIAN, MASKS | MIXING],
    "masks-need-sync": [MASKS | FEDBUFF],
    "masks-threshold": [
        MASKS | {"secure_aggregation.threshold": 9},
        MASKS | {"secure_aggregation.threshold": 4, "clients.count": 10},
        MASKS | {"secure_aggregation.colluders": 5},
    ],
    "masks-too-few-bits": [MASKS | {"secure_aggregation.bits": bits, "clients.count": 100} for bits in (4, 8)],
    "masks-with-collusion": [MASKS | COLLUDING],
    "masks-with-server-noise": [MASKS | CLIENT_DP, MASKS | CORRELATED | {"privacy.separation": 7}],
    "mixing-leaves-no-update": [{"strategy.nearest_neighbor_mixing": 3}],
    "model-codec-needs-quafl": [{"uplink.codec": "lattice", "uplink.margin": 3}],
    "model-codec-with-error-feedback": [QUAFL | {"downlink.codec": "lattice", "downlink.error_feedback": True}],
    "no-residual-to-train-from": [{"uplink.train_from_residual": True}],
    "observer-without-updates": [each | {"simulation.observers": ["any:Observer"]} for each in (MASKS, QUERY)],
    "only-site-needs-plain-rounds": [each | {"strategy.only_site": "site-0"} for each in (MASKS, CLIENT_DP, FEDBUFF)],
    "own-models-with-first-weights": [QUERY | {"warm_start.steps": 2}],
    "own-scheduler-needs-own-optimizer": [with_hooks("build_scheduler")],
    "own-scheduler-with-phases": [with_hooks("build_optimizer", "build_scheduler") | {"algorithm.name": "fedrep"}],
    "part-tells-size": [PROVIDER_DP | SCAFFOLD, PROVIDER_DP | FIT | {"algorithm.name": Counting}],
    "part-without-noise": [PROVIDER_DP | {"algorithm.name": "fednova"}],
    "privacy-with-example-weights": [PROVIDER_DP | {"strategy.weighting": "examples"}],
    "privacy-with-site-only-weights": [
        PROVIDER_DP | {"algorithm.name": "fedper"},
        PROVIDER_DP | {"lora.rank": 2, "lora.adapters": 2},
        EXAMPLE_DP | {"task.model": "personal"},
    ],
    "privacy-with-stratified-split": [PROVIDER_DP | {"clients.stratify": True}],
    "projection-with-own-fit": [PROVIDER_DP | FIT | {"privacy.project": True}],
    "provider-privacy-with-gpus": [PROVIDER_DP | {"train.gpus": 2}],
    "provider-privacy-with-kept-optimizer": [PROVIDER_DP | {"train.keep_optimizer": True}],
    "quafl-needs-steps": [QUAFL | {"train.steps": None}],
    "quafl-with-faults": [QUAFL | {"faults.share": 0.4, "strategy.interval": 2}],
    "quafl-with-own-fit": [QUAFL | FIT],
    "quafl-with-privacy": [QUAFL | CLIENT_DP, QUAFL | PROVIDER_DP],
    "quafl-with-update-codec": [QUAFL | {"uplink.codec": "topk"}],
    "query-needs-sync": [QUERY | FEDBUFF],
    "solver-with-privacy": [NEWTON | CLIENT_DP],
    "solver-with-training-settings": [NEWTON | {"train.lr": 0.5}, NEWTON | SCAFFOLD],
    "query-with-privacy": [QUERY | CLIENT_DP, QUERY | PROVIDER_DP],
    "query-with-server-settings": [QUERY | MEDIAN, QUERY | {"strategy.lr": 0.5}],
    "query-with-update-settings": [QUERY | SCAFFOLD, QUERY | {"uplink.codec": "topk"}, QUERY | LABEL_FLIP],
    "quorum-above-cohort": [{"strategy.quorum": 4}],
    "refactoring-needs-both-factors": [{"strategy.aggregate": "lora-svd"}],
    "selection-asks-protected-sites": [POWER_OF_CHOICE | MASKS, POWER_OF_CHOICE | PROVIDER_DP],
    "selection-needs-sync": [POWER_OF_CHOICE | FEDBUFF],
    "selection-with-client-privacy": [POWER_OF_CHOICE | CLIENT_DP],
    "synthetic-codec-needs-continuous-inputs": [TOKENS | {"uplink.codec": "3sfc"}, TOKENS | {"downlink.codec": "3sfc"}],
    "synthetic-codec-with-site-only-weights": [
        {"task.model": "personal", f"{link}.codec": "3sfc"} for link in ("uplink", "downlink")
    ],
}
# What a user would do for each rule that can give its fix in words.
FIXES_IN_WORDS = {
    "example-privacy-with-own-batches": with_hooks(),
    "masks-cohort-size": {"clients.sites": ["site-0", "site-1", "site-2"]},
    "on-demand-with-records-of-sites": {"clients.partition": "iid"},
    "own-scheduler-needs-own-optimizer": with_hooks("build_optimizer", "build_scheduler"),
    "privacy-with-site-only-weights": {"task.model": "mlp"},
    "solver-with-privacy": {"task.solver": "sgd"},
}


def each_of(examples):
    """Run a test for every example, with its rule's `code` and its `changes`."""
    cases = [
        pytest.param(code, changes, id=f"{code}-{number}")
        for code, listed in examples.items()
        for number, changes in enumerate(listed)
    ]
    return pytest.mark.parametrize(("code", "changes"), cases)


def conflicts(table):
    try:
        ModelContext(load_experiment(table).config, torch.device("cpu"))
    except UnsoundCombination as error:
        return error.conflicts
    return []


def codes(table):
    return [conflict.code for conflict in conflicts(table)]


def overrides_for(conflict):
    return FIXES_IN_WORDS[conflict.code] if isinstance(conflict.fix, str) else conflict.fix


def mended(table):
    """Apply all of an error's fixes at once, again and again, and return the table that then loads."""
    for _ in range(5):
        if not (found := conflicts(table)):
            return table
        table = apply_overrides(table, {key: value for each in found for key, value in overrides_for(each).items()})
    pytest.fail(f"the fixes go round in circles: {codes(table)}")


def test_every_rule_has_an_example_and_only_the_listed_rules_can_be_liftable():
    trees = [ast.parse(path.read_text()) for path in (ROOT / "umbel/compatibility").glob("*.py")]
    calls = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call)]
    rules = [call for call in calls if ast.unparse(call.func) == "Conflict"]
    assert sorted(rule.args[0].value for rule in rules) == sorted([*LIFTABLE, *BINDING, "only-in-simulations"])
    assert {rule.args[0].value for rule in rules if "liftable" in [each.arg for each in rule.keywords]} == set(LIFTABLE)


@each_of(LIFTABLE | BINDING)
def test_each_remedy_removes_its_conflict_and_leads_to_a_config_that_loads(code, changes):
    table = blobs(changes)
    (conflict,) = [each for each in conflicts(table) if each.code == code]
    remedies = [overrides_for(conflict)]
    if not isinstance(conflict.alternative, str):
        remedies.append(conflict.alternative)
    for remedy in remedies:
        changed = apply_overrides(table, remedy)
        assert code not in codes(changed), remedy
        mended(changed)


@each_of(LIFTABLE | BINDING)
def test_the_fixes_keep_the_privacy_unit_and_the_masks(code, changes):
    config = load_experiment(mended(blobs(changes))).config
    assert config.privacy.unit == changes.get("privacy.unit", "none")
    assert config.secure_aggregation.enabled >= changes.get("secure_aggregation.enabled", False)


def test_one_error_lists_the_conflicts_of_the_sites_and_of_the_server():
    changes = CLIENT_DP | MEDIAN | {"uplink.codec": "fedsynth", "strategy.quorum": 2}
    fixes = ("uplink.codec=3sfc", "strategy.quorum= (unset)", "strategy.aggregate=mean")
    with raises("unsound-combination", *fixes, kind=umbel.UsageError) as caught:
        umbel.simulate(blobs(changes))
    found = caught.value.conflicts
    assert [each.code for each in found] == [
        "codec-reads-private-data",
        "client-privacy-with-quorum",
        "client-privacy-needs-mean",
    ]
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.code, copy.conflicts, str(copy)) == ("unsound-combination", found, str(caught.value))


def test_a_fix_is_worded_as_it_is_typed():
    conflict = Conflict("code", "Why.", {"a.b": False, "a.c": None}, "words")
    assert "a.b=false with a.c= (unset), or words" in str(conflict)


def test_a_natural_partition_is_judged_by_its_real_number_of_sites():
    with raises("unsound-combination") as caught:
        load_experiment(blobs({"clients.count": None, "clients.partition": "natural", "strategy.quorum": 12}))
    assert [each.fix for each in caught.value.conflicts] == [{"strategy.quorum": 3}]


@each_of(LIFTABLE)
def test_allow_unsound_lifts_a_rule_of_theory_and_reports_it(code, changes):
    (conflict,) = conflicts(blobs(changes))
    assert (conflict.code, "simulation.allow_unsound" in str(conflict)) == (code, True)
    assert unsound_reasons(load_experiment(blobs(changes | ALLOW)).config) == [conflict]
    assert unsound_reasons(load_experiment(mended(blobs(changes)), ALLOW).config) == []


@each_of(BINDING)
def test_allow_unsound_lifts_no_other_rule(code, changes):
    (conflict,) = [each for each in conflicts(blobs(changes | ALLOW)) if each.code == code]
    assert "allow_unsound" not in str(conflict)


@pytest.mark.parametrize(
    ("code", "protection"),
    [
        *(("algorithm-bypasses-aggregator", each) for each in (CLIENT_DP, MASKS, DISTRIBUTED)),
        *(("refactoring-with-stale-updates", each) for each in (CLIENT_DP, MASKS, DISTRIBUTED)),
        *(("server-rule-with-stale-updates", each) for each in (CLIENT_DP, MASKS, DISTRIBUTED)),
        *(("quafl-with-other-server-rule", each) for each in (CLIENT_DP, MASKS, DISTRIBUTED)),
        ("coupled-state-with-error-feedback", DISTRIBUTED),
    ],
)
def test_a_rule_of_theory_stands_where_noise_or_masks_rest_on_it(code, protection):
    for changes in LIFTABLE[code]:
        assert code in codes(blobs(changes | protection | ALLOW))


def test_a_setting_that_would_be_ignored_is_never_allowed():
    assert codes(blobs(QUAFL | ALLOW | {"strategy.weighting": "examples"})) == ["quafl-with-other-server-rule"]
    assert codes(blobs(MEDIAN | ALLOW | {"algorithm.name": "fednova"})) == ["algorithm-bypasses-aggregator"]


@pytest.mark.parametrize("changes", [ALLOW, {"simulation.observers": ["any:Observer"]}])
def test_a_real_run_refuses_what_only_a_simulation_may_do(changes):
    table = blobs(changes)
    with raises("unsound-combination") as caught:
        require_no_simulation_keys(load_experiment(table).config)
    (conflict,) = caught.value.conflicts
    assert conflict.code == "only-in-simulations"
    require_no_simulation_keys(load_experiment(table, conflict.fix).config)


def test_a_site_lifts_nothing_unless_it_is_told_to():
    plan = make_plan(load_experiment(blobs(FEDBUFF | SCAFFOLD | ALLOW)).config, "0" * 16)
    check_sites(Choices.of(plan), continuous_inputs=True, overridden_hooks=(), allow_unsound=True)
    with raises("unsound-combination"):
        check_sites(Choices.of(plan), continuous_inputs=True, overridden_hooks=())


@pytest.mark.parametrize("seam", NAMES)
def test_only_a_seam_and_the_config_compare_its_names(seam):
    names, homes = NAMES[seam]
    found = []
    for path in (ROOT / "umbel").rglob("*.py"):
        if not str(path.relative_to(ROOT / "umbel")).startswith((*homes, "common/config/")):
            tests = [
                node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Compare | ast.MatchValue)
            ]
            constants = [each for node in tests for each in ast.walk(node) if isinstance(each, ast.Constant)]
            found += [f"{path.name}:{each.lineno}" for each in constants if each.value in names]
    assert found == []


def test_a_new_unit_discloses_nothing_until_it_says_so(monkeypatch):
    class Careless(Privacy):
        def at_client(self, work):
            return work.train_site()

        open_budget = None

        def calibrated(self, config):
            return config

    monkeypatch.setitem(KINDS, ("none", "independent"), Careless)
    line = Line({"task.model": "tied", "uplink.codec": "sign"})
    line.join()
    reply = line.train()
    assert (reply.examples, reply.metrics, len(line.decode(reply))) == (1, {}, line.context.layout.size)
    assert codes(blobs({"algorithm.name": "fednova"})) == ["part-without-noise"]


def test_the_page_of_combinations_is_what_the_parts_declare(capsys):
    combinations.main()
    assert capsys.readouterr().out == (ROOT / "docs/combinations.md").read_text(), "run `make docs`"


@pytest.mark.slow
@pytest.mark.parametrize("first", combinations.CHOICES)
def test_every_pair_that_is_not_refused_trains(first):
    small = {"task.name": "tests.support.tasks:Blobs", "task.model": "tied", "import_path": str(ROOT), "rounds": 3}
    small["clients.partition"] = "iid"  # the recipe's would leave a site without data
    for pair in (pair for pair in combinations.pairs() if pair[0] == first and not combinations.conflicts(*pair)):
        folder = umbel.simulate(
            "digits", overrides=combinations.overrides(*pair) | small | {"task.providers": None}
        ).folder
        events = [event for path in folder.rglob("events.jsonl") for event in lines(path) if event["kind"] != "joined"]
        assert (len(lines(folder / "metrics.jsonl")), events) == (3, []), pair
        assert all(torch.isfinite(each).all() for name, each in weights(folder).items() if name != "mask"), pair

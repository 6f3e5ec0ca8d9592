import sys
from pathlib import Path

import pytest

import umbel
from tests.support.errors import raises
from tests.support.runs import CLIENT_DP, PROVIDER_DP, blobs, same_bits, simulate, weights
from tests.support.tasks import Blobs
from umbel.common.config.overrides import apply_overrides, dotted, parse_assignments
from umbel.experiment import load_experiment


def config(source, *sets):
    return load_experiment(source, parse_assignments(sets)).config


@pytest.mark.parametrize(
    ("assignment", "code", "name"),
    [
        ("train.learning_rate=1", "unknown-key", "train.learning_rate"),
        ("train.batchsize=1", "unknown-key", "batch_size?"),
        ("round=3", "unknown-key", "rounds?"),
        ("lr=0.1", "unknown-key", "train.lr"),
        ("train.rounds=3", "unknown-key", " rounds"),
        ("task.datset=mnist", "unknown-key", "dataset?"),
        ("strategy.agregate=median", "unknown-key", "aggregate?"),
        ("uplink.codec=top-k", "unknown-plugin", "topk?"),
        ("uplink.fraction=0.1", "unknown-key", "uplink.fraction"),
        ("task.name=imag", "unknown-plugin", "image?"),
        ("task.name=no.such:Task", "plugin-not-importable", "no.such:Task"),
        ("task.name=pathlib:Path", "plugin-of-wrong-class", "umbel.Task"),
        ("rounds=0", "invalid-setting", "rounds = 0"),
        ("rounds=true", "invalid-setting", "rounds"),
        ("train.lr=nan", "invalid-setting", "train.lr"),
        ("train.lr=fast", "invalid-setting", "train.lr = 'fast'"),
        ("clients.per_round=11", "invalid-setting", "clients.per_round"),
        ("train=3", "invalid-setting", "train.KEY"),
        ("rounds.x=3", "bad-override", "rounds.x"),
        ("privacy.epsilon=1", "invalid-setting", "privacy.epsilon"),
        ("privacy.unit=client", "invalid-setting", "privacy.clip"),
        ("strategy.quorum=11", "unsound-combination", "strategy.quorum"),
        ("rounds", "bad-override", "key=value"),
    ],
)
def test_a_mistake_is_named(assignment, code, name):
    with raises(code, name, kind=umbel.UsageError):
        config("digits", assignment)


@pytest.mark.parametrize(
    ("changes", "remedy"),
    [
        ({**CLIENT_DP, "strategy.aggregate": "trimmed-mean"}, "strategy.aggregate=mean"),
        ({**CLIENT_DP, "strategy.weighting": "examples"}, "strategy.weighting=uniform"),
        ({**CLIENT_DP, "uplink.codec": "fedsynth"}, "uplink.codec=3sfc"),
        ({**PROVIDER_DP, "task.model": "personal"}, "privacy.unit=client"),
        ({"task.name": "tests.support.tasks:Tokens", "uplink.codec": "fedsynth"}, "uplink.codec=lowrank"),
        ({"task.model": "personal", "uplink.codec": "3sfc"}, "uplink.codec=lowrank"),
    ],
)
def test_an_unsound_combination_is_refused_with_a_remedy_and_nothing_is_written(changes, remedy):
    with raises("unsound-combination", remedy):
        umbel.simulate(blobs(changes), out="run")
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({**CLIENT_DP, "clients.partition": "natural"}, ("rate-from-data", "clients.count")),
        ({**PROVIDER_DP, "privacy.epsilon": 0.01}, ("first-round-over-budget",)),
        ({**CLIENT_DP, "task.model": "tied"}, ("untrained-batchnorm", "privacy.batchnorm=groupnorm")),
        ({"evaluate.sites": True}, ("nothing-held-out", "clients.holdout")),
    ],
)
def test_settings_that_the_data_or_the_budget_rule_out_are_refused_and_nothing_is_written(changes, expected):
    with raises(*expected):
        umbel.simulate(blobs(changes), out="run")
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("key", "kept", "own"),
    [
        ("faults.kind", {"share": 0.2, "scale": 3}, {"deviations": 1, "target": 0}),
        ("query.name", {}, {"prototypes": 3}),
        ("clients.selection", {"count": 8}, {"selection_options": {"candidates": 4}}),
    ],
)
def test_another_attack_query_or_selection_drops_the_old_ones_keys(key, kept, own):
    section, name = key.split(".")
    table = {section: {name: "old", **kept, **own}}
    assert apply_overrides(table, {key: "old"}) == table
    assert apply_overrides(table, {key: "new"}) == {section: {name: "new", **kept}}


def test_a_new_selections_options_are_kept_in_either_order():
    table = {"clients": {"selection": "old", "selection_options": {"candidates": 4}}}
    changes = [("clients.selection", "new"), ("clients.selection_options.floor", 1)]
    for order in (changes, changes[::-1]):
        assert apply_overrides(table, dict(order))["clients"] == {"selection": "new", "selection_options": {"floor": 1}}


def test_unsetting_the_querys_name_goes_back_to_training():
    assert config(blobs({"query.name": "mine:Query", "query.prototypes": 3}), "query.name=").query is None


class WithFolder(Blobs):
    folder: Path


@pytest.mark.parametrize("key", ["start_from", "import_path", "clients.folds_path", "task.folder"])
def test_any_path_like_object_stands_for_its_path(tmp_path, key):
    result = umbel.Result(tmp_path, [], {}, "", "")
    table = blobs({"task.name": WithFolder, "task.folder": "other"})
    for experiment in (load_experiment(table, {key: result}), load_experiment(apply_overrides(table, {key: result}))):
        assert dotted(experiment.config.table())[key] == str(tmp_path)


def test_a_run_starts_from_another_runs_result():
    first = simulate({"rounds": 1})
    second = umbel.simulate(blobs({"rounds": 1, "train.lr": 0}), overrides={"start_from": first})
    assert same_bits(weights(second.folder), weights(first.folder))


def test_setting_a_kind_drops_the_old_kinds_keys_in_any_order():
    source = blobs({"uplink.codec": "topk", "uplink.fraction": 0.3, "uplink.train_from_residual": True})
    for sets in (["uplink.codec=qsgd", "uplink.bits=3"], ["uplink.bits=3", "uplink.codec=qsgd"]):
        uplink = config(source, *sets).uplink
        assert (uplink.options, uplink.train_from_residual) == ({"bits": 3, "scale": "range"}, False)
    assert config(source, "uplink.codec=topk").uplink.options["fraction"] == 0.3
    assert config(blobs(PROVIDER_DP), "privacy.unit=client").privacy.clip == 0.5
    assert not config(blobs(PROVIDER_DP), "privacy.unit=none").privacy.on
    assert config("digits", "train.steps=5").train.epochs is None
    assert config(blobs({"clients.per_round": 2}), "clients.count=1").clients.cohort == 1
    assert config("fashion-mnist", "task.dataset=mnist").task.options["path"].endswith("data/mnist")


def test_defaults_are_plain_federated_averaging():
    resolved = config({"task": {"name": "image"}})
    assert (resolved.uplink.codec, resolved.downlink.codec, resolved.privacy.unit) == ("none", "none", "none")
    assert (resolved.strategy.weighting, resolved.strategy.lr, resolved.train.schedule) == ("examples", 1, "constant")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it_is_read_and_its_paths_count_from_it(tmp_path, encoding):
    (tmp_path / "my study").mkdir()
    text = 'rounds = 7\r\n\r\n[task]\r\nname = "image"\r\npath = "données"\r\n'
    (tmp_path / "my study" / "e.toml").write_bytes(text.encode(encoding))
    assert config("my study/e.toml").task.options["path"] == str(tmp_path / "my study" / "données")
    assert config("my study/e.toml", "task.path=2024_01").task.options["path"] == str(tmp_path / "2024_01")


@pytest.mark.parametrize(
    ("content", "code"), [(b"rounds = 1\nseed = = 2\n", "not-toml"), (b"\n# caf\xe9\n", "not-utf-8")]
)
def test_a_broken_file_is_named_with_its_line(content, code):
    Path("e.toml").write_bytes(content)
    with raises(code, "e.toml", "line 2"):
        config("e.toml")


def test_another_task_keeps_the_path_in_either_order():
    table = {"task": {"name": "image", "dataset": "folder", "path": "data", "model": "cnn"}}
    changes = [("task.name", "mine:Task"), ("task.dataset", "folder")]
    for order in (changes, changes[::-1]):
        assert apply_overrides(table, dict(order)) == {
            "task": {"name": "mine:Task", "dataset": "folder", "path": "data"}
        }


def test_a_users_module_that_an_installed_one_hides_is_named(monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    Path("json.py").write_text("class Mine: ...")
    with raises("plugin-not-importable", "json/__init__.py", "/json.py"):
        umbel.simulate({"import_path": str(Path.cwd()), "task": {"name": "json:Mine"}})

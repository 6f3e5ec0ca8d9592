import sys
from pathlib import Path

import pytest

import umbel
from tests.support.runs import CLIENT_DP, PROVIDER_DP, blobs
from umbel.common.config.overrides import apply_overrides, parse_assignments
from umbel.experiment import load_experiment


def config(source, *sets):
    return load_experiment(source, parse_assignments(sets)).config


@pytest.mark.parametrize(
    ("assignment", "expected"),
    [
        ("train.learning_rate=1", "Unknown key train.learning_rate"),
        ("train.batchsize=1", "Did you mean batch_size"),
        ("round=3", "Did you mean rounds"),
        ("lr=0.1", "train.lr"),
        ("train.rounds=3", "belongs at the top"),
        ("task.datset=mnist", "Did you mean dataset"),
        ("strategy.agregate=median", "Did you mean aggregate"),
        ("uplink.codec=top-k", "Did you mean topk"),
        ("uplink.fraction=0.1", "Unknown key uplink.fraction"),
        ("task.name=imag", "Did you mean image"),
        ("task.name=no.such:Task", "can't be imported"),
        ("task.name=pathlib:Path", "must be a subclass"),
        ("rounds=0", "rounds = 0"),
        ("rounds=true", "give a number"),
        ("train.lr=nan", "train.lr"),
        ("train.lr=fast", "train.lr = 'fast'"),
        ("clients.per_round=11", "clients.per_round"),
        ("train=3", "is a section"),
        ("rounds.x=3", "not a section"),
        ("privacy.epsilon=1", "privacy.epsilon does nothing"),
        ("privacy.unit=client", "privacy.clip"),
        ("strategy.quorum=11", "strategy.quorum"),
        ("rounds", "key=value"),
    ],
)
def test_a_mistake_is_named(assignment, expected):
    with pytest.raises(umbel.UsageError, match=expected):
        config("digits", assignment)


@pytest.mark.parametrize(
    ("changes", "remedy"),
    [
        ({**CLIENT_DP, "strategy.aggregate": "median"}, "strategy.aggregate=mean"),
        ({**CLIENT_DP, "strategy.aggregate": "trimmed-mean"}, "strategy.aggregate=mean"),
        ({**CLIENT_DP, "strategy.quorum": 2}, "strategy.quorum="),
        ({**CLIENT_DP, "strategy.weighting": "examples"}, "strategy.weighting=uniform"),
        ({**CLIENT_DP, "uplink.codec": "fedsynth"}, "uplink.codec=3sfc"),
        ({**CLIENT_DP, "clients.partition": "natural"}, "Set clients.count"),
        ({**PROVIDER_DP, "uplink.codec": "fedsynth"}, "uplink.codec=3sfc"),
        ({**PROVIDER_DP, "train.keep_optimizer": True}, "train.keep_optimizer=false"),
        ({**PROVIDER_DP, "task.model": "personal"}, "privacy.unit=client"),
        ({**PROVIDER_DP, "privacy.epsilon": 0.01}, "One round"),
        ({**CLIENT_DP, "task.model": "tied"}, "privacy.batchnorm=groupnorm"),
        ({"task.name": "tests.support.tasks:Tokens", "uplink.codec": "3sfc"}, "uplink.codec=lowrank"),
        ({"task.name": "tests.support.tasks:Tokens", "uplink.codec": "fedsynth"}, "uplink.codec=lowrank"),
        ({"downlink.codec": "fedsynth"}, "downlink.codec=3sfc"),
        ({"task.model": "personal", "uplink.codec": "3sfc"}, "uplink.codec=lowrank"),
        ({"uplink.train_from_residual": True}, "train_from_residual=false"),
        ({"evaluate.sites": True}, "clients.holdout"),
    ],
)
def test_an_unsound_combination_is_refused_with_a_remedy_and_nothing_is_written(changes, remedy):
    with pytest.raises(umbel.UsageError, match=remedy):
        umbel.simulate(blobs(changes), out="run")
    assert not Path("run").exists()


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
    ("content", "expected"), [(b"rounds = 1\nseed = = 2\n", "line 2"), (b"\n# caf\xe9\n", "line 2")]
)
def test_a_broken_file_is_named_with_its_line(content, expected):
    Path("e.toml").write_bytes(content)
    with pytest.raises(umbel.UsageError, match=f"e.toml.*{expected}"):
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
    with pytest.raises(umbel.UsageError, match=r"json/__init__.py hides .*/json.py"):
        umbel.simulate({"import_path": str(Path.cwd()), "task": {"name": "json:Mine"}})

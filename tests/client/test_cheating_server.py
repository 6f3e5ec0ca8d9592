"""A server that picks its plans, weights and instructions so as to learn of one provider."""

import contextlib
import itertools
import json
import os
import shutil
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

import umbel
from tests.support.errors import logged
from tests.support.hospitals import IMAGES, STRICT, Server, edit, usual_patients, write_hospital
from tests.support.runs import ROOT
from tests.support.tasks import Blobs
from umbel.client.policy import strict
from umbel.client.policy.refusal import NEWER
from umbel.common.model.devices import using_threads
from umbel.common.wire.frames import Action, Instruction, Reply, Status
from umbel.privacy.mechanism import PrivateSum
from umbel.tasks.image import ImageTask

EVERYONE = {"privacy.sample_rate": 1.0}
EPOCHS = {"train.steps": None, "train.epochs": 1}


def sum_before_noise(server):
    seen, release = [], PrivateSum.result
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PrivateSum, "result", lambda self: seen.append(self.total.clone()) or release(self))
        assert server.join().status is Status.OK
        server.train()
    return seen[0]


@pytest.fixture(scope="module")
def neighbours(tmp_path_factory):
    """The data of one site without the large provider `m`, whose name sorts among the others', and with it."""
    patients = {f"{letter}{number}": 1 + number % 4 for letter in "az" for number in range(8)}
    files = []
    for own in (patients, patients | {"m": 40}):
        with contextlib.chdir(tmp_path_factory.mktemp("neighbour")):
            files.append(write_hospital("north", STRICT, own))
    return files


def powers_of_ten(lowest, highest):
    return st.integers(lowest, highest).map(lambda exponent: 10.0**exponent)


hostile_plans = st.fixed_dictionaries(
    {
        "train.lr": powers_of_ten(-12, 6),
        "privacy.clip": powers_of_ten(-9, 9),
        "train.batch_size": st.sampled_from([1, 2, 5, 64, 10**9]),
        "task.hidden": st.sampled_from([[], [3], [64, 64]]),
        "seed": st.integers(0, 99),
    },
    optional={
        "train.steps": st.sampled_from([None, 1, 7]),
        "train.optimizer": st.just("adamw"),
        "train.momentum": st.just(0.99),
        "train.weight_decay": powers_of_ten(-3, 6),
        "train.precision": st.sampled_from(["bfloat16", "float16"]),
        "train.schedule": st.just("cosine"),
        "privacy.project": st.just(True),
        "task.augment": st.just(True),
    },
)


@settings(max_examples=40)
@given(plan=hostile_plans, scale=powers_of_ten(-40, 38))
@example(plan={"train.lr": 1e-9, "privacy.clip": 1e-9, "task.hidden": [64, 64], "train.steps": None}, scale=1.0)
@example(plan={"train.lr": 1e-6, "privacy.clip": 1e-3, "task.hidden": [64, 64], "train.steps": None}, scale=1e3)
def test_no_plan_lets_one_provider_move_the_sum_by_more_than_the_clip(neighbours, plan, scale):
    sums = []
    for file in neighbours:
        shutil.rmtree(file.parent / "state", ignore_errors=True)
        file.with_suffix(".witness").unlink(missing_ok=True)
        server = Server(file, EVERYONE | plan)
        server.scale_weights(scale)
        sums.append(sum_before_noise(server))
    assert float((sums[1] - sums[0]).norm()) <= plan["privacy.clip"] * (1 + 1e-9)


class Remembering(nn.Linear):
    """Keeps something of each batch for the next, as a stateful recurrent layer does."""

    last = 0

    def forward(self, inputs):
        outputs = super().forward(inputs + self.last)
        self.last = 10 * inputs.mean(0)
        return outputs


class Stateful(Blobs):
    groups: int = 6
    first: int = 0

    def build_model(self):
        return Remembering(12, 3)

    def load(self, split):
        data = super().load(split)
        rows = slice(self.first * self.each, None)
        return umbel.Data(torch.utils.data.TensorDataset(*data.examples[rows]), providers=data.providers[rows])


def test_a_model_carries_nothing_of_one_provider_into_the_next():
    sums, task = [], f"{__name__}:Stateful"
    for first in (0, 1):
        Path(str(first)).mkdir()
        (file := Path(f"{first}/site.toml")).write_text(
            f'name = "north"\nallow.tasks = ["{task}"]\npolicy = {{ unit = "none", approval = false }}'
        )
        changes = {"task.name": task, "task.first": first, "import_path": str(ROOT), "privacy.clip": 0.01}
        sums.append(sum_before_noise(Server(file, EVERYONE | changes)))
    assert float((sums[1] - sums[0]).norm()) <= 0.01


@pytest.mark.parametrize("figures", [[], ["adaptation"]])
def test_an_instruction_to_adapt_touches_no_data_until_the_operator_runs_it(figures, monkeypatch):
    file = write_hospital("north", STRICT | {"figures": figures}, {f"p{number}": 2 for number in range(60)})
    server = Server(file, {"clients.holdout": 0.6, "adapt.epochs": 1, "adapt.alone_epochs": 1})
    server.join()
    batches = []
    with monkeypatch.context() as patch:
        patch.setattr(ImageTask, "batch", lambda *given, **_: batches.append(given))
        assert (server.adapt(), batches) == (Reply(), [])
    umbel.site(file, adapt=True)
    (adapted,) = Path("north/state/adapted").glob("*/north")
    assert "fine-tune" in json.loads((adapted / "scores.json").read_text())["scores"]
    assert sorted(path.name for path in adapted.iterdir()) == ["config.toml", "model.safetensors", "scores.json"]
    assert server.adapt() == Reply()


def test_the_seed_does_not_tell_who_is_held_out_and_a_site_can_fix_the_share(monkeypatch):
    def trained_on(file):
        seen, batch = set(), ImageTask.batch
        with monkeypatch.context() as patch:
            patch.setattr(
                ImageTask, "batch", lambda *given, **own: seen.update(given[2].tolist()) or batch(*given, **own)
            )
            server = Server(file, EVERYONE | {"clients.holdout": 0.5})
            server.join(), server.train(len(list(file.parent.rglob("*.safetensors"))) + 1)
        return seen

    file = write_hospital("north", patients={f"p{number}": 1 for number in range(40)})
    twin = shutil.copytree(file.parent, Path("twin").resolve()) / file.name
    assert trained_on(file) == trained_on(file) != trained_on(twin)
    edit(file, {"policy.holdout": 0.2})
    assert "policy.holdout" in Server(file, {"clients.holdout": 0.5}).join().reason


@pytest.fixture
def clock(monkeypatch):
    """A clock that moves only by sleeping and by work on examples: 1 ms to load one, and 10 ms to train on it."""
    now, load, batch = [0.0], ImageTask.load, ImageTask.batch

    def sleep(seconds):
        now[0] += seconds

    def timed_load(task, split):
        data = load(task, split)
        sleep(0.001 * len(data))
        return data

    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(time, "sleep", sleep)
    monkeypatch.setattr(ImageTask, "load", timed_load)
    monkeypatch.setattr(ImageTask, "batch", lambda *given, **own: sleep(0.01 * len(given[2])) or batch(*given, **own))


def reply_times(name, policy, patients, changes):
    """Of joining, of rounds, and of rounds for which the server makes the site load its data again."""
    first = Server(write_hospital(name, policy, patients), changes)
    second, times = Server(first.site, changes, run="1" * 16), [time.monotonic()]
    for ask in (first.join, first.train, lambda: first.train(2), second.join, lambda: first.train(3), first.adapt):
        assert ask().status is Status.OK
        times.append(time.monotonic())
    return [later - earlier for earlier, later in itertools.pairwise(times)]


@pytest.mark.parametrize(
    ("caps", "changes"), [({}, EPOCHS), ({"max_providers": 10}, {"train.batch_size": 8})], ids=["epochs", "capped"]
)
def test_reply_times_are_the_same_with_a_very_large_provider_and_without(caps, changes, clock):
    small, changes = usual_patients("north"), EVERYONE | changes
    large, fixed = small | {"zed": 300}, STRICT | {"reply_seconds": 5.0} | caps
    assert reply_times("a", fixed, small, changes) == pytest.approx(reply_times("b", fixed, large, changes))
    assert reply_times("c", STRICT, small, changes) != pytest.approx(reply_times("d", STRICT, large, changes))


def test_a_plan_whose_worst_case_would_not_fit_is_refused_before_any_data_is_read(clock, monkeypatch, caplog):
    file = write_hospital("north", STRICT | {"reply_seconds": 5.0, "max_providers": 20})
    # 20 providers, 10 ms an example and a margin of 2 leave room for 12 examples each.
    assert Server(file, EVERYONE | {"train.steps": 6, "train.batch_size": 2}).join().status is Status.OK
    monkeypatch.delattr(ImageTask, "load")
    assert "5.6 s" in Server(file, EVERYONE | {"train.steps": 7, "train.batch_size": 2}).join().reason
    assert logged(caplog, "too-slow")
    assert "train.steps" in Server(file, EVERYONE | EPOCHS).join().reason


@pytest.mark.parametrize(
    ("changes", "words"),
    [({"train.accumulate": 3}, "train.accumulate = 12"), ({"train.precision": "float16"}, "float16")],
)
def test_no_key_gets_round_a_sites_caps_on_its_work(changes, words, clock):
    file = write_hospital("north", STRICT | {"reply_seconds": 5.0, "max_providers": 10, "max_batch_size": 8})
    assert words in Server(file, changes).join().reason


@pytest.mark.parametrize(("key", "limits"), [("reply_seconds", {"load_seconds": 9.0}), ("load_seconds", {})])
def test_an_overrun_voids_the_total_and_stops_the_site_until_its_time_is_raised(key, limits, clock, caplog):
    file = write_hospital("north", STRICT | {"reply_seconds": 0.2} | limits, {"zed": 300})
    server = Server(file, EVERYONE | EPOCHS)
    assert f"policy.{key}" in (server.join() if key == "load_seconds" else (server.join(), server.train())[1]).reason
    assert logged(caplog, "total-voided")
    later = Server(file, run="1" * 16)
    caplog.clear()
    assert (later.join().status, len(logged(caplog, "overrun"))) == (Status.REFUSED, 1)
    edit(file, {"policy.reply_seconds": 9.0})
    assert (later.join().status, later.train().status) == (Status.OK, Status.OK)
    assert list(json.loads(Path("north/state/ledger.head").read_text())["void"]) == [key]


@pytest.mark.parametrize(("cap", "value"), [("max_steps", 1), ("max_batch_size", 3), ("max_releases", 1)])
def test_a_cap_on_the_work_is_held(cap, value):
    server = Server(write_hospital("north", STRICT | {cap: value}))
    reasons = [
        reply.reason for reply in (server.join(), server.train(1), server.train(2)) if reply.status is Status.REFUSED
    ]
    assert reasons[0].startswith(f"policy.{cap}")


@pytest.mark.parametrize("keys", [{"task": {"path": "data", "providers": 4, **IMAGES}}, {"pooled": True}], ids=str)
def test_a_strict_site_refuses_providers_that_one_record_would_regroup(keys, caplog):
    reply = Server(write_hospital("site-0", **keys)).join()
    assert (reply.status, len(logged(caplog, "providers-regroup"))) == (Status.REFUSED, 1)


@pytest.mark.parametrize("lost", [[], ["plans"], ["plans", "runs/0000000000000000/run.json"]], ids=str)
def test_a_residual_from_before_privacy_never_leaves_in_a_noised_reply(lost, caplog):
    file, sparse = write_hospital("north", {}), {"uplink.codec": "topk", "uplink.fraction": 0.05}
    bare = Server(file, sparse | {"privacy.unit": "none"})
    bare.join(), bare.train()
    for path in (Path("north/state", name) for name in lost):
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    edit(file, {"policy": STRICT})
    private = Server(bare.site, sparse)
    assert (private.join().status, len(logged(caplog, "run-id-taken"))) == (Status.REFUSED, 1)
    assert private.train(2, bare.instruction().token).status is Status.NEEDS_PLAN


@pytest.mark.parametrize("step", ["umbel.client.gate._allowed_parts", "umbel.common.codecs.signs.Sign.encode"])
def test_a_release_that_fails_after_its_noise_is_never_made_again_with_that_noise(step, monkeypatch):
    server, batches = Server(write_hospital("north"), EVERYONE | {"uplink.codec": "sign"}), []
    server.join()
    with monkeypatch.context() as patch:
        patch.setattr(step, lambda *_: 1 / 0)
        assert server.train().status is Status.FAILED
    monkeypatch.setattr(ImageTask, "batch", lambda *given, **_: batches.append(given))
    assert (server.train().status, batches) == (Status.OK, [])
    assert len(Path("north/state/ledger.jsonl").read_text().splitlines()) == 1


def test_the_lowest_bits_of_a_release_lie_on_a_public_grid():
    changes = {"privacy.clip": 1.0, "privacy.noise_multiplier": 2.0, "privacy.providers_per_round": 1}
    server = Server(write_hospital("north"), changes)
    server.join()
    steps = torch.frombuffer(bytearray(server.train().payload), dtype=torch.float32).double() * 2**19
    assert torch.equal(steps, steps.round())


def test_the_state_folder_is_closed_to_other_users():
    file = write_hospital("north")
    Path("north/state").mkdir(mode=0o755)
    Server(file).join()
    assert stat.S_IMODE(Path("north/state").stat().st_mode) == 0o700


def test_a_strict_site_takes_only_the_listed_instructions_and_keys(monkeypatch, caplog):
    server = Server(write_hospital("north"))
    monkeypatch.setattr(strict, "ACTIONS", (Action.JOIN,))
    assert "NOTICE" in server.send(Instruction(Action.NOTICE, bytes(16)), b"").reason
    monkeypatch.setitem(strict.PLAN_KEYS, "faults.", "share kind")
    assert "faults.scale" in server.join().reason
    assert (len(logged(caplog, "unlisted-action")), len(logged(caplog, "unlisted-key"))) == (1, 1)


def test_the_docs_account_for_every_listed_instruction_and_key():
    section = (ROOT / "docs/strict-sites.md").read_text()
    rows = section.splitlines()
    for prefix, keys in strict.PLAN_KEYS.items():
        own = " ".join(row for row in rows if f"`[{prefix[:-1]}]`" in row) if prefix else section
        assert [key for key in keys.split() if f"`{key}`" not in own] == []
    assert [action.name for action in strict.ACTIONS if f"| {action.name.lower()} |" not in section] == []


@pytest.mark.parametrize(
    ("section", "key", "value", "named"),
    [
        ("train", "future", 1, "train.future"),
        (None, "future", {"a": 1}, "the key future"),
        ("train", "schedule", "future", "train.schedule = 'future'"),
        ("task", "future", 1, "task.future"),
        ("task", "model", "future", "task.model = 'future'"),
        ("task", "name", "future", "the task 'future'"),
        ("uplink", "codec", "future", "the codec 'future'"),
        ("uplink", "future", 1, "uplink.future"),
    ],
)
def test_a_site_names_what_it_does_not_know_and_asks_for_a_newer_umbel(section, key, value, named):
    server = Server(write_hospital("north"))
    plan = json.loads(server.plan)
    (plan[section] if section else plan)[key] = value
    server.plan = json.dumps(plan).encode()
    reply = server.join()
    assert (reply.status, named in reply.reason, NEWER in reply.reason) == (Status.REFUSED, True, True)


def test_a_bad_request_to_adapt_holds_up_no_other(caplog):
    file = write_hospital("north", patients={f"p{number}": 2 for number in range(60)})
    changes = {"clients.holdout": 0.6, "adapt.epochs": 1, "adapt.alone_epochs": 1}
    bad, good = Server(file, changes), Server(file, changes, run="1" * 16)
    bad.join(), bad.send(bad.instruction(action=Action.ADAPT), b"\x05")
    good.join(), good.adapt()
    umbel.site(file, adapt=True)
    assert [path.parts[-3] for path in Path("north").rglob("scores.json")] == ["1" * 16]
    assert logged(caplog, "bad-adapt-request")


@pytest.mark.parametrize(("policy", "flushed"), [({"reply_seconds": 0.5, "load_seconds": 0.5}, True), ({}, False)])
def test_with_a_fixed_reply_time_no_thread_computes_on_denormals(policy, flushed, monkeypatch):
    seen, loss, tiny = [], ImageTask.loss, torch.full((200_000,), 1e-40)
    monkeypatch.setattr(
        ImageTask, "loss", lambda *given: seen.append((tiny * 2).view(torch.int32).any()) or loss(*given)
    )
    monkeypatch.setattr(time, "monotonic", lambda: 0.0)  # so that a busy machine overruns nothing
    with using_threads(2):
        assert (tiny * 2).all()  # which starts the second thread
        server = Server(write_hospital("north", STRICT | policy), EVERYONE)
        server.join(), server.train()
        assert (tiny * 2).all()
    assert {bool(each) for each in seen} == {not flushed}


class Asserting(Blobs):
    def loss(self, model, batch):
        return model(batch[0])[:, 1000 * (batch[2] == 3)].mean()  # an index out of range, for one provider


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_provider_that_makes_the_gpu_fail_voids_the_total():
    """The fault leaves CUDA unusable, so it happens in a process of its own."""
    task = "tests.client.test_cheating_server:Asserting"
    Path("site.toml").write_text(f'name = "north"\ndevice = "cuda"\nallow.tasks = ["{task}"]')
    script = f"""
from pathlib import Path
from tests.support.hospitals import Server
server = Server(Path("site.toml").resolve(), {EVERYONE | {"task.name": task}})
server.join()
print(server.train().reason)
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    assert "its GPU has failed" in subprocess.check_output([sys.executable, "-c", script], text=True, env=environment)
    assert list(json.loads(Path("state/ledger.head").read_text())["void"]) == ["device_fault"]

"""The `fork` and `spawn` engines, with real workers, and how `auto` comes to them."""

import itertools
import logging
import os
import signal

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import umbel
from tests.support.errors import logged, raises
from tests.support.runs import (
    CLIENT_DP,
    FEDBUFF,
    LATTICE,
    PROVIDER_DP,
    QUAFL,
    SEEDED,
    UMBEL,
    alive,
    blobs,
    cli,
    same_bits,
    simulate,
    traffic,
    untimed,
    wait_for,
    weights,
    write_experiment,
)
from tests.support.tasks import Blobs
from umbel.common.model.devices import using_threads
from umbel.common.wire.frames import NO_TOKEN, Action, Instruction
from umbel.experiment import load_experiment
from umbel.server.evaluator import CentralEvaluator
from umbel.simulation.engines import choose_engine
from umbel.transport.base import Outgoing
from umbel.transport.pool import Answers, PooledTransport, assign_evenly
from umbel.transport.workers import why_no_workers

pytestmark = pytest.mark.skipif(bool(why_no_workers("fork")), reason=why_no_workers("fork"))

FORK = {"simulation.engine": "fork", "simulation.workers": 3}
SPAWN = {"simulation.engine": "spawn", "simulation.workers": 2}
MUCH_WORK = {"train.steps": 100}
UNEQUAL = {"clients.count": 8, "clients.partition": "dirichlet"}
TALKATIVE = {"task.name": "tests.support.tasks:Talkative"}


@pytest.mark.parametrize(
    "changes",
    [
        UNEQUAL | {"task.model": "tied", "uplink.codec": "topk", "downlink.codec": "qsgd", "clients.per_round": 5},
        {"task.model": "personal", "clients.holdout": 0.3, "evaluate.sites": True},
        UNEQUAL | CLIENT_DP | SEEDED | {"clients.per_round": 2, "rounds": 8},
        PROVIDER_DP | SEEDED | {"task.model": "dropout"},
        FEDBUFF | {"uplink.codec": "topk"},
        QUAFL | LATTICE | {"rounds": 8},
    ],
    ids=["codecs", "personal", "client", "provider", "fedbuff", "quafl"],
)
def test_the_plain_loop_gives_the_bits_of_one_thread_in_one_process(changes):
    changes = changes | {"train.accumulate": 2}
    forked, local = simulate(changes | FORK), simulate(changes)
    assert same_bits(weights(forked.folder), weights(local.folder))
    assert untimed(forked.metrics) == [pytest.approx(line, abs=1e-5) for line in untimed(local.metrics)]


@pytest.mark.parametrize("batch_bytes", [1 << 20, 2500, 64], ids=["one-batch", "many-batches", "buffer-overflow"])
def test_client_batches_agree_with_local_and_repeat(batch_bytes, monkeypatch):
    for module in ("pool", "workers"):
        monkeypatch.setattr(f"umbel.transport.{module}.BATCH_BYTES", batch_bytes)
    changes = UNEQUAL | {"task.name": "tests.support.tasks:Stackable", "clients.count": 14}
    first, second, local = (simulate(each).folder for each in (changes | FORK, changes | FORK, changes))
    assert same_bits(weights(first), weights(second))
    torch.testing.assert_close(weights(first), weights(local), atol=1e-5, rtol=0)
    assert traffic(first) == traffic(local)


def test_it_adapts_as_local_does():
    quick = {"clients.holdout": 0.4, "rounds": 1, "adapt.alone_epochs": 2, "adapt.epochs": 1}
    assert umbel.adapt(simulate(quick).folder, overrides=FORK) == umbel.adapt(simulate(quick).folder)


def test_a_run_leaves_its_process_as_it_was_and_passes_on_the_workers_logs(caplog):
    simulate(FORK)  # whatever a first run imports may keep files open
    me = psutil.Process()
    before = me.children(), me.num_fds(), 2
    with using_threads(2):
        simulate(FORK | TALKATIVE)
        with pytest.raises(umbel.RunError):
            simulate(FORK | {"task.raising_groups": [0]})
        assert (me.children(), me.num_fds(), torch.get_num_threads()) == before
    (pid, *_) = [record.process for record in caplog.records if record.name == "talkative"]
    assert pid != os.getpid()


def test_a_task_prints_and_logs_as_it_does_in_one_process(capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger("talkative"), "handlers", [logging.StreamHandler()])
    simulate(TALKATIVE)
    local = capsys.readouterr()
    simulate(TALKATIVE | FORK)
    forked = capsys.readouterr()
    assert (forked.out.count("step"), forked.err.count("loss")) == (local.out.count("step"), local.err.count("loss"))
    assert local.err.count("loss") > 10
    with raises("workers-died", "status 3", kind=umbel.RunError):
        simulate(TALKATIVE | FORK | {"task.status": 3})


def test_no_site_is_late_by_the_wall_clock(tmp_path):
    (tmp_path / "pause").write_text("0.15")
    slow = {"task.name": "tests.support.tasks:Gated", "task.path": str(tmp_path), "strategy.deadline": 0.01}
    assert simulate(FORK | slow | {"rounds": 1}).metrics[0]["clients"] == 3


def test_workers_wait_rather_than_run_far_ahead_of_a_slow_site():
    class OneSlow(PooledTransport):
        def _start(self, worker, requests):
            started[worker] = requests[0].site

        def _await(self, workers):
            worker = max(workers, key=lambda worker: started[worker] != "0")  # site 0 answers only when all are idle
            return [Answers(worker, [(started[worker].encode(), None)], b"")]

    started = {}
    transport = OneSlow({str(site): 1 for site in range(30)}, workers=2, model_bytes=1 << 40)
    messages = [Outgoing(node.id, Instruction(Action.TRAIN, NO_TOKEN), b"") for node in transport.nodes()]
    order = [int(incoming.reply) for incoming in transport.receive(transport.send(messages))]
    assert (order[:4], sorted(order)) == ([1, 2, 3, 0], list(range(30)))


def test_a_task_that_asks_for_threads_gets_them():
    done = cli("simulate", write_experiment(FORK | {"task.name": "tests.support.tasks:Threaded"}), timeout=90)
    assert done.returncode == 0, done.stderr


def test_new_programs_give_the_bits_of_forked_ones():
    changes = UNEQUAL | {"task.model": "dropout", "uplink.codec": "topk"}
    spawned, forked = simulate(changes | SPAWN), simulate(changes | SPAWN | {"simulation.engine": "fork"})
    assert same_bits(weights(spawned.folder), weights(forked.folder))


def test_a_task_that_a_script_has_patched_is_never_trained_without_the_patch(monkeypatch, caplog):
    loss = Blobs.loss
    monkeypatch.setattr(Blobs, "loss", lambda *given: 3 * loss(*given)["loss"])
    changes = MUCH_WORK | {"rounds": 1}
    with raises("built-differently", "simulation.engine", kind=umbel.UsageError):
        simulate(changes | SPAWN)
    with using_threads(2):
        automatic, local = (simulate(changes | {"simulation.engine": name}) for name in ("auto", "local"))
    assert same_bits(weights(automatic.folder), weights(local.folder))
    assert logged(caplog, "built-differently")


def test_a_forked_task_that_is_not_fork_safe_opens_its_own_file(tmp_path):
    (tmp_path / "positions").write_bytes(bytes(range(240)))
    changes = {"task.name": "tests.support.tasks:Seeking", "task.path": str(tmp_path / "positions"), "rounds": 1}
    assert same_bits(weights(simulate(changes | FORK).folder), weights(simulate(changes).folder))


@pytest.mark.parametrize("engine", [FORK, SPAWN], ids=["fork", "spawn"])
def test_a_worker_that_dies_is_replaced_and_the_run_ends_with_the_same_bits(engine, tmp_path, caplog):
    changes = UNEQUAL | engine | {"task.name": "tests.support.tasks:Mortal", "task.path": str(tmp_path)}
    changes |= {"task.parent": os.getpid(), "uplink.codec": "topk", "train.accumulate": 2}
    expected = simulate(changes | {"simulation.engine": "fork"})
    (tmp_path / "doom").touch()
    survived = simulate(changes)
    assert len(logged(caplog, "worker-replaced")) == 1
    assert same_bits(weights(survived.folder), weights(expected.folder))
    assert [line["clients"] for line in survived.metrics] == [8] * 3


@pytest.mark.parametrize(
    ("victim", "number", "status"), [("server", signal.SIGKILL, -9), ("group", signal.SIGINT, 130)]
)
def test_a_killed_run_leaves_no_process_and_resumes_to_the_same_bits(victim, number, status, tmp_path):
    (gate := tmp_path / "gate").mkdir()
    changes = FORK | {"task.name": "tests.support.tasks:Gated", "task.path": str(gate), "uplink.codec": "topk"}
    expected = weights(simulate(changes).folder)
    simulate(changes | {"rounds": 1}, out="run")
    (gate / "hold").touch()
    with (tmp_path / "log").open("w") as log:
        server = psutil.Popen([*UMBEL, "resume", "run", "--set", "rounds=3"], stderr=log, start_new_session=True)
    workers = wait_for(lambda: (gate / "holding").exists() and server.children())
    assert len(workers) == 3
    os.kill({"server": server.pid, "group": -server.pid}[victim], number)
    assert server.wait(60) == status
    wait_for(lambda: not alive(workers), 10)
    assert "Traceback" not in (tmp_path / "log").read_text()
    (gate / "hold").unlink()
    assert same_bits(weights(umbel.resume("run").folder), expected)


@pytest.mark.parametrize(
    ("changes", "cores", "engine"),
    [
        ({}, 4, "fork"),
        ({}, 1, "local"),
        ({}, 6, "local"),
        ({"task.width": 1_100_000}, 4, "local"),
        ({"train.batch_size": 100_000}, 4, "local"),
        ({"task.name": "tests.support.tasks:Blobs"}, 4, "local"),
        ({"task.name": "tests.support.tasks:Blobs"} | MUCH_WORK, 4, "spawn"),
        ({"task.name": Blobs} | MUCH_WORK, 4, "local"),
        (FEDBUFF, 2, "local"),
        ({"simulation.engine": "local"}, 4, "local"),
        ({"simulation.workers": 2}, 4, "ray"),
    ],
    ids=str,
)
def test_auto_takes_workers_for_small_work_that_fills_the_cores(changes, cores, engine):
    experiment = load_experiment(blobs({"task.name": "tests.support.tasks:Forkable"} | changes))
    context = CentralEvaluator(experiment).context
    with using_threads(cores):
        assert choose_engine(experiment, context, experiment.simulated_sites()) == engine


def test_settings_of_ray_are_refused():
    with raises("invalid-setting", "simulation.workers"):
        simulate(FORK | {"simulation.cpus_per_worker": 2})


@given(st.lists(st.integers(1, 1000), max_size=7), st.integers(1, 3))
def test_batches_hold_each_site_once_and_are_near_the_best_split(sizes, count):
    batches = assign_evenly(sizes, count, 7)
    assert sorted(itertools.chain(*batches)) == list(range(len(sizes)))
    assert len(batches) == min(count, len(sizes))
    best = min(
        max(sum(size for size, owner in zip(sizes, owners, strict=True) if owner == each) for each in range(count))
        for owners in itertools.product(range(count), repeat=len(sizes))
    )
    assert all(3 * sum(sizes[index] for index in batch) <= 4 * best for batch in batches)  # Graham's bound


def test_no_batch_holds_more_than_its_share_of_memory():
    assert assign_evenly([100, 1, 1, 1, 1, 1], 2, 3) == [[0, 4, 5], [1, 2, 3]]

"""The further ways to deal data, the user's own, and Hugging Face's and Flower's data sets."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import umbel
from tests.support.errors import logged, raises
from tests.support.hospitals import Server, write_hospital
from tests.support.libraries import usable_datasets
from tests.support.runs import CLIENT_DP, PROVIDER_DP, blobs, same_bits, simulate, weights
from umbel.common.config.schema import ClientsConfig
from umbel.experiment import load_experiment
from umbel.tasks.splits.partition import hold_out, partition

LABELS = np.repeat(np.arange(10), [400, 200, 100, 100, 50, 50, 40, 30, 20, 10])
DATA = umbel.Data(torch.zeros(len(LABELS)), labels=LABELS)
FLOWER = "flwr_datasets.partitioner:"


def deal(data=DATA, seed=0, validation=0.0, **keys):
    return partition(data, ClientsConfig(**keys), seed=seed, validation=validation)


def as_lists(dealt):
    return [share.tolist() for share in dealt.sites.values()]


def by_parity(data, count, generator, *, skip=0):
    return np.where(np.arange(len(data)) < skip, -1, np.arange(len(data)) % 2)


def test_a_partition_with_its_own_seed_stays_while_the_runs_seed_changes():
    own = ClientsConfig(partition="dirichlet", seed=7)
    first, second = (as_lists(partition(DATA, own, seed=seed)) for seed in (0, 1))
    assert first == second == as_lists(deal(seed=7, partition="dirichlet")) != as_lists(deal(partition="dirichlet"))


@pytest.mark.parametrize("each", [1, 2, 3, 10])
def test_each_site_has_exactly_so_many_classes_and_no_example_is_lost(each):
    shares = as_lists(deal(partition="classes", classes=each))
    assert {len(set(LABELS[share])) for share in shares} == {each}
    assert sorted(index for share in shares for index in share) == list(range(len(LABELS)))
    with raises("classes-out-of-range", "4", "10"):
        deal(partition="classes", count=3)


def test_skew_in_quantity_has_the_dirichlets_variance_and_leaves_the_classes_mixed():
    dealt = [as_lists(deal(seed=seed, partition="quantity", alpha=0.5)) for seed in range(200)]
    shares = np.array([list(map(len, each)) for each in dealt]) / len(LABELS)
    assert shares.var() == pytest.approx(0.1 * 0.9 / (10 * 0.5 + 1), rel=0.15)
    assert np.mean([np.mean(LABELS[max(each, key=len)] == 0) for each in dealt]) == pytest.approx(0.4, abs=0.01)


@pytest.mark.parametrize("seed", range(5))
def test_held_out_shares_keep_the_classes_balance(seed):
    kept = deal(seed=seed, validation=0.1, stratify=True).validation
    assert np.abs(np.bincount(LABELS[kept], minlength=10) - 0.1 * np.bincount(LABELS)).max() <= 1
    for part in hold_out(np.arange(len(LABELS)), None, 0.2, seed, strata=LABELS)[1:]:
        assert np.abs(np.bincount(LABELS[part], minlength=10) - 0.1 * np.bincount(LABELS)).max() <= 1


def test_a_private_units_place_never_depends_on_the_others():
    with raises("unsound-combination", "clients.stratify"):
        load_experiment(blobs({"clients.holdout": 0.2, "clients.stratify": True} | PROVIDER_DP))


def test_a_saved_partition_gives_the_same_run_and_other_data_is_refused():
    changes = {"clients.partition": "dirichlet", "evaluate.validation": 0.2}
    sizes = umbel.partition(blobs(changes), out="p.csv")
    loaded = {"clients.partition": "file", "clients.path": "p.csv", "evaluate.validation": 0.5}
    assert umbel.partition(blobs(loaded | {"clients.seed": 5})) == sizes
    assert same_bits(weights(simulate(loaded)), weights(simulate(changes)))
    text = Path("p.csv").read_text()
    Path("p.csv").write_bytes(b"\xef\xbb\xbf" + text.replace(",", ";").replace("\n", "\r\n").encode())
    assert umbel.partition(blobs(loaded)) == sizes
    Path("p.csv").write_text(re.sub(r"(?m)^(\d+),", r"\1.0,", text))
    assert umbel.partition(blobs(loaded)) == sizes
    Path("p.csv").write_text(text.rsplit("\n", 2)[0])
    with raises("partition-of-other-data"):
        simulate(loaded)


def test_a_function_deals_the_data_and_what_it_leaves_out_is_told(caplog):
    changes = {"clients.count": 2, "clients.partition": by_parity, "clients.options": {"skip": 24}}
    assert [len(share) for share in as_lists(deal(count=2, partition=by_parity, options={"skip": 1}))] == [499, 500]
    with raises("bad-partition-function"):
        deal(count=2, partition=lambda *_: [5])
    with raises("provider-at-two-sites"):
        simulate(changes)
    digits = umbel.simulate("digits", overrides=changes | {"rounds": 1})
    assert (digits.metrics[0]["clients"], "24 of 1437" in logged(caplog, "unused-examples")[0]) == (2, True)


def test_a_server_cannot_make_a_pooled_site_import_a_partition():
    server = Server(write_hospital("north", {}, pooled=True), {"clients.partition": "os:system"})
    assert server.join().reason.startswith("allow.partitions")


def test_flower_partitioners_deal_the_data():
    usable_datasets()
    options = {"num_classes_per_partition": 2, "class_assignment_mode": "deterministic"}
    shares = as_lists(deal(partition=f"{FLOWER}PathologicalPartitioner", options=options))
    assert [sorted(set(LABELS[share])) for share in shares] == [sorted({site, (site + 1) % 10}) for site in range(10)]
    linear = deal(count=4, partition=f"{FLOWER}LinearPartitioner")
    assert list(map(len, as_lists(linear))) == [100, 200, 300, 400]
    with raises("partitioner-refuses", "clients.options"):
        deal(partition=f"{FLOWER}DirichletPartitioner")


def test_the_report_shows_the_mix_unless_the_run_is_private():
    result = umbel.simulate("digits", overrides={"rounds": 1, "clients.partition": "classes"})
    page = (result.folder / "report.html").read_text()
    assert "examples at a site" in page
    assert "best round, by test accuracy" in page
    assert not (simulate(CLIENT_DP).folder / "partition.json").exists()


@pytest.mark.parametrize("form", ["saved", "parquet"])
def test_a_hugging_face_data_set_gives_the_pictures_of_the_same_folder(form, monkeypatch):
    datasets = usable_datasets()
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", Path("cache").resolve())
    generator = np.random.default_rng(0)
    features = {"img": datasets.Image(), "kind": datasets.ClassLabel(names=["a", "b"]), "ward": datasets.Value("int8")}
    splits = {}
    for split in ("train", "test"):
        pictures = [Image.fromarray(generator.integers(256, size=(6, 5, 3), dtype=np.uint8)) for _ in range(8)]
        for number, picture in enumerate(pictures):
            (folder := Path("files", split, "ab"[number // 4])).mkdir(parents=True, exist_ok=True)
            picture.save(folder / f"{number}.png")
        columns = {"img": pictures, "kind": [0] * 4 + [1] * 4, "ward": [1, 2, 2, 2] * 2}
        splits[split] = datasets.Dataset.from_dict(columns, datasets.Features(features))
        if form == "parquet":
            splits[split].to_parquet(f"set/{split}.parquet")
    if form == "saved":
        datasets.DatasetDict(splits).save_to_disk("set")
    task = {"name": "image", "dataset": "huggingface", "path": "set"}
    common = {"rounds": 1, "clients": {"count": 2}}
    folder = umbel.simulate(common | {"task": task | {"dataset": "folder", "path": "files"}})
    assert same_bits(weights(umbel.simulate(common | {"task": task})), weights(folder))
    wards = umbel.partition({"task": task | {"columns": {"site": "ward"}}, "clients": {"partition": "natural"}})
    assert {site: own["examples"] for site, own in wards.items()} == {"1": 2, "2": 6}
    with raises("unknown-column", "wart", "ward"):
        umbel.partition({"task": task | {"columns": {"site": "wart"}}})


def test_a_hugging_face_data_set_is_the_data_of_a_task_of_ones_own(monkeypatch):
    datasets = usable_datasets()
    monkeypatch.setattr(datasets.config, "TORCHVISION_AVAILABLE", False)  # as docs/images.md advises
    table = datasets.Dataset.from_dict({"x": [[float(n)] for n in range(20)], "y": [0, 1] * 10}).with_format("torch")

    class Mine(umbel.Task):
        def build_model(self):
            return torch.nn.Linear(1, 2)

        def load(self, split):
            return umbel.Data(table, labels=table["y"])

        def loss(self, model, batch):
            return torch.nn.functional.cross_entropy(model(batch["x"]), batch["y"])

    config = {"rounds": 1, "task": {"name": Mine}, "clients": {"count": 2, "partition": "classes", "classes": 1}}
    assert Counter(len(own["classes"]) for own in umbel.partition(config).values()) == {1: 2}
    assert umbel.simulate(config).metrics[0]["clients"] == 2

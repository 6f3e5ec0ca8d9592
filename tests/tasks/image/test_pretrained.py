"""A pretrained classifier trains what it is asked to, and plain timm gives the predictions of its export."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch
from PIL import Image

import umbel
from tests.support import hospitals
from tests.support.data import unpacked
from tests.support.errors import raises
from tests.support.images import new_task, tiny_timm, write_images
from tests.support.runs import EXAMPLE_DP
from umbel.tasks.image import ImageTask


@pytest.fixture
def simulate():
    write_images(*(f"{split}/{label}/{n}.png" for split in ("train", "test") for label in "abc" for n in range(4)))
    task = {"name": "image", "path": "data", "pretrained": tiny_timm(Path("base").resolve()), "size": [32, 48]}
    experiment = {"rounds": 1, "task": task, "clients": {"count": 2}, "train": {"steps": 2, "batch_size": 4}}
    return lambda changes=None: umbel.simulate(experiment | {"simulation": {"engine": "local"}}, overrides=changes)


def assert_timm_agrees(run, export, images="data/test", **options):
    model = timm.create_model(f"local-dir:{export}", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    (file,) = umbel.predict(run, images, **options)
    for line in map(json.loads, file.read_text().splitlines()):
        confidence, number = model(prepare(Image.open(line["image"]).convert("RGB"))[None])[0].softmax(0).max(0)
        assert model.pretrained_cfg["label_names"][number] == line["class"]
        assert confidence.item() == pytest.approx(line["confidence"], abs=1e-4)


def changed(export):
    """Return the names of the exported tensors that are not the pretrained model's."""
    before, after = (safetensors.torch.load_file(Path(each, "model.safetensors")) for each in ("base", export))
    return {name for name in before if not torch.equal(before[name], after[name])}


@pytest.mark.parametrize(
    ("changes", "convolutions", "norms"),
    [({}, True, True), ({"task.head_only": True}, False, False), ({"lora.rank": 2}, True, False)],
    ids=["whole", "head", "lora"],
)
def test_it_trains_the_parts_that_were_asked_for_and_timm_loads_the_export(simulate, changes, convolutions, norms):
    run = simulate(changes)
    export = umbel.export(run, merged=True)
    trained = changed(export)
    assert ("fc.weight" in trained, "conv1.0.weight" in trained, "bn1.weight" in trained) == (True, convolutions, norms)
    assert ("bn1.running_mean" in trained) == ("task.head_only" not in changes)
    assert_timm_agrees(run, export)


def test_with_fedbn_each_site_has_its_own_statistics(simulate):
    run = simulate({"algorithm.name": "fedbn", "task.freeze_batchnorm": True, "clients.holdout": 0.3})
    exports = [umbel.export(run, site=f"site-{number}") for number in range(2)]
    first, second = (safetensors.torch.load_file(each / "model.safetensors") for each in exports)
    assert torch.equal(first["fc.weight"], second["fc.weight"])
    assert not torch.equal(first["bn1.running_mean"], second["bn1.running_mean"])
    assert_timm_agrees(run, exports[0], site="site-0")


@pytest.mark.slow
def test_under_privacy_the_statistics_stay_the_pretrained_ones(simulate):
    trained = changed(umbel.export(simulate(EXAMPLE_DP)))
    assert ("bn1.weight" in trained, [name for name in trained if "running" in name]) == (True, [])
    with raises("groupnorm-in-pretrained-model"):
        simulate(EXAMPLE_DP | {"privacy.batchnorm": "groupnorm"})


@pytest.mark.slow
def test_a_transformer_takes_another_size(simulate):
    run = simulate({"task.pretrained": None, "task.pretrained_path": tiny_timm("vit", "test_vit")})
    assert_timm_agrees(run, umbel.export(run))


def test_any_images_get_the_models_own_size_and_normalisation():
    write_images("a/1.png", "b/1.png")
    keys = {"pretrained_path": tiny_timm("base")}
    own = json.loads(Path("base/config.json").read_text())["pretrained_cfg"]
    for task in (new_task(test_share=0, **keys), new_task(test_share=0, channels=1, **keys), ImageTask(**keys)):
        white = [(torch.full_like(task.load("train").examples[0][0], 255), 0)]
        inputs = task.batch(white, torch.tensor([0]), training=False)[0][0]
        assert list(inputs.shape) == own["input_size"]
        expected = [(1 - mean) / std for mean, std in zip(own["mean"], own["std"], strict=True)]
        assert inputs[:, 5, 5].tolist() == pytest.approx(expected, abs=1e-5)


def test_a_model_that_is_incomplete_or_pickled_and_keys_that_disagree_are_refused(simulate):
    for changes in ({"task.model": "cnn"}, {"task.head_only": True, "lora.rank": 2}):
        with raises("idle-key"):
            simulate(changes)
    tensors = safetensors.torch.load_file("base/model.safetensors")
    safetensors.torch.save_file({name: tensors[name].clone() for name in sorted(tensors)[1:]}, "base/model.safetensors")
    with raises("unreadable-file", "task.pretrained"):
        simulate()
    Path("base/model.safetensors").rename("base/pytorch_model.bin")
    with raises("unreadable-file", "model.safetensors"):
        simulate()


def test_a_real_site_loads_only_a_model_that_it_allows():
    base = tiny_timm(Path("base").resolve())
    study = {"task.pretrained": base, "task.head_only": True, "privacy": {"unit": "none"}, "strategy.join_timeout": 0.1}
    file = hospitals.write_hospital("north", {})
    with raises("sites-missing", "allow.pretrained"):
        hospitals.submit([file], study)
    hospitals.edit(file, {"allow.pretrained": [base]})
    assert hospitals.submit([file], study).metrics()[-1]["clients"] == 1


@pytest.mark.slow
@pytest.mark.long
def test_the_recipe_beats_a_cnn_from_scratch_by_25_points(tmp_path):
    images = unpacked("cifar10.tar.xz", tmp_path)
    run = umbel.simulate("pretrained-images", overrides={"task.path": images})
    assert run.metrics[-1]["test_accuracy"] > 0.456 + 0.25
    assert_timm_agrees(run, umbel.export(run), Path(images, "test/cat"))

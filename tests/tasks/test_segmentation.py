from pathlib import Path

import nibabel
import numpy as np
import peft
import pytest
import torch
from transformers import SamModel

import umbel
from tests.support.data import pretrained, unpacked
from tests.support.errors import raises
from tests.support.runs import PROVIDER_DP, weights
from tests.support.volumes import AFFINE, phantom, tiny_sam, write_cases, write_decathlon
from umbel.experiment import load_experiment
from umbel.tasks.context import ModelContext
from umbel.tasks.segmentation import SegmentationTask, sam, scans
from umbel.tasks.segmentation.slices import SamSegmenter


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    root = tmp_path_factory.mktemp("segmentation")
    task = {"task.path": str(write_decathlon(root / "data")), "task.pretrained_path": tiny_sam(root / "sam")}
    return task | {
        "task.test_share": None,
        "task.size": 64,
        "clients.count": 2,
        "lora.rank": 4,
        "rounds": 1,
        "train.steps": 2,
    }


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    changes = tiny | {"rounds": 4, "train.steps": 25, "train.lr": 0.01, "train.batch_size": 3}
    return umbel.simulate("flap-sam-small", overrides=changes, out=tmp_path_factory.mktemp("run"))


def build(changes):
    return ModelContext(load_experiment("flap-sam-small", changes).config, torch.device("cpu"))


def test_it_learns_and_saves_overlays(trained):
    assert trained.metrics[-1]["test_dice"] > 0.7
    assert sorted(path.name for path in (trained.folder / "overlays").iterdir()) == ["case10.png", "case11.png"]
    assert umbel.evaluate(trained.folder)["test_dice"] == pytest.approx(trained.metrics[-1]["test_dice"])


def test_the_reported_dice_is_that_of_the_predicted_files(trained, tiny):
    scores = []
    for number, path in zip([10, 11], umbel.predict(trained.folder, f"{tiny['task.path']}/imagesTs"), strict=True):
        mask, truth = nibabel.load(path), phantom(number)[1]
        np.testing.assert_array_equal(mask.affine, AFFINE)
        found = np.asarray(mask.dataobj)
        scores.append(
            [2 * ((found == n) & (truth == n)).sum() / ((found == n).sum() + (truth == n).sum()) for n in (1, 2)]
        )
    last = trained.metrics[-1]
    assert [last["test_dice_1"], last["test_dice_2"], last["test_dice"]] == pytest.approx(
        [*np.mean(scores, 0), np.mean(scores)]
    )


@pytest.mark.parametrize("merged", [False, True])
def test_plain_transformers_and_peft_load_the_export(trained, tiny, merged):
    out, source = umbel.export(trained.folder, merged=merged), Path(tiny["task.path"], "imagesTs/case10.nii.gz")
    model = SamModel.from_pretrained(out if merged else out / "base")
    model = model if merged else peft.PeftModel.from_pretrained(model, out / "adapter")
    scan = scans.read_volume(source, 2)
    found = SamSegmenter(SegmentationTask(size=64, classes=2)).segment(model.cpu(), scan.normalised(None), scan.shape)
    (ours,) = umbel.predict(trained.folder, source)
    assert (np.moveaxis(found, 0, 2) == np.asarray(nibabel.load(ours).dataobj)).mean() > 0.999


def test_other_data_is_scored_whole(tiny, tmp_path):
    run = umbel.simulate("flap-sam-small", overrides=tiny | {"task.test_share": 0.5}).folder
    other = {"task.path": str(write_cases(tmp_path / "other", range(6)))}
    assert umbel.evaluate(run, overrides=other) == umbel.evaluate(run, overrides=other | {"task.test_share": 0})
    assert umbel.evaluate(run, overrides=other) != umbel.evaluate(run, overrides=other | {"task.test_share": 0.5})


PARTS = {
    "encoder": "vision_encoder.layers.0.mlp",
    "attention": "vision_encoder.layers.0.attn.proj",
    "decoder": "mask_decoder.transformer.layers.0.mlp",
    "output": "mask_decoder.upscale_conv1",
    "encoder adapters": "qkv.lora_B",
    "decoder adapters": "q_proj.lora_B",
}


@pytest.mark.parametrize(
    ("tune", "rank", "parts"),
    [
        ("all", None, {"encoder", "attention", "decoder", "output"}),
        ("attention", None, {"attention"}),
        ("decoder", None, {"decoder", "output"}),
        ("output", None, {"output"}),
        ("none", 2, {"encoder adapters", "decoder adapters"}),
        ("output", 2, {"output", "encoder adapters", "decoder adapters"}),
        ("decoder", 2, {"decoder", "output", "encoder adapters"}),
    ],
)
def test_each_mode_trains_its_parts_and_no_others(tiny, tune, rank, parts):
    changes = tiny | {"task.tune": tune, "lora.rank": rank, "strategy.aggregate": "mean"}
    before, after = (
        build(changes).model.state_dict(),
        weights(umbel.simulate("flap-sam-small", overrides=changes).folder),
    )
    moved = [name for name in after if not torch.equal(before[name], after[name])]
    assert {part for part, words in PARTS.items() if any(words in name for name in moved)} == parts


@pytest.mark.parametrize(
    "changes",
    [
        {"task.size": 200, "task.classes": 9, "task.slices": 5, "train.batch_size": 1},
        {"train.precision": "bfloat16", "lora.dora": True},
        {"lora.adapters": 2, "evaluate.sites": True, "clients.holdout": 0.3},
        PROVIDER_DP | {"train.keep_optimizer": False, "uplink.codec": "qsgd"},
    ],
    ids=["size-and-classes", "precision", "adapters", "private"],
)
def test_options_run(tiny, changes):
    (line,) = umbel.simulate("flap-sam-small", overrides=tiny | changes).metrics
    assert (line["clients"], 0 <= line["test_dice"] <= 1) == (2, True)


def test_the_published_recipe_runs(tiny, tmp_path):
    for site in range(2):
        write_decathlon(tmp_path / "data" / f"hospital {site}")
    changes = {"task.path": "data", "task.pretrained_path": tiny["task.pretrained_path"], "task.size": 32, "rounds": 1}
    assert umbel.simulate("flap-sam", overrides=changes).metrics[0]["clients"] == 2


def test_at_its_own_size_the_fitted_model_is_the_pretrained_one(tiny):
    original, pixels = SamModel.from_pretrained(tiny["task.pretrained_path"]), torch.rand(1, 3, 128, 128)
    fitted = sam.fitted(original, size=128, classes=2).eval()
    torch.testing.assert_close(fitted(pixel_values=pixels).pred_masks, original(pixel_values=pixels).pred_masks)


def test_a_bad_case_stops_the_run_before_it_has_a_folder(tiny, tmp_path):
    with raises("unknown-label", "label 2", kind=umbel.UsageError):
        umbel.simulate("flap-sam-small", overrides=tiny | {"task.classes": 1}, out="run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_real_sam_is_unchanged_by_fresh_adapters_and_then_learns(tmp_path):
    changes = {
        "task.pretrained": pretrained("facebook/sam-vit-base"),
        "task.path": unpacked("hippocampus.tar", tmp_path),
    }
    changes |= {"task.classes": 2, "task.test_share": 0.02, "rounds": 3, "train.steps": 2, "clients.count": 2}
    pixels, plain = torch.rand(1, 3, 128, 128), {"lora.rank": None, "strategy.aggregate": "mean"}
    with torch.no_grad():
        assert torch.equal(
            *(sam.class_scores(build(changes | each).model.eval(), pixels, (32, 32)) for each in ({}, plain))
        )
    metrics = umbel.simulate("flap-sam-small", overrides=changes | {"train.warmup_steps": 0}).metrics
    assert metrics[-1]["train_loss"] < metrics[0]["train_loss"]

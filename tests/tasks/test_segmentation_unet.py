"""The U-Net: one spacing, patches, sliding windows, the scores, privacy, real sites and the export."""

import json
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from scipy import ndimage
from scipy.spatial.distance import cdist

import umbel
from tests.support import hospitals
from tests.support.data import unpacked
from tests.support.dicom import write_dicom
from tests.support.errors import raises
from tests.support.provisioned import CHOSEN, provision
from tests.support.runs import EXAMPLE_DP, PROVIDER_DP, weights
from tests.support.volumes import AFFINE, phantom, save, write_cases, write_decathlon
from umbel.common.config.overrides import apply_overrides
from umbel.tasks.scoring import direction
from umbel.tasks.segmentation import SegmentationTask, resampling
from umbel.tasks.segmentation.scores import class_scores
from umbel.tasks.segmentation.unet import UnetSegmenter

pytestmark = pytest.mark.skipif(not hasattr(torch.jit, "interface"), reason="MONAI needs a torch with TorchScript")

STUDY = {
    "rounds": 1,
    "task": {"name": "segmentation", "model": "unet", "widths": [8, 8, 8], "augment": False},
    "clients": {"count": 2},
    "train": {"optimizer": "adamw", "lr": 0.02, "steps": 2, "batch_size": 2},
    "evaluate": {"every": 0},
    "simulation": {"engine": "local"},
}


def task_for(**keys):
    return SegmentationTask(path="data", model="unet", widths=(4, 4, 4), **keys).for_new_run().resolved()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_decathlon(tmp_path_factory.mktemp("scans"))


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    changes = {"task.path": str(data), "task.patch": [16, 16, 6], "rounds": 3, "train.steps": 8}
    return umbel.simulate(STUDY, overrides=changes, out=tmp_path_factory.mktemp("run"))


def hausdorff_by_every_pair(first, second, spacing):
    """Compute the 95% Hausdorff distance from the distances between all voxels that have a neighbour outside."""
    surfaces = []
    for inside in (np.pad(first, 1), np.pad(second, 1)):
        neighbours = [np.roll(inside, step, axis) for axis in range(inside.ndim) for step in (-1, 1)]
        surfaces.append(np.argwhere(inside & ~np.all(neighbours, 0)) * spacing)
    distances = cdist(*surfaces)
    return max(np.percentile(distances.min(axis), 95) for axis in (0, 1))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("shape", [(9, 14, 11), (1, 30, 25)])
def test_the_scores_agree_with_every_pair_of_voxels_and_with_monai(shape):
    from monai.metrics import compute_hausdorff_distance

    fields = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(2, *shape)), (0, 2, 2, 2))
    found, truth = (np.digitize(each, np.quantile(each, [0.6, 0.9])).astype(np.uint8) for each in fields)
    spacing = (3.0, 0.7, 1.1)
    for number, (dice, distance) in enumerate(class_scores(found, truth, 2, spacing), 1):
        ours, theirs = (found == number).squeeze(), (truth == number).squeeze()
        steps = spacing[-ours.ndim :]
        assert dice == pytest.approx(2 * (ours & theirs).sum() / (ours.sum() + theirs.sum()))
        assert distance == pytest.approx(hausdorff_by_every_pair(ours, theirs, steps))
        pair = (torch.from_numpy(each)[None, None] for each in (ours, theirs))
        assert distance == pytest.approx(float(compute_hausdorff_distance(*pair, True, percentile=95, spacing=steps)))


def test_a_missed_class_is_as_far_as_the_scan_allows_and_void_counts_for_nothing():
    truth = np.zeros((3, 4, 12), np.uint8)
    truth[0, 0, 0], truth[2, 2] = 1, 3
    scores = class_scores(2 * (truth == 3).astype(np.uint8), truth, 2, (1, 1, 1))
    np.testing.assert_array_equal(scores, [[0, 13], [np.nan, np.nan]])
    task = SegmentationTask(classes=2)
    assert [direction(task, name) for name in ("test_hd95", "val_hd95_2", "test_dice_2")] == [-1, -1, 1]


def test_it_learns_and_reports_the_scores_of_the_predicted_files(trained, data):
    scores = []
    for number, path in zip([10, 11], umbel.predict(trained.folder, data / "imagesTs"), strict=True):
        np.testing.assert_array_equal(nibabel.load(path).affine, AFFINE)
        pairs = [(np.asarray(nibabel.load(path).dataobj) == n, phantom(number)[1] == n) for n in (1, 2)]
        dice = [2 * (ours & theirs).sum() / (ours.sum() + theirs.sum()) for ours, theirs in pairs]
        scores.append(dice + [hausdorff_by_every_pair(*pair, (1.5, 1, 2)) for pair in pairs])
    last = trained.metrics[-1]
    reported = [last[f"test_{name}_{n}"] for name in ("dice", "hd95") for n in (1, 2)]
    assert reported == pytest.approx(np.mean(scores, 0).tolist())
    assert last["test_dice"] > 0.8
    assert len(list(trained.folder.glob("overlays/*.png"))) == 2
    assert "sam-vit" not in (trained.folder / "config.toml").read_text()


def test_a_finer_and_turned_scan_is_predicted_on_its_own_grid(trained):
    finer = AFFINE @ np.diag([1 / 2, 1, 1 / 3, 1])
    turn = np.array([[2, -1], [0, 1], [1, -1]])
    image, truth = (
        nibabel.Nifti1Image(each.repeat(2, 0).repeat(3, 2), finer).as_reoriented(turn) for each in phantom(10)
    )
    nibabel.save(image, "fine.nii")
    mask = nibabel.load(umbel.predict(trained.folder, "fine.nii")[0])
    np.testing.assert_allclose(mask.affine, image.affine)
    assert (np.asarray(mask.dataobj) == np.asarray(truth.dataobj)).mean() > 0.85


def test_plain_monai_gives_the_exports_predictions(trained, data):
    from monai.inferers import sliding_window_inference
    from monai.networks.nets import DynUNet

    folder = umbel.export(trained.folder)
    settings = json.loads((folder / "unet.json").read_text())
    model = DynUNet(**settings["network"]).eval()
    model.load_state_dict(load_file(folder / "model.safetensors"))
    image = phantom(10)[0]
    low, high = np.percentile(image, (0.5, 99.5))
    scaled = torch.from_numpy((image - low) / (high - low)).clip(0, 1).float()[None, None]
    with torch.no_grad():
        logits = sliding_window_inference(scaled, settings["patch"], 4, model, overlap=0.5, mode="gaussian")
    (ours,) = umbel.predict(trained.folder, data / "imagesTs/case10.nii.gz")
    assert settings["spacing"] == [1.5, 1, 2]
    assert (logits[0].argmax(0).numpy() == np.asarray(nibabel.load(ours).dataobj)).mean() > 0.995


def test_every_site_is_resampled_to_the_median_spacing():
    image, labels = phantom(0)
    for site, times in (("a", 1), ("b", 1), ("c", 2)):
        for folder, voxels in (("images", image), ("masks", labels)):
            save(Path(f"data/{site}/{folder}/1.nii"), voxels.repeat(times, 1), AFFINE @ np.diag([1, 1 / times, 1, 1]))
    task = task_for()
    assert (task.dimensions, task.spacing, task.patch) == (3, (1.5, 1, 2), (24, 24, 8))
    coarse, _, fine = task.load("train").examples
    np.testing.assert_array_equal(fine.labels[:], labels)
    assert np.abs(fine.pixels[:] - coarse.pixels[:]).mean() < 0.03
    assert (fine.truth.shape, fine.spacing) == ((20, 48, 6), (1.5, 0.5, 2))
    assert task_for(spacing=(3, 1)).load("train").examples[2].labels.shape == (6, 10, 24)
    with raises("too-large", "task.spacing"):
        task_for(spacing=(0.001,) * 3).load("train")


def test_radiographs_are_resampled_by_their_pixel_spacing():
    Path("data/masks").mkdir(parents=True)
    write_dicom(Path("data/images/a.dcm"), phantom(0)[0][..., 0].astype(np.uint16), PixelSpacing=[0.5, 0.25])
    Image.fromarray(phantom(0)[1][..., 0]).save("data/masks/a.png")
    assert task_for().spacing == (0.5, 0.25)
    assert task_for(spacing=(1, 1)).load("train").examples[0].labels.shape == (1, 10, 6)


@pytest.mark.parametrize("shape", [(7, 5, 9), (20, 11, 3), (1, 4, 4)])
def test_predictions_return_to_the_grid_as_one_trilinear_interpolation_would(shape):
    chances = torch.rand(3, 7, 5, 6, generator=torch.Generator().manual_seed(0))
    whole = torch.nn.functional.interpolate(chances[None], shape, mode="trilinear")[0].argmax(0)
    np.testing.assert_array_equal(resampling.likeliest_classes(iter(chances.unbind(1)), 7, shape, np.uint8), whole)


@pytest.mark.parametrize("patch", [(8, 8, 4), (5, 32, 9), (64, 8, 8), (8, 40)])
def test_windows_and_patches_of_any_size_keep_each_voxel_in_its_place(patch):
    class ByBrightness(torch.nn.Linear):
        def forward(self, pixels):
            return -99 * torch.cat([(pixels[:, :1] - level).abs() for level in (0.04, 0.5, 0.96)], 1)

    write_cases(Path("data"), [0])
    task = task_for(patch=patch, augment=False)
    examples = task.load("train").examples
    scores = task.evaluate(ByBrightness(1, 1), [(examples, 1)])
    assert (scores["dice"], scores["hd95"]) == (1, 0)
    pixels, labels = task.batch(examples, torch.zeros(6, dtype=torch.long), training=True)
    assert torch.equal(ByBrightness(1, 1)(pixels).argmax(1), labels)
    assert task.build_model()(pixels).shape == (6, 3, *patch)


def test_prediction_holds_one_slab_of_a_long_scan_at_a_time():
    read = []

    class Watched(np.ndarray):
        def __getitem__(self, rows):
            read.append(rows.stop)
            return np.asarray(self)[rows]

    task = SegmentationTask(model="unet", classes=1, patch=(8, 4, 4), widths=(2, 2, 2))
    with torch.no_grad():
        chances = UnetSegmenter(task)._chances(task.build_model(), np.zeros((40, 1, 4, 4), np.float16).view(Watched))
        ahead = [read[-1] - number for number, _ in enumerate(chances)]
    assert (len(ahead), max(ahead)) == (40, 8)


def test_a_rare_class_is_in_many_patches():
    labels = np.zeros((40, 40, 40), np.uint8)
    labels[:20], labels[35, 3, 20] = 1, 2
    save(Path("data/images/a.nii"), labels.astype(np.float32))
    save(Path("data/masks/a.nii"), labels)
    task = task_for(patch=(8, 8, 8), classes=2, augment=False)
    torch.manual_seed(0)
    patches = task.batch(task.load("train").examples, torch.zeros(100, dtype=torch.long), training=True)[1]
    assert 15 < (patches == 2).sum() < 40


def test_grey_and_colour_images_train_a_2d_network():
    for folder in ("images", "masks"):
        Path("data", folder).mkdir(parents=True)
    for number, mode in enumerate(["L", "RGB", "L", "RGB"]):
        image, labels = (each[..., 0] for each in phantom(number, (20 + number, 24, 1)))
        Image.fromarray(image.astype(np.uint8)).convert(mode).save(f"data/images/{number}.png")
        Image.fromarray(255 * (labels > 0).astype(np.uint8)).save(f"data/masks/{number}.png")
    changes = {"task.path": "data", "task.augment": True, "train.steps": 15, "evaluate.central": False}
    mask = np.asarray(Image.open(umbel.predict(umbel.simulate(STUDY, overrides=changes), "data/images/3.png")[0]))
    assert (mask == 255 * (labels > 0)).mean() > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        PROVIDER_DP,
        EXAMPLE_DP,
        {"algorithm.name": "fedper", "evaluate.sites": True, "clients.holdout": 0.3, "train.precision": "bfloat16"},
    ],
    ids=["provider", "example", "personal"],
)
def test_it_trains_under_privacy_and_with_a_personal_head(data, changes):
    changes = {"task.path": str(data), "task.patch": [8, 8, 4], "train.steps": 1} | changes
    (line,) = umbel.simulate(STUDY, overrides=changes).metrics
    assert (line["clients"], 0 <= line.get("site_test_dice", line.get("test_dice")) <= 1) == (2, True)
    assert ("epsilon" in line) == ("algorithm.name" not in changes)


@pytest.mark.slow
def test_a_resumed_run_ends_with_the_same_weights(data):
    changes = {"task.path": str(data), "task.patch": [8, 8, 4], "task.augment": True, "evaluate.central": False}
    whole = umbel.simulate(STUDY, overrides=changes | {"rounds": 2}, out="whole")
    umbel.resume(umbel.simulate(STUDY, overrides=changes, out="parts").folder, overrides={"rounds": 2})
    torch.testing.assert_close(weights(Path("parts")), weights(whole.folder), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"task.size": 64}, "invalid-setting"),
        ({"task.model": "sam"}, "invalid-setting"),
        ({"task.spacing": [1, 1], "task.patch": [8, 8, 8]}, "invalid-setting"),
        ({"lora.rank": 2}, "idle-key"),
        ({"task.path": None, "task.classes": 2}, "missing-key"),
    ],
)
def test_keys_that_do_not_fit_are_refused(data, changes, code):
    with raises(code):
        umbel.simulate(STUDY, overrides={"task.path": str(data)} | changes)


def three_hospitals():
    """Provision hospitals that allow no pretrained model, each with slices of its own thickness."""
    sites = provision(changes=CHOSEN)
    for number, file in enumerate(sites.files, 1):
        for split, count in (("train", 5), ("test", 4 + number)):
            for case in range(count):
                for folder, voxels in zip(("images", "masks"), phantom(9 * number + case, (20, 24, 2)), strict=True):
                    path = file.with_name("data") / split / folder / f"{split}{case}.nii"
                    save(path, voxels.repeat(number, 2), AFFINE @ np.diag([1, 1, 1 / number, 1]))
        hospitals.edit(file, {"task": {"path": "data"}, "allow.tasks": ["segmentation"]})
    changes = {"task.classes": 2, "task.spacing": [1.5, 1, 2], "task.patch": [24, 24, 2], "clients.count": 3}
    changes |= {"evaluate.sites": True, "evaluate.central": False, "strategy.join_timeout": 1}
    return sites, apply_overrides(STUDY, changes | {"secure_aggregation.enabled": True})


@pytest.mark.slow
def test_real_sites_pool_their_scores_under_the_secure_sum():
    sites, study = three_hospitals()
    run = sites.submit(study)
    scores = []
    for number, file in enumerate(sites.files, 1):
        folder = file.with_name("data") / "test"
        for path in umbel.predict(run.path, folder / "images", out=f"masks{number}"):
            ours, theirs = (nibabel.load(each).get_fdata() == 1 for each in (path, folder / "masks" / path.stem))
            dice = 2 * (ours & theirs).sum() / (ours.sum() + theirs.sum())
            scores.append([dice, hausdorff_by_every_pair(ours, theirs, (1.5, 1, 2 / number))])
    (line,) = run.metrics()
    assert len(scores) == 18
    assert [line["site_test_dice_1"], line["site_test_hd95_1"]] == pytest.approx(np.mean(scores, 0).tolist(), abs=1e-4)


def test_a_real_site_stops_for_a_finding_and_sends_no_word_of_it(caplog):
    sites, study = three_hospitals()
    with pytest.raises(umbel.UmbelError):
        sites.submit(apply_overrides(study, {"task.spacing": None}))
    assert "[no-common-spacing]" in caplog.text
    assert not any(b"train0" in message or b"site --check" in message for message in sites.messages)


@pytest.mark.slow
def test_the_real_hippocampus_scans_raise_no_finding(tmp_path, caplog):
    task = SegmentationTask(path=unpacked("hippocampus.tar", tmp_path), model="unet").for_new_run().resolved()
    assert (len(task.load("train")), task.classes, task.spacing, caplog.text) == (120, 2, (1, 1, 1), "")

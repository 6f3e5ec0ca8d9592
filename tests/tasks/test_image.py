import gzip
import pickle
import struct
import typing
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from sklearn.datasets import load_digits

import umbel
from tests.support.data import fashion_mnist, unpacked
from tests.support.errors import raises
from tests.support.runs import same_bits, weights
from umbel.tasks.image import ImageTask, models

PIXELS = np.random.default_rng(0).integers(256, size=(6, 28, 28), dtype=np.uint8)


def write_idx(path, array):
    raw = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.astype(np.uint8).tobytes()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(raw) if path.suffix == ".gz" else raw)


def write_images(root, splits=("train", "test"), inner=""):
    for split in splits:
        for label, shade in (("dark", 30), ("light", 220)):
            folder = Path(root, split, label, f"another {inner}" if inner and split == "test" else inner)
            folder.mkdir(parents=True, exist_ok=True)
            for index in range(4):
                (note := PngInfo()).add_text("place", str(folder))  # so that no file is a copy of another
                Image.new("RGB", (10, 8), (shade + index,) * 3).save(folder / f"{index}.png", pnginfo=note)


def folder_task(root, **keys):
    return ImageTask(dataset="folder", path=root, **keys).resolved()


@pytest.mark.parametrize("name", typing.get_args(models.Name))
@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 32, 32), (1, 70, 45)])
def test_every_model_fits_the_data(name, shape):
    shape = (1, 16, 16) if name == "lenet5-unpadded" and shape[1] < 16 else shape
    assert models.build(name, shape, 7, hidden=[5])(torch.zeros(2, *shape)).shape == (2, 7)


@pytest.mark.parametrize(("name", "size"), [("resnet18", 11_173_962), ("resnet20", 272_474), ("vgg11", 9_231_114)])
def test_the_cifar_models_have_their_published_sizes(name, size):
    assert sum(p.numel() for p in models.build(name, (3, 32, 32), 10, hidden=[]).parameters()) == size


@pytest.mark.parametrize("place", ["{}", "{}.gz", "MNIST/raw/{}"])
def test_idx_files_are_read_as_torchvision_reads_them(place):
    from torchvision.datasets.mnist import read_image_file

    write_idx(Path("plain"), PIXELS)
    write_idx(Path("d", place.format("train-images-idx3-ubyte")), PIXELS)
    write_idx(Path("d", place.format("train-labels-idx1-ubyte")), np.arange(6))
    pixels, labels = ImageTask(dataset="mnist", path="d").load("train").examples.tensors
    assert torch.equal(pixels[:, 0], read_image_file("plain"))
    assert labels.tolist() == list(range(6))


def test_emnist_letters_stand_upright_and_count_from_zero():
    write_idx(Path("emnist-letters-test-images-idx3-ubyte"), PIXELS)
    write_idx(Path("emnist-letters-test-labels-idx1-ubyte"), np.arange(21, 27))
    pixels, labels = ImageTask(dataset="emnist", split="letters", path=".").load("test").examples.tensors
    assert (pixels[0, 0].tolist(), int(labels.max())) == (PIXELS[0].T.tolist(), 25)


def test_missing_cut_and_mismatched_files_are_named():
    task, images = ImageTask(dataset="mnist", path="."), Path("train-images-idx3-ubyte.gz")
    with raises("benchmark-missing", "train-images-idx3-ubyte", "task.download=true", kind=umbel.UsageError):
        task.load("train")
    write_idx(images, PIXELS)
    write_idx(Path("train-labels-idx1-ubyte"), np.arange(5))
    with raises("benchmark-mismatch", images.name, kind=umbel.UsageError):
        task.load("train")
    images.write_bytes(images.read_bytes()[:100])
    with raises("damaged-idx", images.name, kind=umbel.UsageError):
        task.load("train")


def test_cifar_batches_are_read_and_one_that_would_run_code_is_refused():
    class Runs:
        def __reduce__(self):
            return open, ("trace", "w")

    rows, task = np.arange(2 * 3072).reshape(2, 3072).astype(np.uint8), ImageTask(dataset="cifar100", path=".")
    Path("test").write_bytes(pickle.dumps({"data": rows, "fine_labels": [99, 3]}, protocol=2))
    pixels, labels = task.load("test").examples.tensors
    assert (pixels.flatten(1).tolist(), labels.tolist()) == (rows.tolist(), [99, 3])
    Path("test").write_bytes(pickle.dumps(Runs()))
    with raises("damaged-cifar", "io.open", kind=umbel.UsageError):
        task.load("test")
    assert not Path("trace").exists()


def test_the_unpadded_lenet_has_niid_benchs_size():
    assert (
        sum(each.numel() for each in models.build("lenet5-unpadded", (1, 28, 28), 10, hidden=[]).parameters()) == 44_426
    )


def test_a_folder_as_people_keep_it_reads_like_a_clean_one():
    write_images("clean"), write_images("my scans", splits=("Train", "test"))
    messy = Path("my scans/Train/dark")
    for litter in (".DS_Store", "._0.png", "Thumbs.db", "../.thumbnails/a.png", "../../__MACOSX/a.png", "notes.txt"):
        (messy / litter).parent.mkdir(exist_ok=True)
        (messy / litter).write_bytes(b"not an image")
    (messy / "0.png").rename(messy / "0.PNG")
    Image.new("L", (10, 8), 31).save(messy / "1.png")
    Image.new("RGBA", (33, 50), (32, 32, 32, 255)).save(messy / "2.png")
    Image.fromarray(np.full((8, 10), 33 * 257, np.uint16)).save(messy / "3.png")
    clean, found = folder_task("clean"), folder_task("my scans")
    assert (found.classes, found.size, found.channels) == (("dark", "light"), (8, 10), 3)
    pixels = [task.load("train").examples.tensors for task in (found, clean)]
    torch.testing.assert_close(*pixels, check_dtype=False)


def test_a_broken_image_and_an_unknown_test_class_are_named():
    write_images("d")
    task = folder_task("d")
    Path("d/test/dark").rename("d/test/drak")
    task = type(task)(**task.table())
    with raises("unknown-class", "drak", kind=umbel.UsageError):
        task.load("test")
    Path("d/train/dark/2.png").write_bytes(b"broken")
    with raises("unreadable-image", "2.png", kind=umbel.UsageError):
        task.load("train")


def test_folders_name_sites_and_providers():
    write_images("d/north", inner="patient 1"), write_images("d/south", inner="patient 2")
    assert folder_task("d", subfolders="plain").load("train").providers is None
    data = folder_task("d").load("train")
    assert set(zip(data.sites, data.providers, strict=True)) == {("north", "patient 1"), ("south", "patient 2")}
    config = {"task": {"name": "image", "dataset": "folder", "path": "d"}, "clients": {"partition": "natural"}}
    last = umbel.simulate(config).metrics[-1]
    assert (last["clients"], last["test_accuracy"]) == (2, 1.0)


def test_evaluate_scores_other_data_with_the_runs_own_classes():
    write_images("d"), write_images("unsplit", splits=[""]), write_images("train only", splits=["train"])
    for path in Path("unsplit/dark").iterdir():
        path.rename(Path("unsplit/light", f"wrong-{path.name}"))
    folder = umbel.simulate(
        {"task": {"name": "image", "dataset": "folder", "path": "d"}, "clients": {"count": 1}}
    ).folder
    assert umbel.evaluate(folder, overrides={"task.path": "unsplit"})["test_accuracy"] == 0.5
    assert umbel.evaluate(folder, overrides={"task.path": "train only"})["test_accuracy"] == 1.0


def test_augmentation_shifts_and_mirrors_only_in_training():
    task = ImageTask(augment=True)
    examples, indices = task.load("test").examples, torch.zeros(200, dtype=torch.long)
    assert len(task.batch(examples, indices, training=False)[0].unique(dim=0)) == 1
    assert 9 < len(task.batch(examples, indices, training=True)[0].unique(dim=0)) <= 18


def test_the_digits_are_those_that_scikit_learn_loads():
    images, labels = load_digits(return_X_y=True)
    for split, chosen in (("test", np.arange(1797) % 5 == 0), ("train", np.arange(1797) % 5 != 0)):
        pixels, targets = ImageTask().load(split).examples.tensors
        assert pixels.flatten(1).tolist() == (15 * images[chosen]).tolist()
        assert targets.tolist() == labels[chosen].tolist()


def test_the_default_experiment_learns_digits():
    assert umbel.simulate().metrics[-1]["test_accuracy"] > 0.93


@pytest.mark.slow
@pytest.mark.long
def test_the_reference_workload_reaches_its_accuracy_and_low_bandwidth_stays_close():
    dense, lean = (
        umbel.simulate(name, overrides={"task.path": fashion_mnist(), "evaluate.every": 0}).metrics
        for name in ("fashion-mnist", "low-bandwidth")
    )
    assert dense[-1]["test_accuracy"] >= 0.83
    assert lean[-1]["test_accuracy"] >= dense[-1]["test_accuracy"] - 0.015  # one seed; the benchmark has the mean
    assert sum(line["bytes_up"] for line in dense) >= 400 * sum(line["bytes_up"] for line in lean)


@pytest.mark.slow
def test_a_cnn_learns_real_photographs_from_a_folder(tmp_path):
    task = {"name": "image", "dataset": "folder", "path": unpacked("cifar10.tar.xz", tmp_path), "model": "cnn"}
    config = {"rounds": 3, "task": task, "clients": {"count": 2}, "train": {"batch_size": 32}}
    assert umbel.simulate(config).metrics[-1]["test_accuracy"] > 0.35


def test_a_folder_kept_on_the_disk_trains_to_the_same_bits(monkeypatch):
    write_images("data")
    changes = {"task.dataset": "folder", "task.path": "data", "task.augment": True, "clients.count": 2, "rounds": 2}
    changes |= {"clients.per_round": 2, "simulation.engine": "fork"}
    held = umbel.simulate("digits", overrides=changes)
    monkeypatch.setattr("umbel.tasks.image.folder.IN_MEMORY_BYTES", 0)
    assert not hasattr(folder_task("data").load("train").examples, "tensors")
    assert same_bits(weights(umbel.simulate("digits", overrides=changes).folder), weights(held.folder))

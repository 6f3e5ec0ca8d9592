import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import T5ForConditionalGeneration

import umbel
from tests.support.data import pretrained, unpacked
from tests.support.errors import raises
from tests.support.pages import COLOURS, record, tiny_models, write_lines, write_published, write_receipts
from tests.support.runs import PROVIDER_DP, lines, weights
from umbel.common.model.nested import to_device
from umbel.tasks import docvqa
from umbel.tasks.docvqa.scores import anls, exact_match


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    root = tmp_path_factory.mktemp("docvqa")
    task = {"task.path": str(write_receipts(root / "data")), "task.answer_tokens": 4, "task.tokens": 16}
    return tiny_models(root) | task | {"clients.count": 2, "rounds": 1, "train.steps": 2}


def simulate(changes, **options):
    return umbel.simulate("docvqa-small", overrides=changes, **options)


def task_for(tiny, **keys):
    return docvqa.DocVqaTask(**{key[5:]: value for key, value in tiny.items() if key.startswith("task.")} | keys)


@pytest.mark.parametrize(
    ("guess", "answers", "score"),
    [
        (" Total ", ["TOTAL"], 1),
        ("sitting", ["kitten"], 4 / 7),
        ("12.50", ["99", "12.5"], 4 / 5),
        ("abcd", ["abxy"], 0.5),
        ("abcde", ["abxyz"], 0),
        ("", ["a"], 0),
        ("", [""], 1),
        ("Zürich", ["zurich"], 5 / 6),
    ],
)
def test_anls_on_worked_cases(guess, answers, score):
    assert (anls(guess, answers), exact_match(guess, answers)) == pytest.approx((score, float(score == 1)))


@pytest.mark.parametrize("rank", [8, None], ids=["lora", "full"])
def test_it_learns_predicts_and_exports(tiny, rank):
    result = simulate(tiny | {"lora.rank": rank, "rounds": 3, "train.steps": 25, "train.lr": 0.01})
    assert (result.metrics[-1]["test_anls"], result.metrics[-1]["test_exact_match"]) == (1, 1)
    asked = [record(n) | {"answers": None, "image": f"{tiny['task.path']}/images/{n}.jpg"} for n in range(4)]
    (file,) = umbel.predict(result.folder, write_lines(Path("asked.jsonl"), asked))
    assert [line["answer"] for line in lines(file)] == COLOURS
    exports = [umbel.export(result.folder, merged=merged) for merged in (False, True)]
    shutil.rmtree(result.folder)
    for folder in exports:
        answers, confidences = zip(*docvqa.load(folder)(asked), strict=True)
        assert list(answers) == COLOURS
        assert confidences == pytest.approx([line["confidence"] for line in lines(file)], abs=2e-3)


def test_the_confidence_is_the_answers_probability_whatever_else_is_in_the_batch(tiny, tmp_path):
    run = simulate(tiny | {"lora.rank": None, "train.steps": 40, "train.lr": 0.01}).folder
    long = record(1) | {"words": ["green"] * 9, "boxes": [[0, 0, 1, 1]] * 9}
    (file,) = umbel.predict(run, write_receipts(tmp_path / "both", [record(0), long]) / "train.jsonl")
    first = lines(file)[0]
    alone = write_receipts(tmp_path / "alone", [record(0) | {"answers": first["answer"]}]) / "train.jsonl"
    loss = umbel.evaluate(run, overrides={"task.path": str(alone)})["test_loss"]
    assert first["confidence"] == pytest.approx(np.exp(-2 * loss), abs=1e-3)  # the word, and the end


def test_a_fresh_layout_input_changes_nothing_of_t5(tiny):
    task = task_for(tiny, vision_path=None)
    batch = task.batch(task.load("train").examples, torch.arange(4), training=True)
    t5 = T5ForConditionalGeneration.from_pretrained(tiny["task.pretrained_path"])
    wanted = t5(batch["tokens"], batch["mask"], labels=batch["labels"]).loss
    torch.testing.assert_close(task.loss(task.build_model().eval(), batch), wanted)


@pytest.mark.parametrize(("changes", "inputs"), [({}, 2), ({"task.layout": False}, 1), ({"task.vision_path": None}, 1)])
def test_each_input_trains_when_it_is_on_and_the_encoder_never_does(tiny, changes, inputs):
    trained = weights(simulate(tiny | changes).folder)
    assert [bool(tensor.any()) for name, tensor in trained.items() if name.startswith("inputs.")] == [True] * inputs
    assert not [name for name in trained if name.startswith("vision.")]


def test_a_page_goes_through_the_encoder_once(tiny):
    task, calls = task_for(tiny), []
    model, examples = task.build_model(), task.load("train").examples
    model.vision.register_forward_hook(lambda *_: calls.append(1))
    for _ in range(2):
        task.loss(model, to_device(task.batch(examples, torch.arange(24), training=True), torch.device("cpu")))
    assert len(calls) == 4


def test_the_published_layout_reads_as_json_lines_do_and_runs_in_private(tiny, tmp_path):
    ours, theirs = task_for(tiny), task_for(tiny, path=write_published(tmp_path / "published"))
    data = [task.load("train") for task in (ours, theirs)]
    batches = [ours.batch(each.examples, torch.arange(24), training=True) for each in data]
    assert all(torch.equal(*(batch[key] for batch in batches)) for key in ("tokens", "boxes", "labels"))
    assert (data[1].providers, set(data[1].sites)) == (data[0].providers, {"client_0", "client_1"})
    (line,) = umbel.simulate("pfl-docvqa", overrides=tiny | {"task.path": "published"}).metrics
    assert (line["clients"], line["epsilon"] <= 8, "test_anls" in line) == (2, True, True)


def test_a_npy_that_runs_code_is_refused(tiny, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    np.save(write_published(tmp_path / "data") / "imdb_train_client_1.npy", np.array([{}, Trap()]))
    with raises("unreadable-file", "client_1.npy"):
        simulate(tiny | {"task.path": "data"})
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("scale", "unit", "found"),
    [(1000, None, True), (1000, "thousandths", True), ([200, 400] * 2, "pixels", True), ([200, 400] * 2, None, False)],
)
def test_boxes_in_any_unit_are_the_same_and_an_ambiguous_one_is_asked_for(tiny, tmp_path, scale, unit, found):
    root = write_receipts(tmp_path, [record(0) | {"boxes": (np.array(record(0)["boxes"]) * scale).tolist()}])
    if found:
        pages = [
            task.load("train").examples[0].page for task in (task_for(tiny), task_for(tiny, path=root, boxes=unit))
        ]
        np.testing.assert_array_equal(*pages)
    else:
        with raises("box-unit-unclear", "task.boxes", kind=umbel.UsageError):
            task_for(tiny, path=root).load("train")


@pytest.mark.parametrize(("fields", "code"), [({"answers": []}, "no-answers"), ({"provider": None}, "no-providers")])
def test_a_record_that_cannot_be_trained_on_is_named_with_its_file_and_line(tiny, tmp_path, fields, code):
    write_receipts(tmp_path / "data", [record(0), record(1) | fields])
    with raises(code, "train.jsonl, line 2"):
        simulate(tiny | PROVIDER_DP | {"task.path": "data"})


@pytest.mark.parametrize(
    ("fields", "code", "names"),
    [
        ({"image": "gone.jpg"}, "missing-image", ["gone.jpg"]),
        ({"image": "test.jsonl"}, "unreadable-image", ["test.jsonl"]),
        ({"words": ["one"]}, "box-count", []),
        ({"boxes": [[0, 1]] * 3}, "malformed-box", []),
        ({"question": None}, "missing-field", ["'question'"]),
        (None, "invalid-json", []),
    ],
)
def test_a_bad_record_is_named_with_its_file_and_line(tiny, tmp_path, fields, code, names):
    file = write_receipts(tmp_path / "data", [record(0), record(1) | (fields or {})]) / "train.jsonl"
    file.write_text(file.read_text()[: None if fields else -9])
    with raises(code, "train.jsonl, line 2", *names, kind=umbel.UsageError):
        simulate(tiny | PROVIDER_DP | {"task.path": "data"})


def test_one_stray_box_never_changes_the_unit_of_the_other_pages(tiny, tmp_path):
    pages = [record(0) | {"boxes": [[100, 100, 500, far]] * 3} for far in (900, 1150)]
    with raises("box-unit-unclear", "line 2", "task.boxes", kind=umbel.UsageError):
        task_for(tiny, path=write_receipts(tmp_path, pages)).load("train")


def test_odd_but_good_records_work(tiny, tmp_path):
    odd = [
        {"words": [], "boxes": []},
        {"words": ["red"] * 5000, "boxes": [[0, 0, 1, 1]] * 5000},
        {"answers": ["red", "green"], "question": "colour? " * 100},
        {"answers": "red", "provider": None},
        {"answers": [12.5], "words": ["Zürich", "", "東京 🙂"], "provider": 7},
    ]
    file = write_receipts(tmp_path / "data", [record(0) | fields for fields in odd]) / "train.jsonl"
    file.write_bytes(file.read_text().replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    changes = tiny | {"task.path": "data", "clients.count": 1, "train.batch_size": 5, "task.accept": ["numeric-answer"]}
    result = simulate(changes)
    assert result.metrics[0]["clients"] == 1
    assert len(lines(umbel.predict(result.folder, file)[0])) == 5


@pytest.mark.slow
def test_privacy_lora_and_quantisation_together_over_real_supernodes(tiny):
    changes = tiny | PROVIDER_DP | {"privacy.seeded": True, "uplink.codec": "qsgd", "uplink.bits": 8, "rounds": 2}
    real, simulated = umbel.demo("docvqa-small", overrides=changes), simulate(changes)
    torch.testing.assert_close(weights(real.folder), weights(simulated.folder), atol=1e-4, rtol=0)
    last = real.metrics[-1]
    assert (last["clients"], last["epsilon"] > 0, last["bytes_up"] < last["bytes_down"] / 3) == (2, True, True)


@pytest.mark.slow
@pytest.mark.long
def test_the_real_t5_keeps_what_it_knows_with_both_inputs_and_then_learns(tmp_path):
    root = Path(unpacked("receipts.tar.xz", tmp_path))
    for split in ("train", "test"):
        write_lines(root / f"{split}.jsonl", lines(root / "train.jsonl")[:8])
    plain = {
        "task.pretrained": pretrained("google-t5/t5-small"),
        "task.path": str(root),
        "clients.count": 1,
        "rounds": 1,
    }
    both = plain | {"task.vision": pretrained("facebook/dinov2-small")}
    untrained = {"train.lr": 0, "train.steps": 1}
    text, fresh, trained = (
        simulate(changes).metrics[-1]["test_loss"]
        for changes in (plain | untrained | {"task.layout": False}, both | untrained, both | {"train.steps": 4})
    )
    assert fresh == pytest.approx(text, rel=0.1)
    assert trained < fresh

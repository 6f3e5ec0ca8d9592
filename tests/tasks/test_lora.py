import sys

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import umbel
from tests.support.errors import raises
from tests.support.runs import same_bits, simulate, weights
from tests.support.sites import Line
from tests.support.tasks import Blobs
from umbel.client.records.store import SiteStore
from umbel.common.config.schema import LoraConfig
from umbel.tasks.lora import add_adapters

INPUTS, LABELS, _ = Blobs().load("test").examples.tensors
VARIANTS = [
    {},
    {"lora.dora": True},
    {"lora.freeze_a": True},
    {"lora.adapters": 3},
    {"lora.alpha": 5, "lora.train": ["2"]},
]
variants = pytest.mark.parametrize("changes", [{"lora.rank": 2} | variant for variant in VARIANTS], ids=str)


@variants
def test_fresh_adapters_change_no_output(changes):
    torch.testing.assert_close(Line(changes).context.model(INPUTS), Line().context.model(INPUTS))


@variants
@pytest.mark.parametrize("merged", [False, True])
def test_plain_peft_or_torch_loads_the_export_and_scores_as_the_run_did(changes, merged):
    result = simulate(changes)
    out, model = umbel.export(result.folder, merged=merged), Blobs().build_model()
    model.load_state_dict(load_file(out / ("model.safetensors" if merged else "base/model.safetensors")))
    model = model if merged else peft.PeftModel.from_pretrained(model, out / "adapter")
    loss = torch.nn.functional.cross_entropy(model(INPUTS), LABELS).item()
    assert loss == pytest.approx(result.metrics[-1]["test_loss"], rel=1e-5)
    assert loss < result.metrics[0]["test_loss"]


@pytest.mark.parametrize(("changes", "count"), [({}, 2 * (12 + 16)), ({"lora.freeze_a": True}, 2 * 16)])
def test_only_what_trains_travels_and_is_saved(changes, count):
    changes = changes | {"lora.rank": 2, "lora.targets": ["0"]}
    line = Line(changes)
    line.join()
    assert len(line.train().payload) == 4 * count
    assert sum(tensor.numel() for tensor in weights(simulate(changes).folder).values()) == count


def test_mixing_weights_train_and_stay_at_the_site():
    line = Line({"lora.rank": 2, "lora.targets": ["0"], "lora.adapters": 3})
    line.join()
    assert len(line.train().payload) == 4 * 3 * 2 * (12 + 16)
    store = SiteStore(line.settings.state_path, line.plan.run, "hospital", torch.device("cpu"), spare=False)
    (mixing,) = store.load(line.instruction().token).site_only
    assert len({*mixing.tolist(), 1.0}) == 4


def test_another_base_is_noticed_at_a_site_and_in_a_saved_model():
    lora = {"lora.rank": 2}
    assert Line(lora).context.fingerprint != Line(lora | {"seed": 1}).context.fingerprint
    with raises("other-frozen-weights", "start_from"):
        simulate(lora | {"seed": 1, "start_from": str(simulate(lora).folder)})


def test_a_resume_gives_the_same_bits():
    changes = {"lora.rank": 2, "lora.adapters": 2, "lora.dropout": 0.1, "strategy.aggregate": "lora-svd"}
    resumed = umbel.resume(simulate(changes).folder, overrides={"rounds": 5})
    assert same_bits(weights(resumed.folder), weights(simulate(changes | {"rounds": 5}).folder))


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"lora.dora": True}, "lora.rank"),
        ({"lora.rank": 2, "lora.adapters": 2, "lora.dora": True}, "lora.adapters"),
    ],
)
def test_a_bad_setting_is_named(changes, key):
    with raises("invalid-setting", key):
        simulate(changes)


@pytest.mark.parametrize("key", ["lora.targets", "lora.train"])
def test_a_part_that_the_model_lacks_is_named(key):
    with raises("unknown-model-part", key, "query"):
        simulate({"lora.rank": 2, key: ["query"]})


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with raises("missing-extra", "[lora]"):
        simulate({"lora.rank": 2})


def test_a_name_that_ends_another_picks_only_its_own_layer():
    model = nn.Sequential(nn.Linear(3, 3), nn.Sequential(nn.ReLU(), nn.Linear(3, 3)))
    add_adapters(model, LoraConfig(rank=1), targets=(), beside=())
    assert [name for name, module in model.named_modules() if hasattr(module, "lora_A")] == ["0", "1.1"]


def test_an_adapter_on_a_tied_weight_is_never_merged(tmp_path):
    with raises("adapter-cannot-merge", "--merged"):
        umbel.export(simulate({"lora.rank": 2, "task.model": "tied"}).folder, merged=True, out="out")
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]

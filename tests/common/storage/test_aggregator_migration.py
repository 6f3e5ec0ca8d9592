"""An aggregator's attributes in a stored checkpoint move into its state."""

import copy

import torch

import umbel
from tests.api.test_plugin_state import Updates
from tests.support.runs import same_bits, simulate, weights
from umbel.common.storage.migrations.aggregators import upgrade_aggregator
from umbel.common.storage.state import load_state, save_state
from umbel.server.folder import CHECKPOINT_FORMAT, RunFolder


class Rewritten(umbel.Aggregator):
    """It reads from its state what it once kept in `self._velocity` and `self._rounds`."""

    def begin_round(self, current):
        def finish(mean):
            state = current.state
            state["_rounds"] = state.get("_rounds", torch.tensor(0)) + 1
            state["_velocity"] = 0.5 * state.get("_velocity", 0) + mean
            return state["_velocity"] / int(state["_rounds"])

        return Updates(finish)


def stored(attributes, parameters=None):
    return {"state": {"parameters": parameters or {}, "buffers": {}}, "attributes": attributes}


def test_a_rewritten_aggregator_resumes_exactly_and_is_told_where_its_state_is(caplog):
    run = RunFolder(simulate({"strategy.aggregate": Rewritten, "rounds": 2}).folder)
    checkpoint = load_state(run.checkpoint_path, version=CHECKPOINT_FORMAT)
    velocity = checkpoint["strategy"]["aggregator"]["state"]["parameters"]["_velocity"]
    old = stored({"_velocity": ["tensor", velocity, True], "_rounds": ["plain", 2]})
    checkpoint["strategy"]["aggregator"] = upgrade_aggregator(old)
    save_state(run.checkpoint_path, checkpoint, version=CHECKPOINT_FORMAT)
    umbel.resume(run.path, overrides={"rounds": 3})
    umbel.resume(run.path, overrides={"rounds": 4})
    assert same_bits(weights(run.path), weights(simulate({"strategy.aggregate": Rewritten, "rounds": 4}).folder))
    assert caplog.text.count("is now in current.state, as _velocity, _rounds") == 1


def test_every_stored_kind_of_value_is_kept_under_a_name_of_its_own():
    generator = torch.Generator().get_state()
    keyed = [
        [["plain", 1], ["plain", 0.1]],
        [["plain", "1"], ["plain", True]],
        [["tuple", [["plain", "a"], ["plain", 2]]], ["list", [["plain", None], ["plain", "é"]]]],
    ]
    attributes = {
        "_keyed": ["dict", keyed],
        "past": ["deque", [["array", torch.tensor(1.5), True]], 2],
        "_seen": ["set", [["plain", 2**64]]],
        "_draws": ["generator", generator, True],
        "_lock": None,
    }
    upgraded = upgrade_aggregator(stored(attributes))
    assert upgraded["moved"] == ["_keyed", "past", "_seen", "_draws"]
    for kind in ("parameters", "buffers"):
        assert {name: tensor.tolist() for name, tensor in upgraded["state"][kind].items()} == {
            "_keyed[1]": 0.1,
            "_keyed['1']": True,
            "_keyed[('a', 2)][1]": list("é".encode()),
            "past[0]": 1.5,
            "_seen[0]": list(str(2**64).encode()),
            "_draws": generator.tolist(),
        }


def test_it_overwrites_no_state_and_changes_nothing_that_it_is_given():
    old = stored({"clip": ["tensor", torch.tensor(2.0), True]}, {"clip": torch.tensor(1.0)})
    before = copy.deepcopy(old)
    state = upgrade_aggregator(old)["state"]
    state["parameters"]["self.clip"].add_(1)
    assert (state, old) == ({"parameters": {"clip": 1, "self.clip": 3}, "buffers": {"self.clip": 2}}, before)


def test_a_checkpoint_without_attributes_gets_only_its_state():
    empty = {"state": {"parameters": {}, "buffers": {}}}
    assert [upgrade_aggregator(each) for each in (None, stored({}), empty)] == [empty] * 3

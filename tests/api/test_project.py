import subprocess
import sys
from pathlib import Path

import pytest

import umbel
from tests.support.errors import raises
from tests.support.runs import CLIENT_DP, FEDBUFF, LATTICE, PROVIDER_DP, QUAFL, UPDATE_CODECS, simulate
from umbel.strategies.aggregators import AGGREGATORS


@pytest.fixture(scope="module")
def experiment(tmp_path_factory):
    return umbel.init(tmp_path_factory.mktemp("my project"))[1]


def test_the_project_learns_and_is_never_overwritten(experiment):
    assert umbel.simulate(experiment).metrics[-1]["test_accuracy"] > 0.9
    with raises("out-is-taken", "my_task.py"):
        umbel.init(experiment.parent)


@pytest.mark.parametrize(
    "changes",
    [
        *(
            {"uplink.codec": name} | ({"uplink.steps": 2} if kind.synthetic else {})
            for name, kind in UPDATE_CODECS.items()
        ),
        *({"strategy.aggregate": name, "lora.rank": 2} for name in AGGREGATORS.builtin),
        *(CLIENT_DP, PROVIDER_DP, FEDBUFF, QUAFL | LATTICE),
    ],
    ids=str,
)
def test_its_task_gets_every_stage_with_no_more_code(experiment, changes):
    result = umbel.simulate(experiment, overrides={"rounds": 2, "train.steps": 2} | changes)
    assert (len(result.metrics), result.metrics[-1]["test_loss"] > 0) == (2, True)
    assert "set aside" not in "".join(path.read_text() for path in result.folder.rglob("events.jsonl"))


def test_the_docs_own_codec_and_aggregator_plug_in_by_path_and_by_entry_point(tmp_path, monkeypatch):
    page = Path(umbel.__file__).parents[1].joinpath("docs/own-codec.md").read_text()
    Path("my_stages.py").write_text(page.split("```python\n# my_stages.py\n")[1].split("```")[0])
    (info := Path("my_stages-1.0.dist-info")).mkdir()
    (info / "METADATA").write_text("Name: my-stages\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[umbel.codecs]\nhalf = my_stages:Half\n[umbel.aggregators]\nshortest = my_stages:Shortest\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    by_path = simulate({"uplink.codec": "my_stages:Half", "strategy.aggregate": "my_stages:Shortest"}).metrics[-1]
    by_name = simulate({"uplink.codec": "half", "strategy.aggregate": "shortest"}).metrics[-1]
    assert by_path["test_loss"] == by_name["test_loss"] != simulate({"uplink.codec": "half"}).metrics[-1]["test_loss"]
    assert by_name["bytes_up"] < 0.6 * by_name["bytes_down"]


def test_a_task_defined_in_a_notebook_works():
    """As a notebook's cell runs: in `__main__`, with no file, inside an event loop."""
    cell = (
        umbel.init("mine")[0].read_text()
        + """
async def cell():
    print(umbel.simulate({"task": {"name": "__main__:MyTask"}, "rounds": 2}).metrics[-1]["round"])
import asyncio
asyncio.run(cell())
"""
    )
    assert subprocess.check_output([sys.executable, "-c", cell], text=True) == "2\n"

"""Helpers for the classes that a researcher writes: the docs' examples, one-off subclasses, and their refusals."""

import re
import sys
from pathlib import Path

import pytest

import umbel

from .runs import ROOT, same_bits, simulate, untimed, weights


def example(page, name, monkeypatch):
    """Write the file that a page of the docs shows for `module:Class` here, and return the keys that find it."""
    file = f"{name.partition(':')[0]}.py"
    (text,) = re.findall(rf"```python\n(# {file}\n.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    Path(file).write_text(text)
    Path("tests").symlink_to(ROOT / "tests")
    monkeypatch.setattr(sys, "path", [*sys.path, str(Path.cwd())])
    return {"import_path": str(Path.cwd())}


def variant(base, **members):
    """Return a subclass named Variant with these members."""
    globals()["Variant"] = kind = type("Variant", (base,), {"__module__": __name__, **members})
    return kind


def conflicts_of(changes):
    """Return the codes of the rules of combination that refuse this run."""
    with pytest.raises(umbel.UsageError) as caught:
        simulate(changes)
    assert caught.value.code == "unsound-combination", str(caught.value)
    return [conflict.code for conflict in caught.value.conflicts]


def assert_resumes(changes, rounds=4):
    """Check that a run which stops halfway goes on to the same weights and metrics, and return both results."""
    whole = simulate(changes | {"rounds": rounds})
    resumed = umbel.resume(simulate(changes | {"rounds": rounds // 2}), overrides={"rounds": rounds})
    assert same_bits(weights(resumed.folder), weights(whole.folder))
    assert untimed(resumed.metrics) == untimed(whole.metrics)
    return whole, resumed


def column(metrics, name):
    return [line[name] for line in metrics]

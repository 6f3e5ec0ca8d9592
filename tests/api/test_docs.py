"""The commands in the docs, and every recipe."""

import inspect
import re
import runpy
import shlex
from pathlib import Path

import pytest

import umbel
from tests.support.images import tiny_timm
from tests.support.recipes import tiny
from tests.support.regression import fit_of
from tests.support.runs import ROOT
from tests.support.tables import study, survival_study, write_table
from umbel.common.config.recipes import recipe_path
from umbel.common.config.settings import read_toml

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
QUICK = re.compile(r"<!-- tested -->\n```sh\n(.*?)```", re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if QUICK.search(page.read_text())], ids=lambda page: page.name)
def test_the_quick_commands_work(page, command):
    for text, name in re.findall(r"```(?:toml|python)\n(# ([\w.]+)\n.*?)```", page.read_text(), re.DOTALL):
        Path(name).write_text(text)
    write_table("heart.csv", study().rename(columns={"ill": "disease"}))
    for line in "".join(QUICK.findall(page.read_text())).splitlines():
        program, *words = shlex.split(line, comments=True)
        words, saved = (words[:-2], words[-1]) if ">" in words else (words, None)
        status, out, err = command(*words)
        assert (program, status) == ("umbel", 0), f"{line}\n{err}"
        if saved:
            Path(saved).write_text(out)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text()):
        assert (page.parent / target).exists(), target
        headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


@pytest.mark.slow
@pytest.mark.parametrize("name", umbel.recipes())
def test_every_recipe_runs(name, tmp_path):
    recipe = read_toml(recipe_path(name))
    changes = tiny(recipe["task"]["name"], tmp_path) | {"rounds": 2, "train.steps": 1}
    if recipe["task"].get("kind") == "survival":
        write_table("study.csv", survival_study())
        changes |= {"task.target": None, "task.features": ["age"]}
    if "train" not in recipe and recipe["task"]["name"] == "tabular":  # Newton's method takes neither key
        result = umbel.simulate(name, overrides={key: each for key, each in changes.items() if key.startswith("task.")})
        assert fit_of(result).converged
        return
    if recipe["task"]["name"] == "image" and "pretrained" in recipe["task"]:
        changes["task.pretrained_path"] = tiny_timm(tmp_path / "timm")
    if recipe["task"].get("model") == "unet":
        del changes["task.size"], changes["task.pretrained_path"]
        changes["task.patch"] = [8, 8, 4]
    if "secure_aggregation" in recipe:
        changes["clients.per_round"] = recipe["secure_aggregation"].get("threshold", 3)
    if "warm_start" in recipe:
        changes |= {"warm_start.steps": 2, "task.vision_path": None, "task.vision": None}
    result = umbel.simulate(name, overrides=changes)
    assert (len(result.metrics), result.best["figure"].startswith(("test_", "user_val_"))) == (2, True)
    assert "set aside" not in "".join(path.read_text() for path in result.folder.rglob("events.jsonl"))


def public_callables():
    """Yield each public function, and each public method that Umbel defines on a public class."""
    for name in umbel.__all__:
        value = getattr(umbel, name)
        if not isinstance(value, type):
            yield name, value
            continue
        for member, method in inspect.getmembers(value, inspect.isroutine):
            if not member.startswith("_") and (getattr(method, "__module__", None) or "").startswith("umbel."):
                yield f"{name}.{member}", method


def test_every_public_function_says_what_it_is_for_and_lists_its_arguments():
    lacking = [name for name in umbel.__all__ if not getattr(umbel, name).__doc__]
    for name, function in public_callables():
        if not callable(function):  # a cached property
            continue
        text = inspect.getdoc(function) or ""
        listed = re.findall(r"^    \*{0,2}(\w+): ", text.partition("Args:\n")[2].partition("\n\n")[0], re.MULTILINE)
        if not text or listed != [each for each in inspect.signature(function).parameters if each != "self"]:
            lacking.append(name)
    assert lacking == []


def test_the_api_reference_is_current_and_has_every_public_name(capsys):
    runpy.run_path(str(ROOT / "scripts/api_reference.py"), run_name="__main__")
    page = capsys.readouterr().out
    assert page == (ROOT / "docs/api.md").read_text(), "run `make docs`"
    assert sorted(re.findall(r"^### `umbel\.(\w+)`$", page, re.MULTILINE)) == sorted(umbel.__all__)
    for example in re.findall(r"^Example.*:\n\n```python\n((?s:.*?))```", page, re.MULTILINE):
        compile(example, "docs/api.md", "exec")

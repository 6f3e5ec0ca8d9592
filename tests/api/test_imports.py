"""Importing Umbel: on Windows, by a module's full name, and with other versions of its libraries."""

import ast
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.support.errors import raises
from tests.support.runs import ROOT, blobs, flat, simulate, weights
from umbel.api import runs
from umbel.common.config import extras

# The standard library is imported before Windows is pretended, since parts of it would look for Windows' own modules.
ON_WINDOWS = """
import collections.abc, contextlib, importlib, runpy, sys, typing
sys.platform = "win32"
sys.modules.update(dict.fromkeys(["fcntl", "grp", "pwd", "resource", "termios", "numpy", "torch", "typer"]))
"""
EACH_PUBLIC_NAME = """
import umbel
for name in set(umbel.__all__) - set(vars(umbel)):
    try:
        getattr(umbel, name)
    except umbel.UsageError as error:
        print(error.code, "WSL" in str(error))
    else:
        print(name)
"""
# torch's own guide to extending it imports the first from there, and the others are the only common bases of its norms.
PRIVATE_IMPORTS = {"TorchDispatchMode", "_BatchNorm", "_InstanceNorm"}


def on_windows(program):
    return subprocess.run([sys.executable, "-c", ON_WINDOWS + program], capture_output=True, text=True, cwd=ROOT)


@pytest.mark.parametrize("program", ["from umbel.cli.main import main", "runpy.run_module('umbel')"])
def test_on_windows_the_command_refuses_before_it_imports_a_library(program):
    done = on_windows(program)
    assert (done.returncode, "WSL" in done.stderr, "Traceback" in done.stderr) == (2, True, False), done.stderr


def test_on_windows_each_public_name_refuses_before_it_imports_a_library():
    done = on_windows(EACH_PUBLIC_NAME)
    assert set(done.stdout.splitlines()) == {"unsupported-platform True"}, done.stderr


def test_on_windows_a_function_from_an_inner_module_refuses_before_it_writes(monkeypatch, tmp_path):
    with monkeypatch.context() as pretended, raises("unsupported-platform", "WSL"):
        pretended.setattr(sys, "platform", "win32")
        runs.simulate(blobs())
    assert not list(tmp_path.iterdir())


def test_a_public_function_does_not_hide_the_modules_of_a_package_with_its_name():
    import umbel.privacy.mechanism as mechanism
    import umbel.privacy.secure_sum.log

    assert mechanism is sys.modules["umbel.privacy.mechanism"]
    assert umbel.privacy.secure_sum.log is sys.modules["umbel.privacy.secure_sum.log"]
    assert umbel.privacy(rounds=1, delta=1e-5, sample_rate=1, noise_multiplier=5)["epsilon"] > 0
    importable = {path.stem for path in ROOT.glob("umbel/*.py")}
    importable |= {path.parent.name for path in ROOT.glob("umbel/*/__init__.py")}
    assert importable & set(umbel.__all__) == {"privacy"}


def test_a_version_of_datasets_that_fails_on_this_python_is_refused(monkeypatch):
    def require_on(python, version):
        monkeypatch.setattr(extras, "sys", SimpleNamespace(version_info=python))
        monkeypatch.setitem(sys.modules, "datasets", SimpleNamespace(__version__=version))
        return extras.require_datasets().__version__

    assert [require_on((3, 13), "4.1.1"), require_on((3, 14), "4.10.0.dev0")] == ["4.1.1", "4.10.0.dev0"]
    with raises("unusable-library", "4.1.1"):
        require_on((3, 14), "4.1.1")


def test_no_further_private_name_of_torch_is_imported():
    imported = set()
    for path in ROOT.glob("umbel/**/*.py"):
        lines = [line for line in path.read_text().splitlines() if line.startswith(("from torch", "import torch"))]
        for line in lines:
            if "._" in line or " _" in line:
                imported |= {each.name for each in ast.parse(line).body[0].names}
    assert imported == PRIVATE_IMPORTS


def test_a_torch_without_a_private_name_trains_in_the_plain_loop(monkeypatch, caplog):
    caplog.set_level("INFO")
    changes = {"clients.count": 4, "rounds": 1, "simulation.engine": "local"}
    expected = flat(weights(simulate(changes).folder))
    assert "Training backend: vectorised" in caplog.text
    monkeypatch.delattr(torch._C._functorch, "maybe_get_level")
    torch.testing.assert_close(flat(weights(simulate(changes).folder)), expected, atol=1e-5, rtol=0)
    assert "lacks torch._C._functorch.maybe_get_level" in caplog.text

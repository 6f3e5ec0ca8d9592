import os
import random
import sys
from types import SimpleNamespace

# Tests run side by side, and tiny models gain nothing from threads.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["WANDB_MODE"] = "offline"

import pytest
from hypothesis import settings

from umbel.cli.main import main  # this turns Flower's telemetry off before any test imports Flower

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")


@pytest.fixture
def command(monkeypatch, capsys):
    """The real entry point, in this process. It gives the exit status and what was printed."""
    monkeypatch.setattr("umbel.cli.main._prepare_process", lambda: None)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["umbel", *arguments])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return run


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_time_passes(monkeypatch):
    """A site with a fixed reply time then neither waits nor, on a busy machine, overruns."""
    monkeypatch.setattr("umbel.client.policy.timing.time", SimpleNamespace(monotonic=lambda: 0.0, sleep=lambda _: None))


@pytest.fixture(autouse=True)
def _seeded_folds(monkeypatch):
    """A real site in this process deals its patients alike in every run of a test, so no test fails by chance."""
    generator = random.Random(0)
    monkeypatch.setattr(
        "umbel.tasks.splits.folds.secrets", SimpleNamespace(token_hex=lambda size: generator.randbytes(size).hex())
    )

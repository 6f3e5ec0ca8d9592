import contextlib
import json
import os
import pty
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest

from tests.support.runs import ROOT, UMBEL, cli, lines, write_experiment


def test_simulate_resume_and_evaluate(command):
    status, out, err = command("simulate", "--set", "rounds=2", "--set", "uplink.codec=topk", "--out", "my run")
    assert (status, "round 2/2" in err) == (0, True)
    assert all(words in out for words in ("test accuracy", "bytes up", str(Path("my run").resolve())))
    assert command("resume", "my run", "--set", "rounds=3")[0] == 0
    last = lines("my run/metrics.jsonl")[-1]
    figures = json.loads(command("evaluate", "my run", "--json")[1])
    assert (last["round"], figures) == (3, {name: last[name] for name in last if name.startswith("test_")})


def test_a_printed_recipe_is_an_experiment_file(command):
    assert "low-bandwidth" in command("recipes")[1]
    assert tomllib.loads(command("recipes", "3sfc")[1])["uplink"]["codec"] == "3sfc"


def test_the_calculator_prints_json(command):
    common = ["--sample-rate", "0.025", "--rounds", "5", "--delta", "1e-5", "--json"]
    _, out, _ = command("privacy", "--epsilon", "0.527", *common)
    assert json.loads(out)["noise_multiplier"] == pytest.approx(1.145, rel=0.01)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("simulate digts", "Did you mean digits"),
        ("simulate missing.toml", "missing.toml"),
        ("simulate fashion-mnist", "task.download=true"),
        ("simulate --set train.device=cuda:63", "train.device"),
        ("simulate --set start_from=nowhere", "start_from"),
        ("demo --set clients.count=500", "clients.count"),
        ("resume nowhere", "holds no run"),
        ("evaluate nowhere", "holds no run"),
        ("adapt nowhere", "holds no run"),
        ("predict nowhere .", "holds no run"),
        ("export nowhere", "holds no run"),
        ("report nowhere", "holds no run"),
        ("sweep --out s --grid train.lr=0.1,-1", "train.lr"),
        ("sweep --out s --grid train.lr", "--grid"),
        ("recipes nothing", "no recipe"),
        ("provision fed --site a", "--address"),
        ("provision fed --address host --site ../a", "--site"),
        ("serve", "coordinator.toml"),
        ("site", "site.toml"),
        ("status", "coordinator.toml"),
    ],
)
def test_a_mistake_gives_status_2_and_writes_nothing(command, arguments, words):
    status, _, err = command(*arguments.split())
    assert (status, words in err, "Traceback" in err) == (2, True, False)
    assert not list(Path().iterdir())


def test_a_failed_run_gives_status_1():
    done = cli("simulate", write_experiment({"clients.count": 1, "task.nan_groups": [0]}))
    assert (done.returncode, "NaN" in done.stderr, "Traceback" in done.stderr) == (1, True, False)


def test_a_terminal_gets_a_live_bar():
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "120"}
    process = subprocess.Popen(
        [*UMBEL, "simulate", write_experiment()], stderr=theirs, stdout=subprocess.DEVNULL, env=environment
    )
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError):  # Linux ends a terminal's output with an error
        while chunk := os.read(ours, 1 << 16):
            shown += chunk
    assert (process.wait(), "━" in shown.decode(errors="ignore")) == (0, True)


def test_help_imports_neither_torch_nor_flower():
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "umbel", "--help"], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert ("simulate" in done.stdout, "typer" in imported, imported & {"torch", "flwr"}) == (True, True, set())


def test_the_configuration_page_is_the_schemas():
    made = subprocess.run(
        [sys.executable, ROOT / "scripts/config_reference.py"], capture_output=True, text=True, check=True
    )
    assert made.stdout == (ROOT / "docs/configuration.md").read_text(), "run `make docs`"


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_works_outside_the_checkout(source, tmp_path):
    """It goes into a new environment that borrows this one's dependencies, so nothing is downloaded."""
    pip, options = [sys.executable, "-m", "pip", "--quiet"], ["--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "env"], check=True)
    packages = next(Path("env").glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    if source == "wheel":
        subprocess.run([*pip, "wheel", *options, ROOT], check=True)
    target = next(Path().glob("*.whl")) if source == "wheel" else f"git+file://{ROOT}"
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", "env/bin/python", "install", "--ignore-installed", *options, target],
        check=True,
    )
    where = subprocess.check_output(["env/bin/python", "-c", "import umbel; print(umbel.__file__)"], text=True)
    assert where.startswith(str(tmp_path))
    subprocess.run(["env/bin/umbel", "simulate", "--set", "rounds=2", "--out", "run"], check=True)
    subprocess.run(["env/bin/umbel", "provision", "federation", "--address", "localhost", "--site", "a"], check=True)
    assert len(lines("run/metrics.jsonl")) == 2
    if source == "wheel":
        own_model_goes_all_the_way(str(tmp_path / "env/bin/umbel"))


OWN_MODEL = """        first, second = nn.Linear(10, 10), nn.Linear(10, 10)
        second.weight = first.weight
        return nn.Sequential(first, nn.BatchNorm1d(10), nn.Tanh(), second, nn.Linear(10, 3))
        return"""


def own_model_goes_all_the_way(umbel):
    """With BatchNorm and tied weights, and with the experiment file's own suggestions turned on."""
    subprocess.run([umbel, "init", "mine"], check=True)
    task, experiment = Path("mine/my_task.py"), Path("mine/experiment.toml")
    task.write_text(task.read_text().replace("        return", OWN_MODEL, 1))
    experiment.write_text(experiment.read_text().replace("\n# ", "\n"))
    for words in ("simulate --out simulated", "demo --out real --set rounds=2 --set clients.count=2"):
        subprocess.run([umbel, *words.split(), experiment], check=True)
    subprocess.run([umbel, "report", "simulated", "real"], check=True)
    last = lines("simulated/metrics.jsonl")[-1]
    assert (last["test_accuracy"] > 0.6, last["epsilon"] <= 8, last["bytes_up"] < last["bytes_down"] / 3) == (True,) * 3
    assert "Provider-level" in Path("comparison.html").read_text()

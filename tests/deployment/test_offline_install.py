"""The manual's install without a network, from the bundle that `make bundle` has built."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import umbel
from tests.support.data import require
from tests.support.hospitals import usual_patients, write_patients
from tests.support.manual import commands_under
from tests.support.runs import ROOT, lines

pytestmark = [pytest.mark.slow, pytest.mark.long]


def test_the_manual_installs_umbel_with_extras_and_a_model_where_there_is_no_network(tmp_path):
    build = commands_under("install.md", "1. Build the bundle", {})
    assert build in (ROOT / "Makefile").read_text()
    require((ROOT / "dist/umbel-bundle.tar").exists(), "run `make bundle`")
    for name in ("umbel-bundle.tar", "umbel-bundle.tar.sha256"):
        Path(name).symlink_to(ROOT / "dist" / name)
    places = {"/opt/umbel": tmp_path / "opt", "/var/lib/umbel": tmp_path / "home"}
    # Nothing of this machine's may help: no settings or caches of pip or Hugging Face, and no source on the path.
    path = f"{Path(sys.base_prefix, 'bin')}:/usr/sbin:/usr/bin:/sbin:/bin"
    environment = {"PATH": path, "HOME": str(tmp_path / "home"), "PIP_CONFIG_FILE": os.devnull, "OMP_NUM_THREADS": "1"}

    def offline(script):
        command = [ROOT / "scripts/loopback-only", "bash", "-euc", script]
        # With CI set, the wrapper fails where it can't make a namespace.
        done = subprocess.run(command, env=environment | {"CI": "1"}, capture_output=True, text=True, timeout=3000)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    try:
        assert [each["ifname"] for each in json.loads(offline("ip -json link show up")) if each] == ["lo"]
        for step in ("2. Install it", "3. Copy the pretrained models", "4. Try it"):
            offline(commands_under("install.md", step, places))
        assert [len(lines(Path(run, "metrics.jsonl"))) for run in ("trial-simulation", "trial-federation")] == [2, 2]
        assert f"Version: {umbel.__version__}\n" in offline("opt/bin/pip show umbel")

        write_patients("images", usual_patients("north"))
        keys = ["task.path=images", "task.layout={split}/{class}/{patient}", "task.test_share=0.3"]
        keys += ["task.size=[32,32]", "clients.count=2", "rounds=1", "train.steps=2"]
        sets = shlex.join(f"--set={key}" for key in keys)
        offline(f"opt/bin/umbel simulate pretrained-images {sets} --out pretrained")
        assert len(lines("pretrained/metrics.jsonl")) == 1
        offline("opt/bin/python -c 'import pandas, pyarrow, pyreadstat, python_calamine'")
    finally:
        subprocess.run(["rm", "-rf", "opt", "umbel-bundle"], check=True)  # pytest would keep these 9 GB

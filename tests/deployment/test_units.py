"""The systemd units, as systemd itself reads and scores them."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.data import require
from tests.support.runs import ROOT
from umbel.cli.main import REVOKED_STATUS


@pytest.mark.parametrize("unit", sorted(ROOT.glob("deploy/systemd/*.service")), ids=lambda path: path.stem)
def test_a_unit_is_valid_and_exposes_little(unit):
    require(shutil.which("systemd-analyze"), "install systemd")
    copy = Path(unit.name).resolve()
    copy.write_text(unit.read_text().replace("/opt/umbel/bin", str(Path(sys.executable).parent)))
    verified = subprocess.run(["systemd-analyze", "verify", copy], capture_output=True, text=True)
    assert (verified.returncode, unit.name in verified.stderr) == (0, False), verified.stderr
    scored = subprocess.run(
        ["systemd-analyze", "security", "--offline=true", "--threshold=30", copy], capture_output=True, text=True
    )
    assert scored.returncode == 0, scored.stdout
    statuses = f"2 {REVOKED_STATUS}" if unit.stem == "umbel-site" else "2"
    assert f"RestartPreventExitStatus={statuses}\n" in copy.read_text()
    # Within the unit's limits CUDA can't load its kernel module after a boot, so a step outside them does that.
    assert "ExecStartPre=-+/usr/bin/nvidia-modprobe -u" in copy.read_text()

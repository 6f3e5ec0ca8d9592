"""A SuperNode that Flower has signed out must end, or its site would stay offline for good."""

import signal
import subprocess
import sys

import pytest

from tests.support.runs import ROOT

# This is the state in which Flower leaves a SuperNode after an error from the coordinator.
STRANDED = """
import threading
from umbel.transport.flower import supernode
supernode.apply()
threading.Thread(target=threading.Event().wait).start()
"""
NO_HEARTBEAT = """
import threading
from flwr.supercore.heartbeat import HeartbeatSender
from umbel.transport.flower import supernode
supernode.apply()
HeartbeatSender(lambda: 1 / 0).start()
threading.Event().wait()
"""


@pytest.mark.slow
def test_a_supernode_whose_main_loop_has_ended_exits_although_a_thread_lives_on():
    ended = subprocess.run([sys.executable, "-c", STRANDED], cwd=ROOT, capture_output=True, timeout=60)
    assert (ended.returncode, ended.stderr) == (1, b"")


@pytest.mark.slow
def test_a_supernode_whose_heartbeats_have_ended_exits():
    ended = subprocess.run([sys.executable, "-c", NO_HEARTBEAT], cwd=ROOT, capture_output=True, timeout=60)
    assert (ended.returncode, b"ZeroDivisionError" in ended.stderr) == (-signal.SIGTERM, True)

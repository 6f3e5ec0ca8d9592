"""Hugging Face's libraries ask the Hub for nothing on a GPU, even if they were in use before Umbel was imported."""

import subprocess
import sys

import pytest

from tests.support.language import tiny_language_model
from tests.support.runs import ROOT

PROGRAM = """
import os, sys, threading
from http.server import BaseHTTPRequestHandler, HTTPServer

asked = []


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        asked.append(self.path)
        self.send_error(403)

    do_HEAD = do_POST = do_GET


server = HTTPServer(("127.0.0.1", 0), Hub)
threading.Thread(target=server.serve_forever, daemon=True).start()
os.environ["HF_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"

import datasets, huggingface_hub, transformers

earlier = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
import umbel
from tests.support.pretended_gpus import pretended_gpus

later = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
with pretended_gpus():
    for model in (earlier, later):
        model.cuda().train().eval()
assert not asked, asked
assert not datasets.config.HF_UPDATE_DOWNLOAD_COUNTS
assert huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY
"""


@pytest.mark.slow
def test_no_model_asks_for_kernels_and_no_download_is_counted(tmp_path):
    folder = tiny_language_model(tmp_path / "model", "llama")
    environment = {"PYTHONPATH": str(ROOT), "HF_HOME": str(tmp_path / "cache"), "OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, "-c", PROGRAM, folder], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

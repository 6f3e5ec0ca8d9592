"""A provisioned federation whose coordinator and sites are the real commands, in real processes."""

import contextlib
import socket
import threading
import time
import tomllib

import psutil
import tomli_w

import umbel
from umbel.common.config.overrides import apply_overrides
from umbel.deployment.processes import Children, free_ports
from umbel.deployment.provisioning import provision

from .runs import ROOT, UMBEL, alive, wait_for, write_experiment

GATED = {"task.name": "tests.support.tasks:Gated", "clients.count": 2}


class Federation:
    def __init__(self, root, names=("site-0", "site-1"), host="127.0.0.1"):
        self.root, self.coordinator = root, root / "coordinator"
        self.port, self.control_port = free_ports(2)
        provision(root, address=f"{host}:{self.port}", control_port=self.control_port)
        for name in names:
            self.add(name)
        self.children, self.processes = Children(), {}

    @classmethod
    def of_hospitals(cls, root, names):
        """Provision all the sites at once and not for a trial, so that each has the generated site.toml as it is."""
        federation = cls(root, ())
        provision(root, sites=names)
        return federation

    def add(self, name):
        provision(self.root, sites=[name], pooled=True)
        (self.folder(name) / "data").mkdir(exist_ok=True)
        if not (code := self.folder(name) / "code").exists():
            code.mkdir()
            (code / "tests").symlink_to(ROOT / "tests")
        self.edit(name, {"import_path": "code", "allow.tasks": [GATED["task.name"]], "device": "cpu"})

    def folder(self, name):
        return self.root / "sites" / name

    def edit(self, name, changes):
        path = self.folder(name) / "site.toml"
        path.write_text(tomli_w.dumps(apply_overrides(tomllib.loads(path.read_text()), changes)))

    def start(self, name, *arguments, program=UMBEL, environment=None, keep_log=False):
        if not keep_log:
            self.log(name).unlink(missing_ok=True)
        self.processes[name] = self.children.start([*program, *arguments], log=self.log(name), environment=environment)
        return self.processes[name]

    def log(self, name):
        return self.root / f"{name}.log"

    def serve(self, *options):
        self.start("serve", "serve", self.coordinator, *options)
        wait_for(lambda: "Serving" in self.log("serve").read_text())

    def start_sites(self, *names):
        for name in names:
            self.start(name, "site", self.folder(name))
        wait_for(lambda: all(self.states().get(name) == "online" for name in names))

    def states(self):
        return {site["name"]: site["state"] for site in umbel.status(self.coordinator)["sites"]}

    def submit(self, changes, out, folder=None, name="submit"):
        """Write the experiment beside `out`, which is also the run's folder unless that is given."""
        file = write_experiment(GATED | changes, out.with_suffix(".toml"))
        return self.start(name, "submit", file, "--coordinator", self.coordinator, "--out", folder or out)

    def resume(self, out, *more):
        return self.start("submit", "submit", "--coordinator", self.coordinator, "--resume", out, *more)

    def ends_with(self, status):
        assert self.processes["submit"].wait(300) == status, self.log("submit").read_text()

    def tree(self, name, containing=""):
        top = psutil.Process(self.processes[name].pid)
        return [
            process
            for process in alive([top, *top.children(recursive=True)])
            if containing in " ".join(process.cmdline())
        ]

    def kill(self, name, containing=""):
        victims = self.tree(name, containing)
        assert victims
        for process in victims:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def hold(self, name):
        """Return once the site is stuck in the middle of its training."""
        data = self.folder(name) / "data"
        (data / "holding").unlink(missing_ok=True)
        (data / "hold").touch()
        wait_for((data / "holding").exists)

    def release(self, name):
        (self.folder(name) / "data" / "hold").unlink(missing_ok=True)


class Cable:
    """A TCP relay on loopback that can be cut, throttled, or jammed on a large message that goes "up" or "down"."""

    def __init__(self, target):
        self._listener, self._target = socket.create_server(("127.0.0.1", 0)), target
        self.port, self._ends, self.connected = self._listener.getsockname()[1], [], True
        self.jamming, self.jammed = None, False
        self.rates = {}  # bytes a second, for "up" or "down"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self.connected = False
        for end in self._ends:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        while True:
            near, _ = self._listener.accept()
            try:
                if not self.connected:
                    raise OSError
                far = socket.create_connection(("127.0.0.1", self._target))
            except OSError:
                near.close()
                continue
            self._ends += [near, far]
            for ends in ((near, far, "up"), (far, near, "down")):
                threading.Thread(target=self._relay, args=ends, daemon=True).start()

    def _relay(self, source, sink, way):
        with contextlib.suppress(OSError):
            while chunk := source.recv(4000 if way in self.rates else 1 << 16):
                if way in self.rates:
                    time.sleep(len(chunk) / self.rates[way])
                while self.jamming == way and len(chunk) > 8000:
                    self.jammed = True
                    time.sleep(0.05)
                sink.sendall(chunk)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

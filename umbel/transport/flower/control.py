"""A client for the SuperLink's Control API. It uses Flower's internals."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import httpx
from flwr.cli.build import build_fab_from_files
from flwr.common.constant import HEARTBEAT_PATIENCE
from flwr.common.serde import user_config_from_proto, user_config_to_proto
from flwr.proto import control_pb2 as proto
from flwr.proto.fab_pb2 import Fab
from flwr.proto.node_pb2 import NodeInfo
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.interceptors import RuntimeVersionHttpInterceptor

from umbel.common.errors import RunError
from umbel.transport.flower.loopback import LOOPBACK, bypass_proxies_for_loopback
from umbel.transport.flower.patience import ANSWER_SECONDS, be_patient

Request = TypeVar("Request")
Response = TypeVar("Response")
_ALL_RUNS = 2**31 - 1  # without a limit, Flower 1.42 lists only the latest 20 runs


class Unreachable(RunError):
    """The error raised when the SuperLink doesn't answer."""


@dataclass(frozen=True)
class Node:
    """A SuperNode, as the SuperLink lists it."""

    id: int
    name: str
    key: bytes
    status: str  # registered, online, offline or unregistered
    connected_at: str
    last_contact: float | None  # in seconds since the epoch


@dataclass(frozen=True)
class FlowerRun:
    """A run, as the SuperLink lists it."""

    id: int
    out: str  # the Umbel run folder that it works on
    submitted_at: str
    finished: bool
    outcome: str  # completed, failed or stopped


class Control:
    """A client for the Control API of the SuperLink on this machine."""

    def __init__(self, port: int, ca_path: Path | None, timeout: float = ANSWER_SECONDS) -> None:
        """Set up a client for `port` on loopback. If `ca_path` is None, the client connects without TLS."""
        bypass_proxies_for_loopback()
        self._address = f"{LOOPBACK}:{port}"
        self._client = ControlHttpClient.from_server_address(
            self._address,
            insecure=ca_path is None,
            root_certificates=ca_path.read_bytes() if ca_path else None,
            interceptors=[RuntimeVersionHttpInterceptor(component_name="flwr CLI")],
        )
        be_patient(self._client, timeout)

    def close(self) -> None:
        self._client.close()

    def nodes(self) -> list[Node]:
        infos = self._call(self._client.ListNodes, proto.ListNodesRequest()).nodes_info
        return [
            Node(info.node_id, info.name, info.public_key, info.status, info.last_activated_at, _last_contact(info))
            for info in infos
        ]

    def register(self, name: str, key: bytes) -> None:
        self._call(self._client.RegisterNode, proto.RegisterNodeRequest(public_key=key, name=name))

    def unregister(self, node: int) -> None:
        self._call(self._client.UnregisterNode, proto.UnregisterNodeRequest(node_id=node))

    def start(self, app: Mapping[str, bytes], run_config: Mapping[str, str]) -> int:
        """Start the Flower app made of the files in `app`, and return the run's id."""
        content, _ = build_fab_from_files(app)
        fab = Fab(hash_str=hashlib.sha256(content).hexdigest(), content=content)
        request = proto.StartRunRequest(fab=fab, override_config=user_config_to_proto(dict(run_config)))
        return self._call(self._client.StartRun, request).run_id

    def stop_runs(self, folder: Path | None = None) -> None:
        """Stop the unfinished Flower runs that work on the run folder `folder`, or all of them if `folder` is None."""
        for run in self.runs():
            if not run.finished and (folder is None or run.out == str(folder)):
                self._call(self._client.StopRun, proto.StopRunRequest(run_id=run.id))

    def runs(self, run: int | None = None) -> list[FlowerRun]:
        """Return the SuperLink's runs, oldest first, or only the one with the id `run`."""
        request = proto.ListRunsRequest(run_id=run, limit=_ALL_RUNS)
        found = [
            FlowerRun(
                id=info.run_id,
                out=str(user_config_from_proto(info.override_config).get("out", "")),
                submitted_at=info.pending_at,
                finished=info.status.status == "finished",
                outcome=info.status.sub_status,
            )
            for info in self._call(self._client.ListRuns, request).run_dict.values()
        ]
        return sorted(found, key=lambda info: info.submitted_at)

    def _call(self, method: Callable[[Request], Response], request: Request) -> Response:
        try:
            return method(request)
        except httpx.HTTPStatusError as error:
            raise RunError(
                f"The SuperLink refused a request: {error.response.text[:300]}", code="superlink-refused"
            ) from None
        except httpx.HTTPError as error:
            raise Unreachable(
                f"The coordinator doesn't answer at {self._address} ({error}). Is `umbel serve` running, under "
                "this account?",
                code="coordinator-unreachable",
            ) from None


def _last_contact(info: NodeInfo) -> float | None:
    """Return the time of a node's last heartbeat, or for one that is gone the time at which it went offline."""
    if not info.last_activated_at:
        return None
    if info.status == "online":
        return info.online_until - HEARTBEAT_PATIENCE * info.heartbeat_interval
    return info.online_until

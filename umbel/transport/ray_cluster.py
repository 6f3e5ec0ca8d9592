"""Starting or joining Ray without any connection that the user didn't ask for."""

import logging
import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from umbel.common.errors import UsageError


@contextmanager
def ray_session(address: str | None, **resources: Any) -> Iterator[None]:
    """Start or join Ray for the length of the block. A session that the caller has opened is used, and left open.

    `resources`, such as `num_gpus`, go to `ray.init` for a local Ray, and override the hardware that Ray detects.
    """
    with ExitStack() as stack:
        if address is None:  # Ray reads this as it is imported, and then listens on loopback alone
            stack.enter_context(_environment({"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}))
        import ray

        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            warnings.filterwarnings("ignore", "Tip: In future versions of Ray")  # workers are told their device anyway
            try:
                if address is None:
                    home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="umbel-ray-")))
                    with _environment(private_home(home)):
                        ray.init(
                            "local",
                            include_dashboard=False,
                            _node_ip_address="127.0.0.1",
                            logging_level=logging.ERROR,
                            **resources,
                        )
                else:
                    ray.init(address, logging_level=logging.ERROR)
            except (ConnectionError, ValueError) as error:
                problem = f"simulation.address = {address!r}: Ray can't be reached ({error})."
                raise UsageError(problem, code="ray-unreachable") from None
        yield


def private_home(home: Path) -> dict[str, str]:
    """Prepare the folder `home` as HOME for Ray's own processes, and return the environment variables that select it.

    Even with usage statistics off, Ray contacts cloud metadata addresses to learn which cloud it is on, unless HOME has
    the file that is written here. The variables keep the user's own site-packages importable.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {"HOME": str(home), "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE", str(Path.home() / ".local"))}


@contextmanager
def _environment(changes: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value

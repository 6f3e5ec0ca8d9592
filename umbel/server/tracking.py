"""Weights & Biases and TensorBoard. They get what metrics.jsonl gets, and their failure never stops a run."""

import logging
import os
import time
from collections.abc import Callable
from typing import Any, Protocol

from umbel.common.config.extras import require
from umbel.common.config.schema import Config
from umbel.common.storage.run_status import Record
from umbel.server.folder import RunFolder
from umbel.server.report.single import shown_settings

logger = logging.getLogger(__name__)

_FINISH_SECONDS = 120  # or a service that is out of reach would hold a finished run for good


class Tracker(Protocol):
    """The interface of a service that records each round's metrics."""

    def log(self, number: int, metrics: Record) -> None: ...

    def close(self, *, failed: bool) -> None: ...


class Wandb:
    """A tracker that sends metrics, and the model if asked, to Weights & Biases."""

    def __init__(self, run: RunFolder, config: Config) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self._model = run.model_path if config.tracking.upload_model else None
        quiet = wandb.Settings(
            console="off",
            disable_git=True,
            save_code=False,
            x_disable_meta=True,
            init_timeout=30,
            login_timeout=30,
            finish_timeout=_FINISH_SECONDS,
        )
        self._run = wandb.init(
            project=config.tracking.wandb,
            entity=config.tracking.wandb_entity,
            id=run.status()["id"],
            resume="allow",
            name=run.path.name,
            dir=run.sites_path.parent,
            config=shown_settings(config),
            allow_val_change=True,
            reinit="create_new",
            settings=quiet,
        )

    def log(self, number: int, metrics: Record) -> None:
        self._run.log(metrics, step=number, commit=True)

    def close(self, *, failed: bool) -> None:
        if self._model and self._model.exists():
            self._run.log_artifact(str(self._model), name=f"model-{self._run.id}", type="model")
        self._run.finish(int(failed))


class TensorBoard:
    """A tracker that writes metrics as TensorBoard events in the run folder."""

    def __init__(self, run: RunFolder, config: Config) -> None:
        self._writer = require("torch.utils.tensorboard", extra="tensorboard").SummaryWriter(run.path / "tensorboard")
        self._opened_at = time.time()

    def log(self, number: int, metrics: Record) -> None:
        stamp = None if "seconds" in metrics else self._opened_at  # the events must not show times that are withheld
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, number, walltime=stamp)
        self._writer.flush()

    def close(self, *, failed: bool) -> None:
        self._writer.close()


class Trackers:
    """All the trackers that a run asks for. One that fails is dropped with a warning."""

    def __init__(self, run: RunFolder, config: Config) -> None:
        self._open: list[Tracker] = []
        kinds: list[tuple[Any, object]] = [(Wandb, config.tracking.wandb), (TensorBoard, config.tracking.tensorboard)]
        for kind in (kind for kind, wanted in kinds if wanted):
            self._open += filter(None, [_attempt(kind.__name__, kind, run, config)])

    def log(self, record: Record) -> None:
        metrics = {name: value for name, value in record.items() if name != "round" and value is not None}

        def send(tracker: Tracker) -> Tracker:
            tracker.log(record["round"], metrics)
            return tracker

        for tracker in list(self._open):
            if not _attempt(type(tracker).__name__, send, tracker):
                self._open.remove(tracker)
                _attempt(type(tracker).__name__, tracker.close, failed=True)

    def close(self, *, failed: bool) -> None:
        for tracker in self._open:
            _attempt(type(tracker).__name__, tracker.close, failed=failed)


def _attempt(name: str, work: Callable[..., Any], *arguments: object, **options: object) -> Any:
    try:
        return work(*arguments, **options)
    except Exception as error:
        logger.warning("%s failed, and the run goes on without it: %s", name, error)
        return None

"""Sending each round's metrics to Weights & Biases and TensorBoard. A failure of either never stops a run."""

import logging
import os
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from umbel.common.config.extras import require
from umbel.common.config.overrides import is_path_key
from umbel.common.config.schema import Config
from umbel.common.storage.run_status import Record
from umbel.privacy.units import privacy_of
from umbel.server.folder import RunFolder

logger = logging.getLogger(__name__)

_FINISH_SECONDS = 120  # the longest wait for wandb at a run's end, as the service may be unreachable
_WITHHELD = "(withheld)"
_LONGEST_SHAPE = 8  # a task's list of up to this many integers, such as layer widths, may be sent


class Wandb:
    """A tracker that sends metrics, and the model if asked, to Weights & Biases."""

    def __init__(self, run: RunFolder, config: Config) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self._model = run.model_path if config.tracking.upload_model else None
        # By default the library also sends the host's name, its hardware and load, the code and the package list.
        quiet = wandb.Settings(
            console="off",
            disable_git=True,
            save_code=False,
            label_disable=True,
            sagemaker_disable=True,
            host="",
            program="umbel",
            docker="",
            x_disable_meta=True,
            x_disable_machine_info=True,
            x_disable_stats=True,
            x_save_requirements=False,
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
            config=sent_settings(config),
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

    def __init__(self, run: RunFolder, first_round: int) -> None:
        tensorboard = require("torch.utils.tensorboard", extra="tensorboard")
        # A killed run may have logged rounds past its checkpoint. `purge_step` hides them, as they are played again.
        self._writer = tensorboard.SummaryWriter(run.path / "tensorboard", purge_step=first_round)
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

    def __init__(self, run: RunFolder, config: Config, first_round: int) -> None:
        self._open: list[Wandb | TensorBoard] = []
        if config.tracking.wandb:
            with _warning_on_failure(Wandb):
                self._open.append(Wandb(run, config))
        if config.tracking.tensorboard:
            with _warning_on_failure(TensorBoard):
                self._open.append(TensorBoard(run, first_round))

    def log(self, record: Record) -> None:
        metrics = {name: value for name, value in record.items() if name != "round" and value is not None}
        for tracker in list(self._open):
            with _warning_on_failure(type(tracker)):
                tracker.log(record["round"], metrics)
                continue
            self._open.remove(tracker)
            with _warning_on_failure(type(tracker)):
                tracker.close(failed=True)

    def close(self, *, failed: bool) -> None:
        for tracker in self._open:
            with _warning_on_failure(type(tracker)):
                tracker.close(failed=failed)


def sent_settings(config: Config) -> Record:
    """Return the settings that may go to an outside service: those without paths or anything read from the data.

    A task's lists and tables can hold the names of classes, columns and categories, a vocabulary or a table's
    statistics. They are withheld whatever their keys are, so that the rule covers a user's own task too.
    """
    settings = config.table() | {"algorithm": config.algorithm.table(), "privacy": privacy_of(config).shown_table()}
    from_data = {*config.from_data}
    for key, value in settings["task"].items():
        if isinstance(value, list | dict) and not _is_shape(value):
            from_data.add(f"task.{key}")
    return {key: _screened(key, value, from_data) for key, value in settings.items()}


def _is_shape(value: object) -> bool:
    return isinstance(value, list) and len(value) <= _LONGEST_SHAPE and all(isinstance(each, int) for each in value)


def _screened(key: str, value: Any, from_data: Collection[str]) -> Any:
    """Return a setting's value for an outside tracker, with paths and values taken from the data redacted."""
    if key in from_data or is_path_key(key.rpartition(".")[2]):
        return _WITHHELD
    if isinstance(value, dict):
        return {name: _screened(f"{key}.{name}", each, from_data) for name, each in value.items()}
    if isinstance(value, list):
        return [_screened(key, each, from_data) for each in value]
    if isinstance(value, str) and ("/" in value or "\\" in value):  # a plug-in can hold a path under any key
        return _WITHHELD
    return value


@contextmanager
def _warning_on_failure(kind: type) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        message = "%s failed, and the run goes on without it: %s"
        logger.warning(message, kind.__name__, error, extra={"code": "tracker-failed"})

"""Using a run's trained model: loading it, predicting with it, and exporting it."""

import json
import logging
import shutil
import tempfile
from pathlib import Path

import torch

from umbel.api.arguments import Overrides, PathLike
from umbel.api.changed_code import require_same_model
from umbel.client.records.adapted import Adapted, own_model_folder
from umbel.client.records.store import SiteState, SiteStore
from umbel.common.config.catalog import import_from
from umbel.common.errors import UsageError
from umbel.common.model.layout import assign
from umbel.common.storage.files import make_folder, unused_path, write_atomic
from umbel.common.storage.run_status import CARD_NAME
from umbel.compatibility import Choices
from umbel.queries.interface import query_of
from umbel.queries.quafl import last_standing
from umbel.reports.export import describe_export
from umbel.server.evaluator import CentralEvaluator
from umbel.server.folder import RunFolder
from umbel.server.resuming import stored_experiment
from umbel.server.scoring.threshold import restore_threshold
from umbel.tasks import TASKS, Task, lora
from umbel.tasks.base import Data
from umbel.tasks.context import ModelContext
from umbel.tasks.models import load_model
from umbel.tasks.scored import decision_of

logger = logging.getLogger(__name__)


def predict(
    folder: PathLike,
    source: PathLike,
    *,
    out: PathLike | None = None,
    overrides: Overrides = None,
    best: bool = False,
    site: str | None = None,
    accept_changed_code: bool = False,
) -> list[Path]:
    """Apply a run's model to new data with the task's `predict` method, and return the files written.

    Args:
        folder: The run's folder, or its `Result`.
        source: The file or folder to predict for.
        out: An empty or new folder for the predictions. Default: a new folder named `predictions`.
        overrides: Settings to change, under dotted keys as `--set` has them, such as `{"train.device": "cpu"}`.
        best: Take the best round's model instead of the last round's.
        site: Take the adapted or personal model of the simulated site with this name.
        accept_changed_code: Use the weights even if your task's code has changed since training in a way that may
            change the model's results. By default that raises a `UsageError`.

    Example:
        files = umbel.predict("runs/heart", "new-patients.csv", out="predictions")
    """
    out = _free_folder(out, "predictions")
    if not Path(source).exists():
        raise UsageError(f"{source} doesn't exist.", code="no-such-file")
    context = load_trained(folder, overrides, best, site, accept_changed_code).context
    if (threshold := decision_of(context.task, ())) and threshold.value:
        logger.info("%s", threshold.sentence(), extra={"code": "threshold"})
    made = not out.exists()
    make_folder(out)
    try:
        with torch.no_grad():
            return list(context.task.predict(context.model.eval(), Path(source), out) or sorted(out.iterdir()))
    finally:
        if made and not any(out.iterdir()):
            out.rmdir()


def export(
    folder: PathLike,
    *,
    out: PathLike | None = None,
    merged: bool = False,
    overrides: Overrides = None,
    best: bool = False,
    site: str | None = None,
    accept_changed_code: bool = False,
) -> Path:
    """Write a run's model and its model card into a folder that loads without the run, and return that folder.

    A LoRA run gives the subfolders `base` and `adapter`. A published base model is left out if none of it has trained.

    Args:
        folder: The run's folder, or its `Result`.
        out: An empty or new folder. Default: a new folder named `export`.
        merged: Fold the LoRA adapters into the weights, and write one plain model.
        overrides: Settings to change, under dotted keys as `--set` has them, such as `{"train.device": "cpu"}`.
        best: Take the best round's model instead of the last round's.
        site: Take the adapted or personal model of the simulated site with this name.
        accept_changed_code: Use the weights even if your task's code has changed since training in a way that may
            change the model's results. By default that raises a `UsageError`.

    Example:
        folder = umbel.export("runs/first", best=True, out="exported")
    """
    out = _free_folder(out, "export")
    evaluator = load_trained(folder, overrides, best, site, accept_changed_code, shared_part_suffices=True)
    context = evaluator.context
    run = RunFolder.open(Path(folder))
    status = run.status()
    number = (status.get("best", {}) if best else status).get("round")
    model = context.model.cpu().eval()
    config = context.config.lora
    make_folder(out.parent)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".export") as scratch:
        whole = base = Path(scratch, "whole")
        published = ""
        named = None
        if config.rank and not merged:
            published = "" if _base_has_trained(context) else context.task.published_base()
            named = lora.Base(published) if published else lora.base_of(model, otherwise=out / "base")
            lora.save_adapter(model, config, whole / "adapter", base=named)
            context.task.export_tokenizer(model, whole / "adapter")
            base = whole / "base"
        if config.rank:
            lora.remove_adapters(model, merge=merged)
        if not published:
            _write_plain_model(context, base)
        describe_export(run, context, number, site, whole)
        if named:
            lora.save_hub_card(whole / "adapter", named, (whole / CARD_NAME).read_bytes())
        for file in filter(Path.is_file, whole.rglob("*")):  # safetensors writes files that only their owner can read
            shutil.copymode(whole / CARD_NAME, file)
        run.note_export(out)
        whole.replace(out)
    return out


def _base_has_trained(context: ModelContext) -> bool:
    """Return whether a LoRA run changed more than its adapters, so that the published base model won't do."""
    layout = context.layout
    if not all(lora.is_adapter(slot.name) for slot in layout.shared + layout.site_only):
        return True
    pairs = zip(layout.read(context.model).buffers, context.initial.buffers, strict=True)
    return bool(context.groupnorms) or not all(torch.equal(now, first.cpu()) for now, first in pairs)


def _write_plain_model(context: ModelContext, folder: Path) -> None:
    """Export a model without adapters in the task's own format, and list any layers that replaced BatchNorm."""
    make_folder(folder)
    context.task.export(context.model, folder)
    context.task.write_results(context.model_notes, folder)
    if context.groupnorms:
        write_atomic(folder / "groupnorm.json", json.dumps(context.groupnorms, indent=2).encode())
        logger.warning("The run made BatchNorm into GroupNorm. To load it, swap in the layers of groupnorm.json.")


def load_trained(
    folder: PathLike,
    overrides: Overrides,
    best: bool,
    site: str | None,
    accept_changed_code: bool,
    *,
    shared_part_suffices: bool = False,
) -> CentralEvaluator:
    """Rebuild a run's model, load the requested weights into it, and return the evaluator that holds the model.

    The first five arguments are those of `evaluate`. If the algorithm keeps some layers at each site, the server's
    model is incomplete and is refused, unless the caller sets `shared_part_suffices`.
    """
    run = federated_run = RunFolder.open(Path(folder))
    for reason in run.status().get("unsound", []):
        logger.warning("This model's run is unsound: %s", reason, extra={"code": "unsound"})
    changes = dict(overrides or {})
    personal = None
    if site is not None:
        run_id = run.status().get("id", "")
        written = (Adapted(run.sites_path, run_id, site).folder, own_model_folder(run.sites_path, run_id, site))
        if not best and (own := next(filter(Path.is_dir, written), None)):
            run = RunFolder.open(own)
        elif best:
            raise UsageError("A site's own model is kept only for the last round. Drop --best.", code="bad-arguments")
        elif not (personal := _personal_state(run, site)):
            raise UsageError(
                f"{folder} holds no adapted model for {site!r}, and no personal one. Check the name, or run "
                "`umbel adapt`. At a real site, give the folder in its own state/adapted/ or state/personal/.",
                code="no-site-model",
            )
    path = run.best_path if best else run.model_path
    task = run.config().task
    if not path.exists():
        raise UsageError(f"{folder} has no {path.name} yet. Go on with {run.resuming()}.", code="no-model-yet")
    changes |= {"evaluate.central": False, "evaluate.validation": 0}
    if changes.get("task.path") and str(Path(changes["task.path"]).resolve()) != task.options.get("path"):
        changes = unsplit(run) | changes
        if task.options.get("labels_path"):  # other images of the same names must not get the run's labels
            changes.setdefault("task.labels_path", None)
    evaluator = CentralEvaluator(stored_experiment(run, changes))
    context = evaluator.context
    if not accept_changed_code:
        require_same_model(federated_run, context, overrides)
    load_model(context, path, key="The run")
    status = run.status()
    restore_threshold(run, context.task, (status.get("best", {}) if best else status).get("round"))
    if personal:
        weights, site_only = personal.own_model(context.layout.read(context.model))
        context.layout.write(context.model, weights)
        if site_only:
            assign(context.model, context.layout.site_only, site_only)
    elif not run.status():  # a site's own folder has no status, and holds a whole model
        return evaluator
    elif not evaluator.components.shares_model:
        raise UsageError("This run's query has no global model. Give --site NAME.", code="no-global-model")
    elif context.kept_by_algorithm:
        problem = f"With {context.algorithm.name} the server's model lacks the part that each site trains for itself."
        if not shared_part_suffices:
            raise UsageError(
                f"{problem} Give --site NAME, or at a real site the folder in its state/personal/.", code="needs-site"
            )
        logger.warning(
            "%s That part is exported untrained. --site NAME gives a whole model.",
            problem,
            extra={"code": "partly-untrained"},
        )
    return evaluator


def unsplit(run: RunFolder) -> dict[str, object]:
    """Return the overrides under which the run's task keeps no share of its data apart for testing."""
    kind = TASKS.find_builtin(run.config().task.name) or Task
    return {f"task.{key}": kind.unsplit_values.get(key) for key in kind.split_keys} | {"clients.folds_path": None}


def whole_test_data(context: ModelContext) -> Data:
    """Return the task's test split, or all its data if it has no such split."""
    if not (data := context.load("test") or context.load("train")):
        raise UsageError(f"The task found no data in {context.task.path}. Check task.path.", code="no-data")
    return data


def _personal_state(run: RunFolder, site: str) -> SiteState | None:
    """Return a simulated site's last state, if the run's algorithm gives each site a model of its own."""
    config = run.config()
    import_from(config.import_path)
    algorithm = Choices.of(config).algorithm
    query = query_of(config)
    in_state = (algorithm.personalises and not algorithm.picks_scored_model) or (query is not None and query.own_models)
    if not (in_state and (checkpoint := run.checkpoint())):
        return None
    store = SiteStore(run.sites_path, run.status()["id"], site, torch.device("cpu"))
    return store.load(run.accepted(checkpoint).token(site)) or last_standing(store)


def _free_folder(out: PathLike | None, name: str) -> Path:
    """Return the absolute path of `out`, which must be empty or new. Without `out`, pick an unused path like `name`."""
    path = Path(out) if out is not None else unused_path(Path(name))
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise UsageError(f"{path} is not an empty folder. Choose another --out.", code="bad-out")
    return path.resolve()

"""The task and its model, which the server and every site each build from the same settings."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from umbel.common.config.schema import Config, Plan, SharedConfig
from umbel.common.config.settings import suggest
from umbel.common.errors import UsageError, WireError
from umbel.common.model.batchnorm import batchnorm_layers, to_groupnorm
from umbel.common.model.checks import require_plain_tensors
from umbel.common.model.layout import Layout, Weights, find, owner_of, resolve
from umbel.common.model.memory import LARGE_BYTES, release
from umbel.common.model.portion import Portion
from umbel.common.model.precision import hold_in_float32
from umbel.common.seeding import seeded_globals
from umbel.compatibility import Choices, check_model
from umbel.tasks import TASKS, TableTask, lora
from umbel.tasks.base import Data, Split, Task
from umbel.tasks.script import overridden_hooks
from umbel.tasks.splits.folds import Folds

Loaded = dict[Split, Data | None]  # the splits read so far, which the parts of one process share

_ON_GPUS: "WeakSet[ModelContext]" = WeakSet()  # the contexts whose frozen weights a new one may share


def build_task(config: SharedConfig, task_keys: Mapping[str, Any] | None = None) -> Task:
    """Build the task that the run's settings name, with a site's own values, such as its data path, in `task_keys`."""
    task = TASKS.build(config.task.model_copy(update=task_keys), section="task")
    task._folds = Folds.of(config)
    task._conventions = config.conventions or 1
    if isinstance(task, TableTask):
        task._run_seed = config.seed
        task._split_by_seed = config.clients.split == "by-seed"
        task._training_sites = config.clients.sites if config.clients.partition == "natural" else None
    return task


def load_split(task: Task, split: Split, loaded: Loaded, *, seed: int) -> Data | None:
    """Return a split of the task's data, reading and checking it unless it is in `loaded` already."""
    if split not in loaded:
        with seeded_globals(seed, "load", split):
            loaded[split] = checked_data(task, "load", lambda: task.load(split))
    return loaded[split]


def checked_data(task: Task, method: str, load: Callable[[], Data | None]) -> Data | None:
    """Return what `load` gives, which calls the task's `method`, or raise `UsageError` if that is no usable data."""
    source = f"{type(task).__name__}.{method}"
    try:
        data = load()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError) as error:
        raise UsageError(f"{source} can't read its data: {error}. Check task.path.", code="unreadable-file") from error
    if not isinstance(data, Data | None):
        raise UsageError(f"{source} must return umbel.Data(examples), or None.", code="wrong-return-type")
    if data and isinstance(data.examples, DataLoader) and type(task).batch is Task.batch:
        raise UsageError(
            f"{source} gives a DataLoader, whose batches can't be dealt to sites. Give its dataset, and make the "
            "loader in build_loader.",
            code="wrong-return-type",
        )
    return data


class ModelContext:
    """The one copy of the model that a process keeps in memory. Whoever uses it first writes their weights into it.

    Args:
        config: The run's settings.
        device: Where the model lives.
        task_keys: A site's own values for the task's keys, such as the path of its data.
        loaded: The splits that this process has read already.

    Attributes:
        task: Builds the model, and reads and scores the data.
        choices: The run's algorithm, kind of privacy and codecs. The first two decide which tensors stay at a site.
        layout: Sorts the model's tensors into shared parameters, buffers, frozen and site-only ones.
        model_notes: The metadata of the file that the model's weights were loaded from, if they were.
        turns: The portions of the shared parameters that the rounds train in turn. Mostly that is one, of them all.
        fingerprint: A digest of the layout and the frozen weights, which shows that two ends have built one model.
    """

    def __init__(
        self,
        config: Config | Plan,
        device: torch.device,
        *,
        task_keys: Mapping[str, Any] | None = None,
        loaded: Loaded | None = None,
    ) -> None:
        self.config = config
        self.device = device
        self.loaded = {} if loaded is None else loaded
        self.task = build_task(config, task_keys)
        self.overridden_hooks = overridden_hooks(type(self.task))
        self.choices = choices = Choices.of(config)
        self.algorithm = choices.algorithm
        self.privacy = choices.privacy
        model, self.groupnorms, self.without_adapters = self._build()
        self.model = model
        self.model_notes: Mapping[str, str] = {}
        self.kept_by_algorithm = self._kept_by_algorithm()
        site_only = [*self.task.site_only(model), *lora.mixing_weights(model), *self.kept_by_algorithm]
        self.layout = Layout(model, site_only=site_only, buffers_travel=self.sends_buffers)
        self.adapters = lora.find_factors(self.layout, config.lora) if config.lora.rank else []
        self.turns = lora.turns_of(self.layout, config.lora)
        self._at_rank: dict[int, Portion] = {}
        self._fingerprints: dict[int, bytes] = {}
        check_model(choices, self.layout, personal_layers=bool(self.kept_by_algorithm))
        self.privacy.require_suitable(self.task, model)
        self.fingerprint = self.layout.fingerprint(model)
        self._move_model()
        self._initial: Weights | None = self.layout.read(model)
        self.initial_digest = self.layout.digest(self.initial)
        self.shared_bytes = self.layout.size * self.layout.dtype.itemsize
        self.is_large = self.shared_bytes >= LARGE_BYTES

    @property
    def initial(self) -> Weights:
        """The model's weights before any training, as built from the run's seed."""
        if self._initial is None:
            self._initial = self.layout.read(self._build()[0]).to(self.device)
        return self._initial

    def portion(self, number: int, rank: int | None = None) -> Portion:
        """Return the shared parameters that a site trains and sends in round `number`, given any rank of its own."""
        return lora.in_turn(self.turns, number) if rank is None else self.at_rank(rank)

    def at_rank(self, rank: int) -> Portion:
        """Return the shared parameters that a site with this rank of its own holds. The rank may come from a peer."""
        if not (self.config.lora.ranks and 1 <= rank <= (self.config.lora.rank or 0)):
            raise WireError(f"it has a LoRA rank of {rank}, which this run doesn't allow")
        if rank not in self._at_rank:
            self._at_rank[rank] = lora.first_components(self.layout, self.adapters, rank)
        return self._at_rank[rank]

    def fingerprint_at(self, rank: int | None) -> bytes:
        """Return the `fingerprint` of the model that a site builds, given any rank of its own."""
        if rank is None or (portion := self.at_rank(rank)).is_whole:
            return self.fingerprint
        if rank not in self._fingerprints:
            self._fingerprints[rank] = portion.layout.fingerprint(self.model)
        return self._fingerprints[rank]

    def rest(self) -> None:
        """Free a large idle model's shared parameters. Weights must be written into it before its next use."""
        uplink, downlink = self.choices.uplink, self.choices.downlink
        if self.is_large and not uplink.synthetic and not downlink.synthetic:  # a synthetic codec runs the model
            if not downlink.lossy or downlink.keyed:  # patches build on the first weights
                self._initial = None
            release(find(self.model, self.layout.shared))

    def drop_gradients(self) -> None:
        """Free a large model's gradients, which would otherwise stay until its next step."""
        if self.is_large:
            self.model.zero_grad()
            release([])

    @property
    def sends_buffers(self) -> bool:
        """Whether sites send the server their model's buffers, such as BatchNorm statistics, which get no DP noise."""
        return self.privacy.lets_leave("buffers")

    @property
    def frozen_batchnorms(self) -> dict[str, nn.Module]:
        """The BatchNorm layers whose running statistics stay fixed, as the task asks or no site can send them."""
        is_learnt = self.sends_buffers and not self.task.keeps_batchnorm_statistics()
        layers = {} if is_learnt else batchnorm_layers(self.model)
        return {name: layer for name, layer in layers.items() if f"{name}.running_mean" not in self.kept_by_algorithm}

    def load(self, split: Split) -> Data | None:
        """Return the task's examples of a split, which are read once for each process."""
        return load_split(self.task, split, self.loaded, seed=self.config.seed)

    def losses(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        """Return the task's loss on a batch as "loss", with any parts of it that the task wants logged."""
        loss = self.task.loss(model, batch)
        parts = dict(loss) if isinstance(loss, Mapping) else {"loss": loss}
        if "loss" not in parts or not all(isinstance(part, Tensor) and part.numel() == 1 for part in parts.values()):
            raise UsageError(
                f"{type(self.task).__name__}.loss must return the batch's mean as a tensor of one number, "
                'or a mapping of such tensors in which one is "loss".',
                code="wrong-return-type",
            )
        return parts

    def _build(self) -> tuple[nn.Module, dict[str, Any], list[str]]:
        """Build the model, with GroupNorm in place of BatchNorm and with LoRA adapters if the settings ask for them.

        Return it, the GroupNorm layers that were swapped in, and the names of frozen layers that got no adapter.
        """
        config = self.config
        task = self.task
        random = lora.RandomWeights() if config.lora.rank and task.conventions > 1 else None
        with seeded_globals(config.seed, "model"), random or nullcontext():
            model = task.build_model()
        if not isinstance(model, nn.Module):
            raise UsageError(f"{config.task.name}.build_model must return a torch.nn.Module.", code="wrong-return-type")
        require_plain_tensors(model)
        groupnorms = to_groupnorm(model) if config.privacy.batchnorm == "groupnorm" else {}
        if groupnorms and getattr(task, "is_pretrained", False):
            raise UsageError(
                "GroupNorm would discard the statistics and activations of the pretrained model's BatchNorm layers. "
                "Drop privacy.batchnorm, and they are frozen.",
                code="groupnorm-in-pretrained-model",
            )
        without_adapters = []
        if config.lora.rank:
            with seeded_globals(config.seed, "lora"):
                layers = {"targets": task.lora_targets(model), "beside": task.beside_lora(model)}
                layers["new"] = random.new_layers(model) if random else []
                without_adapters = lora.add_adapters(model, config.lora, **layers, float32=task.float32_adapters)
        if task.conventions > 1:
            hold_in_float32(model, lora.is_adapter)
        return model, groupnorms, without_adapters

    def _move_model(self) -> None:
        """Move the model to its device. On a GPU, an experiment's server and sites share one copy of frozen weights."""
        model = self.model
        if self.device.type == "cuda":
            if twin := next(filter(self._is_twin, list(_ON_GPUS)), None):
                frozen = self.layout.frozen
                for own, theirs in zip(find(model, frozen), find(twin.model, frozen), strict=True):
                    own.data = theirs.data
            _ON_GPUS.add(self)
        first_names = {id(buffer): name for name, buffer in model.named_buffers()}
        names = {name: first_names[id(buffer)] for name, buffer in model.named_buffers(remove_duplicate=False)}
        model.to(self.device)
        for name, first in names.items():
            if name != first:  # `to` gives each name of a tied buffer a copy of its own
                setattr(owner_of(model, name), name.rpartition(".")[2], resolve(model, first))

    def _is_twin(self, other: "ModelContext") -> bool:
        """Return whether `other` holds the same model on the same device, for the same experiment and its data."""
        return other.loaded is self.loaded and (other.device, other.fingerprint) == (self.device, self.fingerprint)

    def _kept_by_algorithm(self) -> list[str]:
        """Return the names of the unfrozen tensors that the algorithm keeps at each site, such as FedPer's head."""
        modules = dict(self.model.named_modules(remove_duplicate=False))
        names = []
        for owner in self.algorithm.algorithm.site_only(self.model, self.task):
            if owner not in modules:
                raise UsageError(
                    f"{self.algorithm.name} keeps {owner!r} at the site, and the model has no such module. "
                    f"{suggest(str(owner), filter(None, modules))}",
                    code="unknown-module",
                )
            tensors = modules[owner].state_dict(prefix=f"{owner}." if owner else "", keep_vars=True)
            names += [name for name, each in tensors.items() if isinstance(each, Tensor) and not _is_frozen(each)]
        return names


def _is_frozen(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and not tensor.requires_grad

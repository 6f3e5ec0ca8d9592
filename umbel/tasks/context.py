"""What the server and every site each build from the same settings: the task, the model and the run's choices."""

import inspect
from collections.abc import Iterator, Mapping
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from umbel.algorithms import ALGORITHMS, ServerRound
from umbel.common.codecs import CodecContext
from umbel.common.codecs.channel import Channel
from umbel.common.config.schema import Config, Plan, SharedConfig, TrainConfig
from umbel.common.config.settings import suggest
from umbel.common.errors import UsageError
from umbel.common.model.batchnorm import batchnorm_layers, to_groupnorm
from umbel.common.model.checks import require_plain_tensors, require_separate_examples
from umbel.common.model.layout import Layout, Weights, digest, find
from umbel.common.model.memory import LARGE_BYTES, release
from umbel.common.model.nested import to_device
from umbel.common.model.schedule import LEAST_DISTANCE, learning_rate
from umbel.common.seeding import Part, seeded_globals
from umbel.common.wire.binary import Bytes
from umbel.compatibility import Choices, check_model
from umbel.tasks import TASKS, TableTask, lora
from umbel.tasks.base import Data, Split, Task
from umbel.tasks.folds import Folds
from umbel.tasks.partition import Indices
from umbel.tasks.script import overridden_hooks

Loaded = dict[Split, Data | None]  # the splits read so far, which the parts of one process share


def build_task(config: SharedConfig, task_keys: Mapping[str, Any] | None = None) -> Task:
    """Return the config's task. `task_keys` are a site's own."""
    task = TASKS.build(config.task.model_copy(update=task_keys), section="task")
    task._folds = Folds.of(config)
    if isinstance(task, TableTask):
        task._run_seed = config.seed
        task._split_by_seed = config.clients.split == "by-seed"
    return task


def load_split(task: Task, split: Split, loaded: Loaded, *, seed: int) -> Data | None:
    if split not in loaded:
        with seeded_globals(seed, "load", split):
            try:
                data = task.load(split)
            except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError) as error:
                raise UsageError(
                    f"{type(task).__name__}.load can't read its data: {error}. Check task.path."
                ) from error
        if not isinstance(data, Data | None):
            raise UsageError(f"{type(task).__name__}.load must return umbel.Data(examples), or None.")
        if data and isinstance(data.examples, DataLoader) and type(task).batch is Task.batch:
            raise UsageError(
                f"{type(task).__name__}.load gives a DataLoader, whose batches can't be dealt to sites. Give its "
                "dataset, and make the loader in ScriptTask.build_loader."
            )
        loaded[split] = data
    return loaded[split]


@cache
def _source(kind: type) -> bytes:
    """Return a class's module, whatever its line ends. It is cached, since a later edit is not what runs."""
    try:
        return b"\n".join(Path(inspect.getfile(kind)).read_bytes().splitlines())
    except (OSError, TypeError):  # a notebook's
        return b""


class ModelContext:
    """One resident model with its layout. Whoever uses the model first writes their weights into it."""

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
        self._loaded = {} if loaded is None else loaded
        self.task = build_task(config, task_keys)
        self.overridden_hooks = overridden_hooks(type(self.task))
        choices = Choices.of(config)
        self.algorithm = choices.algorithm
        self.privacy = choices.privacy
        if self.privacy.hides_part_of_site and (reason := self.task.why_examples_mix()):
            raise UsageError(reason)
        model, self.groupnorms, self.without_adapters = self._build()
        self.model = model.to(device)
        self.kept_by_algorithm = self._kept_by_algorithm()
        site_only = [*self.task.site_only(model), *lora.mixing_weights(model), *self.kept_by_algorithm]
        self.layout = Layout(model, site_only=site_only, buffers_travel=self.sends_buffers)
        self.adapters = lora.find_factors(self.layout, config.lora) if config.lora.rank else []
        check_model(choices, self.layout)
        if self.privacy.noises_steps:
            require_separate_examples(model)
        common: dict[str, Any] = {"model": model, "layout": self.layout, "seed": config.seed}
        self.uplink = Channel(choices.uplink, config.uplink, synthetic=self.task.synthetic_shape(), **common)
        self.downlink = Channel(choices.downlink, config.downlink, synthetic=self.task.synthetic_shape(), **common)
        self.fingerprint = self.layout.fingerprint(model)
        kinds = [type(self.task), type(self.algorithm.algorithm)]
        self.code_digest = digest(_source(kind) for kind in kinds if kind not in ALGORITHMS.builtin.values())
        own = [kind for kind in kinds if kind not in (*TASKS.builtin.values(), *ALGORITHMS.builtin.values())]
        self.own_code = {kind.__name__: digest([_source(kind)]).hex() for kind in own}  # the user's classes
        self._initial: Weights | None = self.layout.read(model)
        self.initial_digest = self.layout.digest(self.initial)
        self.shared_bytes = self.layout.size * self.layout.dtype.itemsize
        self.is_large = self.shared_bytes >= LARGE_BYTES

    @property
    def initial(self) -> Weights:
        """The weights that the seed gives."""
        if self._initial is None:
            self._initial = self.layout.read(self._build()[0]).to(self.device)
        return self._initial

    def rest(self) -> None:
        """Free a large model's memory until somebody next writes weights into it."""
        if self.is_large and not self.uplink.codec.synthetic and not self.downlink.codec.synthetic:
            self._initial = self._initial if self.sends_patches else None
            release(find(self.model, self.layout.shared))

    def drop_gradients(self) -> None:
        """Free a large model's gradients, which would otherwise stay until its next step."""
        if self.is_large:
            self.model.zero_grad()
            release([])

    @property
    def sends_buffers(self) -> bool:
        """Whether a site's buffers leave it. They get no noise."""
        return "buffers" in self.privacy.leaves_site

    @property
    def frozen_batchnorms(self) -> dict[str, nn.Module]:
        """The BatchNorm layers whose statistics must not be learned, since they would neither travel nor be kept."""
        layers = {} if self.sends_buffers else batchnorm_layers(self.model)
        return {name: layer for name, layer in layers.items() if f"{name}.running_mean" not in self.kept_by_algorithm}

    @property
    def sends_patches(self) -> bool:
        return self.downlink.codec.lossy and not self.downlink.codec.keyed

    @cached_property
    def sites_keep_state(self) -> bool:
        """Whether a site needs anything from one round in the next."""
        for_codecs = self.uplink.feeds_back or self.uplink.codec.keeps_state or self.sends_patches
        for_algorithm = self.algorithm.keeps_client_state or self.algorithm.keeps_personal_model
        for_training = self.config.train.keep_optimizer or bool(self.layout.site_only)
        for_privacy = self.privacy.noise_at_site and bool(self.config.privacy.clip_quantile)
        return for_codecs or for_algorithm or for_training or for_privacy

    def patched(self, vector: Tensor, patch: Bytes, number: int) -> Tensor:
        """Return the global parameters after round `number`'s patch. Both ends compute them here."""
        return self.layout.rounded(vector + self.downlink.codec.decode(patch, self.patch_context(vector, number)))

    def patch_context(
        self, vector: Tensor, number: int, *purpose: Part, state: dict[str, Tensor] | None = None
    ) -> CodecContext:
        # The first buffers stand in, since a site that is catching up never saw those of the rounds that it missed.
        return self.downlink.context(Weights(vector, self.initial.buffers), *purpose, number=number, state=state)

    def server_round(self, train: TrainConfig, number: int, weights: Tensor) -> ServerRound:
        """Return what the algorithm's methods for the server are handed. `train` is the plan's."""
        rate = learning_rate(train, round_number=number, step=0, steps=train.steps or 1)
        return ServerRound(round=number, weights=weights, client_lr=max(rate, LEAST_DISTANCE), named=self.layout.named)

    def load(self, split: Split) -> Data | None:
        return load_split(self.task, split, self._loaded, seed=self.config.seed)

    def losses(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        loss = self.task.loss(model, batch)
        parts = dict(loss) if isinstance(loss, Mapping) else {"loss": loss}
        if "loss" not in parts or not all(isinstance(part, Tensor) and part.numel() == 1 for part in parts.values()):
            raise UsageError(
                f"{type(self.task).__name__}.loss must return the batch's mean as a tensor of one number, "
                'or a mapping of such tensors in which one is "loss".'
            )
        return parts

    def score(self, data: Data, indices: Indices | None = None, *, batch_size: int, prefix: str) -> dict[str, float]:
        """Return the task's metrics for the model as it stands, under names with `prefix`."""
        return {f"{prefix}_{name}": float(value) for name, value in self.metrics(data, indices, batch_size).items()}

    def metrics(self, data: Data, indices: Indices | None, batch_size: int) -> Mapping[str, float]:
        """Return what the task's `evaluate` gives. No examples give no metrics."""
        chosen = torch.arange(len(data)) if indices is None else torch.from_numpy(indices)
        if not len(chosen):
            return {}

        def batches() -> Iterator[tuple[Any, int]]:
            for part in chosen.split(batch_size):
                yield to_device(self.task.batch(data.examples, part, training=False), self.device), len(part)

        self.model.eval()
        with torch.no_grad(), seeded_globals(self.config.seed, "evaluate", device=self.device):
            return self.task.evaluate(self.model, batches())

    def _build(self) -> tuple[nn.Module, dict[str, Any], list[str]]:
        """Return a new model, its GroupNorms that replace BatchNorm, and its frozen layers that have no adapter."""
        config = self.config
        task = self.task
        with seeded_globals(config.seed, "model"):
            model = task.build_model()
        if not isinstance(model, nn.Module):
            raise UsageError(f"{config.task.name}.build_model must return a torch.nn.Module.")
        require_plain_tensors(model)
        groupnorms = to_groupnorm(model) if config.privacy.batchnorm == "groupnorm" else {}
        if not config.lora.rank:
            return model, groupnorms, []
        with seeded_globals(config.seed, "lora"):
            layers = {"targets": task.lora_targets(model), "beside": task.beside_lora(model)}
            return model, groupnorms, lora.add_adapters(model, config.lora, **layers, float32=task.float32_adapters)

    def _kept_by_algorithm(self) -> list[str]:
        """Return the names of the tensors that learn, in the modules that the algorithm keeps at the site."""
        modules = dict(self.model.named_modules(remove_duplicate=False))
        names = []
        for owner in self.algorithm.algorithm.site_only(self.model, self.task):
            if owner not in modules:
                raise UsageError(
                    f"{self.algorithm.name} keeps {owner!r} at the site, and the model has no such module. "
                    f"{suggest(str(owner), filter(None, modules))}"
                )
            tensors = modules[owner].state_dict(prefix=f"{owner}." if owner else "", keep_vars=True)
            names += [name for name, each in tensors.items() if isinstance(each, Tensor) and not _is_frozen(each)]
        return names


def _is_frozen(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and not tensor.requires_grad

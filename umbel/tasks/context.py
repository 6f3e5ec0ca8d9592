"""What the server and every site each build from the same settings: the task, the model and the codecs."""

import inspect
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from umbel.common.codecs import CODECS, CodecContext
from umbel.common.config.schema import SharedConfig
from umbel.common.errors import UsageError
from umbel.common.model.batchnorm import to_groupnorm
from umbel.common.model.devices import to_device
from umbel.common.model.layout import Layout, Weights, digest
from umbel.common.protocol.binary import Bytes
from umbel.common.seeding import Part, seeded_globals, torch_generator
from umbel.compatibility import check_model
from umbel.tasks import TASKS, lora
from umbel.tasks.base import Data, Split, Task
from umbel.tasks.partition import Indices

Loaded = dict[Split, Data | None]  # the splits read so far, which the parts of one process share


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
        loaded[split] = data
    return loaded[split]


@cache
def _code_digest(kind: type[Task]) -> bytes:
    """Of the task's module, whatever its line ends. Cached, as the module is: a later edit is not what runs."""
    try:
        return digest([b"\n".join(Path(inspect.getfile(kind)).read_bytes().splitlines())])
    except (OSError, TypeError):  # a notebook's
        return digest([])


class ModelContext:
    """One resident model with its layout. Whoever uses the model first writes their weights into it."""

    def __init__(
        self,
        config: SharedConfig,
        device: torch.device,
        *,
        task_keys: Mapping[str, Any] | None = None,
        loaded: Loaded | None = None,
    ) -> None:
        self.config = config
        self.device = device
        self._loaded = {} if loaded is None else loaded
        self.task = TASKS.build(config.task.model_copy(update=task_keys), section="task")
        self.uplink = CODECS.build(config.uplink, section="uplink")
        self.downlink = CODECS.build(config.downlink, section="downlink")
        with seeded_globals(config.seed, "model"):
            model = self.task.build_model()
        if not isinstance(model, nn.Module):
            raise UsageError(f"{config.task.name}.build_model must return a torch.nn.Module.")
        self.groupnorms = to_groupnorm(model) if config.privacy.batchnorm == "groupnorm" else {}
        if config.lora.rank:
            with seeded_globals(config.seed, "lora"):
                lora.add_adapters(
                    model, config.lora, targets=self.task.lora_targets(model), beside=self.task.beside_lora(model)
                )
        self.model = model.to(device)
        self.layout = Layout(model, site_only=[*self.task.site_only(model), *lora.mixing_weights(model)])
        self.adapters = lora.find_factors(self.layout, config.lora) if config.lora.rank else []
        check_model(config, self.layout, uplink=self.uplink, downlink=self.downlink)
        self.fingerprint = self.layout.fingerprint(model)
        self.code_digest = _code_digest(type(self.task))
        self.initial = self.layout.read(model)
        self.initial_digest = self.layout.digest(self.initial)

    @property
    def sends_buffers(self) -> bool:
        """Under privacy no buffer leaves a site, since buffers get no noise."""
        return not self.config.privacy.on

    @property
    def sends_patches(self) -> bool:
        return self.downlink.lossy and not self.downlink.keyed

    @property
    def sites_keep_state(self) -> bool:
        """Whether a site needs anything from one round in the next."""
        residual = self.uplink.feeds_back(self.config.uplink)
        return residual or self.sends_patches or self.config.train.keep_optimizer or bool(self.layout.site_only)

    def patched(self, vector: Tensor, patch: Bytes) -> Tensor:
        """The global parameters after one downlink patch. The server and the sites both compute them here."""
        return self.layout.rounded(vector + self.downlink.decode(patch, self.patch_context(vector)))

    def patch_context(self, vector: Tensor, *purpose: Part) -> CodecContext:
        # The first buffers stand in, since a site that is catching up never saw those of the rounds that it missed.
        return self.context(Weights(vector, self.initial.buffers), *purpose)

    def context(self, reference: Weights, *purpose: Part) -> CodecContext:
        return CodecContext(
            layout=self.layout,
            model=self.model,
            reference=reference,
            synthetic=self.task.synthetic_shape(),
            generator=torch_generator(self.config.seed, *purpose),
        )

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
        """The task's figures for the model as it stands. No examples give no figures."""
        chosen = torch.arange(len(data)) if indices is None else torch.from_numpy(indices)
        if not len(chosen):
            return {}

        def batches() -> Iterator[tuple[Any, int]]:
            for part in chosen.split(batch_size):
                yield to_device(self.task.batch(data.examples, part, training=False), self.device), len(part)

        self.model.eval()
        with torch.no_grad(), seeded_globals(self.config.seed, "evaluate", device=self.device):
            metrics = self.task.evaluate(self.model, batches())
        return {f"{prefix}_{name}": float(value) for name, value in metrics.items()}

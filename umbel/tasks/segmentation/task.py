"""The `segmentation` task (FLAP-SAM, Asokan et al. 2024)."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from PIL import Image
from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from umbel.common.errors import UsageError
from umbel.common.storage.spill import SpillFile
from umbel.tasks.base import Data, Split, Task
from umbel.tasks.pretrained import pretrained_model
from umbel.tasks.segmentation import sam, scans, slices
from umbel.tasks.segmentation.cases import Case, find_cases, find_images
from umbel.tasks.segmentation.slices import Volume

_AXES = {"sagittal": 0, "coronal": 1, "axial": 2}
_DICE_SHARE = 0.8
_OVERLAYS = 4
_MADE_UP_SIDE = 512  # of a usual CT slice


class SegmentationTask(Task):
    """Segment volumes slice by slice.

    An example is a whole case, so no split or site divides a case. Each case is also a provider.
    """

    name: ClassVar[str] = "segmentation"
    headline: ClassVar[str] = "dice"
    pretrained_keys: ClassVar[frozenset[str]] = frozenset({"pretrained"})
    split_keys: ClassVar[frozenset[str]] = frozenset({"test_share", "sites_path"})

    pretrained: str = Field("facebook/sam-vit-base", description="A SAM on Hugging Face's hub, such as `sam-vit-huge`.")
    pretrained_path: Path | None = Field(None, description="A folder with that model, in place of the hub.")
    tune: sam.Tuned = Field("output", description="Which of SAM's own weights train, with `[lora]` or without.")
    size: int = Field(224, ge=16, le=4096, description="The side that slices are resized to, rounded up to 16s.")
    classes: int | None = Field(None, ge=1, le=1000, description="The highest label; 0 is background. Unset: found.")
    slices: int = Field(5, ge=1, le=1000, description="Neighbouring slices in a training sample.")
    plane: Literal["axial", "coronal", "sagittal"] = Field("axial", description="How volumes are sliced.")
    channel: int = Field(0, ge=0, le=9999, description="The modality to read, where a case has several.")
    window: tuple[float, float] | None = Field(
        None, description="The intensities that span black to white, as for CT. Unset: each case's 0.5% to 99.5%."
    )
    augment: bool = Field(True, description="Train on random turns, zooms, shifts and contrasts.")
    sites_path: Path | None = Field(None, description="A CSV with `site_ids,case_ids,train_test_split`.")
    test_share: float | None = Field(None, ge=0, lt=1, description="Chance that a case is moved to the test split.")
    cache_path: Path | None = Field(None, description="Where prepared volumes are kept. Unset: the temporary folder.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.window and self.window[0] >= self.window[1]:
            raise ValueError("give task.window as [lowest, highest]")
        return self

    @classmethod
    def loading_keys(cls, options: Mapping[str, Any]) -> tuple[str, ...]:
        return ("classes", "channel", *(["test_share"] if options.get("test_share") is not None else []))

    def resolved(self) -> Self:
        if self.classes:
            return self
        if not (highest := max(map(scans.highest_label, self._cases()))):
            raise UsageError(f"Every mask in {self.path} is empty. Check the data, or set task.classes.")
        return self.model_copy(update={"classes": highest})

    def build_model(self) -> nn.Module:
        name = f"facebook/{self.pretrained}" if self.pretrained.startswith("sam-vit-") else self.pretrained
        pretrained = pretrained_model("SamModel", self.pretrained_path or name, key="task.pretrained", extra=self.name)
        model = sam.fitted(pretrained, size=self._side, classes=self._classes)
        sam.tune(model, self.tune)
        return model

    def lora_targets(self, model: nn.Module) -> list[str]:
        return ["qkv"] if self.tune == "decoder" else ["qkv", "q_proj", "v_proj"]

    def beside_lora(self, model: nn.Module) -> list[str]:
        return [name for name, parameter in model.named_parameters() if parameter.requires_grad]

    def load(self, split: Split) -> Data | None:
        """Read and check every case of `split` once, and keep the prepared volumes on disk."""
        cases = [case for case in self._cases() if case.split == split]
        spill = SpillFile(self.cache_path)
        volumes = []
        for case in cases:
            scan, labels = scans.read_case(case, axis=_AXES[self.plane], classes=self._classes)
            name = f"{case.site}/{case.name}" if case.site else case.name
            labelled = np.flatnonzero(labels.any(axis=(1, 2)))
            volumes.append(Volume(name, spill.put(scan.normalised(self.window)), spill.put(labels), labelled))
        sites = [case.site for case in cases]
        return (
            Data(volumes, sites=sites if all(sites) else None, providers=[v.name for v in volumes]) if cases else None
        )

    def made_up_examples(self) -> list[Volume]:
        spill = SpillFile(self.cache_path)
        shape = (self.slices, 3, _MADE_UP_SIDE, _MADE_UP_SIDE)
        pixels = np.full(shape, 0.5, np.float16)
        labels = np.ones_like(pixels[:, 0], np.uint8)
        return [Volume("made up", spill.put(pixels), spill.put(labels), np.arange(self.slices))]

    def batch(self, examples: list[Volume], indices: Tensor, *, training: bool) -> Any:
        volumes = [examples[index] for index in indices.tolist()]
        if not training:
            return volumes  # `evaluate` streams them
        samples = [slices.sample(each, count=self.slices, size=self._side, augment=self.augment) for each in volumes]
        return [torch.cat(column) for column in zip(*samples, strict=True)]

    def loss(self, model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
        pixels, labels = batch
        logits = sam.class_scores(model, pixels, labels.shape[1:])
        chances = logits.softmax(1)
        truth = torch.zeros_like(logits).scatter_(1, labels[:, None], 1)
        overlap, total = ((terms.sum((0, 2, 3)) + 1e-5) for terms in (2 * chances * truth, chances.square() + truth))
        dice = 1 - (overlap / total).mean()
        entropy = cross_entropy(logits, labels)
        return {"loss": _DICE_SHARE * dice + (1 - _DICE_SHARE) * entropy, "dice_loss": dice, "cross_entropy": entropy}

    def logits(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        return sam.class_scores(model, batch[0], batch[1].shape[1:]).movedim(1, 3).flatten(0, 2)

    def head(self, model: nn.Module) -> list[str]:
        return ["mask_decoder"]

    def evaluate(self, model: nn.Module, batches: Iterable[tuple[Any, int]]) -> dict[str, float]:
        """Return the mean Dice over volumes, for each class and overall.

        Each volume is scored on its own grid. A class that is in neither the truth nor the prediction has no score
        there.
        """
        table = torch.stack([self._dice(model, volume) for volumes, _ in batches for volume in volumes]).nanmean(0)
        scored = {f"dice_{label}": float(dice) for label, dice in enumerate(table, 1) if not dice.isnan()}
        return {"dice": float(table.nanmean()) if scored else 1.0, **scored}

    def overlays(self, model: nn.Module, examples: list[Volume]) -> dict[str, Image.Image]:
        return {volume.name: slices.overlay(model, volume, self._side) for volume in examples[:_OVERLAYS]}

    def predict(self, model: nn.Module, source: Path, out: Path) -> Iterator[Path]:
        for name, (path, channel) in find_images(source, self.channel).items():
            scan = scans.read_scan(path, channel=channel, axis=_AXES[self.plane])
            mask = slices.segment(model, scan.normalised(self.window), self._side, scans.label_type(self._classes))
            yield scan.write_mask(mask, out, name)

    def export(self, model: Any, folder: Path) -> None:
        model.save_pretrained(folder)

    def _dice(self, model: nn.Module, volume: Volume) -> Tensor:
        overlap, total = torch.zeros(2, self._classes + 1, dtype=torch.float64)
        for rows, scores in slices.scores_by_part(model, volume.pixels, self._side):
            found = scores.argmax(1).flatten().cpu()
            truth = torch.from_numpy(volume.labels[rows]).flatten().long()
            overlap += truth[found == truth].bincount(minlength=len(total))
            total += torch.cat([found, truth]).bincount(minlength=len(total))
        return (2 * overlap / total)[1:]

    @property
    def _side(self) -> int:
        return -(-self.size // sam.PATCH) * sam.PATCH

    @property
    def _classes(self) -> int:
        if self.classes is None:
            raise UsageError("task.classes is missing. Set it to the highest label.")
        return self.classes

    def _cases(self) -> list[Case]:
        if self.path is None:
            raise UsageError("The segmentation task needs task.path, or task.classes at a server with no data.")
        return find_cases(self.path, channel=self.channel, table=self.sites_path, test_share=self.test_share)

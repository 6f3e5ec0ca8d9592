"""The `segmentation` task: fine-tuning Segment Anything on scans and their masks (FLAP-SAM, Asokan et al. 2024)."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from umbel.common.errors import UsageError
from umbel.common.storage.spill import SpillFile
from umbel.data.folders import Remarks, contents
from umbel.data.images import WHITE, is_transparent, orientation, read_header
from umbel.metrics.scores import scores_of
from umbel.metrics.terms import mean_terms
from umbel.tasks.base import Data, Split
from umbel.tasks.pretrained import pretrained_model
from umbel.tasks.segmentation import masks, sam, scans, slices
from umbel.tasks.segmentation.cases import EXPECTED, Case, declared_void, find_cases, find_images
from umbel.tasks.segmentation.keys import SegmentationKeys
from umbel.tasks.segmentation.slices import Volume

_AXES = {"sagittal": 0, "coronal": 1, "axial": 2}
_DICE_SHARE = 0.8
_OVERLAYS = 4
_MADE_UP_SIDE = 512  # of a usual CT slice
# The findings that stop a new run, because a label, a pixel or a patient could be wrong.
_STOPPING = (
    *("unclear-labels", "white-as-one", "soft-masks", "lossy-mask", "inverted-mask", "paint-lost", "palettes-differ"),
    *("masks-overlap", "unreadable-dataset-json", "exif-differs", "transparency-ignored", "slices-as-cases"),
)


class SegmentationTask(SegmentationKeys):
    """Segment volumes slice by slice.

    An example is a whole case, so no split or site divides a case. The provider, whom privacy protects, is the case's
    patient if `provider_column` names one, and otherwise the case itself.
    """

    name: ClassVar[str] = "segmentation"
    headline: ClassVar[str] = "dice"

    def resolved(self) -> Self:
        if self.classes or self.labels:
            return self.model_copy(update={"classes": self.classes or len(self.labels or ()) - 1})
        task = self._with_keys_from_data(remarks := Remarks())
        self._settle(remarks, telling=False)
        return task

    def build_model(self) -> nn.Module:
        name = f"facebook/{self.pretrained}" if self.pretrained.startswith("sam-vit-") else self.pretrained
        pretrained = pretrained_model("SamModel", self.pretrained_path or name, key="task.pretrained", extra=self.name)
        model = sam.fitted(pretrained, size=self._side, classes=self._classes, channels=len(self.channels or "rgb"))
        sam.tune(model, self.tune, widened=bool(self.channels))
        return model

    def lora_targets(self, model: nn.Module) -> list[str]:
        return ["qkv"] if self.tune == "decoder" else ["qkv", "q_proj", "v_proj"]

    def beside_lora(self, model: nn.Module) -> list[str]:
        return [name for name, parameter in model.named_parameters() if parameter.requires_grad]

    def load(self, split: Split) -> Data | None:
        """Read and check every case of `split` once, and keep the prepared volumes on disk."""
        remarks = Remarks()
        cases = [case for case in self._cases(remarks if split == "train" else Remarks()) if case.split == split]
        spill = SpillFile(self.cache_path)
        volumes = [self._volume(case, spill, self._reader(remarks)) for case in cases]
        self._settle(remarks)
        sites = [case.site for case in cases]
        providers = [case.provider for case in cases]
        return Data(volumes, sites=sites if all(sites) else None, providers=providers) if cases else None

    def made_up_examples(self) -> list[Volume]:
        spill = SpillFile(self.cache_path)
        shape = (self.slices, len(self.channels or "rgb"), _MADE_UP_SIDE, _MADE_UP_SIDE)
        pixels = np.full(shape, 0.5, np.float16)
        labels = np.ones_like(pixels[:, 0], np.uint8)
        return [Volume("made up", spill.put(pixels), spill.put(labels), np.arange(self.slices), (1,))]

    def batch(self, examples: list[Volume], indices: Tensor, *, training: bool) -> Any:
        volumes = [examples[index] for index in indices.tolist()]
        if not training:
            return volumes  # `evaluate` streams them
        samples = [slices.sample(each, count=self.slices, size=self._side, augment=self.augment) for each in volumes]
        return [torch.cat(column) for column in zip(*samples, strict=True)]

    def loss(self, model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
        pixels, labels = batch
        logits = sam.class_scores(model, pixels, labels.shape[1:])
        void = self._classes + 1
        known = (labels != void)[:, None]
        chances = logits.softmax(1) * known
        truth = torch.zeros_like(logits).scatter_(1, labels[:, None] * known, 1) * known
        overlap, total = ((terms.sum((0, 2, 3)) + 1e-5) for terms in (2 * chances * truth, chances.square() + truth))
        dice = 1 - (overlap / total).mean()
        if self.void is None:
            entropy = cross_entropy(logits, labels)
        else:  # a sample may be all void
            entropy = cross_entropy(logits, labels, ignore_index=void, reduction="sum") / known.sum().clamp(min=1)
        return {"loss": _DICE_SHARE * dice + (1 - _DICE_SHARE) * entropy, "dice_loss": dice, "cross_entropy": entropy}

    def logits(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        return sam.class_scores(model, batch[0], batch[1].shape[1:]).movedim(1, 3).flatten(0, 2)

    def head(self, model: nn.Module) -> list[str]:
        return ["mask_decoder"]

    def evaluate(self, model: nn.Module, batches: Iterable[tuple[Any, int]]) -> dict[str, float]:
        """Return the mean Dice over volumes, for each class and overall.

        Each volume is scored at its own size. A volume doesn't count for a class that is in neither its mask nor its
        prediction.
        """
        table = torch.stack([self._dice(model, volume) for volumes, _ in batches for volume in volumes]).numpy()
        columns = {
            f"class_mean/dice/{label.lstrip('#')}": mean_terms(np.nan_to_num(dice), ~np.isnan(dice))
            for label, dice in zip(self.labelling.names[1:], table.T, strict=True)
        }
        return scores_of(columns)

    def overlays(self, model: nn.Module, examples: list[Volume]) -> dict[str, Image.Image]:
        return {
            volume.name: slices.overlay(model, volume, self._side, self._classes) for volume in examples[:_OVERLAYS]
        }

    def predict(self, model: nn.Module, source: Path, out: Path) -> Iterator[Path]:
        remarks = Remarks()
        for name, sources in find_images(source, self.channels or [self.channel], remarks).items():
            scan = self._reader(remarks).image(sources)
            classes = slices.segment(model, scan.normalised(self.window), self._side, self.labelling.dtype)
            yield scan.write_mask(self.labelling.values_of(classes), out, name)
        self._settle(remarks)

    def export(self, model: Any, folder: Path) -> None:
        model.save_pretrained(folder)

    def for_new_run(self) -> Self:
        task = self.model_copy(update={"accept": self.accept or ()})
        if self.path and (self.classes or self.labels):
            remarks = Remarks()
            with contextlib.suppress(UsageError):  # a server may have no data, and `load` reports bad data
                task = task._with_keys_from_data(remarks)
            task._settle(remarks, telling=False)
        return task

    def _with_keys_from_data(self, remarks: Remarks) -> Self:
        """Return a copy of the task with unset settings, such as `classes`, inferred from the masks and the images."""
        cases = self._cases(remarks)
        reader = self._reader(remarks)
        found: dict[str, Any] = {}
        if not self.labels:
            paths = [case.mask for case in cases]
            void = declared_void(paths, remarks) if self.void is None else self.void
            found = masks.find_labels(paths, reader, void=void, classes=self.classes)
            if found["classes"] < 1:
                raise UsageError(
                    f"Every mask in {self.path} is empty. Check the data, or set task.classes.", code="empty-masks"
                )
        images = [path for case in cases for path, _ in case.images if not reader.is_volume(path)]
        found["background"] = WHITE if any(is_transparent(path, read_header(path)) for path in images) else None
        return self.model_copy(update={key: value for key, value in found.items() if getattr(self, key) is None})

    def _settle(self, remarks: Remarks, *, telling: bool = True) -> None:
        remarks.settle(_STOPPING, self.accept, telling=telling)

    def _reader(self, remarks: Remarks) -> scans.Reader:
        return scans.Reader(
            remarks=remarks,
            axis=_AXES[self.plane],
            background=self.background,
            window=self.window if self.is_checked else None,
            enhanced=self.is_checked,
        )

    def _volume(self, case: Case, spill: SpillFile, reader: scans.Reader) -> Volume:
        """Read and check one case's image and mask, and store them in `spill` as the model will see them."""
        remarks = reader.remarks
        scan = reader.image(case.images)
        mask = masks.read_mask(case.mask, reader)
        scans.require_same_grid(scan, case.images[0][0], mask.grid, case.mask)
        turns = {orientation(case.images[0][0])} ^ {orientation(case.mask)} if scan.nifti is None else set()
        # Sides of unequal length would have shown a mask that lacks its image's quarter turn.
        if turns and (sum(turn > 4 for turn in turns) != 1 or scan.slices.shape[2] == scan.slices.shape[3]):
            remedy = "Save them upright, or check the contact sheet."
            remarks.add("image(s) and their masks have different EXIF turns", case.name, "exif-differs", remedy)
        labels = self.labelling.classes_of(mask, remarks)
        pixels = scan.normalised(self.window)
        present = tuple(each for each in np.unique(labels).tolist() if 0 < each <= self._classes)
        if not present:
            remarks.add("mask(s) are empty", case.mask, "empty-masks")
        if pixels.min() == pixels.max():
            remarks.add("image(s) are of one colour, as the model sees them", case.images[0][0], "blank-image")
        labelled = np.flatnonzero(((labels > 0) & (labels <= self._classes)).any(axis=(1, 2)))
        return Volume(_at_site(case, case.name), spill.put(pixels), spill.put(labels), labelled, present)

    def folded_test_share(self) -> float:
        return self.test_share or 0.0

    def layout_advice(self) -> str:
        return f"{EXPECTED} {contents(self.path)}" if self.path else ""

    def class_members(self, data: Data) -> Mapping[str, NDArray[np.bool_]]:
        names = list(enumerate(self.labelling.names))[1:]
        return {f"label {name}": np.array([number in each.present for each in data.examples]) for number, name in names}

    def example_thumbnail(self, example: Volume) -> Image.Image:
        return slices.thumbnail(example, self._classes)

    def _dice(self, model: nn.Module, volume: Volume) -> Tensor:
        """Return one volume's Dice for each class but the background, with NaN where mask and prediction lack it."""
        overlap, total = torch.zeros(2, self._classes + 1, dtype=torch.float64)
        for rows, scores in slices.scores_by_part(model, volume.pixels, self._side):
            found = scores.argmax(1).flatten().cpu()
            truth = torch.from_numpy(volume.labels[rows]).flatten().long()
            known = truth <= self._classes
            found = found[known]
            truth = truth[known]
            overlap += truth[found == truth].bincount(minlength=len(total))
            total += torch.cat([found, truth]).bincount(minlength=len(total))
        return (2 * overlap / total)[1:]

    @property
    def _side(self) -> int:
        return -(-self.size // sam.PATCH) * sam.PATCH

    @property
    def _classes(self) -> int:
        return self.labelling.classes

    def _cases(self, remarks: Remarks) -> list[Case]:
        if self.path is None:
            raise UsageError(
                "The segmentation task needs task.path, or task.classes at a server with no data.", code="missing-key"
            )
        if self.provider_column and not self.sites_path:
            raise UsageError(
                "task.provider_column names a column of the table at task.sites_path. Set that too.", code="missing-key"
            )
        return find_cases(
            self.path,
            remarks,
            channels=self.channels or [self.channel],
            table=self.sites_path,
            patient_column=self.provider_column,
            test_share=self.test_share,
            folds=self._folds,
        )


def _at_site(case: Case, name: str) -> str:
    return f"{case.site}/{name}" if case.site else name

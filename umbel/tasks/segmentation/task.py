"""The `segmentation` task: training a U-Net, or fine-tuning Segment Anything (FLAP-SAM, Asokan et al. 2024)."""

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
from umbel.tasks.segmentation import masks, scans, volumes
from umbel.tasks.segmentation.cases import EXPECTED, Case, declared_void, find_cases, find_images
from umbel.tasks.segmentation.keys import MOST_CHANNELS, SegmentationKeys
from umbel.tasks.segmentation.resampling import resampled_labels
from umbel.tasks.segmentation.scores import METRICS, class_scores
from umbel.tasks.segmentation.slices import SamSegmenter
from umbel.tasks.segmentation.unet import UnetSegmenter, find_geometry
from umbel.tasks.segmentation.volumes import Volume

_DICE_SHARE = 0.8
_OVERLAYS = 4
_MEASURED = 64  # about this many scans are read to find their median spacing and shape
_CENTRES = 500  # about this many of a class's voxels are kept in each case, to centre patches on
_MADE_UP_SIDE = 512  # of a usual CT slice
# The findings that stop a new run, because a label, a pixel or a patient could be wrong.
_STOPPING = (
    *("unclear-labels", "white-as-one", "soft-masks", "lossy-mask", "inverted-mask", "paint-lost", "palettes-differ"),
    *("masks-overlap", "unreadable-dataset-json", "exif-differs", "transparency-ignored", "slices-as-cases"),
    "no-common-spacing",
)


class SegmentationTask(SegmentationKeys):
    """Segment scans with a U-Net or with SAM.

    An example is a whole case, so no split or site divides a case. The provider, whom privacy protects, is the case's
    patient if `provider_column` or a DICOM header names one, and otherwise the case itself.
    """

    name: ClassVar[str] = "segmentation"
    headline: ClassVar[str] = "dice"

    @property
    def costs(self) -> frozenset[str]:  # type: ignore[override]
        names = self.labelling.names[1:] if self.classes else []
        return super().costs | {"hd95", *(f"hd95_{name.lstrip('#')}" for name in names)}

    def resolved(self) -> Self:
        if not (self.classes or self.labels):
            task = self._with_keys_from_data(remarks := Remarks())
            self._settle(remarks, telling=False)
            return task
        if self.model == "unet" and self.dimensions is None:
            if self.path:
                return self._with_keys_from_data(Remarks()).resolved()
            raise UsageError(
                "A U-Net at a server with no data needs task.spacing, which `umbel site --check` prints at each site. "
                "For images that have no spacing, set task.dimensions.",
                code="missing-key",
            )
        return self.model_copy(update={"classes": self.classes or len(self.labels or ()) - 1})

    def build_model(self) -> nn.Module:
        return self._segmenter.build()

    def lora_targets(self, model: nn.Module) -> list[str]:
        if self.model == "unet":
            raise UsageError("A U-Net has no pretrained weights for LoRA to adapt. Drop lora.rank.", code="idle-key")
        return ["qkv"] if self.tune == "decoder" else ["qkv", "q_proj", "v_proj"]

    def beside_lora(self, model: nn.Module) -> list[str]:
        return [name for name, parameter in model.named_parameters() if parameter.requires_grad]

    def load(self, split: Split) -> Data | None:
        """Read and check every case of `split` once, and keep the prepared volumes on disk."""
        remarks = Remarks()
        cases = [case for case in self._cases(remarks if split == "train" else Remarks()) if case.split == split]
        spill = SpillFile(self.cache_path)
        examples = [self._volume(case, spill, self._reader(remarks)) for case in cases]
        self._settle(remarks)
        sites = [case.site for case in cases]
        providers = [case.provider for case in cases]
        return Data(examples, sites=sites if all(sites) else None, providers=providers) if cases else None

    def made_up_examples(self) -> list[Volume]:
        shape = (self._segmenter.sample_depth, self._segmenter.channels, _MADE_UP_SIDE, _MADE_UP_SIDE)
        pixels = np.random.default_rng(0).random(shape, np.float32).astype(np.float16)
        return [self._stored("made up", pixels, np.ones_like(pixels[:, 0], np.uint8), None, SpillFile(self.cache_path))]

    def batch(self, examples: list[Volume], indices: Tensor, *, training: bool) -> Any:
        chosen = [examples[index] for index in indices.tolist()]
        return self._segmenter.batch(chosen) if training else chosen  # `evaluate` streams whole volumes

    def loss(self, model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
        pixels, labels = batch
        logits = self._segmenter.logits(model, pixels)
        void = self._classes + 1
        known = (labels != void)[:, None]
        chances = logits.softmax(1) * known
        truth = torch.zeros_like(logits).scatter_(1, labels[:, None] * known, 1) * known
        voxels = (0, *range(2, logits.ndim))
        overlap, total = ((terms.sum(voxels) + 1e-5) for terms in (2 * chances * truth, chances.square() + truth))
        dice = 1 - (overlap / total).mean()
        if self.void is None:
            entropy = cross_entropy(logits, labels)
        else:  # a sample may be all void
            entropy = cross_entropy(logits, labels, ignore_index=void, reduction="sum") / known.sum().clamp(min=1)
        return {"loss": _DICE_SHARE * dice + (1 - _DICE_SHARE) * entropy, "dice_loss": dice, "cross_entropy": entropy}

    def logits(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        return self._segmenter.logits(model, batch[0]).movedim(1, -1).flatten(0, -2)

    def head(self, model: nn.Module) -> list[str]:
        return [self._segmenter.head]

    def evaluate(self, model: nn.Module, batches: Iterable[tuple[Any, int]]) -> dict[str, float]:
        """Return the mean Dice and 95% Hausdorff distance over volumes, for each class and overall.

        Each volume is scored on its own grid. A volume doesn't count for a class that is in neither its mask nor its
        prediction.
        """
        table = np.stack([self._scores(model, volume) for chosen, _ in batches for volume in chosen])
        columns = {
            f"class_mean/{metric}/{label.lstrip('#')}": mean_terms(np.nan_to_num(values), ~np.isnan(values))
            for metric, by_class in zip(METRICS, table.T, strict=True)
            for label, values in zip(self.labelling.names[1:], by_class, strict=True)
        }
        return scores_of(columns)

    def overlays(self, model: nn.Module, examples: list[Volume]) -> dict[str, Image.Image]:
        return {
            volume.name: volumes.overlay(volume, self._segmenter.segment_middle(model, volume), self._classes)
            for volume in examples[:_OVERLAYS]
        }

    def predict(self, model: nn.Module, source: Path, out: Path) -> Iterator[Path]:
        reader = self._reader(remarks := Remarks())
        for name, sources in find_images(source, self.channels or [self.channel], remarks).items():
            scan = reader.image(sources)
            pixels = self._prepared(scan, sources[0][0], remarks)
            classes = self._segmenter.segment(model, pixels, scan.shape)
            yield scan.write_mask(self.labelling.values_of(classes), out, name)
        remarks.warn()

    def export(self, model: nn.Module, folder: Path) -> None:
        self._segmenter.export(model, folder)

    @classmethod
    def takes_accept(cls, options: Mapping[str, Any]) -> bool:
        return True

    def for_new_run(self) -> Self:
        task = self.model_copy(update={"accept": self.accept or ()})
        if self.path and not (self.channels or self.channel):
            with contextlib.suppress(UsageError):
                task = task._with_all_channels()
        if self.path and (self.classes or self.labels):
            remarks = Remarks()
            with contextlib.suppress(UsageError):  # a server may have no data, and `load` reports bad data
                task = task._with_keys_from_data(remarks)
            task._settle(remarks, telling=False)
        return task

    def _with_all_channels(self) -> Self:
        """Return a copy of the task that reads every channel, unless the user chose the first or the cases differ."""
        counts = {max(case.channel_files, scans.channels_in(case.images[0][0])) for case in self._cases(Remarks())}
        if max(counts) > 1 and "channel" in self.model_fields_set:
            return self.model_copy(update={"accept": tuple(dict.fromkeys([*(self.accept or ()), "extra-channels"]))})
        if len(counts) == 1 and 1 < max(counts) <= MOST_CHANNELS:
            return self.model_copy(update={"channels": tuple(range(max(counts)))})
        return self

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
        task = self._filled_with(found)
        if self.model == "unet" and not (self.spacing and self.patch):
            trained = [case for case in cases if case.split == "train"] or cases
            measured = trained[:: max(1, len(trained) // _MEASURED)]
            if task.dimensions is None:  # which decides the order in which the scans' axes are read
                reader = self._reader(Remarks())
                is_flat = 2 * sum(len(reader.image(case.images).slices) == 1 for case in measured) > len(measured)
                task = task._filled_with({"dimensions": 2 if is_flat else 3})
            reader = task._reader(Remarks())
            task = task._filled_with(find_geometry((reader.image(case.images) for case in measured), task))
        return task

    def _filled_with(self, found: Mapping[str, Any]) -> Self:
        return self.model_copy(update={key: value for key, value in found.items() if getattr(self, key) is None})

    def _settle(self, remarks: Remarks, *, telling: bool = True) -> None:
        stopping = _STOPPING if self.channels or self.channel else (*_STOPPING, "extra-channels")
        remarks.settle(stopping, self.accept, telling=telling)

    def _reader(self, remarks: Remarks) -> scans.Reader:
        return scans.Reader(
            remarks=remarks,
            axis=self.axis,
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
        truth = self.labelling.classes_of(mask, remarks)
        pixels = self._prepared(scan, case.images[0][0], remarks)
        volume = self._stored(_at_site(case, case.name), pixels, truth, scan.spacing, spill)
        if not volume.present:
            remarks.add("mask(s) are empty", case.mask, "empty-masks")
        if pixels.min() == pixels.max():
            remarks.add("image(s) are of one colour, as the model sees them", case.images[0][0], "blank-image")
        return volume

    def _prepared(self, scan: scans.Scan, path: Path, remarks: Remarks) -> NDArray[np.float16]:
        if self.model == "unet" and scan.spacing and not self.spacing:
            remedy = "Set task.spacing, which `umbel site --check` prints."
            remarks.add("scan(s) have a spacing, and the study has none", path, "no-common-spacing", remedy)
        elif self.spacing and not scan.spacing:
            remarks.add("image(s) give no spacing, and are taken to be at task.spacing", path, "spacing-unknown")
        return self._segmenter.prepared(scan, path)

    def _stored(
        self, name: str, pixels: NDArray[Any], truth: NDArray[Any], spacing: tuple[float, ...] | None, spill: SpillFile
    ) -> Volume:
        """Write a case into `spill`, with its labels both on its own grid and on that of the prepared `pixels`."""
        shape = pixels[:, 0].shape
        labels = truth if shape == truth.shape else resampled_labels(truth, shape)
        present = tuple(each for each in np.unique(truth).tolist() if 0 < each <= self._classes)
        voxels = (np.flatnonzero(labels == each) for each in present)
        stored = spill.put(labels)
        return Volume(
            name=name,
            pixels=spill.put(pixels),
            labels=stored,
            truth=stored if labels is truth else spill.put(truth),
            spacing=spacing or (1, 1, 1),
            labelled=np.flatnonzero(((labels > 0) & (labels <= self._classes)).any(axis=(1, 2))),
            centres=tuple(own[:: 1 + len(own) // _CENTRES].copy() for own in voxels if len(own)),
            present=present,
        )

    def folded_test_share(self) -> float:
        return self.test_share or 0.0

    def layout_advice(self) -> str:
        return f"{EXPECTED} {contents(self.path)}" if self.path else ""

    def class_members(self, data: Data) -> Mapping[str, NDArray[np.bool_]]:
        names = list(enumerate(self.labelling.names))[1:]
        return {f"label {name}": np.array([number in each.present for each in data.examples]) for number, name in names}

    def example_thumbnail(self, example: Volume) -> Image.Image:
        return volumes.thumbnail(example, self._classes)

    def _scores(self, model: nn.Module, volume: Volume) -> NDArray[np.float64]:
        found = self._segmenter.segment(model, volume.pixels, volume.truth.shape)
        return class_scores(found, volume.truth[:], self._classes, volume.spacing)

    @property
    def _segmenter(self) -> SamSegmenter | UnetSegmenter:
        return UnetSegmenter(self) if self.model == "unet" else SamSegmenter(self)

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
            # A real site with folds always reads the headers, or a coordinator could choose its unit of privacy.
            reads_headers=self.is_checked or self._folds is not None,
        )


def _at_site(case: Case, name: str) -> str:
    return f"{case.site}/{name}" if case.site else name

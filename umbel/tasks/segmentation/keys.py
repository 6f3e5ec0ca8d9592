"""The keys of the `segmentation` task, which its readers and its models share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from umbel.common.errors import UsageError
from umbel.tasks.base import Task
from umbel.tasks.segmentation import sam
from umbel.tasks.segmentation.masks import Labelling

_OF_ONE_MODEL = {"sam": ("pretrained", "tune", "size", "slices"), "unet": ("dimensions", "spacing", "patch", "widths")}
MOST_CHANNELS = 64
_WIDTHS = (16, 32, 64, 128, 256)


class SegmentationKeys(Task):
    """The keys under `[task]` for segmentation, and which of them a real site decides."""

    pretrained_keys: ClassVar[frozenset[str]] = frozenset({"pretrained"})
    split_keys: ClassVar[frozenset[str]] = frozenset({"test_share", "sites_path", "provider_column"})
    site_keys: ClassVar[frozenset[str]] = frozenset({"provider_column"})
    reading_keys: ClassVar[tuple[str, ...]] = (
        *("classes", "labels", "void", "background", "channels", "spacing", "patch"),
    )
    keys_covered_by_leak: ClassVar[frozenset[str]] = frozenset({"accept"})  # which is filled in, but not from the data

    model: Literal["sam", "unet"] | None = Field(None, description="A U-Net from scratch, or SAM. Unset: `sam`.")
    dimensions: Literal[2, 3] | None = Field(
        None, description="`unet`: whether it sees slices or volumes. Unset: found."
    )
    spacing: tuple[Annotated[float, Field(ge=1e-6, le=1e6)], ...] | None = Field(
        None, description="`unet`: the voxel size in millimetres that every scan is resampled to. Unset: the median."
    )
    patch: tuple[Annotated[int, Field(ge=2, le=2048)], ...] | None = Field(
        None, description="`unet`: a training patch's sides. Unset: the median scan's, up to 96 in 3D and 256 in 2D."
    )
    widths: tuple[Annotated[int, Field(ge=1, le=1024)], ...] | None = Field(
        None, min_length=3, max_length=8, description="`unet`: the channels at each level. Unset: 16 to 256, in five."
    )
    pretrained: str = Field("facebook/sam-vit-base", description="A SAM on Hugging Face's hub, such as `sam-vit-huge`.")
    pretrained_path: Path | None = Field(None, description="A folder with that model, in place of the hub.")
    tune: sam.Tuned = Field("output", description="Which of SAM's own weights train, with `[lora]` or without.")
    size: int = Field(224, ge=16, le=4096, description="The side that slices are resized to, rounded up to 16s.")
    classes: int | None = Field(None, ge=1, le=1000, description="Beside the background. Unset: found.")
    labels: tuple[int | Annotated[str, Field(pattern="^#[0-9a-fA-F]{6}$")], ...] | None = Field(
        None,
        min_length=2,
        max_length=1001,
        description="Each class's mask value, the background's first. Unset: found.",
    )
    void: int | None = Field(None, description="A mask value that is neither trained on nor scored. Unset: found.")
    background: int | None = Field(
        None, ge=0, le=255, description="The grey behind what is transparent in an image. Unset: white, if it is found."
    )
    slices: int = Field(5, ge=1, le=1000, description="Neighbouring slices in a training sample.")
    plane: Literal["axial", "coronal", "sagittal"] = Field("axial", description="How volumes are sliced.")
    channel: int = Field(0, ge=0, le=9999, description="One modality to read alone, in place of `channels`.")
    channels: tuple[Annotated[int, Field(ge=0, le=9999)], ...] | None = Field(
        None, min_length=2, max_length=MOST_CHANNELS, description="The modalities to read together. Unset: all."
    )
    window: tuple[float, float] | None = Field(
        None, description="The intensities that span black to white, as for CT. Unset: each case's 0.5% to 99.5%."
    )
    augment: bool = Field(True, description="Train on random turns, zooms, shifts and contrasts.")
    sites_path: Path | None = Field(None, description="A CSV with `site_ids,case_ids,train_test_split`.")
    provider_column: str | None = Field(
        None, description="Its column with each case's patient. Unset: DICOM's PatientID, or the case."
    )
    test_share: float | None = Field(None, ge=0, lt=1, description="Chance that a case is moved to the test split.")
    cache_path: Path | None = Field(None, description="Where prepared volumes are kept. Unset: the temporary folder.")
    accept: tuple[str, ...] | None = Field(None, description="The codes of the findings that you have judged harmless.")

    @model_validator(mode="before")
    @classmethod
    def _fill_in_what_follows(cls, keys: Any) -> Any:
        """Give a U-Net its default widths, and the number of dimensions that its spacing or its patch implies."""
        if not (isinstance(keys, Mapping) and keys.get("model") == "unet"):
            return keys
        sides = keys.get("spacing") or keys.get("patch")
        dimensions = len(sides) if isinstance(sides, list | tuple) and len(sides) in (2, 3) else None
        return {**keys, "widths": keys.get("widths") or _WIDTHS, "dimensions": keys.get("dimensions") or dimensions}

    @model_serializer(mode="wrap")
    def _without_the_other_models_keys(self, serialise: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in serialise(self).items() if key not in self._idle_keys}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if idle := [key for key in self._idle_keys if key in self.model_fields_set and getattr(self, key) is not None]:
            raise ValueError(f"task.{idle[0]} has no effect with task.model = {self.model or 'sam'}, so change either")
        if any(sides is not None and len(sides) != self.dimensions for sides in (self.spacing, self.patch)):
            raise ValueError("give task.spacing and task.patch a number for each of the U-Net's 2 or 3 dimensions")
        if self.window and self.window[0] >= self.window[1]:
            raise ValueError("give task.window as [lowest, highest]")
        if self.labels and (
            len(set(self.labels) - {self.void}) != len(self.labels) or self.classes not in (None, len(self.labels) - 1)
        ):
            raise ValueError("give task.labels one value for the background and one for each class, none twice or void")
        if self.channels and self.channel:
            raise ValueError("set task.channel or task.channels, not both")
        return self

    @classmethod
    def loading_keys(cls, options: Mapping[str, Any]) -> tuple[str, ...]:
        given = [key for key in ("test_share", "labels", "void", "channels", "spacing") if options.get(key) is not None]
        if options.get("accept") is not None:  # these decide whether a finding stops the run
            given += ["accept"] if options["accept"] else []
            given += ["background"] if options.get("background") is not None else []
        if options.get("model") == "unet":
            given += ["model", "dimensions"]
        return ("classes", "channel", *given)

    @classmethod
    def pretrained_models(cls, options: Mapping[str, Any]) -> list[str]:
        return [] if options.get("model") == "unet" else super().pretrained_models(options)

    @property
    def axis(self) -> int:
        """The axis of RAS along which volumes are sliced. A 3D U-Net sees them in the order of RAS."""
        return 0 if self.dimensions == 3 else ("sagittal", "coronal", "axial").index(self.plane)

    @property
    def _idle_keys(self) -> tuple[str, ...]:
        return _OF_ONE_MODEL["sam" if self.model == "unet" else "unet"]

    @property
    def is_checked(self) -> bool:
        """Whether findings can stop the run. A stored run that began without the checks goes on without them."""
        return self.accept is not None

    @property
    def labelling(self) -> Labelling:
        if self.classes is None:
            raise UsageError(
                "task.classes is missing. Set it to the number of classes beside the background.", code="missing-key"
            )
        return Labelling(self.classes, self.labels, self.void)

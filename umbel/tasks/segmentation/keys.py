"""The keys of the `segmentation` task, which its readers and its models share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from umbel.common.errors import UsageError
from umbel.tasks.base import Task
from umbel.tasks.segmentation import sam
from umbel.tasks.segmentation.masks import Labelling


class SegmentationKeys(Task):
    """The keys under `[task]` for segmentation, and which of them a real site decides."""

    pretrained_keys: ClassVar[frozenset[str]] = frozenset({"pretrained"})
    split_keys: ClassVar[frozenset[str]] = frozenset({"test_share", "sites_path", "provider_column"})
    site_keys: ClassVar[frozenset[str]] = frozenset({"provider_column"})
    reading_keys: ClassVar[tuple[str, ...]] = ("classes", "labels", "void", "background")
    keys_covered_by_leak: ClassVar[frozenset[str]] = frozenset({"accept"})  # which is filled in, but not from the data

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
    channel: int = Field(0, ge=0, le=9999, description="The modality to read, where a case has several.")
    channels: tuple[Annotated[int, Field(ge=0, le=9999)], ...] | None = Field(
        None, min_length=2, max_length=64, description="Several modalities to read together, in place of `channel`."
    )
    window: tuple[float, float] | None = Field(
        None, description="The intensities that span black to white, as for CT. Unset: each case's 0.5% to 99.5%."
    )
    augment: bool = Field(True, description="Train on random turns, zooms, shifts and contrasts.")
    sites_path: Path | None = Field(None, description="A CSV with `site_ids,case_ids,train_test_split`.")
    provider_column: str | None = Field(
        None, description="Its column with each case's patient. Unset: each case is one."
    )
    test_share: float | None = Field(None, ge=0, lt=1, description="Chance that a case is moved to the test split.")
    cache_path: Path | None = Field(None, description="Where prepared volumes are kept. Unset: the temporary folder.")
    accept: tuple[str, ...] | None = Field(None, description="The codes of the findings that you have judged harmless.")

    @model_validator(mode="after")
    def _check(self) -> Self:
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
        given = [key for key in ("test_share", "labels", "void", "channels") if options.get(key) is not None]
        if options.get("accept") is not None:  # these decide whether a finding stops the run
            given += ["accept"] if options["accept"] else []
            given += ["background"] if options.get("background") is not None else []
        return ("classes", "channel", *given)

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

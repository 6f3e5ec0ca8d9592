"""The keys of the `image` task, which its readers and its model share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from umbel.common.errors import UsageError
from umbel.tasks.base import Task
from umbel.tasks.image import benchmarks, models
from umbel.tasks.image.layout import PLACEHOLDER

OWN_DATASETS = ("folder", "huggingface")


class ImageKeys(Task):
    """The keys under `[task]` for image classification, and which of them a real site decides."""

    site_keys: ClassVar[frozenset[str]] = frozenset({"download", "providers", "repository", "layout"})
    machine_keys: ClassVar[frozenset[str]] = frozenset({"download", "layout"})
    keys_covered_by_leak: ClassVar[frozenset[str]] = frozenset({"accept"})  # which is filled in, but not from the data
    values_needing_consent: ClassVar[Mapping[str, Any]] = {"subfolders": "plain", "other_classes": "skip"}
    pretrained_keys: ClassVar[frozenset[str]] = frozenset({"pretrained"})
    split_keys: ClassVar[frozenset[str]] = frozenset({"test_share"})
    reading_keys: ClassVar[tuple[str, ...]] = ("window", "background", "test_share")

    dataset: Literal["digits", "mnist", "fashion-mnist", "emnist", "cifar10", "cifar100", "folder", "huggingface"] = (
        Field("digits", description="`folder` reads your own images, and `huggingface` a data set of that library.")
    )
    download: bool = Field(False, description="Fetch a missing benchmark into `path`.")
    split: benchmarks.EmnistSplit = Field("balanced", description="`emnist`: which of its label sets.")
    model: models.Name | Literal["pretrained"] = Field(
        "mlp", description="The architecture, sized to the data. `task.pretrained` makes the default `pretrained`."
    )
    hidden: tuple[PositiveInt, ...] = Field((200, 200), description="`mlp`: the widths of its hidden layers.")
    augment: bool = Field(False, description="Train on random shifts and mirror images.")
    classes: tuple[str, ...] | None = Field(None, min_length=1, description="`folder`: class names. Unset: found.")
    size: tuple[PositiveInt, PositiveInt] | None = Field(
        None, description="Height and width. Unset: a pretrained model's own, or the commonest, scaled down to 224."
    )
    channels: Literal[1, 3] | None = Field(None, description="`folder`: grey or colour. Unset: found.")
    window: tuple[float, float] | None = Field(
        None, description="`folder`: the values that are black and white in images of over 8 bits. Unset: found."
    )
    background: int | None = Field(
        None, ge=0, le=255, description="`folder`: the grey behind what is transparent. Unset: white, if it is found."
    )
    test_share: float | None = Field(
        None, ge=0, lt=1, description="`folder`: chance that an image is for the test. Unset: 0.2 with no splits."
    )
    repository: str | None = Field(None, description="`huggingface`: a data set on the Hub. Unset: the one in `path`.")
    columns: dict[Literal["image", "label", "site", "provider"], str] = Field(
        {}, description="`huggingface`: the columns' names. The image and the label are found by their types."
    )
    cache_path: Path | None = Field(None, description="`folder`: where decoded images are kept. Unset: `TMPDIR`.")
    providers: Annotated[int, Field(ge=1)] | Literal["folders"] | None = Field(
        None,
        description="A number of random groups, for trials. `folders` demands a patient's folder for each image.",
    )
    subfolders: Literal["patients", "plain"] = Field(
        "patients", description="`folder`: what the folders within a class are. A patient's images stay together."
    )
    other_classes: Literal["refuse", "skip"] = Field(
        "refuse", description="`folder`: what becomes of training images whose class is not among `classes`."
    )
    layout: str | None = Field(
        None, description="`folder`: what each folder names, as in `{site}/{class}/{patient}`. Unset: a usual layout."
    )
    accept: tuple[str, ...] | None = Field(None, description="The codes of the findings that you have judged harmless.")
    pretrained: str | None = Field(None, description="A classifier of `timm`, such as `timm/resnet18.a1_in1k`.")
    pretrained_path: Path | None = Field(None, description="A folder with that model, in place of the hub.")
    head_only: bool | None = Field(None, description="`pretrained`: train the new head alone. Unset: the whole model.")
    freeze_batchnorm: bool | None = Field(
        None, description="`pretrained`: keep BatchNorm's statistics, except under FedBN. Unset: as `head_only`."
    )

    @model_validator(mode="before")
    @classmethod
    def _default_to_pretrained(cls, keys: Any) -> Any:
        if isinstance(keys, Mapping) and (keys.get("pretrained") or keys.get("pretrained_path")):
            return {"model": "pretrained", **({"dataset": "folder"} if keys.get("path") else {}), **keys}
        return keys

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.window and self.window[0] >= self.window[1]:
            raise ValueError("give task.window as [lowest, highest]")
        if self.layout is not None:
            named = [each for each in PLACEHOLDER.findall(self.layout) if each != "*"]
            if "{class}" not in named or len(set(named)) != self.layout.count("{"):
                raise ValueError("task.layout needs {class}, and may have {site}, {split} and {patient}, each once")
        return self

    @property
    def is_checked(self) -> bool:
        """Whether findings can stop the run. A stored run that began without the checks goes on without them."""
        return self.accept is not None

    @property
    def is_pretrained(self) -> bool:
        return self.model == "pretrained"

    @property
    def has_shape(self) -> bool:
        """Whether the keys say all that is needed to build the model for the user's own images, without any data."""
        return bool(self.classes and (self.is_pretrained or (self.size and self.channels)))

    def require_no_idle_key(self) -> None:
        """Refuse a key that would have no effect beside the others."""
        is_own = self.dataset in OWN_DATASETS
        rules = [
            (("repository", "columns"), self.dataset == "huggingface", "task.dataset=huggingface"),
            ((*self.reading_keys, "layout"), self.dataset == "folder", "task.dataset=folder"),
            (("classes", "channels"), is_own, "task.dataset=folder"),
            (("size",), is_own or self.is_pretrained, "task.dataset=folder"),
            (("pretrained",), self.is_pretrained, "task.model=pretrained"),
            (("head_only", "freeze_batchnorm"), self.is_pretrained, "task.pretrained"),
        ]
        for keys, applies, needed in rules:
            for key in keys:
                if not applies and getattr(self, key) not in (None, {}):
                    raise UsageError(f"task.{key} needs {needed}. Set that, or drop the key.", code="idle-key")

    @property
    def folder(self) -> Path:
        if self.path is None:
            raise UsageError(
                f"task.dataset = {self.dataset!r} needs task.path. Set it to the folder with the data.",
                code="missing-key",
            )
        return self.path

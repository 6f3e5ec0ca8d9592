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
LABEL_KEYS = ("label_columns", "label_separator", "missing_labels")  # they decide what is read from a table of labels
_OF_THE_FILES = frozenset({"download", "layout", "image_column", "site_column", "encoding", "sheet"})
_OF_A_TABLE = ("image_column", "provider_column", "site_column", "split_column", "encoding", "sheet")


class ImageKeys(Task):
    """The keys under `[task]` for image classification, and which of them a real site decides."""

    site_keys: ClassVar[frozenset[str]] = _OF_THE_FILES | {"providers", "repository", "provider_column", "split_column"}
    machine_keys: ClassVar[frozenset[str]] = _OF_THE_FILES
    keys_covered_by_leak: ClassVar[frozenset[str]] = frozenset({"accept"})  # which is filled in, but not from the data
    pretrained_keys: ClassVar[frozenset[str]] = frozenset({"pretrained"})
    split_keys: ClassVar[frozenset[str]] = frozenset({"test_share"})
    reading_keys: ClassVar[tuple[str, ...]] = ("window", "background", "test_share")

    dataset: Literal["digits", "mnist", "fashion-mnist", "emnist", "cifar10", "cifar100", "folder", "huggingface"] = (
        Field("digits", description="`folder` reads your own images, and `huggingface` a data set of that library.")
    )
    download: bool = Field(False, description="Fetch a missing benchmark into `path`.")
    split: benchmarks.EmnistSplit = Field("balanced", description="`emnist`: which of its label sets.")
    model: Literal[models.Name, "pretrained"] = Field(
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
    labels_path: Path | None = Field(None, description="`folder`: a table with the labels, in place of class folders.")
    label_columns: tuple[str, ...] | None = Field(
        None, min_length=1, description="That table's column of classes, or its columns of 1 and 0 for several labels."
    )
    label_separator: str | None = Field(None, min_length=1, description="What parts several labels in one cell.")
    missing_labels: tuple[str, ...] | None = Field(None, description="Further cells that mean unknown, such as `-1`.")
    multi_label: bool | None = Field(None, description="Whether an image can have several classes. Unset: found.")
    image_column: str | None = Field(None, description="That table's column that names the files. Unset: found.")
    provider_column: str | None = Field(None, description="That table's column that names the patients.")
    site_column: str | None = Field(None, description="That table's column that names the sites.")
    split_column: str | None = Field(None, description="That table's column with `train`, `val` or `test`.")
    encoding: str | None = Field(None, description="That table's encoding, such as `cp1251`. Unset: found.")
    sheet: str | None = Field(None, description="That table's sheet, in a workbook. Unset: found.")

    @model_validator(mode="before")
    @classmethod
    def _fill_in_what_follows(cls, keys: Any) -> Any:
        """Give a key the value that the other keys imply, unless it is set."""
        if not isinstance(keys, Mapping):
            return keys
        implied: dict[str, Any] = {}
        if keys.get("pretrained") or keys.get("pretrained_path"):
            implied["model"] = "pretrained"
        if keys.get("label_columns") or keys.get("labels_path") or (implied and keys.get("path")):
            implied["dataset"] = "folder"
        if isinstance(table := keys.get("labels_path"), str | Path):
            implied["path"] = Path(table).parent
        columns = keys.get("label_columns")
        is_one_each = isinstance(columns, list | tuple) and (len(columns) > 1 or keys.get("multi_label"))
        if is_one_each and not keys.get("label_separator"):
            implied["classes"] = columns
        return {**implied, **keys}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.window and self.window[0] >= self.window[1]:
            raise ValueError("give task.window as [lowest, highest]")
        if self.layout is not None:
            named = [each for each in PLACEHOLDER.findall(self.layout) if each != "*"]
            if ("{class}" in named) == bool(self.label_columns) or len(set(named)) != self.layout.count("{"):
                raise ValueError(
                    "task.layout may have {site}, {split} and {patient} once each, and has {class} unless a table does"
                )
        if self.label_columns and self.is_multi_label:
            if self.label_separator and len(self.label_columns) > 1:
                raise ValueError("task.label_separator needs one column in task.label_columns")
            if not self.label_separator and sorted(self.classes or ()) != sorted(set(self.label_columns)):
                raise ValueError("the labels are task.label_columns, so list each once, and drop task.classes")
        return self

    @property
    def is_checked(self) -> bool:
        """Whether findings can stop the run. A stored run that began without the checks goes on without them."""
        return self.accept is not None

    @property
    def values_needing_consent(self) -> Mapping[str, Any]:  # type: ignore[override]
        """The values that a real site's own file must repeat. So no server chooses a column of the site's table."""
        labels = {key: getattr(self, key) for key in LABEL_KEYS if getattr(self, key) is not None}
        return {"subfolders": "plain", "other_classes": "skip", **labels}

    def missing_declarations(self) -> str:
        if self.label_columns and self.labels_path is None:
            return "task.labels_path: the study takes its labels from a table, which the site's own file must name"
        return ""

    def columns_read(self) -> list[str] | None:
        return list(self.label_columns) if self.label_columns else None

    @property
    def is_multi_label(self) -> bool:
        return bool(self.multi_label or self.label_separator or len(self.label_columns or ()) > 1)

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
            (
                (*self.reading_keys, "layout", "labels_path", *LABEL_KEYS),
                self.dataset == "folder",
                "task.dataset=folder",
            ),
            ((*_OF_A_TABLE, *LABEL_KEYS), bool(self.label_columns), "task.label_columns"),
            (("multi_label",), bool(self.label_columns) or self.dataset == "huggingface", "task.label_columns"),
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

"""Mapping the values in users' mask files to class numbers, by one rule for every format, and predictions back."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from umbel.common.errors import UsageError
from umbel.data.folders import Remarks, some
from umbel.data.images import WHITE, Page, is_lossy, read_pages
from umbel.tasks.segmentation.scans import Reader, Scan, read_volume, stacked

Label = int | str  # a number, or a colour as "#rrggbb"
MAX_CLASSES = 1000
_AS_PNG = "Save the originals as opaque PNG, with a number for each class."
_COLOUR = 1 << 40  # a pixel's "code" is its grey value, or this offset plus its 24-bit RGB colour
_NOISE = 6  # levels by which JPEG's pixels differ within a flat region
_NEAR = 24  # in a lossy mask, two levels this close count as the same label
_FEW_GRADES = 5  # masks that each count 0, 1, 2... to ends of their own beyond this number the objects
_BORDER_SHARE = 0.9  # a value that fills the border of a larger share of the masks is probably the background
_SMALL = 64  # if all other labels are below this, 255 is proposed as void, and not as a class


@dataclass(frozen=True)
class Mask:
    """A mask file's contents before they are mapped to classes: one number per voxel, even for a colour."""

    path: Path
    grid: Scan
    values: NDArray[Any]  # slice, row, column
    cleaned: NDArray[Any] | None = None  # `values` without soft edges and compression noise, if the mask has any
    indices: NDArray[Any] | None = None  # the indices into a grey palette, if they differ from `values`
    palette: dict[int, int] | None = None  # the index of each colour, if its values are those of a coloured palette


@dataclass(frozen=True)
class Labelling:
    """The mapping between mask values and class numbers.

    `labels` has each class's mask value, the background's first; without `labels`, a value is its own class number. The
    `void` value, which is neither trained on nor scored, maps to the number after the last class.
    """

    classes: int
    labels: Sequence[Label] | None
    void: int | None

    @property
    def dtype(self) -> type:
        highest = self.classes if self.void is None else self.classes + 1
        return np.uint8 if highest < 256 else np.uint16

    @property
    def names(self) -> list[str]:
        return list(map(str, self.labels or range(self.classes + 1)))

    def classes_of(self, mask: Mask, remarks: Remarks) -> NDArray[Any]:
        """Return each voxel's class number, or raise `UsageError` if the mask has a value that stands for no class."""
        numbers = {code: number for number, code in enumerate(map(_code, self.labels or range(self.classes + 1)))}
        if self.void is not None:
            numbers[self.void] = self.classes + 1
        first = mask.values if self.labels or mask.indices is None else mask.indices
        for values in (first, mask.values, mask.cleaned):
            if values is None:
                continue
            present = _distinct(values)
            own = numbers
            if set(present) <= {0, WHITE} and 1 in numbers and self.void != WHITE and WHITE not in (self.labels or ()):
                own = numbers | {WHITE: numbers[1]}
                if WHITE in present and self.classes > 1:
                    remedy = "Save them with their class's value."
                    remarks.add("mask(s) have 255, which would be read as 1", mask.path, "white-as-one", remedy)
            if values is mask.cleaned:
                within = _NEAR if self.labels else 0
                own = {code: own[near] for code in present if (near := _nearest(code, own, within)) is not None}
            if not (unlisted := [code for code in present if code not in own]):
                if values is mask.cleaned:
                    kind = "soft-masks" if self.classes > 1 else "soft-binary-masks"
                    remarks.add("mask(s) have soft edges or noise, and take the nearest labels", mask.path, kind)
                classes: NDArray[Any] = np.zeros(values.shape, self.dtype)
                for code in present:
                    classes[values == code] = own[code]
                return classes
        allowed = f"task.labels has {some(self.labels)}" if self.labels else f"task.classes allows 0 to {self.classes}"
        raise UsageError(
            f"{mask.path} has the label {_label(unlisted[-1])}, and {allowed}. "
            "List every mask value in task.labels, or set task.void.",
            code="unknown-label",
        )

    def values_of(self, classes: NDArray[Any]) -> NDArray[Any]:
        """Convert predicted class numbers to the training masks' values. Colour labels add a last axis for RGB."""
        if not self.labels:
            return classes
        codes = list(map(_code, self.labels))
        if max(codes) >= _COLOUR:
            return np.array(list(map(_colour, codes)), np.uint8)[classes]
        return np.array(codes, np.result_type(*map(np.min_scalar_type, codes)))[classes]


def read_mask(path: Path, reader: Reader) -> Mask:
    remarks = reader.remarks
    if reader.is_volume(path):
        scan = read_volume(path, reader.axis)
        return Mask(path, scan, _from_channels(_as_integers(scan.slices, path), path, remarks))
    pages = list(read_pages(path))
    grid = stacked(path, [page.values for page in pages])
    if pages[0].white_is_zero:
        remarks.add("mask(s) are stored with white as 0, and would be inverted", path, "inverted-mask", _AS_PNG)
    if pages[0].values.dtype != np.uint8:
        values = _as_integers(grid.slices, path)
        if (values != values[:, :1]).any():
            raise UsageError(f"{path} has colours of over 8 bits. {_AS_PNG}", code="deep-colours")
        return Mask(path, grid, values[:, 0])
    indices = [page.indices for page in pages if page.indices is not None]
    if len(indices) == len(pages) and not pages[0].grey_palette:
        used, places = np.unique(indices, return_index=True)
        shown = _codes(np.stack([page.values for page in pages])).reshape(-1)[places]
        return Mask(path, grid, np.stack(indices), palette=dict(zip(shown.tolist(), used.tolist(), strict=True)))
    colours = np.stack([_painted(page) for page in pages])
    if any(map(_loses_paint, pages, colours)):
        remarks.add("mask(s) have black or faint paint, which would be background", path, "paint-lost", _AS_PNG)
    mask = Mask(path, grid, _codes(colours))
    if len(indices) == len(pages) and not np.array_equal(indices, mask.values):
        mask = replace(mask, indices=np.stack(indices))
    lossy = is_lossy(path)
    if lossy and 0 < colours.max() < _NEAR:
        remarks.add("mask(s) are JPEG or as lossy, which blurs labels as close as theirs", path, "lossy-mask", _AS_PNG)
    return replace(mask, cleaned=_snapped_to_labels(colours, mask.values, lossy=lossy))


def find_labels(paths: Iterable[Path], reader: Reader, *, void: int | None, classes: int | None) -> dict[str, Any]:
    """Find the settings `task.classes`, `task.labels` and `task.void` from the masks, given those that are set.

    Where the values can be read in two ways, the likelier is returned, and is noted as a finding that proposes it. The
    labels are None if each value is its own class number.
    """
    found: set[int] = set()
    soft: Counter[int] = Counter()
    plain = True
    borders: Counter[int] = Counter()  # for each value, the number of masks in whose border it is the commonest
    palettes: dict[int, int] = {}
    sets: set[tuple[int, ...]] = set()  # the distinct values of each mask
    for path in paths:
        mask = read_mask(path, reader)
        values = mask.values if mask.cleaned is None else mask.cleaned
        sets.add(present := tuple(code for code in _distinct(values) if code != void))
        (found if mask.cleaned is None else soft).update(present)
        borders[_border_value(values)] += 1
        if any(palettes.setdefault(colour, index) != index for colour, index in (mask.palette or {}).items()):
            reader.remarks.add("mask(s) number a palette's colours in another order", path, "palettes-differ", _AS_PNG)
        plain = plain and mask.cleaned is None and mask.indices is None
        if len(found) > MAX_CLASSES + 1:
            problem = f"With {path} the masks have over {MAX_CLASSES} values. Are the images among them?"
            raise UsageError(problem, code="too-many-classes")
        if any(colour >= _COLOUR and colour in found for colour in palettes):
            problem = f"With {path}, some masks have a palette and others have its colours. Save them all alike."
            raise UsageError(problem, code="palette-and-colours")
    for code, _ in soft.most_common():
        if _nearest(code, found) is None:
            found.add(code)
    ground, count = borders.most_common(1)[0]
    if classes and found <= set(range(classes + 1)):  # the user has said how many there are, so each value is its class
        labels, doubt = list(map(_label, range(classes + 1))), ""
    else:
        ground = 0 if ground == void else _nearest(ground, found) or 0
        labels, void, doubt = _likeliest(found, sets, ground, count > _BORDER_SHARE * borders.total(), void)
    if doubt:
        and_void = "" if void is None else f" and task.void = {void}"
        remedy = f"If the first of these is the background, set task.labels = {json.dumps(labels)}{and_void}."
        values_text = some(list(map(_label, sorted(found))))
        reader.remarks.add(f"set of mask values is unclear, as {doubt}", values_text, "unclear-labels", remedy)
    are_classes = classes not in (None, len(labels) - 1) or (plain and labels == list(range(len(labels))))
    return {"classes": len(labels) - 1, "labels": None if are_classes else tuple(labels), "void": void}


def _likeliest(
    found: set[int], sets: set[tuple[int, ...]], ground: int, fills_borders: bool, void: int | None
) -> tuple[list[Label], int | None, str]:
    """Return the likeliest labels and void value for the values `found`, and why another reading fits, if one does.

    `sets` has each mask's values, and `ground` is the commonest value along their edges.
    """
    are_small = max(found - {WHITE}, default=0) < _SMALL
    first = ground if fills_borders or 0 not in found else 0
    doubt = ""
    if min(found, default=0) < 0 or (WHITE in found and found - {0, WHITE} and (0 in found or are_small)):
        doubt = "255 or a negative value may be a class, the background or void"
        if 1 in found and are_small and all(set(each) <= {0, WHITE} for each in sets if WHITE in each):
            found = found - {WHITE}  # a black and white mask is 0 and 1
        elif void is None and 0 in found and (min(found) < 0 or are_small):
            void, first = min(found) if min(found) < 0 else WHITE, 0
    elif len(sets) > 2 and len(found) > _FEW_GRADES + 1 and all(each == tuple(range(len(each))) for each in sets):
        doubt = "they may number each image's objects, which must be saved with one value for each class"
    elif first != 0 and (0 in found or not fills_borders):
        doubt = "black is not what surrounds the objects"
    return [_label(code) for code in (first, *sorted(found - {first, void}))], void, doubt


def _border_value(values: NDArray[Any]) -> int:
    """Return the commonest value along the edges of the slices."""
    edges = np.concatenate([values[:, [0, -1]].ravel(), values[:, :, [0, -1]].ravel()])
    distinct, counts = np.unique(edges, return_counts=True)
    return int(distinct[counts.argmax()])


def _as_integers(values: NDArray[Any], path: Path) -> NDArray[Any]:
    if values.dtype.kind != "f":
        return values
    values = np.nan_to_num(values, nan=0, posinf=0, neginf=0)
    if np.abs(values - values.round()).max() > 0.01:
        raise UsageError(
            f"{path} holds fractions, so it is no mask. Resample masks by nearest neighbour.", code="fractional-mask"
        )
    return values.round().astype(np.int64 if np.abs(values).max() >= 2**15 else np.int16)


def _from_channels(values: NDArray[Any], path: Path, remarks: Remarks) -> NDArray[Any]:
    """Reduce a mask volume's channels to one label per voxel. One-hot masks may have a background channel or not."""
    if not (values != values[:, :1]).any():
        return values[:, 0]
    on = values != 0
    counts = on.sum(1, dtype=np.uint16)
    if counts.max() > 1 or len(_distinct(values)) > 2:
        remedy = "Save them with one class for each voxel."
        remarks.add("mask(s) have channels that overlap, and only the first is read", path, "masks-overlap", remedy)
        return values[:, 0]
    labels = on.argmax(1).astype(np.uint16)
    return labels if counts.min() else labels + counts


def _painted(page: Page) -> NDArray[np.uint8]:
    """Return a mask image's colours with transparent pixels as black. If that is all black, opaque pixels are white."""
    if page.alpha is None:
        return page.values
    painted = page.alpha >= page.alpha.max() / 2 if page.alpha.any() else page.alpha > 0
    values = page.values * painted
    return values if values.any() else np.broadcast_to(painted, values.shape) * np.uint8(WHITE)


def _loses_paint(page: Page, colours: NDArray[np.uint8]) -> bool:
    """Return whether a mask image has a visible region, wider than a soft edge, that `colours` has as background."""
    if page.alpha is None:
        return False
    lost = (page.alpha[..., 0] > 0) & ~colours.any(-1)
    return bool(ndimage.binary_erosion(lost, np.ones((3, 3))).any())


def _snapped_to_labels(colours: NDArray[np.uint8], codes: NDArray[Any], *, lossy: bool) -> NDArray[Any] | None:
    """Undo lossy compression or smooth resizing of a mask, by snapping each pixel to the nearest true label.

    The true labels are the values that fill flat regions. Return None if the mask needs no such repair.
    """
    present = _distinct(codes)
    if len(present) < (2 if lossy else 5) or colours.max() < _NEAR:
        return None
    size = (1, 3, 3, 1)
    spread = (ndimage.maximum_filter(colours, size) - ndimage.minimum_filter(colours, size)).max(-1)
    flat, counts = np.unique(codes[spread <= _NOISE], return_counts=True)
    levels: list[int] = []
    for code in flat[np.argsort(-counts, kind="stable")].tolist() or [0]:
        if _nearest(code, levels) is None:
            levels.append(code)
    furthest = max(present, key=lambda code: _distance(code, levels[0]))
    if len(levels) == 1 and _distance(furthest, levels[0]) > _SMALL:
        levels.append(furthest)  # the label of a shape too thin to be flat anywhere
    if not lossy:
        exact = _distinct(codes[spread == 0])
        between = [code for code in present if code not in exact and _distance(code, 0) > _NEAR]
        if len(between) < 3 or any(min(_distance(code, level) for level in levels) > _NOISE for code in exact):
            return None
    distinct, places = np.unique(codes, return_inverse=True)
    gaps = np.array([_colour(code) for code in distinct.tolist()])[:, None] - np.array(list(map(_colour, levels)))
    return np.array(list(map(_level_before_jpeg, levels)))[np.square(gaps).sum(2).argmin(1)][places].reshape(
        codes.shape
    )


def _level_before_jpeg(code: int) -> int:
    """Return the colour that a mask probably had before JPEG, by snapping to 0, 255 or pure grey where it is close."""
    parts = [0 if part < _NEAR / 2 else WHITE if part > WHITE - _NEAR else part for part in _colour(code)]
    return parts[1] if max(parts) - min(parts) <= _NOISE else _code("#" + bytes(parts).hex())


def _codes(colours: NDArray[np.uint8]) -> NDArray[Any]:
    grey = (colours == colours[..., :1]).all(-1)
    if grey.all():
        return colours[..., 0]
    return np.where(grey, colours[..., 0], _COLOUR + colours.astype(np.int64) @ [1 << 16, 1 << 8, 1])


def _distinct(values: NDArray[Any]) -> list[int]:
    return np.unique(values).tolist()


def _code(label: Label) -> int:
    if isinstance(label, int):
        return label
    red, green, blue = bytes.fromhex(label[1:])
    return red if red == green == blue else _COLOUR + int(label[1:], 16)


def _label(code: int) -> Label:
    return f"#{code - _COLOUR:06x}" if code >= _COLOUR else code


def _colour(code: int) -> tuple[int, ...]:
    return tuple((code - _COLOUR).to_bytes(3)) if code >= _COLOUR else (code,) * 3


def _distance(first: int, second: int) -> int:
    return max(abs(ours - theirs) for ours, theirs in zip(_colour(first), _colour(second), strict=True))


def _nearest(code: int, others: Iterable[int], within: int = _NEAR) -> int | None:
    near = min(others, key=lambda other: _distance(code, other), default=None)
    return near if near is not None and _distance(code, near) <= within else None

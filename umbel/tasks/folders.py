"""Reading users' folders and pictures, in the same way for every task."""

import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import ExifTags, Image, ImageOps

from umbel.common.errors import UsageError

LITTER = ("thumbs.db", "desktop.ini")  # Windows doesn't hide these with a dot
PICTURE_ENDINGS = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")


def visible(folder: Path) -> list[Path]:
    """List `folder` in the same order on every machine, without hidden files and macOS's `__MACOSX`."""
    try:
        return sorted((path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX"))), key=name_of)
    except OSError as error:
        raise UsageError(f"Can't read {folder}: {error.strerror}.") from None


def subfolders(folder: Path) -> list[Path]:
    return [path for path in visible(folder) if path.is_dir()]


def subfolder(folder: Path, name: str) -> Path | None:
    """Return the subfolder called `name` in any letter case, or None if there is none."""
    return next((path for path in visible(folder) if path.name.lower() == name.lower() and path.is_dir()), None)


def files_below(path: Path, endings: tuple[str, ...]) -> Iterator[Path]:
    if path.is_dir():
        for child in visible(path):
            yield from files_below(child, endings)
    elif path.name.lower().endswith(endings):
        yield path


def name_of(path: Path) -> str:
    return unicodedata.normalize("NFC", path.name)  # macOS stores accents apart from their letters


@contextmanager
def open_picture(path: Path) -> Iterator[Image.Image]:
    """Open a picture and turn it upright, whichever way the camera was held."""
    with _opened(path) as image:
        yield ImageOps.exif_transpose(image)


def picture_size(path: Path) -> tuple[int, int]:
    """Return a picture's upright width and height, without decoding it."""
    with _opened(path) as image:
        on_its_side = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (image.height, image.width) if on_its_side else image.size


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UsageError(f"{path} is not a readable image ({error}). Replace or remove it.") from None

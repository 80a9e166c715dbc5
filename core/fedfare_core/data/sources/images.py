"""A folder with a folder of images for each class, or `train` and `test` folders of that form."""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from fedfare_core.data import limits
from fedfare_core.data.samples import Indices, Names, Samples, Source
from fedfare_core.data.sources.arrays import ArrayFeatures
from fedfare_core.data.text import tidy
from fedfare_core.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow may try these decoders only: some of its others run outside programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
_SUFFIXES |= {".pgm", ".ppm", ".pbm"}
_UNREAD_SUFFIXES = {".heic", ".heif", ".avif", ".svg", ".dcm"}
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir")
_TRAIN, _TEST = ("train", "training"), ("test", "testing", "val", "valid", "validation")
_ORIENTATION = 0x0112
_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B")


def image_files(folder: Path) -> list[Path]:
    """The images in the folder's subfolders, by path, without what operating systems leave."""
    found = [
        file
        for subfolder in _subfolders(folder)
        for file in subfolder.rglob("*")
        if file.suffix.lower() in _SUFFIXES | _UNREAD_SUFFIXES
        and not any(_is_litter(part) for part in file.relative_to(subfolder).parts)
    ]
    return sorted(found, key=lambda file: [tidy(part) for part in file.parts])


def read_images(folder: Path) -> Source:
    subfolders = {each.name.lower(): each for each in _subfolders(folder)}
    train = next((subfolders[name] for name in _TRAIN if name in subfolders), None)
    # A class may be called train, but then it holds images, not folders of them.
    if train is None or not set(subfolders) <= {*_TRAIN, *_TEST} or not image_files(train):
        return Source(_samples(folder))
    test = next((subfolders[name] for name in _TEST if name in subfolders), None)
    return Source(_samples(train), _samples(test) if test else None)


def _samples(folder: Path) -> Samples:
    files = image_files(folder)
    if not files:
        raise InputError(f"{folder} has no folders of images. Give each class a folder.")
    (width, height), grey = _survey(files)

    def take(rows: Indices) -> NDArray[np.uint8]:
        return np.stack([_pixels(files[row], grey, (width, height)) for row in rows])

    def place(row: int) -> str:
        return str(files[row])

    classes = Names.of([tidy(file.relative_to(folder).parts[0]).strip() for file in files])
    return Samples(ArrayFeatures(str(folder), take, place), classes, "y", place)


def _survey(files: list[Path]) -> tuple[tuple[int, int], bool]:
    """The usual size, and whether all images are grey, from their headers alone."""
    sizes: Counter[tuple[int, int]] = Counter()
    grey, pixels = True, 0
    for file in files:
        with _opened(file) as image:
            # To look for EXIF data beyond a PNG's header, Pillow would decode the image.
            at_hand = image.format != "PNG" or "exif" in image.info
            turned = at_hand and image.getexif().get(_ORIENTATION) in (5, 6, 7, 8)
            sizes[(image.height, image.width) if turned else image.size] += 1
            grey &= image.mode in _GREY_MODES
            area, channels = image.width * image.height, 1 if grey else 3
        pixels += area
        limits.check_count(str(file), area * channels, limits.MAX_SAMPLE_VALUES, "values")
        limits.check_size(str(file.parents[1]), pixels * channels, limits.MAX_ARRAY_BYTES)
    return sizes.most_common(1)[0][0], grey


def _pixels(file: Path, grey: bool, size: tuple[int, int]) -> NDArray[np.uint8]:
    from PIL import ImageOps

    with _opened(file) as stored:
        image = ImageOps.exif_transpose(stored) or stored
        if image.size != size:
            raise InputError(
                f"{file} is {image.width} × {image.height} pixels, and most images beside it are "
                f"{size[0]} × {size[1]}. Resize them all to one size."
            )
        if image.mode.startswith("I"):  # Sixteen bits, which Pillow's conversion would clip.
            plane = (np.asarray(image) >> 8).astype(np.uint8)
        elif grey:
            plane = np.asarray(image.convert("L"))
        else:
            return np.asarray(image.convert("RGBA"))[:, :, :3].transpose(2, 0, 1)
    return np.repeat(plane[None], 1 if grey else 3, axis=0)


@contextmanager
def _opened(file: Path) -> Iterator["Image"]:
    from PIL import Image, UnidentifiedImageError

    try:
        with warnings.catch_warnings(action="ignore"), Image.open(file, formats=_FORMATS) as image:
            yield image
    except Image.DecompressionBombError:
        raise InputError(
            f"{file} is past the limit of {limits.MAX_SAMPLE_VALUES:,} values. Make it smaller."
        ) from None
    except (OSError, SyntaxError, ValueError) as error:
        cause = "" if isinstance(error, UnidentifiedImageError) else f": {error}"
        raise InputError(
            f"{file} cannot be read as an image{cause}. Save it as PNG or JPEG, or remove it."
        ) from None


def _subfolders(folder: Path) -> list[Path]:
    return [each for each in folder.iterdir() if each.is_dir() and not _is_litter(each.name)]


def _is_litter(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_FOLDERS

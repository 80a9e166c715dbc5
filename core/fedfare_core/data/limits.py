"""How much data Fedfare takes. docs/data.md states each limit."""

from fedfare_core.errors import InputError

GIB = 2**30
MAX_ARRAY_BYTES = 8 * GIB  # One array, unpacked or prepared. Arrays are streamed through the disk.
MAX_TABLE_BYTES = 1 * GIB  # A table is held in memory while it is prepared.
MAX_TABLE_CELLS = 100_000_000
MAX_TABLE_FEATURES = 20_000
MAX_CATEGORIES = 1_000
MAX_CLASSES = 100_000
MAX_IMAGE_PIXELS = 4096 * 4096


def check_size(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise InputError(
            f"{what} takes {size / GIB:,.1f} GiB unpacked, and the limit is {limit // GIB} GiB. "
            "Use a part of the data."
        )

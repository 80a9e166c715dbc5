"""Text files, in whatever encoding and with whatever line ends they were saved."""

import codecs
import gzip
import io
import string
import unicodedata
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from fedfare_core.data import limits
from fedfare_core.errors import InputError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# A byte that is not UTF-8 is read as Windows-1252, so rows pasted together from both still work.
_MENDED = {0xDC00 + byte: bytes([byte]).decode("cp1252", "replace") for byte in range(128, 256)}
_MENDED |= dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f"), "")
_MENDED |= dict.fromkeys(map(ord, "\xa0\u2009\u202f"), " ")
# Full-width letters and numbers. Not the comma, which would become a separator.
_MENDED |= {ord(plain) + 0xFEE0: plain for plain in string.ascii_letters + string.digits + "+-.%"}


@contextmanager
def unpacked(file: Path) -> Iterator[IO[bytes]]:
    """The file's bytes. Gzip is told by content, since browsers unpack a file and keep its name."""
    try:
        with file.open("rb") as stream:
            packed = stream.peek(2)[:2] == b"\x1f\x8b"
            yield cast(IO[bytes], gzip.GzipFile(fileobj=stream)) if packed else stream
    except EOFError:
        raise InputError(f"{file} is truncated. Copy or download it again.") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{file} is damaged: {error}. Copy or download it again.") from None


def check_and_count_lines(file: Path) -> int:
    """About how many lines the file has. Refuses one past the limits, before it is parsed."""
    limits.check_size(str(file), file.stat().st_size, limits.MAX_TABLE_BYTES)
    size = count = 0
    with unpacked(file) as stream:
        while chunk := stream.read(2**20):
            size, count = size + len(chunk), count + (chunk.count(b"\n") or chunk.count(b"\r"))
            limits.check_size(str(file), size, limits.MAX_TABLE_BYTES)
            limits.check_count(str(file), count, limits.MAX_ROWS, "lines or more")
    return count


def lines(file: Path) -> Iterator[str]:
    """Each line, ending in \\n unless it is the last."""
    with unpacked(file) as stream:
        encoding = _encoding(stream.read(1024), file)
        stream.seek(0)
        errors = "surrogateescape" if encoding == "utf-8" else "replace"
        with io.TextIOWrapper(stream, encoding, errors) as text:
            while line := text.readline(limits.MAX_LINE_CHARACTERS):
                if len(line) == limits.MAX_LINE_CHARACTERS:
                    raise InputError(
                        f"{file} has a line past the limit of {len(line):,} characters. "
                        "Save it with one row a line."
                    )
                yield tidy(line).replace("\0", "").rstrip("\x1a")  # Old programs pad with these.


def tidy(text: str) -> str:
    """One spelling for text that looks the same."""
    return text if text.isascii() else unicodedata.normalize("NFC", text.translate(_MENDED))


def _encoding(start: bytes, file: Path) -> str:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 4 and min(even, odd) < len(start) / 50:
        return "utf-16-be" if even > odd else "utf-16-le"
    if start.rstrip(b"\0").count(0) > 3 or start.startswith(b"PK\x03\x04"):
        raise InputError(f"{file} is not text. If it is a spreadsheet, save it as CSV.")
    return "utf-8"

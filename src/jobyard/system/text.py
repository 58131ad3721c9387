"""Read text files as people really save them."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO, TextIOWrapper
from json import detect_encoding
from typing import BinaryIO, Final

from jobyard.model.errors import JobyardError
from jobyard.model.units import format_size

LARGEST_FILE: Final = 1 << 30
OPENING: Final = 1 << 18


class WrongEncoding(JobyardError):
    pass


def read_text(path: str, largest: int = LARGEST_FILE, encoding: str | None = None) -> str:
    with _opened(path) as file:
        return read_stream(file, path, largest, encoding)


def read_opening(path: str) -> str:
    """Enough of any file to tell its kind. Its format reports what is wrong with it."""
    with _opened(path) as file:
        return _decode(file.read(OPENING), errors="replace")


def read_stream(
    stream: BinaryIO, name: str, largest: int = LARGEST_FILE, encoding: str | None = None
) -> str:
    data = bytearray()
    while chunk := stream.read(1 << 20):
        data += chunk
        if len(data) > largest:
            raise JobyardError(f"it is larger than {format_size(largest)}", "Split it.", name)
    try:
        text = _decode(data, encoding)
    except UnicodeDecodeError as error:
        line = _decode(error.object[: error.start], encoding, "replace").count("\n") + 1
        raise WrongEncoding(
            f"this is not {encoding or 'UTF-8'} text", "Save it as UTF-8.", f"{name}:{line}"
        ) from None
    if (position := text.find("\0")) >= 0:
        line = text.count("\n", 0, position) + 1
        raise JobyardError("this is not text", "Save it as plain UTF-8.", f"{name}:{line}")
    return text


def _decode(data: bytes | bytearray, encoding: str | None = None, errors: str = "strict") -> str:
    """Turn a file's bytes into text.

    Any form of Unicode, with any line ends. Code pages cannot be told apart, so need a name.
    """
    return TextIOWrapper(BytesIO(data), encoding or detect_encoding(data), errors).read()


@contextmanager
def _opened(path: str) -> Iterator[BinaryIO]:
    try:
        with open(path, "rb") as file:
            yield file
    except OSError as error:
        raise JobyardError(f"cannot read it: {error.strerror}", "Check the name.", path) from None


def retyping(line: str) -> str:
    """The remedy for what was pasted from a page, and looks right."""
    pasted = re.search(r"[^\S \t]|[\u200b\u2018-\u201d]", line)
    return f"Retype the line with plain spaces and quotes: it has {pasted[0]!a}." if pasted else ""


def check_name(text: str) -> str:
    """Refuse a path or an id that could not be stored or passed to a command."""
    if text.isascii() and "\0" not in text:
        return text
    if "\0" in text or any("\ud800" <= character <= "\udfff" for character in text):
        raise JobyardError(f"{text!a} is not valid UTF-8 text", "Rename it.")
    return text


def plain(text: str) -> str:
    """Convert to a plain `str`, since the store takes no subclass, such as NumPy's."""
    return text if type(text) is str else "".join(text)


def warn(place: str, text: str) -> None:
    """Report what is probably a mistake, but cannot change a result."""
    print(f"warning: {place}: {text}", file=sys.stderr)

"""Read text files as people really save them."""

from __future__ import annotations

import codecs
import re
import sys
from typing import BinaryIO, Final

from jobyard.model.errors import JobyardError
from jobyard.model.units import format_size

LARGEST_FILE: Final = 1 << 30


def read_text(path: str, largest: int = LARGEST_FILE, fallback: str = "") -> str:
    try:
        with open(path, "rb") as file:
            return read_stream(file, path, largest, fallback)
    except OSError as error:
        raise JobyardError(f"cannot read it: {error.strerror}", "Check the name.", path) from None


def read_stream(
    stream: BinaryIO, name: str, largest: int = LARGEST_FILE, fallback: str = ""
) -> str:
    """UTF-8, UTF-16 with its mark, or else `fallback`; any kind of line end becomes a newline."""
    data = bytearray()
    while chunk := stream.read(1 << 20):
        data += chunk
        if len(data) > largest:
            raise JobyardError(f"it is larger than {format_size(largest)}", "Split it.", name)
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = _decode(data, "utf-16" if wide else "utf-8-sig", fallback)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise JobyardError(
            "this is not UTF-8 text", "Save it as UTF-8.", f"{name}:{line}"
        ) from None
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if (position := text.find("\0")) >= 0:
        line = text.count("\n", 0, position) + 1
        raise JobyardError("this is not text", "Save it as plain UTF-8.", f"{name}:{line}")
    return text


def _decode(data: bytearray, encoding: str, fallback: str) -> str:
    try:
        return data.decode(encoding)
    except UnicodeDecodeError:
        if not fallback or data.startswith((codecs.BOM_UTF8, codecs.BOM_LE, codecs.BOM_BE)):
            raise
        return data.decode(fallback)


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
    """The store takes no subclass of `str`, such as NumPy's."""
    return text if type(text) is str else "".join(text)


def warn(place: str, text: str) -> None:
    """For what is allowed, but is probably a mistake."""
    print(f"warning: {place}: {text}", file=sys.stderr)

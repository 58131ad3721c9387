"""Small JSON files that carry their format's version, and that appear whole or not at all."""

from __future__ import annotations

import os
from typing import Final, TypeVar

import msgspec

from jobyard.model.errors import JobyardError
from jobyard.system import atomic

_FORMAT: Final = 1


class Document(msgspec.Struct, kw_only=True):
    format: int = _FORMAT


T = TypeVar("T", bound=Document)


def write_document(path: str, document: Document) -> None:
    with open(draft := f"{path}.part", "wb") as file:
        file.write(msgspec.json.encode(document))
        file.flush()
        os.fsync(file.fileno())
    atomic.rename(draft, path)


def read_document(path: str, kind: type[T]) -> T:
    """Read and decode a document.

    Raises `OSError` or `msgspec.DecodeError`, and `JobyardError` for a newer format.
    """
    with open(path, "rb") as file:
        data = file.read()
    try:
        if (found := msgspec.json.decode(data, type=Document).format) > _FORMAT:
            problem = f"this file has format {found}, from a newer Jobyard"
            raise JobyardError(problem, "Upgrade Jobyard.", path)
        return msgspec.json.decode(data, type=kind)
    except (UnicodeError, RecursionError) as error:
        raise msgspec.DecodeError(str(error)) from None

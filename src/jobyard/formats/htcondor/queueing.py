"""The `queue` statement."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator
from itertools import islice
from typing import Final

from msgspec import Struct

from jobyard.formats.htcondor import classads
from jobyard.formats.htcondor.reading import MOST_JOBS, FileReader, Line, lines_of
from jobyard.model.errors import JobyardError

_KEYWORD: Final = re.compile(r"(?:^|(?<=[\s,]))(in|from|matching)(?=$|[\s(\[])", re.I)
_KIND: Final = re.compile(r"(file|dir|any)s?(?=$|[\s(\[])", re.I)
_SLICE: Final = re.compile(r"\[\s*+(-?\d{1,9})?\s*+:\s*+(-?\d{1,9})?\s*+(?::\s*+(\d{1,9})?\s*+)?\]")
_NAME: Final = re.compile(r"[A-Za-z_][\w.]*")
_SEPARATOR: Final = re.compile(r"[ \t]++,?[ \t]*|,[ \t]*")
_FORMS: Final = "Write `queue [COUNT] [NAMES] in|from|matching [SLICE] ITEMS`, or `queue [COUNT]`."


class Queue(Struct, frozen=True):
    count: int  # of jobs for each item
    names: list[str]
    items: list[tuple[int, str]]  # each with its index before slicing
    reads_other_files: bool = False  # its items come from other files

    def rows(self) -> Iterator[dict[str, str]]:
        """The variables of each job."""
        for index, item in self.items if self.count else ():
            # The last name takes the rest of the line.
            fields = _SEPARATOR.split(item, len(self.names) - 1) if self.names[1:] else [item]
            row = dict.fromkeys(self.names, "") | dict(zip(self.names, fields, strict=False))
            for step in range(self.count):
                yield {"row": str(index), "itemindex": str(index), "step": str(step), **row}


def read_queue(text: str, following: Iterator[Line], reader: FileReader, folder: str) -> Queue:
    """Parse the text after the word `queue`. A list in brackets may go on in `following`."""
    if not (keyword := _KEYWORD.search(text)):
        return Queue(_count(text), [], [(0, "")])
    words, names = words_of(text[: keyword.start()]), list[str]()
    while words and _NAME.fullmatch(words[-1]):
        names.append(words.pop().lower())
    form, rest, kind = keyword[1].lower(), text[keyword.end() :].strip(), "any"
    if form == "matching" and (match := _KIND.match(rest)):
        kind, rest = match[1].lower(), rest[match.end() :].lstrip()
    chosen = slice(None)
    if match := _SLICE.match(rest):
        start, stop, step = (int(part) if part else None for part in match.groups())
        chosen, rest = slice(start, stop, step or None), rest[match.end() :].lstrip()
    if not rest:
        raise JobyardError(f"nothing follows `{form}`", _FORMS)
    inline = rest.startswith("(")
    lines = _bracketed(rest[1:], following) if inline else [rest]
    if form == "in":
        items = [word for line in lines for word in words_of(line)]
    elif form == "matching":
        items = _matches([word for line in lines for word in words_of(line)], kind, reader, folder)
    elif inline:
        items = lines
    else:
        path = os.path.join(folder, rest)
        data = reader.output_of(rest[:-1], folder) if rest.endswith("|") else reader.text(path)
        items = [line for line, _ in lines_of(data, rest, comments=False)]
    picked = [(index, items[index]) for index in range(len(items))[chosen][: MOST_JOBS + 1]]
    outside = form == "matching" or (form == "from" and not inline)
    return Queue(_count(" ".join(words)), names[::-1] or ["item"], picked, outside)


def words_of(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _count(text: str) -> int:
    if (count := int(classads.number(text.strip() or "1"))) < 0:
        raise JobyardError(f"queue cannot make {count} jobs", _FORMS)
    return count


def _bracketed(first: str, following: Iterator[Line]) -> list[str]:
    lines = [first.removesuffix(")").strip()]
    if not first.endswith(")"):
        for line, _ in following:
            if line.startswith(")"):
                break
            lines.append(line)
        else:
            raise JobyardError("this list of items never ends", "Put `)` on a line of its own.")
    return list(filter(None, lines))


def _matches(patterns: list[str], kind: str, reader: FileReader, folder: str) -> list[str]:
    found: dict[str, None] = {}
    for pattern in dict.fromkeys(patterns):
        for path in sorted(islice(glob.iglob(pattern, root_dir=folder or None), MOST_JOBS + 1)):
            reader.spend(len(path) * 10)
            is_folder = os.path.isdir(os.path.join(folder, path))
            if kind != ("file" if is_folder else "dir"):
                found[path.rstrip("/") + "/" * is_folder] = None
    return list(found)

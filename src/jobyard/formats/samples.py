"""Sample sheets: CSV and TSV as spreadsheets really save them."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Final

from jobyard.formats.sheet_layout import USUAL_KEYS, Line, folded, read_table
from jobyard.model.context import Values
from jobyard.model.errors import JobyardError, suggest
from jobyard.system.text import WrongEncoding, read_text

_LARGEST: Final = 256 << 20
_LONGEST_FOOTER: Final = 5  # rows
_TOTAL: Final = re.compile(r"(?:grand )?totals?:?|sum|mean|average|\(\d+ rows?\)", re.IGNORECASE)


class Row(Values):
    """One row of a sheet. A column is found in any letter case, and with `_` for its spaces."""

    def __missing__(self, name: str) -> Any:
        for column in self:
            if folded(column) == folded(str(name)):
                return self[column]
        raise NotInSheet(f"the sheet has no column '{name}'", suggest(str(name), self))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]

    def __reduce__(self) -> tuple[Any, ...]:
        return Row, (dict.copy(self),)


class Samples(dict[Any, Row]):
    def __missing__(self, name: object) -> Row:
        raise NotInSheet(f"the sheet has no sample {name!r}", suggest(str(name), map(str, self)))


class NotInSheet(JobyardError, KeyError, AttributeError):
    """A sample or a column was asked for that the sheet lacks."""


def read_samples(
    path: str | os.PathLike[str],
    key: str | Sequence[str] | None = None,
    *,
    encoding: str | None = None,
) -> Samples:
    """Each row of a sheet, by its sample's name. Every cell is text, so `007` stays `007`.

    `key` is the column of names: by default one called sample, id or the like, or else the first.
    With several columns, each name is a tuple. `encoding` is for a sheet that is not Unicode.
    """
    path = os.fspath(path)
    if path.lower().endswith((".xlsx", ".xls", ".ods", ".numbers")):
        raise JobyardError("this is a workbook", "Save the sheet as CSV.", path)
    names = None if key is None else [key] if isinstance(key, str) else list(map(str, key))
    top, below = read_table(_text_of(path, encoding), path, names)
    header, lines = _without_row_names(top, list(below), has_key=names is not None, path=path)
    _check_header(header, f"{path}:{top.number}")
    keys = _key_columns(header, names, f"{path}:{top.number}")
    _check_footer(lines, path)
    samples, places = Samples(), dict[object, str]()
    headings = {folded(name) for name in (*keys, *USUAL_KEYS)}
    for line in lines:
        place = f"{path}:{line.number}"
        row = _row(header, line, place)
        for column in keys:
            if not row[column]:
                remedy = "Fill it in, or delete the row."
                raise JobyardError(f"this row has nothing under '{column}'", remedy, place)
            if "\n" in row[column]:
                raise JobyardError("this name has a line break", "Check the quotes.", place)
        if folded(row[keys[0]]) in headings:
            problem = f"this looks like a header, but differs from that of line {top.number}"
            raise JobyardError(problem, "Keep one header. Start a title with '# '.", place)
        name = row[keys[0]] if isinstance(key, str | None) else tuple(row[k] for k in keys)
        if places.setdefault(name, place) != place:
            remedy = 'Rename one, or name rows by several columns, as in key=("sample", "lane").'
            raise JobyardError(f"{name!r} is already at {places[name]}", remedy, place)
        samples[name] = row
    return samples


def _text_of(path: str, encoding: str | None) -> str:
    try:
        return read_text(path, _LARGEST, encoding)
    except LookupError:
        raise JobyardError(f"{encoding!r} is not an encoding", 'Name one like "cp1252".') from None
    except WrongEncoding as error:
        remedy = (
            'Save it as "CSV UTF-8", or tell read_samples what it is: encoding="cp1252" for '
            'Excel in Western Europe and the Americas, "cp1250" in Central Europe.'
        )
        raise JobyardError(error.problem, remedy, error.place) from None


def _without_row_names(
    top: Line, lines: list[Line], *, has_key: bool, path: str
) -> tuple[list[str], list[Line]]:
    """Drop the unnamed first column of pandas and R, or name it `sample` if it has the samples."""
    header = top.cells
    if lines and top.text.startswith('"') and all(_is_from_r(line, top) for line in lines):
        header = ["", *header]
    if header[0] or not lines or not all(line.cells[0] for line in lines):
        return header, lines
    if has_key or any(folded(name) in USUAL_KEYS for name in header):
        return header[1:], [line._replace(cells=line.cells[1:] or [""]) for line in lines]
    if all(line.cells[0].isdigit() for line in lines):
        raise JobyardError(
            "the first column has no name, and could hold samples or the numbers of rows",
            "Name it sample, or give read_samples the column of names, as key=.",
            f"{path}:{top.number}",
        )
    return ["sample", *header[1:]], lines


def _is_from_r(line: Line, top: Line) -> bool:
    """Whether a row is as R's `write.table` writes it: with a quoted name that has no header."""
    return line.text.startswith('"') and len(line.cells) == len(top.cells) + 1


def _check_header(header: list[str], place: str) -> None:
    seen = set()
    for name in filter(None, header):
        if folded(name) in seen:
            raise JobyardError(f"two columns are named '{name}'", "Rename one.", place)
        seen.add(folded(name))


def _check_footer(lines: list[Line], path: str) -> None:
    """Refuse a total, a label or a sentence at the foot of the table."""
    for above, line in pairwise(lines[-_LONGEST_FOOTER - 1 :]):
        text, first = line.cells[0], lines[0]
        follows_gap = line.number > above.number + above.text.count("\n")
        stands_out = follows_gap or (line is lines[-1] and line.width == 1 < first.width)
        is_sentence = stands_out and " " in text and " " not in first.cells[0]
        if is_sentence or text.endswith(":") or _TOTAL.fullmatch(text):
            raise JobyardError(
                f"'{text[:80]}' could be a sample or a note below the table",
                "Start a note with '# '. Move a sample to the top.",
                f"{path}:{line.number}",
            )


def _key_columns(header: list[str], names: list[str] | None, place: str) -> list[str]:
    columns = {folded(name): name for name in header if name}
    if names is None:
        return [next((columns[k] for k in USUAL_KEYS if k in columns), next(filter(None, header)))]
    for name in names:
        if folded(name) not in columns:
            remedy = suggest(name, columns.values())
            raise JobyardError(f"the sheet has no column '{name}'", remedy, place)
    return [columns[folded(name)] for name in names]


def _row(header: list[str], line: Line, place: str) -> Row:
    if line.text.lstrip(" ").startswith("#"):
        raise JobyardError(
            f"'{line.cells[0][:80]}' could be a value or a row that is commented out",
            "To leave the row out, put a space after the #. To keep it, put the value in quotes.",
            place,
        )
    for index, cell in enumerate(line.cells):
        if cell and not (index < len(header) and header[index]):
            remedy = "Name the column, or put quotes around a value that holds the separator."
            raise JobyardError(f"'{cell[:80]}' is in a column with no name", remedy, place)
    cells = line.cells + [""] * (len(header) - len(line.cells))
    return Row((name, cell) for name, cell in zip(header, cells, strict=False) if name)

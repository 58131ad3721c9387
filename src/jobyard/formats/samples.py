"""Sample sheets: CSV and TSV as spreadsheets really save them."""

from __future__ import annotations

import csv
import io
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, Final

from jobyard.formats.text import read_text
from jobyard.model.context import Values
from jobyard.model.errors import JobyardError, suggest

_LARGEST: Final = 256 << 20
_MOST_TITLE_LINES: Final = 30
_USUAL_KEYS: Final = ("sample", "sample_id", "sample_name", "sampleid", "id", "name")
_PADDING: Final = " \t\n\xa0\u200b\u202f\u3000\ufeff"
_END: Final = "\0"  # a last line, which only an open quote can hide


class Row(Values):
    """A column is found whatever its letter case, and with `_` for its spaces."""

    def __missing__(self, name: str) -> Any:
        for column in self:
            if _folded(column) == _folded(str(name)):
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
    pass


def read_samples(path: str | os.PathLike[str], key: str | Sequence[str] | None = None) -> Samples:
    """Each row of a sheet, by its sample's name. Every cell is text, so `007` stays `007`.

    `key` is the column of names: by default one called sample, id or the like, or else the first.
    With several columns, each name is a tuple.
    """
    path = os.fspath(path)
    if path.lower().endswith((".xlsx", ".xls", ".ods", ".numbers")):
        raise JobyardError("this is a workbook", "Save the sheet as CSV.", path)
    rows = _rows(read_text(path, _LARGEST, fallback="cp1252"), path, _header_pattern(key))
    place, header = next(rows, (path, []))
    _check_header(header, place)
    keys = _key_columns(header, key, place)
    samples, places = Samples(), dict[object, str]()
    for place, cells in rows:
        row = _row(header, cells, place)
        for column in keys:
            if not row[column]:
                remedy = "Fill it in, or delete the row."
                raise JobyardError(f"this row has nothing under '{column}'", remedy, place)
        name = row[keys[0]] if isinstance(key, str | None) else tuple(row[k] for k in keys)
        if places.setdefault(name, place) != place:
            remedy = 'Rename one, or name rows by several columns, as in key=("sample", "lane").'
            raise JobyardError(f"{name!r} is already at {places[name]}", remedy, place)
        samples[name] = row
    return samples


def _header_pattern(key: str | Sequence[str] | None) -> re.Pattern[str]:
    """Finds a line that has the column of names, and so tells the header from a title."""
    names = _USUAL_KEYS if key is None else [key] if isinstance(key, str) else key
    choices = "|".join(re.escape(_folded(str(name))).replace("_", "[ _-]") for name in names)
    return re.compile(rf'(?:^|[,;\t|])[ "]*(?:{choices})[ "]*(?:$|[,;\t|])', re.IGNORECASE)


def _without_title(text: str, header: re.Pattern[str]) -> str:
    """A title is one cell wide, and the rows below it are wider. Line numbers are kept."""
    *lines, rest = (text + "\n").split("\n", _MOST_TITLE_LINES)
    for index, line in enumerate(lines):
        delimiter = _delimiter(line, "")
        if header.search(line) and delimiter in line:
            bare = (
                re.sub(r'"[^"]*"', "", above).strip(delimiter + _PADDING) for above in lines[:index]
            )
            if not any(delimiter in above for above in bare):
                return "\n" * index + "\n".join([*lines[index:], rest])
    return text


def _rows(text: str, path: str, header: re.Pattern[str]) -> Iterator[tuple[str, list[str]]]:
    """Those that are neither blank nor a remark, each with its place."""
    stated = re.match(r'\s*"?sep=(.)"?[,;\t ]*$', text, re.IGNORECASE | re.MULTILINE)
    if stated:
        text = "\n" * stated[0].count("\n") + text[stated.end() :]
    text = _without_title(text, header)
    delimiter = stated[1] if stated else _delimiter(text, path)
    lines = io.StringIO(f"{text}\n{_END}")
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1
    try:
        for cells in reader:
            if cells == [_END]:
                return
            if any(_END in cell for cell in cells):
                break
            cells = [re.sub(r'^="(.*)"$', r"\1", cell.strip(_PADDING)) for cell in cells]
            if any(cells) and not (cells[0] + " ").startswith("# "):
                yield f"{path}:{line}", cells
            line = reader.line_num + 1
    except csv.Error:  # a cell of over 128K
        pass
    raise JobyardError("a quote is left open", "Close it.", f"{path}:{line}")


def _delimiter(text: str, path: str) -> str:
    """The commonest in the header. A name may hold a comma, but hardly a tab."""
    lines = (line for line in io.StringIO(text) if line.strip(_PADDING) and line[:2] != "# ")
    header = re.sub(r'"[^"]*"', "", next(lines, "")).rstrip("\n")
    usual = "\t" if path.lower().endswith((".tsv", ".tab")) else ","
    if "\t" in header and (usual == "\t" or not re.search(r"[,;] *\t|\t *[,;]", header)):
        return "\t"
    return max((usual, ";", ","), key=header.count) if re.search("[,;]", header) else usual


def _check_header(header: list[str], place: str) -> None:
    if not header:
        raise JobyardError("the sheet is empty", "Start it with a row of column names.", place)
    seen = set()
    for name in filter(None, header):
        if _folded(name) in seen:
            raise JobyardError(f"two columns are named '{name}'", "Rename one.", place)
        seen.add(_folded(name))


def _key_columns(header: list[str], key: str | Sequence[str] | None, place: str) -> list[str]:
    columns = {_folded(name): name for name in header if name}
    if key is None:
        return [next((columns[k] for k in _USUAL_KEYS if k in columns), next(filter(None, header)))]
    names = [key] if isinstance(key, str) else list(map(str, key))
    for name in names or [""]:
        if _folded(name) not in columns:
            remedy = suggest(name, columns.values())
            raise JobyardError(f"the sheet has no column '{name}'", remedy, place)
    return [columns[_folded(name)] for name in names]


def _row(header: list[str], cells: list[str], place: str) -> Row:
    for index, cell in enumerate(cells):
        if cell and not (index < len(header) and header[index]):
            remedy = "Name the column, or put quotes around a value that holds the separator."
            raise JobyardError(f"'{cell[:80]}' is in a column with no name", remedy, place)
    cells = cells + [""] * (len(header) - len(cells))
    return Row((name, cell) for name, cell in zip(header, cells, strict=False) if name)


def _folded(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", name).casefold())

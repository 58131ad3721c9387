"""Find the table in the text of a sheet: its separator, its header and its rows."""

from __future__ import annotations

import contextlib
import csv
import io
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator
from itertools import islice
from typing import Final, NamedTuple

from jobyard.model.errors import JobyardError, suggest

USUAL_KEYS: Final = (
    *("sample", "sample_id", "sample_name", "sampleid", "id", "name"),
    *("sample_ids", "sample_names"),
)
# Without a usual key, only words like these tell a header from a first sample.
_COLUMN_WORD: Final = re.compile(
    r"(?:.*[_.])?(?:id|name)|(?:sample|patient|subject|run|file)(?:id|name|s)?|accession|library"
    r"|individual|donor|strain|species|genome|condition|group|treatment|replicate|batch|lane"
    r"|barcode|path|url|(?:fastq|fq|reads?)_?[12]?|bam"
)
_MOST_TITLE_LINES: Final = 200
_PADDING: Final = " \t\n\xa0\u200b\u202f\u3000\ufeff"
_SECTION: Final = re.compile(r'^"?\[(\w+)\]"?[,;\t ]*$', re.MULTILINE)
_RULER: Final = re.compile(r"(?=.*[-=:]{3})[-=+:| \t,;]*+$|```\w*\s*$")


class Line(NamedTuple):
    """A row of the file, which spans several lines of text where a quoted cell does."""

    number: int
    cells: list[str]
    text: str

    @property
    def width(self) -> int:
        return max((index for index, cell in enumerate(self.cells, 1) if cell), default=0)

    @property
    def is_remark(self) -> bool:
        return (self.cells[0] + " ").startswith(("# ", "#\t", "##"))

    @property
    def is_quoted_value(self) -> bool:
        """Whether it starts with a quoted cell, and goes on. A remark that is quoted does not."""
        return self.text.lstrip(" ").startswith('"') and self.width > 1


class _Header(NamedTuple):
    """The line that names the columns, its separator, and the rows above it."""

    line: Line
    separator: str
    above: list[Line]


def folded(name: str) -> str:
    """Normalise a column's name: letter case, spaces, hyphens and a leading `#` do not count."""
    name = unicodedata.normalize("NFC", name.removeprefix("#") or name)
    return re.sub(r"[\s_-]+", "_", name.casefold())


def read_table(text: str, path: str, keys: Collection[str] | None) -> tuple[Line, Iterator[Line]]:
    """Return the header and the rows below it. If `keys` are given, the header has one of them."""
    separators = "\t,;|" if path.lower().endswith((".tsv", ".tab")) else ",\t;|"
    if stated := re.match(r'\s*+"?sep=(.)"?[,;\t ]*$', text, re.IGNORECASE | re.MULTILINE):
        text, separators = "\n" * stated[0].count("\n") + text[stated.end() :], stated[1]
    text = _data_section(text, path)
    openings = {one: _opening(text, one) for one in separators + " " * (not stated)}
    if not openings[separators[0]] and not any(_lines(text, separators[0], path)):
        raise JobyardError("the sheet is empty", "Start it with a row of column names.", path)
    header = _find_header(openings, keys, path)
    _check_titles(header, path)
    if keys is None:
        _check_commented(header, openings[header.separator], path)
    return header.line, _rows(text, header, path)


def _data_section(text: str, path: str) -> str:
    """Cut an Illumina sheet down to its table of samples, keeping the line numbers."""
    sections = (
        list(_SECTION.finditer(text)) if re.search(r"(?i)\[(?:header|\w*data)\]", text) else []
    )
    if not sections:
        return text
    ends = [*(section.start() for section in sections[1:]), len(text)]
    tables = [
        (section[1].lower(), section.end(), end)
        for section, end in zip(sections, ends, strict=True)
        if section[1].lower().endswith("data")
    ]
    tables = [one for one in tables if one[0] in ("data", "bclconvert_data")] or tables
    if len(tables) != 1:
        problem = f"this sheet has {len(tables)} sections of data"
        raise JobyardError(problem, "Put the samples under one [Data] line.", path)
    _, start, end = tables[0]
    return "\n" * text.count("\n", 0, start) + text[start:end]


def _opening(text: str, separator: str) -> list[Line]:
    """The first rows, as far as they can be read with this separator."""
    lines: list[Line] = []
    with contextlib.suppress(JobyardError):
        lines.extend(islice(_lines(text[: 1 << 22], separator, ""), _MOST_TITLE_LINES))
    return lines


def _find_header(
    openings: dict[str, list[Line]], keys: Collection[str] | None, path: str
) -> _Header:
    """Choose the header and its separator, or raise if no line is clearly one."""
    names = set(map(folded, USUAL_KEYS if keys is None else keys))
    header = _first(openings, lambda cells: not names.isdisjoint(cells))
    if keys is None:
        other = _first(openings, lambda cells: any(map(_COLUMN_WORD.fullmatch, cells)))
        if other and (not header or _is_likelier(other, header)):
            header = other
    if header and (keys is not None or not _is_like_next_row(header, openings)):
        return header
    firsts = [
        _Header(line, separator, [])
        for separator, lines in openings.items()
        for line in islice((line for line in lines if not line.is_remark), 1)
        if separator != " " or len(openings) == 1
    ]
    if not firsts:
        raise JobyardError(
            "the sheet has only remarks", "Start it with a row of column names.", path
        )
    first = max(firsts, key=lambda one: one.line.width)
    place, cells = f"{path}:{first.line.number}", list(filter(None, first.line.cells))
    below = [line for line in openings[first.separator] if line.number > first.line.number]
    if keys is None and not first.line.cells[0] and all(line.cells[0] for line in below):
        return first  # pandas and R leave the corner above their row names empty
    if keys is not None:
        key = next(iter(keys), "")
        raise JobyardError(f"the sheet has no column '{key}'", suggest(key, cells), place)
    raise JobyardError(
        f"'{cells[0][:80]}' could be a header or the first sample",
        "If the sheet has no header, add one, with a column named sample. "
        "If it has, give read_samples the column of names, as key=.",
        place,
    )


def _is_like_next_row(header: _Header, openings: dict[str, list[Line]]) -> bool:
    """Whether a header has a name or a file like the next row's, as `T1,donor` over `C1,cell`."""
    rows = (line for line in openings[header.separator] if line.number > header.line.number)
    cells, below = header.line.cells, next(rows, Line(0, [""], "")).cells
    if cells[0] == below[0] or _is_column_word(cells[0]):
        return False
    return any(
        _form(cell) == _form(other) and re.search(r"\.a|/" if index else "[0./]", _form(cell))
        for index, (cell, other) in enumerate(zip(cells, below, strict=False))
        if not _is_column_word(cell)
    )


def _is_column_word(cell: str) -> bool:
    return bool(_COLUMN_WORD.fullmatch(folded(cell)))


def _is_likelier(other: _Header, keyed: _Header) -> bool:
    """Whether `other` is the header, rather than the line that has a usual key.

    That line may be only a row, as `P1,sample` is, or only a remark.
    """
    if other.line.number < keyed.line.number:
        return (
            other.separator != " "
            and other.line.text[0] != "#"
            and not _is_title(other.line, keyed)
        )
    return keyed.line.text[0] == "#" and _is_column_word(other.line.cells[0])


def _first(openings: dict[str, list[Line]], fits: Callable[[list[str]], bool]) -> _Header | None:
    """The first line that fits, with the separator that makes it widest."""
    found = [
        header
        for separator, lines in openings.items()
        if (header := _first_with(separator, lines, fits))
    ]
    # A title has spaces too, so they separate only where nothing else does.
    found = [header for header in found if header.separator != " "] or found
    return min(found, key=lambda one: (one.line.number, -one.line.width), default=None)


def _first_with(
    separator: str, lines: list[Line], fits: Callable[[list[str]], bool]
) -> _Header | None:
    """The first line that fits when split at this separator, or else a remark that does."""

    def is_header(line: Line) -> bool:
        spaced = separator != " " or not re.search("[,;|\t]", line.text)
        return spaced and fits(list(map(folded, line.cells)))

    above: list[Line] = []
    commented = None  # `# sample`, directly above the first row
    for line in lines:
        first, *rest = line.cells
        bare = line._replace(cells=[first.lstrip("#" + _PADDING), *rest])
        if separator == " " and not bare.cells[0]:
            bare = line._replace(cells=rest or [""])
        if line.is_remark and not (first == "#" and line.text[1:2] == separator != " "):
            if not above and is_header(bare):
                commented = _Header(bare, separator, [])
        elif is_header(line):
            return _Header(line, separator, above)
        elif not first.startswith("#"):
            above.append(line)
    return commented


def _is_title(line: Line, header: _Header) -> bool:
    """Whether a line above the header is too narrow to be a row. `Run 5, March` is prose."""
    pause = header.separator + " "
    pauses = 0 if pause in header.line.text else sum(map(bool, line.text.split(pause)[1:]))
    return sum(map(bool, line.cells)) - pauses < sum(map(bool, header.line.cells))


def _check_titles(header: _Header, path: str) -> None:
    for line in header.above:
        if not _is_title(line, header):
            raise JobyardError(
                f"this could be a title or a row, above a header at line {header.line.number}",
                "Put the header first, and start a title with '# '. "
                "If this is the header, give read_samples its column of names, as key=.",
                f"{path}:{line.number}",
            )


def _check_commented(header: _Header, opening: list[Line], path: str) -> None:
    """Refuse a header after `#` that may be only a remark, above the real header."""
    line, separator = header.line, header.separator
    rows = [row for row in opening if row.number > line.number and not row.is_remark][:2]
    is_marked_key = line.cells[0].startswith("#") and folded(line.cells[0]) in USUAL_KEYS
    if not line.text.startswith("#") or not rows or (is_marked_key and line.width == 1):
        return
    may_be_prose = line.width == 1 or separator == " " or separator + " " in line.text
    has_column_word = any(map(_is_column_word, rows[0].cells))
    if (may_be_prose or has_column_word) and not _are_alike(rows):
        raise JobyardError(
            f"this could be the header, or a remark above a header at line {rows[0].number}",
            "If it is the header, delete the #. "
            "If not, give read_samples the column of names, as key=.",
            f"{path}:{line.number}",
        )


def _are_alike(rows: list[Line]) -> bool:
    """Whether two rows have numbers or file names of one form in a column, as no header would."""
    forms = [list(map(_form, row.cells)) for row in rows]
    pairs = zip(*forms, strict=False) if len(rows) == 2 else ()
    return any(first == second and re.search("[0./]", first) for first, second in pairs)


def _form(cell: str) -> str:
    """Reduce a cell to its shape: `a` for each word, and `0` for each number."""
    return re.sub(r"[^\W\d]+", "a", re.sub(r"\d+", "0", cell))


def _rows(text: str, header: _Header, path: str) -> Iterator[Line]:
    separator, width = header.separator, header.line.width
    for line in _lines(text, separator, path):
        place = f"{path}:{line.number}"
        if line.number <= header.line.number or (line.is_remark and not line.is_quoted_value):
            continue
        if line.cells[: line.width] == header.line.cells[:width] or line.text == header.line.text:
            continue  # two sheets, joined
        if '"' in line.text and _has_stray_quote(line, separator, width):
            raise JobyardError(
                "a quote here swallows what follows it, as a ditto mark would",
                'Write the value out, on one line. For a real quote, write "" inside quotes.',
                place,
            )
        if separator == " " and line.width < width:
            problem = "this row has fewer cells than the header, and spaces do not show which"
            raise JobyardError(problem, "Separate the columns with commas or tabs.", place)
        if line.width == 1 < width and _has_other_separator(line):
            problem = f"this row does not separate its cells as line {header.line.number} does"
            raise JobyardError(problem, "Use one separator, or put this name in quotes.", place)
        yield line


def _has_other_separator(line: Line) -> bool:
    """Whether a row of one cell would have several at a usual separator, or a run of spaces."""
    text = line.text.strip()
    return text[0] != '"' and text == line.cells[0] and bool(re.search("[,;|\t]|  ", text))


def _has_stray_quote(line: Line, separator: str, width: int) -> bool:
    """Whether a quote has joined what were meant as several rows or cells, as ditto marks do."""
    parts = [part.split(separator) for part in line.text.rstrip("\n").split("\n")]
    if len(parts) == 1:
        return len(line.cells) < width and separator in line.cells
    try:  # a quote that was meant to open a later cell is followed by that cell's text
        next(csv.reader([line.text], delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return True
    dittos = all('"' in map(str.strip, part) for part in (parts[0], parts[-1]))
    return dittos or all(len(part) == width for part in parts if part != [""])


def _lines(text: str, separator: str, path: str) -> Iterator[Line]:
    """Split the text into rows, leaving out blank ones and Markdown's rulers and fences."""
    numbered = enumerate(io.StringIO(text), 1)

    def continued(taken: list[str]) -> Iterator[str]:
        yield taken[0]
        if not taken[0].startswith("#"):  # a quote in a remark opens nothing
            for _, more in numbered:
                taken.append(more)
                yield more
            raise csv.Error

    for number, first in numbered:
        taken = [first]
        try:
            cells = next(csv.reader(continued(taken), delimiter=separator, skipinitialspace=True))
        except csv.Error:  # or a cell of over 128K
            raise JobyardError("a quote is left open", "Close it.", f"{path}:{number}") from None
        cells = [re.sub(r'^="(.*)"$', r"\1", cell.strip(_PADDING)) for cell in cells]
        if any(cells) and not _RULER.match(first):
            yield Line(number, cells, "".join(taken))

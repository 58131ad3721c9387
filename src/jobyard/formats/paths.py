"""The helpers that workflows use to name files."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Never

from jobyard.config.lists import flatten
from jobyard.model.errors import JobyardError, suggest
from jobyard.model.files import DIRECTORY, PIPE, PROTECTED, TEMP, is_url, normal_path
from jobyard.model.pattern import Pattern, escape_braces
from jobyard.model.units import parse_size
from jobyard.system import fresh
from jobyard.system.files import backup_in, names_backups
from jobyard.system.observe import urls_below
from jobyard.system.text import check_name

PathLike = str | os.PathLike[str]
MOST_EXPANDED = 20_000_000
_PAIRING = "It takes every combination. To pair values, use zip() in a list comprehension."


class Marked(str):
    """A path with marks. If braces in it are literal, `pattern` has them doubled."""

    marks = 0
    size: object = None  # bytes, or a function of the job
    pattern = ""


class Found(tuple[list[str], ...]):
    """A list of values for each wildcard, to unpack or to read by the wildcard's name."""

    def __getattr__(self, name: str) -> list[str]:
        raise AttributeError(f"there is no wildcard named '{name}'. {suggest(name, vars(self))}")


def temp(
    path: PathLike | Iterable[PathLike], size: str | int | Callable[[Any], object] | None = None
) -> Any:
    """An output that is deleted once every job that reads it is done.

    `size` is the most that each such file takes, or a function of the job that gives it.
    """
    return _mark(path, TEMP, size if size is None or callable(size) else parse_size(size))


def directory(path: PathLike | Iterable[PathLike]) -> Any:
    """An output that is a folder."""
    return _mark(path, DIRECTORY)


def pipe(path: PathLike | Iterable[PathLike]) -> Any:
    """An output that streams to the one job that reads it. The two start together."""
    return _mark(path, PIPE)


def protected(path: PathLike | Iterable[PathLike]) -> Any:
    """An output that is made read-only, and that Jobyard then refuses to replace."""
    return _mark(path, PROTECTED)


def expand(pattern: PathLike | Iterable[PathLike], /, *_: Never, **values: object) -> list[str]:
    """The pattern with every combination of the values. `{{name}}` stays as a wildcard."""
    if _:
        raise JobyardError("expand() takes one pattern or list, and then name=values", _PAIRING)
    if not isinstance(pattern, str | os.PathLike):
        lists = {name: _choices(value) for name, value in values.items()}
        return [path for one in pattern for path in expand(one, **lists)]
    parsed = Pattern(as_text(pattern))
    if missing := [name for name in parsed.names if name not in values]:
        raise JobyardError(
            f"expand() was given no values for {{{missing[0]}}}",
            f"Pass {missing[0]}=[...], or write {{{{{missing[0]}}}}} to leave it as a wildcard.",
        )
    fill = parsed.format_string(parsed.names).format
    choices = [_choices(values[name]) for name in parsed.names]
    if (total := math.prod(map(len, choices))) > MOST_EXPANDED:
        raise JobyardError(
            f"expand() would make {total:,} paths; the limit is {MOST_EXPANDED:,}",
            _PAIRING,
        )
    paths = list(itertools.starmap(fill, itertools.product(*choices)))
    if any("{" in text or "}" in text for text in map("".join, choices)):
        for index, combination in enumerate(itertools.product(*choices)):
            paths[index] = marked = Marked(paths[index])
            marked.pattern = fill(*map(escape_braces, combination))
    marks = getattr(pattern, "marks", 0)
    return _mark(paths, marks, getattr(pattern, "size", None)) if marks else paths


def glob_wildcards(pattern: PathLike) -> Found:
    """The values of each wildcard among existing files, in sorted order of their paths.

    As in a shell, names that start with a dot are found only where the pattern has the dot.
    Likewise for the old outputs that Jobyard has kept.
    """
    parsed = Pattern(normal_path(as_text(pattern)))
    match = parsed.regex({}).fullmatch
    root = parsed.literals[0].rpartition("/")[0] or "/" * parsed.text.startswith("/")
    dotted = "/." in "/" + parsed.text[len(root) :]
    remote = is_url(parsed.text)
    paths = sorted((_urls_below if remote else _paths_below)(root, dotted))
    if root and not paths and not (os.path.isdir(root) and os.access(root, os.R_OK | os.X_OK)):
        raise JobyardError(
            f"there is no folder '{root}' that can be read, so nothing matches '{parsed.text}'",
            "Check its name. If it may be absent, test for that before glob_wildcards().",
        )
    matches = list(filter(None, map(match, paths)))
    if not names_backups(parsed.text):
        matches = [one for one in matches if not backup_in(one[0])]
    values = {name: [check_name(one[name]) for one in matches] for name in parsed.names}
    found = Found(values.values())
    vars(found).update(values)
    return found


def as_text(path: object) -> str:
    if isinstance(path, os.PathLike):
        path = os.fspath(path)
    if not isinstance(path, str) or not path:
        raise JobyardError(f"{path!r} is not a path", "Give text, a Path, or a list of them.")
    return check_name(path)


def _mark(path: object, marks: int, size: object = None) -> Any:
    if not isinstance(path, str | os.PathLike) and isinstance(path, Iterable):
        return [_mark(one, marks, size) for one in path]
    marked = Marked(as_text(path))
    marked.marks = getattr(path, "marks", 0) | marks
    marked.size = getattr(path, "size", None) if size is None else size
    marked.pattern = getattr(path, "pattern", "")
    if marked.marks & TEMP and marked.marks & PROTECTED:
        raise JobyardError(f"'{marked}' is both temp() and protected()", "Choose one.")
    if marked.marks & PIPE and marked.marks & (DIRECTORY | PROTECTED):
        raise JobyardError(f"the pipe '{marked}' cannot be a folder or protected", "Choose one.")
    return marked


def _choices(value: object) -> list[str]:
    return list(map(str, flatten(list(value) if isinstance(value, Mapping) else value)))


def _urls_below(root: str, dotted: bool) -> Iterator[str]:
    if not is_url(root):
        raise JobyardError("glob_wildcards() cannot search for buckets or hosts", "Name one.")
    urls = urls_below(root)
    return (url for url in urls if dotted or "/." not in url[len(root) :])


def _paths_below(root: str, dotted: bool) -> Iterator[str]:
    fresh.refresh(root or ".")
    folders: list[tuple[str, tuple[tuple[int, int], ...]]] = [(root, ())]
    while folders:
        folder, ancestors = folders.pop()
        try:
            status = os.stat(folder or ".")
            if (identity := (status.st_dev, status.st_ino)) in ancestors:
                continue  # a link back up the tree
            entries = list(os.scandir(folder or "."))
        except OSError:
            continue
        for entry in entries:
            if entry.name[0] != "." or (dotted and not fresh.is_placeholder(entry.name)):
                yield (path := os.path.join(folder, entry.name))
                if entry.is_dir():
                    folders.append((path, (*ancestors, identity)))

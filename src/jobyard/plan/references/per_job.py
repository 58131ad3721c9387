"""The references of a command with placeholders, which is read once for all of a rule's jobs."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePath
from typing import Final

from msgspec import structs

from jobyard.model.references import Reference, References, Role
from jobyard.plan.references.languages import is_code_name
from jobyard.plan.references.shell import is_log, shell_references, split_words

_has_placeholder: Final = re.compile(r"(?<![{$])\{[A-Za-z_][^{}\s]*\}").search
_is_declared: Final = re.compile(r"\{input\b[^{}]*\}").fullmatch
_may_be_path: Final = re.compile(r"[./*?]").search
_is_like_path: Final = re.compile(r"(?=.*[./])(?!.*://)[^\0\n$*?]{1,999}").fullmatch
_MOST_VALUES: Final = 1000  # a larger collection is data
_is_no_source: Final = re.compile(
    r"\{(?:output|log|scratch|checkpoint|buffer|cores|threads|memory_mb|resources|attempt)\b"
).search


class CommandReferences:
    """What a rule's command names.

    `fixed` holds for every job. Only the words that have placeholders are looked at again.
    """

    def __init__(self, references: Iterable[Reference]) -> None:
        fixed: list[Reference] = []
        self._open: list[Reference] = []
        for one in references:
            if not _has_placeholder(one.word + one.folder):
                fixed.append(one)
            elif _may_name_source(one):
                self._open.append(one)
        self.fixed = tuple(fixed)
        self.varies = bool(self._open)

    def filled(self, fill: Callable[[str], str]) -> References:
        """Give one job's references.

        `fill` gives the shell text of a word with placeholders, or nothing if it cannot.
        """
        return (*self.fixed, *[new for one in self._open for new in _filled(one, fill)])


def value_references(values: Iterable[object], folder: str = "") -> References:
    """Give the files that parameters or variables name, to code that gets them as they are."""
    found: list[Reference] = []
    for value in values:
        if isinstance(value, list | tuple | dict) and len(value) <= _MOST_VALUES:
            found += value_references(value.values() if type(value) is dict else value, folder)
        elif isinstance(value, str | PurePath) and _is_like_path(word := str(value)):
            role = Role.SCRIPT if is_code_name(word) else Role.ARGUMENT
            found += [Reference(role, word, folder=folder)] * (not is_log(word))
    return tuple(found)


def _may_name_source(one: Reference) -> bool:
    if one.role is Role.WRITTEN or _is_no_source(one.word):
        return False
    return one.role is not Role.ARGUMENT or not _is_declared(one.word)


def _filled(one: Reference, fill: Callable[[str], str]) -> Iterator[Reference]:
    folder = one.folder
    if _has_placeholder(folder) and not (folder := " ".join(split_words(fill(folder)))):
        return
    text = fill(one.word) if "{" in one.word else one.word
    if one.role is Role.COMMAND and " " in text:  # a parameter that holds a whole command
        yield from shell_references(text, folder=folder)
        return
    for word in split_words(text):
        if one.role is not Role.ARGUMENT:
            yield structs.replace(one, word=word, folder=folder)
        elif _may_be_path(word) or word == one.word:  # a bare value, such as a sample, is no file
            word = word.rpartition("=")[2] if word[0] == "-" else word
            role = Role.SCRIPT if is_code_name(word) else Role.ARGUMENT
            yield structs.replace(one, role=role, word=word, folder=folder)

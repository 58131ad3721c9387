"""Lists of nodes, as people type them and as Slurm prints them: `n[01-03,7],gpu1`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import islice, product
from typing import Final

from jobyard.model.errors import JobyardError

_MOST: Final = 100_000
_LONGEST: Final = 1000
_WORD: Final = re.compile(r"(?:\[[^][]*\]|[^\s,])+")
_BRACKETS: Final = re.compile(r"\[([^][]*)\]")
_SPAN: Final = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")


def read_node_names(text: str) -> tuple[str, ...]:
    names = (name for word in _WORD.findall(text) for name in _expand(word))
    return tuple(dict.fromkeys(_limited(names)))


def _expand(word: str) -> Iterator[str]:
    parts = _BRACKETS.split(word)  # every second one was in brackets
    if len(word) > _LONGEST or re.search(r"[][*?]", "".join(parts[::2])):
        raise _not_a_list(word)
    choices = [_limited(_numbers(part, word)) if n % 2 else [part] for n, part in enumerate(parts)]
    return map("".join, product(*choices))


def _numbers(spans: str, word: str) -> Iterator[str]:
    for span in spans.split(","):
        match = _SPAN.fullmatch(span.strip())
        if not match or not (numbers := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise _not_a_list(word)
        yield from (str(number).zfill(len(match[1])) for number in numbers)


def _limited(names: Iterator[str]) -> list[str]:
    if len(found := list(islice(names, _MOST + 1))) > _MOST:
        raise JobyardError(f"this names over {_MOST:,} nodes", "Name fewer at a time.")
    return found


def _not_a_list(word: str) -> JobyardError:
    return JobyardError(f"'{word[:200]}' is not a list of nodes", "Write n1,n2 or 'n[01-04,7]'.")

"""Pick jobs by what a person typed: an id, a rule, a pattern or an output."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import TypeVar

from jobyard.model.errors import JobyardError, closest
from jobyard.model.files import folders_above, is_url, normal_path
from jobyard.model.job import NOTHING
from jobyard.model.records import Attempt, JobRecord

T = TypeVar("T")


def choose(
    words: Iterable[str],
    jobs: Collection[T],
    names: Callable[[T], tuple[str, ...]],
    outputs: Callable[[T], Collection[str]] | None = None,
    *,
    strict: bool = True,
    exact: bool = False,
) -> list[T]:
    """Pick the jobs that these words name.

    `names` gives a job's id and rule. In a pattern, only `*` and `?` are special. Unless a path
    must be `exact`, it may lead to an output through a link, or lie in one.
    """
    chosen: dict[int, T] = {}
    for word in words:
        found = [job for job in jobs if word in names(job)]
        if not found and ("*" in word or "?" in word):
            matches = _pattern(word)
            found = [job for job in jobs if any(map(matches, names(job)))]
        if not found and outputs:
            for path in [normal_path(word)] if exact else spellings(word):
                if found := [job for job in jobs if path in outputs(job)]:
                    break
        if not found and strict:
            known = dict.fromkeys(name for job in jobs for name in names(job))
            stem = os.path.splitext(os.path.basename(word))[0]  # a script's job is named so
            near = stem if stem in known else closest(word, list(known)[:20_000])
            remedy = f"Did you mean '{near}'?" if near else "`jobyard status --all` lists the jobs."
            kinds = "job, rule or output" if outputs else "job or rule"
            raise JobyardError(f"no {kinds} matches '{word}'", remedy)
        chosen.update((id(job), job) for job in found)
    return list(chosen.values())


def spellings(word: str) -> Iterator[str]:
    """The outputs that a path may stand for: itself, where it leads, and the folders above."""
    yield (path := normal_path(word))
    if path and not is_url(path) and "\0" not in path:
        real = normal_path(os.path.realpath(path))
        others = dict.fromkeys([real, *folders_above(path), *folders_above(real)])
        yield from (other for other in others if other != path)


def choose_records(
    words: Iterable[str],
    records: Collection[JobRecord],
    running: Mapping[str, Attempt] = NOTHING,
    *,
    exact: bool = False,
) -> list[JobRecord]:
    """Pick the records of the jobs that these words name.

    The latest run's jobs come first; others are found only by a word that matches none.
    """

    def outputs(record: JobRecord) -> Collection[str]:
        if record.id in running:
            return running[record.id].order.outputs
        return record.due_outputs or (record.result.real_outputs if record.result else ())

    try:
        planned = [record for record in records if record.planned]
        return choose(words, planned, lambda record: (record.id, record.rule), outputs, exact=exact)
    except JobyardError:
        return choose(words, records, lambda record: (record.id, record.rule), outputs, exact=exact)


def _pattern(word: str) -> Callable[[str], object]:
    first, *middle = (re.escape(part).replace(r"\?", ".") for part in word.split("*"))
    # Atomic groups keep a pattern with many stars from taking exponential time.
    rest = "".join(f"(?>.*?{part})" for part in middle[:-1]) + (f".*{middle[-1]}" if middle else "")
    return re.compile(first + rest, re.DOTALL).fullmatch

"""Copy files to and from URLs, and wait out a store's outages. Faults are `StorageError`s."""

from __future__ import annotations

import contextlib
import errno
import math
import os
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Final, TypeVar

from jobyard.model.files import FileState, kept_notice
from jobyard.system.files import remove_quietly
from jobyard.system.observe import url_state, walk
from jobyard.system.url_catalogue import Catalogue
from jobyard.system.urls import StorageError, explained, is_missing, refusal_or_outage
from jobyard.transfer.copying import Copy, CopyError
from jobyard.transfer.ends import end_at

T = TypeVar("T")

FIRST_ANSWER: Final = 300.0  # seconds that a node waits for a store whose address may be wrong
_LONGEST_PAUSE: Final = 15.0
_EMPTY: Final = ".jobyard-empty"  # an object store has no other way to hold an empty folder


class ObjectLost(StorageError):
    """An object is missing or damaged."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem, "Delete it from the storage, so that it is made again.")


def download_inputs(paths: Mapping[str, str]) -> None:
    """Copy each URL to its path."""
    for url in paths:
        with explained(url):  # a missing package or protocol is no outage
            end_at(url)
    copy_once(list(paths.items()))
    for path in paths.values():
        remove_quietly(f"{path}/{_EMPTY}")


def upload_outputs(paths: Mapping[str, str]) -> tuple[FileState, ...]:
    """Copy each path to the URL that it is given under, and return the states of the URLs."""
    for url, path in paths.items():
        if end_at(url).is_object and os.path.isdir(path) and not any(walk(path)):
            Path(path, _EMPTY).touch()
    copy_once([(path, url) for url, path in paths.items()])
    catalogue = Catalogue()
    return tuple(filter(None, (url_state(url, catalogue) for url in paths)))


def make_room(url: str, ours: Collection[FileState]) -> None:
    """Delete what is at an output's URL if it is one of `ours`, and rename anything else."""
    if not (found := url_state(url, Catalogue())):
        return
    if any((old.path, old.digest) == (url, found.digest) for old in ours):
        remove_url(url)
        return
    kept = f"{url}.kept-{time.strftime('%Y%m%d-%H%M%S')}"
    with explained(url):
        end_at(url).rename(end_at(kept))
    say(kept_notice(url, kept))


def remove_url(url: str) -> None:
    with explained(url), contextlib.suppress(FileNotFoundError):
        end_at(url).remove()


def copy_once(pairs: Sequence[tuple[str, str]]) -> None:
    """Copy sources to destinations. An error has a remedy unless it may be an outage."""
    try:
        Copy(pairs, direct=True).run()
    except CopyError as error:
        cause = error.__cause__
        if is_missing(cause):
            raise ObjectLost(str(error)) from None
        if getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise StorageError(str(error), "Make room.") from None
        raise refusal_or_outage(str(error), cause) from None


def retry_outages(
    step: Callable[[], T], patience: float = math.inf, *, saves_work: bool = False
) -> T:
    """Repeat a step until the store answers, for up to `patience` seconds.

    With `saves_work`, it is also repeated after a refusal, whose cause someone may yet mend.
    """
    deadline, pause = time.monotonic() + patience, 0.5
    while True:
        try:
            return step()
        except StorageError as error:
            if time.monotonic() > deadline or error.is_final or (error.remedy and not saves_work):
                raise
            say(f"{error}; trying again")
        time.sleep(pause)
        pause = min(pause * 2, _LONGEST_PAUSE)


def say(text: str) -> None:
    """Write a line to the job's log."""
    print(f"jobyard: {text}", file=sys.stderr, flush=True)

"""What goes wrong with an object store, in words for people, and how to wait it out."""

from __future__ import annotations

import contextlib
import errno
import math
import sys
import time
from collections.abc import Callable, Iterator
from typing import Final, TypeVar

from jobyard.model.errors import JobyardError
from jobyard.worker.copying import Copy, CopyError

T = TypeVar("T")

# Callers decide what to repeat. botocore's own retries take most of a minute.
OPTIONS: Final = {
    "s3": {"use_listings_cache": False, "config_kwargs": {"retries": {"max_attempts": 1}}}
}
PATIENCE: Final = 300.0  # seconds for a node's first answer, as the address may be wrong
NO_CREDENTIALS: Final = ("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound")
GIVE_CREDENTIALS: Final = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
_RIGHTS: Final = "The credentials must be valid, and allowed to list, read, write and delete there."
_LONGEST_PAUSE: Final = 15.0


class StorageError(OSError):
    """The store failed. With no `remedy`, that may well pass."""

    def __init__(self, problem: str, remedy: str = "") -> None:
        super().__init__(problem)
        self.remedy = remedy

    def for_user(self) -> JobyardError:
        return JobyardError(str(self), self.remedy or "Check that it is up, and try again.")


class Lost(StorageError):
    """An object is missing or damaged."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem, "Delete it from the storage, so that it is made again.")


@contextlib.contextmanager
def explained(url: str) -> Iterator[None]:
    try:
        yield
    except StorageError:
        raise
    except Exception as error:  # each file system has errors of its own
        raise _explain(url, error) from None


def copy(pairs: list[tuple[str, str]]) -> None:
    try:
        Copy(pairs, OPTIONS, new_objects=True).run()
    except CopyError as error:
        cause = error.__cause__
        if isinstance(cause, FileNotFoundError):
            raise Lost(str(error)) from None
        full = getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        remedy = "Make room." if full else _RIGHTS if isinstance(cause, PermissionError) else ""
        raise StorageError(str(error), remedy) from None


def insist(step: Callable[[], T], patience: float = math.inf, *, saves_work: bool = False) -> T:
    """Wait out an outage. For a step that `saves_work`, a refusal too: someone may yet mend it."""
    deadline, pause = time.monotonic() + patience, 0.5
    while True:
        try:
            return step()
        except StorageError as error:
            if time.monotonic() > deadline or (error.remedy and not saves_work):
                raise
            say(f"{error}; trying again")
        time.sleep(pause)
        pause = min(pause * 2, _LONGEST_PAUSE)


def say(text: str) -> None:
    print(f"jobyard: {text}", file=sys.stderr, flush=True)


def _explain(url: str, error: Exception) -> StorageError:
    protocol, words = url.partition("://")[0], str(error).rstrip(".") or type(error).__name__
    if isinstance(error, ImportError):
        package = "'jobyard[s3]'" if protocol == "s3" else f"fsspec ({words})"
        problem = f"the package for {protocol}:// is not installed"
        return StorageError(problem, f"Install it with: pip install {package}")
    if type(error).__name__ in NO_CREDENTIALS:
        return StorageError(f"there are no credentials for {url}: {words}", GIVE_CREDENTIALS)
    if isinstance(error, FileNotFoundError):
        bucket = url.split("/")[2]
        return StorageError(
            f"the bucket '{bucket}' does not exist", f"Create it, or correct {url}."
        )
    if isinstance(error, PermissionError):
        return StorageError(f"{url} denies access: {words}", _RIGHTS)
    if type(error).__name__ in ("ValueError", "ParamValidationError"):
        return StorageError(f"cannot use {url}: {words}", "Write s3://BUCKET/PREFIX.")
    return StorageError(f"{url} does not answer: {words}")

"""Reach the store behind a URL, through fsspec, and put its errors into words for people."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final

from jobyard.model.errors import JobyardError

NO_CREDENTIALS: Final = ("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound")
GIVE_CREDENTIALS: Final = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
GIVE_RIGHTS: Final = (
    "The credentials must be valid, and allowed to list, read, write and delete there."
)
_ONE_TRY: Final[Mapping[str, Mapping[str, Any]]] = {
    "s3": {"use_listings_cache": False, "config_kwargs": {"retries": {"max_attempts": 1}}},
    "file": {"auto_mkdir": True},
}
_MOST_DELETED: Final = 1000  # keys in one request to S3
# Of S3's codes for a bad request: those that a repeat may cure, and those that no one can.
_PASSING: Final = ("RequestTimeout", "BadDigest", "IncompleteBody", "InvalidPart", "SlowDown")
_HOPELESS: Final = ("KeyTooLongError", "EntityTooLarge", "InvalidArgument", "InvalidURI")
_STALE_TOKEN: Final = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired")


class StorageError(OSError):
    """A store has failed. An error with no `remedy` may well be temporary.

    One that `is_final` cannot be mended while this process lives.
    """

    def __init__(self, problem: str, remedy: str = "", *, is_final: bool = False) -> None:
        super().__init__(problem)
        self.remedy = remedy
        self.is_final = is_final

    def for_user(self) -> JobyardError:
        return JobyardError(str(self), self.remedy or "Check that it is up, and try again.")


def open_store(url: str, *, retries: bool = False) -> tuple[Any, str]:
    """Return fsspec's file system for a URL, and the path in it.

    Most callers decide for themselves what to repeat, as botocore's `retries` take a minute.
    """
    try:
        import fsspec
    except ImportError:
        raise ImportError("URLs need fsspec: pip install fsspec") from None
    options = {} if retries else _ONE_TRY.get(url.partition("://")[0], {})
    system, path = fsspec.core.url_to_fs(url, **options)
    return system, path


def is_object_store(system: Any) -> bool:
    """Whether this file system has only objects, which appear whole, and no folders."""
    return bool(system.async_impl and not system.root_marker)


def delete(system: Any, paths: Sequence[str], *, recursive: bool = False) -> None:
    """Delete paths in a store. Raises if it refuses any, which s3fs's own `rm` would hide."""
    if "s3" not in system.protocol:
        system.rm(list(paths), recursive=recursive)
        return
    if recursive:  # a server that has real folders wants them empty
        paths = sorted(system.expand_path(list(paths), recursive=True), reverse=True)
    bucket = paths[0].partition("/")[0]
    keys = [{"Key": key} for path in paths if (key := path.partition("/")[2])]
    for start in range(0, len(keys), _MOST_DELETED):
        request = {"Objects": keys[start : start + _MOST_DELETED], "Quiet": True}
        answer = system.call_s3("delete_objects", Bucket=bucket, Delete=request)
        system.invalidate_cache()
        for fault in answer.get("Errors", ()):
            if fault["Code"] != "NoSuchKey":
                problem = f"cannot delete s3://{bucket}/{fault['Key']}: {fault['Code']}"
                raise StorageError(problem, GIVE_RIGHTS * (fault["Code"] == "AccessDenied"))


def is_missing(error: BaseException | None) -> bool:
    """Whether an error proves that a file is absent. fsspec says so of every failure of HTTP."""
    if not isinstance(error, FileNotFoundError):
        return False
    cause = error.__cause__
    is_http = isinstance(cause, TimeoutError) or type(cause).__module__.startswith("aiohttp")
    return not is_http or getattr(cause, "status", 0) in (404, 410)


def refusal_or_outage(problem: str, error: BaseException | None) -> StorageError:
    """Make the `StorageError` for a failed request, with a remedy if the store has refused it."""
    cause = (error and error.__cause__) or error
    answer = found if isinstance(found := getattr(cause, "response", None), dict) else {}
    code = answer.get("Error", {}).get("Code")
    status = answer.get("ResponseMetadata", {}).get("HTTPStatusCode", getattr(cause, "status", 0))
    if code in _STALE_TOKEN:  # a role's is renewed, but not one in a variable
        is_fixed = "AWS_SESSION_TOKEN" in os.environ
        return StorageError(problem, "Renew the credentials.", is_final=is_fixed)
    if isinstance(error, PermissionError) or status in (401, 403):
        return StorageError(problem, GIVE_RIGHTS)
    if status in (400, 405, 501) and code not in _PASSING:
        remedy = "The store refuses this request. Check the name, the size and the credentials."
        return StorageError(problem, remedy, is_final=code in _HOPELESS)
    return StorageError(problem)


def words_of(error: BaseException) -> str:
    """What went wrong, in the system's own words."""
    if is_missing(error):
        return "No such file or directory"
    if isinstance(error, FileNotFoundError) and error.__cause__:
        error = error.__cause__
    return (getattr(error, "strerror", None) or str(error)).rstrip(".") or type(error).__name__


@contextlib.contextmanager
def explained(url: str) -> Iterator[None]:
    """Raise whatever goes wrong with this URL as a `StorageError`."""
    try:
        yield
    except StorageError:
        raise
    except Exception as error:  # each file system has errors of its own
        raise _explain(url, error) from None


def _explain(url: str, error: Exception) -> StorageError:
    protocol, words = url.partition("://")[0], words_of(error)
    if isinstance(error, ImportError):
        package = "'jobyard[s3]'" if protocol == "s3" else f"fsspec ({words})"
        problem = f"the package for {protocol}:// is not installed"
        return StorageError(problem, f"Install it with: pip install {package}")
    if type(error).__name__ in NO_CREDENTIALS:
        return StorageError(f"there are no credentials for {url}: {words}", GIVE_CREDENTIALS)
    if is_missing(error):
        bucket = url.split("/")[2]
        return StorageError(
            f"the bucket '{bucket}' does not exist", f"Create it, or correct {url}."
        )
    if type(error).__name__ in ("ValueError", "ParamValidationError"):
        return StorageError(f"cannot use {url}: {words}", "Write s3://BUCKET/PREFIX.")
    verb = "denies access" if refusal_or_outage("", error).remedy else "does not answer"
    return refusal_or_outage(f"{url} {verb}: {words}", error)

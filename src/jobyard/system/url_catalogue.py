"""Find out what is behind URLs, in few requests. Faults are raised as `StorageError`.

The first few names in a folder are asked for singly, as the folder may hold millions of others.
Then it is listed, in no more requests than twice the names asked for, and again as those double.
"""

from __future__ import annotations

import contextlib
import zlib
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from datetime import datetime
from hashlib import sha256
from itertools import count, pairwise
from typing import Any, Final, NamedTuple

from jobyard.model.files import FileState, folders_above
from jobyard.system.urls import explained, is_missing, is_object_store, open_store

_FEW: Final = 4
_VERSIONS: Final = ("ETag", "etag", "md5Hash", "Content-MD5")
_TIMES: Final = ("LastModified", "last_modified", "mtime", "updated", "created")


class _Stamp(NamedTuple):
    version: str
    size: int
    mtime: int


class _Listing:
    def __init__(self, files: Mapping[str, _Stamp]) -> None:
        self.files = files
        self._urls = sorted(files)

    def below(self, url: str) -> list[str]:
        first, last = (bisect_left(self._urls, url + end) for end in "/0")  # "0" follows "/"
        return self._urls[first:last]


class Catalogue:
    """Remembers what the stores have answered, until it is told to `forget`."""

    def __init__(self) -> None:
        # Each with its serial number, as the latest counts. None for what has changed since.
        self._listings: dict[str, tuple[int, _Listing | None]] = {}
        self._serial = count()
        self._asked: dict[str, set[str]] = {}  # by folder, its members that have cost a request
        self._buckets: set[str] = set()  # that are known to exist

    def state(self, url: str) -> FileState | None:
        """The state of an object, or of a folder of them. None if there is neither."""
        listing = self._listing_with(url)
        names = [url] if url in listing.files else listing.below(url)
        if not (stamps := {name[len(url) :]: listing.files[name] for name in names}):
            return None
        versions = [(name, stamp.version, stamp.size) for name, stamp in stamps.items()]
        digest = sha256(ascii(versions).encode()).hexdigest()[:32]
        size, mtime = sum(s.size for s in stamps.values()), max(s.mtime for s in stamps.values())
        # A changed object is a new one, as a file that was replaced has a new inode.
        return FileState(url, digest, size, mtime, mtime or 1, zlib.crc32(digest.encode()))

    def files_below(self, url: str) -> list[str]:
        with explained(url):
            return _Listing(_Store(url).listing() or {}).below(url)

    def forget(self, url: str) -> None:
        self._listings[url] = next(self._serial), None

    def _listing_with(self, url: str) -> _Listing:
        places = [url, *(one for one in folders_above(url) if one.count("/") > 1)]
        known = [(*self._listings[one], one) for one in places if one in self._listings]
        _, listing, changed = max(known, default=(0, None, ""))
        if listing:
            return listing
        with explained(url):
            place, files = (changed, _Store(changed).one()) if changed else self._look(places)
            if not files and places[-1] not in self._buckets:
                _Store(places[-1]).check_bucket()
        self._buckets.add(places[-1])
        self._listings[place] = next(self._serial), (listing := _Listing(files))
        return listing

    def _look(self, places: list[str]) -> tuple[str, dict[str, _Stamp]]:
        for member, folder in pairwise(places):
            if member not in (asked := self._asked.setdefault(folder, set())):
                asked.add(member)
                is_due = len(asked) >= _FEW and len(asked).bit_count() == 1
                if is_due and (store := _Store(folder)).lists_in_bulk:
                    with contextlib.suppress(PermissionError):
                        if (files := store.listing(2 * len(asked))) is not None:
                            return folder, files
        return places[0], _Store(places[0]).one()


class _Store:
    def __init__(self, url: str) -> None:
        self._url, self._protocol = url, url.partition("://")[0]
        self._system, self._path = open_store(url)
        self._system.invalidate_cache()
        self.lists_in_bulk = is_object_store(self._system) and not url.startswith("http")

    def one(self) -> dict[str, _Stamp]:
        try:
            info = self._system.info(self._path)
        except FileNotFoundError as error:
            if not is_missing(error):
                raise
            return {}
        return (self.listing() or {}) if info["type"] == "directory" else {self._url: _stamp(info)}

    def listing(self, most_requests: int = 0) -> dict[str, _Stamp] | None:
        """List every object below. None if that takes too many requests, which only S3 shows."""
        found: dict[str, Mapping[str, Any]] = {}
        if self._protocol != "s3":
            found = self._system.find(self._path, detail=True)
        for number, page in enumerate(self._pages() if self._protocol == "s3" else (), 1):
            if number == most_requests and page.get("IsTruncated"):
                return None
            found |= {f"{page['Name']}/{one['Key']}": one for one in page.get("Contents", ())}
        return {
            self._url + path[len(self._path) :]: _stamp(info)
            for path, info in found.items()
            if not path.endswith("/")  # an object that only stands for a folder
        }

    def check_bucket(self) -> None:
        """Raise if the bucket is missing, which otherwise looks like an empty one."""
        if self._protocol == "s3":
            with contextlib.suppress(PermissionError):
                next(self._pages(MaxKeys=1))

    def _pages(self, **request: object) -> Iterator[Mapping[str, Any]]:
        bucket, _, folder = self._path.partition("/")
        request |= {"Bucket": bucket, "Prefix": folder and f"{folder}/"}
        while True:
            yield (page := self._system.call_s3("list_objects_v2", **request))
            if not page.get("IsTruncated"):
                return
            request["ContinuationToken"] = page["NextContinuationToken"]


def _stamp(info: Mapping[str, Any]) -> _Stamp:
    """Read an object's stamp, in whole seconds: a listing is more exact than other answers."""
    time = next(filter(None, map(info.get, _TIMES)), 0)
    if isinstance(time, str):
        with contextlib.suppress(ValueError):
            time = datetime.fromisoformat(time)
    time = time.timestamp() if isinstance(time, datetime) else time
    version = next(filter(None, map(info.get, _VERSIONS)), None) or info.get("Last-Modified", time)
    seconds = int(time) if isinstance(time, int | float) else 0
    size = int(info.get("size") or info.get("Size") or 0)
    return _Stamp(str(version).strip('"'), size, seconds * 10**9)

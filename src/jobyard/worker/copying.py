"""Copy files and folders in parallel, verify them, and give them their names last.

Either end may be an fsspec URL. A copy blocks, so call it off any event loop.
"""

from __future__ import annotations

import contextlib
import os
import posixpath
import threading
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from hashlib import sha256
from typing import IO, Any, Final

from jobyard.model.files import folders_above
from jobyard.worker.places import Listing, Place, place_of

_CHUNK: Final = 4 << 20
_REPORT_INTERVAL: Final = 0.5

Progress = Callable[[int, int], None]  # bytes copied, and bytes in all
Copier = Callable[[str, str], None]  # copies one file or folder, or raises


class CopyError(Exception):
    """Its text names the file and the problem."""


class Copy:
    """Looks at the sources when it is made, so that `size` is known before anything is written.

    `options` holds fsspec's storage options, by protocol. With `new_objects`, an object store
    gets no drafts: each object appears whole or not at all, though a folder's come one by one.
    Copies that may have the same destination at the same time must differ in their `owner`.
    `fleeting` is a folder that is about to be deleted, so no link may be left to lead into it.
    """

    def __init__(
        self,
        pairs: Sequence[tuple[str, str]],
        options: Mapping[str, Mapping[str, Any]] | None = None,
        *,
        new_objects: bool = False,
        owner: str = "",
        fleeting: str = "",
    ) -> None:
        self._new_objects = new_objects
        self._items: list[_Item] = []
        given = dict.fromkeys(pairs)
        for index, (source, destination) in enumerate(given):
            if any(
                (source.removesuffix(destination[len(above) :]), above) in given
                for above in folders_above(destination)
            ):
                continue  # it goes with its folder
            with _blaming(source, destination):
                ends = place_of(source, options), place_of(destination, options)
                self._add(*ends, ends[0].listing(fleeting), f"{owner}/{index}")
        self.size = sum(sum(item.listing.files.values()) for item in self._items)
        self._copied = 0
        self._lock = threading.Lock()
        self._failures: list[BaseException] = []

    def size_below(self, prefix: str) -> int:
        items = (item for item in self._items if f"{item.destination}/".startswith(prefix))
        return sum(sum(item.listing.files.values()) for item in items)

    def run(
        self, progress: Progress | None = None, *, threads: int = 4, copier: Copier | None = None
    ) -> None:
        """Nothing is renamed until everything is verified, and a failure leaves no draft behind.

        A destination file is replaced. A destination folder that exists is added to.
        """
        drafted = [item for item in self._items if item.draft is not item.destination]
        try:
            tasks: deque[tuple[_Item, str]] = deque()
            for item in self._items:
                with item.blamed():
                    item.prepare(by_us=copier is None)
                tasks += [(item, "")] if copier else [(item, name) for name in item.listing.files]
            self._share_out(tasks, threads, progress, copier)
            for item in drafted:
                with item.blamed():
                    item.draft.rename(item.destination)
        except BaseException as error:
            self._failures.append(error)  # stops the threads
            for item in drafted:
                with contextlib.suppress(Exception):
                    item.draft.remove()
            raise

    def _add(self, source: Place, destination: Place, listing: Listing, tag: str) -> None:
        if listing.folders and destination.is_folder():
            for name, member in listing.members().items():
                self._add(source / name, destination / name, member, tag)
        else:
            self._items.append(item := _Item(source, destination, listing, tag))
            if self._new_objects and destination.is_object:
                item.draft = destination

    def _share_out(
        self,
        tasks: deque[tuple[_Item, str]],
        threads: int,
        progress: Progress | None,
        copier: Copier | None,
    ) -> None:
        def work() -> None:
            while not self._failures:
                try:
                    item, name = tasks.popleft()
                except IndexError:
                    return
                try:
                    with item.blamed(name):
                        self._delegate(item, copier) if copier else self._copy_file(item, name)
                except CopyError as error:
                    self._failures.append(error)

        # Daemons, so that a read that hangs cannot keep a process that has timed out.
        crew = [threading.Thread(target=work, daemon=True) for _ in range(min(threads, len(tasks)))]
        for thread in crew:
            thread.start()
        for thread in crew:
            while thread.is_alive():
                thread.join(_REPORT_INTERVAL)
                if progress:
                    progress(self._copied, self.size)
        if self._failures:
            raise self._failures[0]
        if progress:
            progress(self._copied, self.size)

    def _copy_file(self, item: _Item, name: str) -> None:
        source, draft = item.source / name, item.draft / name
        size = checksum = 0
        with source.reader() as reader, draft.writer(like=source) as writer:
            for chunk in self._chunks(reader):
                writer.write(chunk)
                size, checksum = size + len(chunk), zlib.crc32(chunk, checksum)
                self._count(len(chunk))
            if size != item.listing.files[name]:
                raise OSError("it changed while it was being copied")
        if draft.size() != size or (draft.is_local and self._checksum(draft) != checksum):
            raise OSError("the copy differs from the original")

    def _delegate(self, item: _Item, copier: Copier) -> None:
        copier(str(item.source), str(item.draft))
        if not item.draft.exists() or item.draft.listing().files != item.listing.files:
            raise OSError("the copy is missing, or differs from the original in size")
        self._count(sum(item.listing.files.values()))

    def _checksum(self, place: Place) -> int:
        checksum = 0
        with place.reader() as reader:
            for chunk in self._chunks(reader):
                checksum = zlib.crc32(chunk, checksum)
        return checksum

    def _chunks(self, reader: IO[bytes]) -> Iterator[bytes]:
        while chunk := reader.read(_CHUNK):
            if self._failures:
                raise OSError("it was given up")
            yield chunk

    def _count(self, size: int) -> None:
        with self._lock:
            self._copied += size


class _Item:
    """What gets its name by one rename."""

    def __init__(self, source: Place, destination: Place, listing: Listing, tag: str) -> None:
        self.source = source
        self.destination = destination
        self.listing = listing
        # Always the same, so that a repeat clears what a killed copy left.
        name = os.fsencode(f"{tag}/{posixpath.basename(destination.path)}")
        self.draft = destination.parent / f".jobyard-{sha256(name).hexdigest()[:20]}.part"

    def prepare(self, *, by_us: bool) -> None:
        if self.draft is not self.destination:
            self.draft.remove()
        self.draft.parent.make_folder()
        for name in self.listing.folders if by_us else ():
            (self.draft / name).make_folder()
        for name, target in self.listing.links.items() if by_us else ():
            (self.draft / name).link_to(target)

    def blamed(self, name: str = "") -> contextlib.AbstractContextManager[None]:
        return _blaming(self.source / name, self.destination / name)


@contextlib.contextmanager
def _blaming(source: object, destination: object) -> Iterator[None]:
    try:
        yield
    except CopyError:
        raise
    except Exception as error:  # each remote file system has errors of its own
        problem = getattr(error, "strerror", None) or str(error) or type(error).__name__
        if isinstance(error, FileNotFoundError):
            problem = "No such file or directory"
        raise CopyError(f"cannot copy {source} to {destination}: {problem}") from error

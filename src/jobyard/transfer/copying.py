"""Copy files and folders in parallel, verify them, and give them their names last.

Either end may be an fsspec URL. A copy blocks, so call it off any event loop.
"""

from __future__ import annotations

import contextlib
import os
import threading
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import IO, Final, NamedTuple

from jobyard.model.files import folders_above
from jobyard.system.urls import words_of
from jobyard.transfer.ends import CopyEnd, end_at
from jobyard.transfer.rename import draft_beside
from jobyard.transfer.tree import Tree, TreeEntry

_CHUNK: Final = 4 << 20
_REPORT_INTERVAL: Final = 0.5

Progress = Callable[[int, int], None]  # bytes copied, and bytes in all
Copier = Callable[[str, str], None]  # copies one file or folder, or raises


class CopyError(Exception):
    """A copy has failed. The text names the file and the problem."""


class _Item(NamedTuple):
    """A file or folder that gets its name by one rename."""

    source: CopyEnd
    draft: CopyEnd
    destination: CopyEnd
    tree: Tree

    def naming_errors(self, name: str = "") -> contextlib.AbstractContextManager[None]:
        return as_copy_error(self.source / name, self.destination / name)


class Copy:
    """Copies each source to its destination. A file is replaced, and a folder is added to.

    It lists the sources when it is made, so that `size` is known before anything is written.
    With `direct`, a store gets one try, and an object store no drafts: each object appears whole
    or not at all, though a folder's come one by one. Copies that may have the same destination at
    the same time must differ in their `owner`. See `list_tree` for `temporary`.
    """

    def __init__(
        self,
        pairs: Sequence[tuple[str, str]],
        *,
        direct: bool = False,
        owner: str = "",
        temporary: str = "",
    ) -> None:
        self._direct = direct
        self._items: list[_Item] = []
        given = dict.fromkeys(pairs)
        for index, pair in enumerate(given):
            if any(outer in given for outer in _pairs_above(*pair)):
                continue  # it goes with its folder
            with as_copy_error(*pair):
                source, destination = (end_at(place, retries=not direct) for place in pair)
                tree = source.tree(keep_links=destination.is_local, temporary=temporary)
                self._add(source, destination, tree, f"{owner}/{index}")
        self.size = self.size_below("")
        self._copied = 0
        self._lock = threading.Lock()
        self._failures: list[BaseException] = []

    def size_below(self, prefix: str) -> int:
        """The bytes that go to destinations with this prefix."""
        items = (item for item in self._items if f"{item.destination}/".startswith(prefix))
        return sum(entry.size for item in items for entry in item.tree.values())

    def files(self) -> Iterator[tuple[CopyEnd, CopyEnd]]:
        """Yield the source and the destination of each file and link."""
        for item in self._items:
            for name, entry in item.tree.items():
                if not entry.is_folder:
                    yield item.source / name, item.destination / name

    def run(
        self, progress: Progress | None = None, *, threads: int = 4, copier: Copier | None = None
    ) -> None:
        """Make the copies. None is renamed until all are verified; a failure leaves no draft."""
        drafted = [item for item in self._items if item.draft is not item.destination]
        try:
            tasks: deque[Callable[[], None]] = deque()
            for item in self._items:
                with item.naming_errors():
                    tasks += self._prepare(item, copier)
            self._run_in_parallel(tasks, threads, progress or (lambda *_: None))
            for item in drafted:
                with item.naming_errors():
                    item.draft.rename(item.destination)
        except BaseException as error:
            self._failures.append(error)  # stops the threads
            for item in drafted:
                with contextlib.suppress(Exception):
                    item.draft.remove()
            raise

    def _add(self, source: CopyEnd, destination: CopyEnd, tree: Tree, owner: str) -> None:
        if tree[""].is_folder and destination.is_folder():
            subtrees: dict[str, Tree] = {}
            for name in filter(None, tree):
                top, _, rest = name.partition("/")
                subtrees.setdefault(top, {})[rest] = tree[name]
            for name, subtree in subtrees.items():
                self._add(source / name, destination / name, subtree, owner)
        elif self._direct and destination.is_object:
            self._items.append(_Item(source, destination, destination, tree))
        else:
            draft = destination.at(draft_beside(destination.path, owner))
            self._items.append(_Item(source, draft, destination, tree))

    def _prepare(self, item: _Item, copier: Copier | None) -> Iterator[Callable[[], None]]:
        """Make an item's folders and links, and yield the tasks that copy its files."""
        if item.draft is not item.destination:
            item.draft.remove()
        item.draft.at(os.path.dirname(item.draft.path)).write(TreeEntry(is_folder=True))
        if copier:
            yield partial(self._delegate, item, copier)
            return
        for name, entry in item.tree.items():
            if entry.is_file:
                yield partial(self._copy_file, item, name)
            else:
                (item.draft / name).write(entry)

    def _run_in_parallel(
        self, tasks: deque[Callable[[], None]], threads: int, progress: Progress
    ) -> None:
        def work() -> None:
            try:
                while not self._failures:
                    tasks.popleft()()
            except IndexError:
                pass  # none is left
            except CopyError as error:
                self._failures.append(error)

        # Daemons, so that a read that hangs cannot keep a process that has timed out.
        pool = [threading.Thread(target=work, daemon=True) for _ in range(min(threads, len(tasks)))]
        for thread in pool:
            thread.start()
        for thread in pool:
            while thread.is_alive():
                thread.join(_REPORT_INTERVAL)
                progress(self._copied, self.size)
        if self._failures:
            raise self._failures[0]
        progress(self._copied, self.size)

    def _copy_file(self, item: _Item, name: str) -> None:
        entry, draft, checksum = item.tree[name], item.draft / name, 0

        def counted(file: IO[bytes]) -> Iterator[bytes]:
            nonlocal checksum
            size = 0
            for chunk in self._chunks(file):
                yield chunk
                size, checksum = size + len(chunk), zlib.crc32(chunk, checksum)
                self._count(len(chunk))
            if size != entry.size:
                raise OSError("it changed while it was being copied")

        with item.naming_errors(name):
            with (item.source / name).open() as file:
                draft.write(entry, counted(file))
            if draft.size() != entry.size or (draft.is_local and self._checksum(draft) != checksum):
                raise OSError("the copy differs from the original")

    def _delegate(self, item: _Item, copier: Copier) -> None:
        with item.naming_errors():
            copier(str(item.source), str(item.draft))
            copied = None
            with contextlib.suppress(FileNotFoundError):
                copied = _sizes(item.draft.tree(keep_links=True))
            if copied != _sizes(item.tree):
                raise OSError("the copy is missing, or differs from the original in size")
        self._count(sum(_sizes(item.tree).values()))

    def _checksum(self, end: CopyEnd) -> int:
        checksum = 0
        with end.open() as file:
            for chunk in self._chunks(file):
                checksum = zlib.crc32(chunk, checksum)
        return checksum

    def _chunks(self, file: IO[bytes]) -> Iterator[bytes]:
        while chunk := file.read(_CHUNK):
            if self._failures:
                raise OSError("it was given up")
            yield chunk

    def _count(self, size: int) -> None:
        with self._lock:
            self._copied += size


def _pairs_above(source: str, destination: str) -> Iterator[tuple[str, str]]:
    """The copies of folders that would include this one."""
    for folder in folders_above(destination):
        yield source.removesuffix(destination[len(folder) :]), folder


def _sizes(tree: Tree) -> dict[str, int]:
    return {name: entry.size for name, entry in tree.items() if entry.is_file}


@contextlib.contextmanager
def as_copy_error(source: object, destination: object) -> Iterator[None]:
    """Raise any error as a `CopyError` that names the source and the destination."""
    try:
        yield
    except CopyError:
        raise
    except Exception as error:  # each remote file system has errors of its own
        raise CopyError(f"cannot copy {source} to {destination}: {words_of(error)}") from error

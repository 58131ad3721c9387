"""Carry a file or a folder as frames. Each file is checked by its SHA-256."""

from __future__ import annotations

import os
from collections.abc import Iterator
from hashlib import sha256

from jobyard.channel.connection import CHUNK, FrameConnection, out_of_turn
from jobyard.channel.protocol import Checksum, Data, End, Frame, ProtocolError, TreeFile, TreeFolder
from jobyard.system.files import remove
from jobyard.transfer.tree import TreeEntry, list_tree, within, write_entry


def send_tree(connection: FrameConnection, path: str) -> str:
    """Send a path, and return why it may not be read, if so. Passing errors are raised."""
    problem = ""
    try:
        for name, entry in list_tree(path).items():
            if entry.is_folder:
                connection.send(TreeFolder(os.fsencode(name), entry.mode or 0))
            else:
                _send_file(connection, within(path, name), os.fsencode(name))
    except PermissionError as error:
        problem = f"{error.filename!r} may not be read"
    connection.send(End(problem))
    return problem


def receive_tree(connection: FrameConnection, draft: str) -> str:
    """Receive a path as `draft`, whole or not at all. Returns the sender's problem, if any."""
    folders: set[str] = set()
    while not isinstance(frame := connection.receive(), End):
        if not isinstance(frame, TreeFile | TreeFolder):
            raise out_of_turn(frame)
        parent, _, base = (name := os.fsdecode(frame.name)).rpartition("/")
        is_plain = base not in ("", ".", "..") and "\0" not in base and name[0] != "/"
        if name and not (is_plain and parent in folders):
            raise ProtocolError(f"it sent {name[:200]!r}, which is not within what was declared")
        if isinstance(frame, TreeFile):
            entry = TreeEntry(size=frame.size, mode=frame.mode, mtime=frame.mtime)
            write_entry(within(draft, name), entry, _receive_chunks(connection, frame.size))
        else:
            write_entry(within(draft, name), TreeEntry(is_folder=True, mode=frame.mode))
            folders.add(name)
    if frame.problem:
        remove(draft)
    return frame.problem


def _send_file(connection: FrameConnection, source: str, name: bytes) -> None:
    with open(source, "rb", buffering=0) as file:
        status, hasher = os.fstat(file.fileno()), sha256()
        left = status.st_size
        frames: list[Frame] = [TreeFile(name, status.st_mode & 0o777, left, status.st_mtime_ns)]
        while left:
            if not (data := file.read(min(left, CHUNK))):
                raise OSError(f"{source!r} shrank while it was being copied")
            hasher.update(data)
            frames.append(Data(data))
            if left := left - len(data):
                connection.send(*frames)
                frames.clear()
        connection.send(*frames, Checksum(hasher.digest()))


def _receive_chunks(connection: FrameConnection, size: int) -> Iterator[bytes]:
    left, hasher = size, sha256()
    while left > 0:
        yield (data := connection.expect(Data).data)
        hasher.update(data)
        left -= len(data)
    if left or connection.expect(Checksum).sha256 != hasher.digest():
        raise OSError("a file was damaged on its way")

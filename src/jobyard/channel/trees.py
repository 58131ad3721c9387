"""Stream a file or a folder. Links are followed, and only plain files and folders arrive."""

from __future__ import annotations

import errno
import os
from hashlib import sha256
from stat import S_ISDIR, S_ISREG

from jobyard.channel.protocol import Breach, Checksum, Data, End, File, Folder, Frame
from jobyard.channel.wire import CHUNK, Wire, out_of_turn
from jobyard.model.files import STATE_FOLDER
from jobyard.worker.outputs import remove

_NOT_THERE = errno.ENOENT, errno.ENOTDIR, errno.ELOOP


def send_tree(wire: Wire, path: str) -> str:
    """Returns why it may not be read, if so. Errors that may pass are raised."""
    problem, root = "", os.fsencode(path)
    waiting: list[tuple[bytes, tuple[tuple[int, int], ...]]] = [(b"", ())]
    try:
        while waiting:
            name, above = waiting.pop()
            source = root + b"/" + name if name else root
            if (status := _status(source)) is None:
                continue
            identity = status.st_dev, status.st_ino
            if S_ISREG(status.st_mode):
                _send_file(wire, source, name)
            elif S_ISDIR(status.st_mode) and identity not in above:
                wire.send(Folder(name, status.st_mode & 0o777))
                members = set(os.listdir(source)) - {STATE_FOLDER.encode()}
                waiting += ((os.path.join(name, one), (*above, identity)) for one in members)
    except PermissionError as error:
        problem = f"{os.fsdecode(error.filename)!r} may not be read"
    wire.send(End(problem))
    return problem


def _status(path: bytes) -> os.stat_result | None:
    try:
        return os.stat(path)
    except OSError as error:
        if error.errno in _NOT_THERE:
            return None
        raise


def _send_file(wire: Wire, source: bytes, name: bytes) -> None:
    with open(source, "rb", buffering=0) as file:
        status, hasher = os.fstat(file.fileno()), sha256()
        left = status.st_size
        frames: list[Frame] = [File(name, status.st_mode & 0o777, left, status.st_mtime_ns)]
        while left:
            if not (data := file.read(min(left, CHUNK))):
                raise OSError(f"{os.fsdecode(source)!r} shrank while it was being copied")
            hasher.update(data)
            frames.append(Data(data))
            if left := left - len(data):
                wire.send(*frames)
                frames.clear()
        wire.send(*frames, Checksum(hasher.digest()))


def receive_tree(wire: Wire, draft: str) -> str:
    """Afterwards `draft` is whole or absent. Returns the sender's problem, if it had one."""
    root = os.fsencode(draft)
    folders: set[bytes] = set()
    while not isinstance(frame := wire.receive(), End):
        if not isinstance(frame, File | Folder):
            raise out_of_turn(frame)
        parent, _, base = frame.name.rpartition(b"/")
        if frame.name and (parent not in folders or base in (b"", b".", b"..") or b"\0" in base):
            raise Breach(f"it sent {frame.name[:200]!r}, which is not within what was declared")
        target = root + b"/" + frame.name if frame.name else root
        if isinstance(frame, File):
            _receive_file(wire, frame, target)
        else:
            # A folder that its owner cannot write could be neither filled nor renamed.
            os.mkdir(target, frame.mode & 0o777 | 0o700)
            folders.add(frame.name)
    if frame.problem:
        remove(draft)
    return frame.problem


def _receive_file(wire: Wire, header: File, target: bytes) -> None:
    left, hasher = header.size, sha256()
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    with open(os.open(target, flags, header.mode & 0o777 | 0o400), "wb") as file:
        while left > 0:
            data = wire.expect(Data).data
            hasher.update(data)
            left -= file.write(data)
    if left or wire.expect(Checksum).sha256 != hasher.digest():
        raise OSError("a file was damaged on its way")
    os.utime(target, ns=(header.mtime, header.mtime))  # it stands for a large file's contents


def place(draft: str, final: str) -> None:
    """Give a whole file or folder its name, in place of whatever has it."""
    os.makedirs(os.path.dirname(final) or ".", exist_ok=True)
    try:
        _rename(draft, final)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        import shutil

        folder, base = os.path.split(final)
        # The same name each time, so that a repeat clears what an interrupted copy left.
        label = sha256(os.fsencode(base)).hexdigest()[:16]
        remove(beside := os.path.join(folder, f".jobyard-part.{label}"))
        shutil.move(draft, beside)
        _rename(beside, final)


def _rename(draft: str, final: str) -> None:
    replaced = f"{draft}.replaced"
    if os.path.lexists(final) and (os.path.isdir(final) or os.path.isdir(draft)):
        remove(replaced)
        os.rename(final, replaced)  # a rename replaces only files
        os.rename(draft, final)
        remove(replaced)
    else:
        os.rename(draft, final)

"""Give every Python that has this folder on its path the faults of a network file system.

Files in the folder $INJECTED switch them on:

    lost-replies    each link, mkdir and rename in the state folder is sent twice
    full.SUFFIX     closing or syncing such a file loses half of what was written, and fails

Each failure appends a line to the file `failures` there.
"""

import builtins
import errno
import io
import os

_SWITCHES = os.environ["INJECTED"]
_open, _write, _close, _fsync = open, os.write, os.close, os.fsync
_unsent = {}  # by path: where the bytes begin that no close has sent


def _note(text):
    with _open(f"{_SWITCHES}/failures", "a") as file:
        file.write(f"{text}\n")


def _twice(call):
    def repeated(*paths, **options):
        call(*paths, **options)
        if ".jobyard" in str(paths) and os.path.exists(f"{_SWITCHES}/lost-replies"):
            _note(call.__name__)
            call(*paths, **options)

    return repeated


def _is_full(path):
    suffix = path.rpartition(".")[2]
    return ".jobyard" in path and os.path.exists(f"{_SWITCHES}/full.{suffix}")


def _path_of(descriptor):
    return os.readlink(f"/proc/self/fd/{descriptor}")


def _fail(path, start):
    os.truncate(path, (start + os.path.getsize(path)) // 2)
    _note(path)
    raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))


def write(descriptor, data):
    written = _write(descriptor, data)
    if _is_full(path := _path_of(descriptor)):
        _unsent.setdefault(path, os.lseek(descriptor, 0, os.SEEK_CUR) - written)
    return written


def close(descriptor):
    path = _path_of(descriptor)
    _close(descriptor)
    if path in _unsent:
        _fail(path, _unsent.pop(path))


def fsync(descriptor):
    if _is_full(path := _path_of(descriptor)):
        _fail(path, 0)
    _fsync(descriptor)


class _FailsAtClose(io.FileIO):
    def __init__(self, *given, **options):
        super().__init__(*given, **options)
        self._start = self.tell()

    def close(self):
        if not self.closed:
            super().close()
            _fail(self.name, self._start)


def open_(path, mode="r", *rest, **options):
    if mode in ("wb", "ab") and _is_full(str(path)):
        return _FailsAtClose(path, mode, **options)
    return _open(path, mode, *rest, **options)


os.link, os.mkdir, os.rename, os.replace = map(_twice, (os.link, os.mkdir, os.rename, os.replace))
os.write, os.close, os.fsync, builtins.open = write, close, fsync, open_

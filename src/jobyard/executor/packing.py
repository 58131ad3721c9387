"""Pickle a call's function and arguments, and store each large part of them once."""

from __future__ import annotations

import contextlib
import glob
import io
import os
import pickle
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, Final

from blake3 import blake3

from jobyard.formats.pickling import JobPickler
from jobyard.formats.randomness import recipe_in_job
from jobyard.model.layout import QUEUE
from jobyard.system import atomic
from jobyard.system.files import remove_quietly
from jobyard.worker.invocation import Packed, is_generator, value_of
from jobyard.worker.values import LARGEST_INLINE

_LARGE_BUFFER: Final = 1 << 16  # bytes of an array that is stored by itself, wherever it is nested
_SMALL: Final = frozenset({type(None), bool, int, float})
_SPARED: Final = 2.0  # seconds for which a part that no call needs is kept for the next call


class CallFuture(Future[Any]):
    """The future of one of our calls. In a pickle it stands for its value."""

    job: str
    value_file: str


class CallPickler(JobPickler):
    found: Sequence[CallFuture] = ()
    generators: tuple[object, ...] = ()  # the seeded ones

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CallFuture):
            self.found = self.found or []
            self.found.append(value)  # type: ignore[attr-defined]
            return value_of, (value.value_file,)
        if is_seeded_generator(value):
            self.generators += (value,)
        return super().reducer_override(value)


def is_seeded_generator(value: object) -> bool:
    """Whether it is a random generator of which a call gets an exact copy."""
    return is_generator(value) and not recipe_in_job(value)


class Pickles:
    """A value in parts, such that equal arguments of different calls give equal parts."""

    __slots__ = "buffers", "futures", "generators", "parts"

    def __init__(self, value: object, members: Iterable[object] = ()) -> None:
        """Pickle the `members` of the value first, with one memo so that sharing is kept."""
        self.parts: list[bytes] = []
        self.buffers: list[memoryview] = []
        pickler = CallPickler(stream := io.BytesIO(), 5, self._is_inline)
        for one in *(one for one in members if type(one) not in _SMALL), value:
            pickler.dump(one)
            self.parts.append(stream.getvalue())
            stream.truncate(stream.seek(0))
        self.futures, self.generators = pickler.found, pickler.generators

    def _is_inline(self, buffer: pickle.PickleBuffer) -> bool:
        if is_large := buffer.raw().nbytes >= _LARGE_BUFFER:
            self.buffers.append(buffer.raw())
        return not is_large


def refusal(function: Callable[..., object], args: Any, kwargs: Any, error: Exception) -> Exception:
    """Make the error that names the part of a call that cannot be pickled."""
    import inspect
    from types import FunctionType

    from jobyard.formats.describe import outside_values

    name, names = name_of(function), list[str]()
    with contextlib.suppress(TypeError, ValueError):
        parameters = inspect.signature(function).parameters.values()
        names = [one.name for one in parameters if one.kind < one.VAR_POSITIONAL]
    used = outside_values(function) if isinstance(function, FunctionType) else ()
    suspects = {
        f"the argument '{key}' of {name}": one for key, one in zip(names, args, strict=False)
    }
    suspects |= {f"argument {n + 1} of {name}": args[n] for n in range(len(names), len(args))}
    suspects |= {f"the argument '{key}' of {name}": one for key, one in kwargs.items()}
    suspects |= {f"'{key}', which {name} uses,": one for key, one in used}
    culprit = next((words for words, one in suspects.items() if not _can_pickle(one)), name)
    remedy = "Open files, locks and connections inside the function."
    return pickle.PicklingError(f"{culprit} cannot be pickled: {error}\n  {remedy}")


def name_of(function: Any) -> str:
    function = getattr(function, "func", function)  # of a partial
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def _can_pickle(value: object) -> bool:
    try:
        Pickles(value)
    except Exception:
        return False
    return True


class PartStore:
    """The parts that one client's calls need. What is left goes with the client's other files."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._home = os.getcwd()
        self._users: Counter[str] = Counter()  # of every file that is there
        self._unused: dict[str, float] = {}  # since when

    def pack(self, pickles: Pickles, largest_inline: int = LARGEST_INLINE) -> Packed:
        parts = [self.put(one) if len(one) > largest_inline else one for one in pickles.parts]
        return tuple(parts), tuple(map(self.put, pickles.buffers))

    def put(self, data: bytes | memoryview) -> str:
        """Store it, for a short while unless it is then held. Returns its path."""
        name = blake3(data).hexdigest(12)
        if (path := f"{self._folder}/{name}") not in self._users:
            os.makedirs(self._folder, 0o700, exist_ok=True)
            if not _link_earlier(name, path):
                with open(draft := f"{path}.part", "wb") as file:
                    file.write(data)
                atomic.rename(draft, path)
            self._users[path], self._unused[path] = 0, time.monotonic()
        return path

    def hold(self, paths: Iterable[str]) -> None:
        for path in paths:
            self._users[path] += 1
            self._unused.pop(path, None)

    def release(self, paths: Iterable[str]) -> None:
        for path in paths:
            self._users[path] -= 1
            if not self._users[path]:
                self._unused[path] = time.monotonic()

    def collect(self, spared: float = _SPARED) -> None:
        """Delete what no call needs."""
        limit = time.monotonic() - spared
        for path in [path for path, since in self._unused.items() if since <= limit]:
            del self._unused[path], self._users[path]
            remove_quietly(os.path.join(self._home, path))


def _link_earlier(name: str, path: str) -> bool:
    """Share the copy of another client, such as the killed run of this script."""
    for earlier in glob.glob(f"{QUEUE}/*.parts/{name}"):
        with contextlib.suppress(OSError):
            os.link(earlier, path)
            return True
    return False

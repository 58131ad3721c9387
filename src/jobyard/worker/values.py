"""Serialise what a call returns or raises.

Like `worker.invocation`, it also runs on nodes where Jobyard is not installed.
"""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import sys
import traceback
from functools import lru_cache, reduce
from types import FunctionType
from typing import Any, Final

import cloudpickle

LARGEST_INLINE: Final = 4096  # bytes that a message carries; more go in a file
_RETURNED, _RAISED = b"=", b"!"


class RemoteTraceback(Exception):
    """The cause of an exception that a call has raised. It shows where."""


def encode_return(value: object) -> bytes:
    return _dumps(value, _RETURNED)


def encode_exception(error: BaseException) -> bytes:
    pickled = b""
    with contextlib.suppress(Exception):
        pickled = _dumps(error)
    text = "".join(traceback.format_exception(error))
    return _RAISED + pickle.dumps((pickled, summarise(error), text))


def summarise(error: BaseException) -> str:
    return traceback.format_exception_only(error)[0].strip()[:500]


def decode(data: bytes) -> Any:
    """Give what the call returned, or raise what it raised."""
    if data.startswith(_RETURNED):
        return pickle.loads(memoryview(data)[1:])
    pickled, summary, text = pickle.loads(data[1:])
    try:
        error = pickle.loads(pickled)
    except Exception:
        error = RuntimeError(f"the call raised an exception that cannot be sent: {summary}")
    raise error from RemoteTraceback(f"\n{text.rstrip()}")


def write_value(path: str, data: bytes) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(draft := f"{path}.{os.urandom(4).hex()}", "wb") as file:
        file.write(data)
    os.replace(draft, path)


class _ValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value.__module__ == "__main__":
            return _class_of_script, (value.__qualname__, _definition(value))
        if isinstance(value, BaseException) and _has_own_parameters(type(value)):
            return _rebuild_exception, (type(value), value.args), vars(value)
        return super().reducer_override(value)


def _dumps(value: object, prefix: bytes = b"") -> bytes:
    (buffer := io.BytesIO()).write(prefix)
    _ValuePickler(buffer).dump(value)
    return buffer.getvalue()


@lru_cache(256)
def _definition(kind: type) -> bytes:
    return cloudpickle.dumps(kind)  # type: ignore[no-any-return]


def _class_of_script(name: str, definition: bytes) -> type:
    """Prefer the reader's own class, which `except` and `isinstance` know even in a later run."""
    with contextlib.suppress(AttributeError):
        own: object = reduce(getattr, name.split("."), sys.modules["__main__"])
        if isinstance(own, type):
            return own
    return pickle.loads(definition)  # type: ignore[no-any-return]


def _has_own_parameters(kind: Any) -> bool:
    """Whether pickle would call the class with `args`, which it may not take."""
    return isinstance(kind.__init__, FunctionType) and kind.__reduce__ is BaseException.__reduce__


def _rebuild_exception(kind: type[BaseException], args: tuple[object, ...]) -> BaseException:
    error = kind.__new__(kind, *args)
    error.args = args
    return error

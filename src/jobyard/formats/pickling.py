"""Serialise a job's function, and its argument, for a worker."""

from __future__ import annotations

import io
from types import CodeType
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, CodeType):
            return super().reducer_override(value)
        # cloudpickle drops the name of the file, without which a traceback shows no lines.
        build, fields = self.dispatch_table[CodeType](value)
        return build, tuple(value.co_filename if f == "<dynamic-code>" else f for f in fields)


def dumps(value: object) -> bytes:
    _Pickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()

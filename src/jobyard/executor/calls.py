"""Turn a call into a job, whose id is the same whenever its script makes it again."""

from __future__ import annotations

import os
import pickle
import re
from collections.abc import Callable
from functools import partial
from operator import call, is_
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Final, NamedTuple

from blake3 import blake3

from jobyard.executor.identity import Identity
from jobyard.executor.own_code import OwnCode
from jobyard.executor.packing import CallFuture, PartStore, Pickles, name_of, refusal
from jobyard.executor.session import ScriptSession
from jobyard.formats.describe import is_users_value, outside_values
from jobyard.model.files import FileState, normal_path
from jobyard.model.order import Executable
from jobyard.model.queue import NewJob, session_of
from jobyard.system import fresh
from jobyard.system.observe import observe
from jobyard.worker.invocation import Packed

_IMMUTABLE: Final = frozenset({type(None), bool, int, float, str, bytes, CodeType, ModuleType})
_MOST_FUNCTIONS: Final = 1000  # that are remembered


class PreparedCall(NamedTuple):
    job: NewJob
    executable: Executable  # for its rule
    parts: list[str]  # the stored ones that it needs
    parents: list[CallFuture]


class CallBuilder:
    def __init__(self, session: ScriptSession, parts: PartStore) -> None:
        self._session = session
        self._parts = parts
        self._states: dict[str, FileState | None] = {}  # so that a file is read only once
        self._names: set[str] = set()  # of the functions so far
        self._code = OwnCode()
        self._edition = 0  # of the code, to which the next two belong
        self._function_file = ""
        self._functions: dict[bytes, tuple[bytes, list[str]]] = {}  # by the digest of the pickle
        self._last_function: tuple[list[object], tuple[Pickles, bytes] | None] = [], None

    def build(
        self, function: Callable[..., object], args: Any, kwargs: Any, *, cache: bool
    ) -> PreparedCall:
        while type(function) is partial:
            args, kwargs = (*function.args, *args), function.keywords | kwargs
            function = function.func
        self._code.refresh()
        self._follow_edition()
        plain, positional = _without_state(function, args)
        try:
            body, key = self._pickle_function(plain)
            members = *positional, *kwargs.values()
            arguments = Pickles((positional, kwargs), members)
        except Exception as error:
            raise refusal(function, args, kwargs, error) from error
        if not (known := self._functions.get(key)):
            found = Identity(plain, self._code)
            self._functions[key] = found.digest, found.paths + found.named_paths
        code, named_paths = self._functions[key]
        given = Identity((positional, kwargs), self._code)
        if given.named_generators:
            arguments = Pickles((positional, kwargs, *given.named_generators), members)
        self._follow_edition()
        states = [self._state_of(normal_path(path), code, cache) for path in given.paths]
        for path in *named_paths, *given.named_paths:  # such a folder may be the whole project
            counts = os.path.isfile(path) or not os.path.exists(path)
            states.append(self._state_of(normal_path(path), code, cache) if counts else None)
        contents = " ".join([one.digest if one else "" for one in states])
        identity = blake3(code + given.digest + contents.encode()).digest(16)
        seed = identity + b"%d" % self._session.place_of(identity + bytes(cache))
        folder = self._session.cache_folder if cache else self._session.folder

        name = re.sub(r"[^\w.]", "_", name_of(function), flags=re.ASCII)[:60]
        # One that differs from call to call, as a closure in a loop does, is not worth a file.
        varies = not known and name in self._names
        self._names.add(name)
        packed = self._parts.pack(body) if varies else self._parts.pack(body, 0)
        invocation = seed, packed, self._parts.pack(arguments)
        parts = [*_files(invocation[1]), *_files(invocation[2])]
        parents = list(dict.fromkeys((*body.futures, *arguments.futures)))
        job = NewJob(
            f"{name}-{session_of(folder)}{blake3(seed + folder.encode()).hexdigest(9)}", name
        )
        job.argument, job.after = pickle.dumps(invocation), tuple([one.job for one in parents])
        job.attachments = (*parts, *(one.value_file for one in parents))
        job.reads = tuple(filter(None, states))
        executable = Executable(f"{name}(...)", function=self._function_file)
        executable.values = f"{folder}/values"
        return PreparedCall(job, executable, parts, parents)

    def _pickle_function(self, function: object) -> tuple[Pickles, bytes]:
        """Give its pickles and their digest: the last ones, if nothing in them can have changed."""
        (last, result), constants = self._last_function, _constants(function)
        if result and constants and len(constants) == len(last) and all(map(is_, constants, last)):
            return result
        if (body := Pickles((function,))).generators:
            body = Pickles((function, *body.generators))
        digest = blake3(b"".join([*body.parts, *(blake3(one).digest() for one in body.buffers)]))
        result = body, digest.digest()
        self._last_function = constants, result if constants else None
        return result

    def _follow_edition(self) -> None:
        if self._edition != self._code.edition or len(self._functions) > _MOST_FUNCTIONS:
            self._edition, self._functions = self._code.edition, {}
            self._function_file = self._parts.put(self._code.serialise())
            self._parts.hold([self._function_file])

    def _state_of(self, path: str, function: bytes, cache: bool) -> FileState | None:
        """Look at a path's contents. None if it has none, or is a place that calls write to."""
        state = self._states[path] = observe(path, self._states.get(path), fresh.View())
        is_empty = not (state and state.size)
        is_output = not cache and self._session.is_output(function, path, is_empty=is_empty)
        return None if is_output else state


def _without_state(function: Any, args: tuple[object, ...]) -> tuple[object, tuple[object, ...]]:
    """Make a method's object, or a callable one, an argument, so that each call has its own copy.

    A process loads a function only once.
    """
    if type(function) is FunctionType:
        return function, args
    if isinstance(function, MethodType | BuiltinMethodType):
        if isinstance(owner := function.__self__, type | ModuleType | None):
            return function, args
        if isinstance(function, MethodType) and is_users_value(function.__func__):
            return function.__func__, (owner, *args)
    elif isinstance(function, type) or type(type(function).__call__) is not FunctionType:
        return function, args
    return call, (function, *args)


def _constants(function: object) -> list[object]:
    """List a function and all that it names, or nothing if any of that could change in place."""
    found, seen = [function], set[object]()
    for value in found:
        if type(value) is tuple:
            found += value
        elif type(value) is FunctionType and not vars(value) and not value.__kwdefaults__:
            if value not in seen and is_users_value(value):
                found += value.__code__, *(one for _, one in outside_values(value))
            elif value.__closure__ and value not in seen:
                return []
            seen.add(value)
        elif type(value) not in _IMMUTABLE:
            return []
    return [len(one) if type(one) is tuple else one for one in found]


def _files(packed: Packed) -> list[str]:
    return [part for part in (*packed[0], *packed[1]) if isinstance(part, str)]

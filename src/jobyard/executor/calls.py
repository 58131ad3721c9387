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

from jobyard.control.queue.call_notes import UNREAD, stamp_of
from jobyard.executor.identity import Identity
from jobyard.executor.own_code import OwnCode
from jobyard.executor.packing import CallFuture, PartStore, Pickles, name_of, refusal
from jobyard.executor.session import ScriptSession
from jobyard.formats.describe import is_users_value, outside_values
from jobyard.model.files import FileState, normal_path
from jobyard.model.order import Executable
from jobyard.model.queue import NO_FILE, CallFile, FileKind, NewJob
from jobyard.system import fresh
from jobyard.system.observe import observe
from jobyard.worker.invocation import Packed

_IMMUTABLE: Final = frozenset({type(None), bool, int, float, str, bytes, CodeType, ModuleType})
_MOST_FUNCTIONS: Final = 1000  # that are remembered
_MOST_TEXTS: Final = 1000  # in one call; more are data, and too many to look for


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
        paths = dict.fromkeys(given.texts, FileKind.TEXT)
        if len(paths) > _MOST_TEXTS:
            paths.clear()
        paths |= dict.fromkeys(named_paths + given.named_paths, FileKind.NAMED)
        paths |= dict.fromkeys(given.paths, FileKind.PATH)
        files = self._look_at(paths, function, code) if paths else ()
        identity = blake3(code + given.digest).digest(16)
        seed = identity + b"%d" % self._session.place_of(identity + bytes(cache))

        name = re.sub(r"[^\w.]", "_", name_of(function), flags=re.ASCII)[:60]
        # One that differs from call to call, as a closure in a loop does, is not worth a file.
        varies = not known and name in self._names
        self._names.add(name)
        packed = self._parts.pack(body) if varies else self._parts.pack(body, 0)
        invocation = (
            seed,
            packed,
            self._parts.pack(arguments),
            {one.path: one.role for one in files},
        )
        parts = [*_files(invocation[1]), *_files(invocation[2])]
        parents = list(dict.fromkeys((*body.futures, *arguments.futures)))
        folder, job_id = self._session.job_for(name, seed.hex(), files, cache=cache)
        job = NewJob(job_id, name, files=files, call=seed.hex() if files else "")
        job.argument, job.after = pickle.dumps(invocation), tuple([one.job for one in parents])
        job.attachments = (*parts, *(one.value_file for one in parents))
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

    def _look_at(
        self, paths: dict[str, FileKind], function: object, code: bytes
    ) -> tuple[CallFile, ...]:
        """Take the states of a call's files."""
        name = getattr(function, "__qualname__", type(function).__qualname__)
        user = code.hex() if "<lambda>" in name else name  # an edit seldom changes what it writes
        view, files = fresh.View(), []
        for place, (given, kind) in enumerate(paths.items()):
            stamp, state = stamp_of(path := normal_path(given), kind, view), None
            if stamp != UNREAD and (stamp != NO_FILE or kind is FileKind.PATH):
                state = self._states[path] = observe(path, self._states.get(path), view)
            role = blake3(os.fsencode(f"{user} {place} {path}")).hexdigest(8)
            files.append(CallFile(path, kind, role, stamp, state.digest if state else ""))
        return tuple(files)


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

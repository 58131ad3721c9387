"""Make the calls of an `Executor` in this process.

Uses only the standard library and cloudpickle, so that it also runs where Jobyard is not installed.

An order's function file has what a process must start with: the folders to import from, `sys.argv`,
the version of Python, the user's modules and what the script has changed in them. Its argument is a
pickled `Invocation`. If the call comes after others, a second pickle follows, with those of their
values that are in no file.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import linecache
import os
import pickle
import random
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from types import CodeType, ModuleType
from typing import Any, Final

from jobyard.worker import values
from jobyard.worker.call import require_python, reseed

Part = bytes | str  # the bytes, or the path of a file that has them
Packed = tuple[tuple[Part, ...], tuple[str, ...]]  # pickles that share a memo, and their buffers
# A seed, (function, *generators) and (args, kwargs, *generators), with those that functions name.
# Last come the roles of its files, by path; see `CallFile`.
Invocation = tuple[bytes, Packed, Packed, dict[str, str]]
Sources = dict[str, tuple[str, bytes]]  # the path and the text of each module, by its name
Assigned = dict[str, dict[str, bytes]]  # pickles, by module and by `NAME` or `Class.NAME`
_Around = Callable[[ModuleType], contextlib.AbstractContextManager[None]]

OPENED: Final = "opened-"  # in a session's folder; its lines are `r:ROLE` and `w:ROLE`

_earlier_values: dict[str, bytes] = {}  # for the call that is being loaded, by job


class Invoker:
    def __init__(self, function_file: str) -> None:
        with open(function_file, "rb") as file:
            folders, sys.argv[:], self._version, self._sources, self._assigned = pickle.load(file)
        sys.path[:] = dict.fromkeys([*folders, *sys.path])
        sys.meta_path.insert(0, _SourceFinder(self._sources, self._importing))
        self._home = os.getcwd()
        self._load = lru_cache(32)(self._load_function)
        self._of_modules: dict[object, bytes] = {}  # their generators, each with its first state
        self._seed = b""  # of the call that is running
        self._opens = _OpenWatcher()
        self._imports = 0  # of the user's modules, that are under way

    def invoke(self, argument: bytes, value_file: str, room: int) -> tuple[int, str, bytes]:
        """Make a call. Returns its exit code, what went wrong, and its value if that has `room`."""
        process = os.getpid()
        try:
            try:
                code, problem, value = 0, "", values.encode_return(self._call(argument, value_file))
            finally:
                if os.getpid() != process:  # the call has forked, and both have come back
                    os._exit(0)
                os.chdir(self._home)
        except BaseException as error:
            while (step := error.__traceback__) and step.tb_frame.f_globals is globals():
                error.__traceback__ = step.tb_next
            traceback.print_exception(error)
            asked = error.code if isinstance(error, SystemExit) else None
            code = (isinstance(asked, int) and asked & 0xFF) or 1
            problem, value = values.summarise(error), values.encode_exception(error)
        for stream in sys.stdout, sys.stderr:
            with contextlib.suppress(OSError, ValueError, AttributeError):
                stream.flush()
        if len(value) <= room:
            return code, problem, value
        try:
            values.write_value(value_file, value)
        except OSError as error:
            return 1, f"cannot write its value to {value_file}: {error.strerror}", b""
        return code, problem, b""

    def _call(self, argument: bytes, value_file: str) -> object:
        require_python(self._version)
        seed, packed_function, packed_arguments, roles = pickle.load(stream := io.BytesIO(argument))
        self._opens.watch(roles, value_file)
        self._seed = b""
        _earlier_values.clear()
        if rest := stream.read():
            _earlier_values.update(pickle.loads(rest))
        function, main, generators = self._load(packed_function)
        sys.modules["__main__"] = main
        args, kwargs, *more = _unpack(packed_arguments)
        generators = {one: _state(one) for one in more} | generators
        reseed()  # an earlier call may have seeded them, and so may one in another process
        self._seed = seed
        self._seed_all(generators | self._of_modules)
        return function(*args, **kwargs)

    def _seed_all(self, generators: dict[object, bytes]) -> None:
        """Give the call a stream from each, which depends only on the call and the first state.

        Each process has a copy of them, so calls would otherwise draw the same numbers.
        """
        for generator, first_state in generators.items() if self._seed else ():
            _seed(generator, hashlib.sha256(first_state + self._seed).digest())

    @contextlib.contextmanager
    def _importing(self, module: ModuleType) -> Iterator[None]:
        """Give a module of the user's what the script has changed in it.

        Once the outermost import has ended, take in the modules' generators.
        """
        self._imports += 1
        try:
            yield
            for name, data in self._assigned.get(module.__name__, {}).items():
                owner, _, key = name.rpartition(".")
                setattr(getattr(module, owner) if owner else module, key, pickle.loads(data))
        finally:
            self._imports -= 1
        if not self._imports:
            modules = [sys.modules[name] for name in self._sources if name in sys.modules]
            held = [value for one in modules for value in vars(one).values()]
            objects = [one for one in held if type(one).__module__ in self._sources]
            held += [value for one in objects for value in getattr(one, "__dict__", {}).values()]
            found = filter(is_generator, held)
            new = {one: _state(one) for one in found if one not in self._of_modules}
            self._of_modules |= new
            self._seed_all(new)

    def _load_function(
        self, packed: Packed
    ) -> tuple[Callable[..., object], ModuleType, dict[object, bytes]]:
        """Give the function, its `__main__`, and its generators with their first states."""
        sys.modules["__main__"] = main = ModuleType("__main__")
        function, *own = _unpack(packed)
        names = getattr(function, "__globals__", {})
        if names.get("__name__") == "__main__":
            # `multiprocessing` looks for helpers there, and would run the file again.
            vars(main).update({name: names[name] for name in names.keys() - {"__file__"}})
        return function, main, {one: _state(one) for one in own}


class _OpenWatcher:
    """Notes whether calls read or write their files, as far as they do so through Python.

    That tells a log which they write from an input which someone edits while they run.
    """

    def __init__(self) -> None:
        self._roles: dict[str, str] = {}
        self._name = OPENED + os.urandom(6).hex()
        self._file = ""
        self._noted: set[tuple[str, str]] = set()

    def watch(self, roles: dict[str, str], value_file: str) -> None:
        self._roles = {os.path.abspath(path): role for path, role in roles.items()}
        if roles:
            if not self._file:
                sys.addaudithook(self._hear)
            self._file = os.path.abspath(f"{value_file}/../../{self._name}")

    def _hear(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            self._note(args[0], "w" if args[2] & (os.O_WRONLY | os.O_RDWR) else "r")
        elif event == "os.rename":
            self._note(args[1], "w")

    def _note(self, path: Any, use: str) -> None:
        with contextlib.suppress(OSError, TypeError):  # it may be a descriptor
            role = self._roles.get(os.path.abspath(os.fsdecode(path)))
            if role and (key := (self._file, f"{use}:{role}\n")) not in self._noted:
                self._noted.add(key)
                with open(self._file, "a") as file:
                    file.write(key[1])


def invoke_once(function_file: str, argument: bytes, value_file: str) -> int:
    """Make a call on a node that has no worker. Returns its exit code."""
    code, problem, _ = Invoker(function_file).invoke(argument, value_file, 0)
    if problem:
        print(problem, file=sys.stderr)
    return code


def value_of(value_file: str) -> Any:
    """Load the value of a call that this one comes after. A future is pickled as a call of this."""
    return values.decode(_earlier_values.get(os.path.basename(value_file)) or _read(value_file))


def _unpack(packed: Packed) -> Any:
    pickles, buffers = packed
    stream = io.BytesIO(b"".join(map(_read, pickles)))
    unpickler = pickle.Unpickler(stream, buffers=map(_read_buffer, buffers))
    return [unpickler.load() for _ in pickles][-1]


def _read(part: Part) -> bytes:
    if isinstance(part, bytes):
        return part
    with open(part, "rb") as file:
        return file.read()


def _read_buffer(path: str) -> bytearray:
    with open(path, "rb") as file:
        file.readinto(buffer := bytearray(os.fstat(file.fileno()).st_size))
    return buffer


def is_generator(value: object) -> bool:
    numpy = sys.modules.get("numpy.random")
    return type(value) in (random.Random, numpy and numpy.Generator, numpy and numpy.RandomState)


def _state(generator: Any) -> bytes:
    is_standard = type(generator) is random.Random
    state = generator.getstate() if is_standard else generator._bit_generator.state
    return repr(state).encode()


def _seed(generator: Any, seed: bytes) -> None:
    if type(generator) is random.Random:
        generator.seed(seed)
    else:
        generator._bit_generator.__init__(int.from_bytes(seed))


class _SourceFinder:
    """Imports the user's modules as they were when the call was submitted."""

    def __init__(self, sources: Sources, importing: _Around) -> None:
        self._sources = sources
        self._importing = importing

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        if name not in self._sources:
            return None
        file, text = self._sources[name]
        loader = _SourceLoader(name, file, text, self._importing)
        return spec_from_file_location(name, file, loader=loader)


class _SourceLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, text: bytes, importing: _Around) -> None:
        super().__init__(name, path)
        self._text = text
        self._importing = importing

    def exec_module(self, module: ModuleType) -> None:
        with self._importing(module):
            super().exec_module(module)

    def get_code(self, name: str) -> CodeType:
        lines = decode_source(self._text).splitlines(True)
        linecache.cache[self.path] = len(self._text), None, lines, self.path
        return self.source_to_code(self._text, self.path)

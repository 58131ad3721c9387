"""Call a job's function in this process, as if it were a script.

Uses only the standard library, so that it also runs on nodes where Jobyard is not installed.

A function's file is a series of pickles: the folders to import from; the version of Python, if what
follows has bytecode; the text of the user's modules, as they were when the job was planned; the
function; and any calls that prepare the process for it.
"""

from __future__ import annotations

import atexit
import gc
import io
import linecache
import os
import pickle
import re
import signal
import sys
import traceback
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import decode_source
from types import CodeType, ModuleType
from typing import Any, Final

PYTHON_VERSION: Final = f"{sys.version_info.major}.{sys.version_info.minor}"
_FUNCTION_FILE: Final = "JOBYARD_FUNCTION"  # the variable that leads child processes to it
_BUFFERED: Final = io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom


def run_call(function_file: str, argument: bytes, own_packages: bool = False) -> int:
    """Run the job, and give its exit code. `own_packages` leaves out the workflow's Python's."""
    status = 1
    try:
        os.environ[_FUNCTION_FILE] = os.path.abspath(function_file)
        with open(function_file, "rb") as file:
            folders = pickle.load(file)
            if own_packages:
                folders = [one for one in folders if not re.search(r"/lib\w*/python3", one)]
            sys.path[:] = dict.fromkeys([*folders, *sys.path])
            function = _load(file)
        function(pickle.loads(argument))
        status = 0
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            status = (stop.code or 0) & 0xFF
        else:
            print(stop.code, file=sys.stderr)
    except BaseException as error:
        inside = error.__traceback__ and error.__traceback__.tb_next
        traceback.print_exception(type(error), error, inside)
        if isinstance(error, KeyboardInterrupt):
            status = -signal.SIGINT
    is_written = finish_script()
    if status < 0:
        signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    return status or int(not is_written)


def finish_script() -> bool:
    """Await threads, run exit handlers and flush files. False if one cannot be written."""
    if threading := sys.modules.get("threading"):
        threading._shutdown()
    atexit._run_exitfuncs()
    return _flush_files()


def reseed() -> None:
    """Give the generators behind the functions of `random`, NumPy and PyTorch new seeds."""
    if random := sys.modules.get("random"):
        random.seed()
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed(memoryview(os.urandom(16)).cast("I").tolist())  # far quicker than with no seed
    if torch := getattr(sys.modules.get("torch"), "default_generator", None):
        torch.seed()


def load_in_child() -> dict[str, Any]:
    """Load the function again in a child of the job, and give what it names in the workflow."""
    with open(os.environ[_FUNCTION_FILE], "rb") as file:
        pickle.load(file)  # the child has its parent's folders
        names = _load(file).__globals__
    return {name: value for name, value in names.items() if not name.startswith("__")}


def _load(file: io.BufferedReader) -> Callable[..., Any]:
    if isinstance(function := pickle.load(file), str):
        require_python(function)
        function = pickle.load(file)
    if isinstance(function, dict):
        _serve_modules(function)
        function = pickle.load(file)
    while file.peek(1):
        pickle.load(file)()
    _restore_module(function)
    return function  # type: ignore[no-any-return]


def _serve_modules(texts: dict[str, bytes]) -> None:
    """Have imports take these texts, by path, where the files have been edited since."""
    usual, home = SourceFileLoader.get_code, os.getcwd()

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        path = loader.get_filename(name)
        text = texts.get(os.path.abspath(path), texts.get(os.path.relpath(path, home)))
        if text is None or text == loader.get_data(path):
            return usual(loader, name)
        linecache.cache[path] = len(text), None, decode_source(text).splitlines(True), path
        return loader.source_to_code(text, path)

    SourceFileLoader.get_code = get_code  # type: ignore[assignment]


def require_python(version: str) -> None:
    """Refuse another version's bytecode, which would crash the interpreter."""
    if version != PYTHON_VERSION:
        sys.exit(
            f"This function needs Python {version}, which loaded the workflow, but "
            f"{sys.executable} is Python {PYTHON_VERSION}.\n"
            f"Name a Python {version} in the site's `python` option, "
            f"or run Jobyard with Python {PYTHON_VERSION}."
        )


def _restore_module(function: Callable[..., Any]) -> None:
    """Let `multiprocessing` find the workflow's helpers by name, however it starts processes."""
    names = getattr(function, "__globals__", None)
    if names and (names["__name__"] == "__main__" or names["__name__"] not in sys.modules):
        module = sys.modules[names["__name__"]] = ModuleType(names["__name__"])
        vars(module).update(names)
        sys.argv = [names.get("__file__", "")]
        # A child that is not a fork first runs the main module.
        sys.modules["__main__"].__spec__ = ModuleSpec("jobyard.worker.child_main", None)


def _flush_files() -> bool:
    """Flush what the job left open. Python's own exit may drop it, and ignores a full disk."""
    is_written = True
    files = [one for one in gc.get_objects() if issubclass(type(one), _BUFFERED)]
    for file in sys.stdout, sys.stderr, *files:
        try:
            file.flush()
        except (ValueError, BrokenPipeError):  # it is closed, at this end or the other
            continue
        except OSError as error:
            print(f"Cannot write {getattr(file, 'name', 'a file')}: {error}", file=sys.stderr)
            is_written = False
    return is_written

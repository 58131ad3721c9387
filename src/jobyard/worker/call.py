"""Call a job's function in this process.

Uses only the standard library, so that it also runs on nodes where Jobyard is not installed.
"""

from __future__ import annotations

import atexit
import contextlib
import pickle
import re
import sys
import traceback
from collections.abc import Callable
from types import ModuleType
from typing import Any


def run_call(function_file: str, argument: bytes, own_packages: bool = False) -> int:
    """Returns the exit code. With `own_packages`, those of the workflow's Python are not used."""
    try:
        with open(function_file, "rb") as file:
            folders = pickle.load(file)
            if own_packages:
                folders = [one for one in folders if not re.search(r"/lib\w*/python3", one)]
            sys.path[:] = dict.fromkeys([*folders, *sys.path])
            function = pickle.load(file)
        _restore_module(function)
        function(pickle.loads(argument))
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            return (stop.code or 0) & 0xFF
        print(stop.code, file=sys.stderr)
        return 1
    except BaseException as error:
        inside = error.__traceback__ and error.__traceback__.tb_next
        traceback.print_exception(type(error), error, inside)
        return 1
    finally:
        _finish_like_python()
    return 0


def _restore_module(function: Callable[..., Any]) -> None:
    """Let `multiprocessing` find the workflow's helpers by name."""
    names = getattr(function, "__globals__", None)
    if names and (names["__name__"] == "__main__" or names["__name__"] not in sys.modules):
        module = sys.modules[names["__name__"]] = ModuleType(names["__name__"])
        vars(module).update(names)


def _finish_like_python() -> None:
    """`os._exit` would cut short threads and exit handlers that may still be writing."""
    if threading := sys.modules.get("threading"):
        threading._shutdown()
    atexit._run_exitfuncs()
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(OSError, ValueError):
            stream.flush()

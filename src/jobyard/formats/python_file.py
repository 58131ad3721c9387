"""Load a Python workflow by executing it."""

from __future__ import annotations

import contextlib
import io
import linecache
import os
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Final

from jobyard.formats.builder import Builder, Handover, Loading, blueprint_of
from jobyard.formats.config import Config, read_config
from jobyard.formats.mistyped_settings import refuse_mistyped
from jobyard.formats.user_code import blame, is_users
from jobyard.model.errors import JobyardError
from jobyard.model.job import Blueprint
from jobyard.model.records import Source
from jobyard.system.text import read_text

MODULE_NAME: Final = "__jobyard_workflow__"


def load(source: Source) -> Blueprint:
    path = os.path.abspath(source.file)
    text = read_text(source.file)
    loading = Loading(read_config(source.config_files, source.settings))
    as_script = source.script_arguments is not None
    module = ModuleType("__main__" if as_script else MODULE_NAME)
    module.__file__ = path
    # Fingerprints must describe the text that was executed, even if the file changes later.
    linecache.cache[path] = len(text), None, io.StringIO(text).readlines(), path
    sys.modules[module.__name__] = module
    _allow_imports_from(os.path.dirname(path))
    sys.argv = [source.file, *(source.script_arguments or ())]
    Builder._loading = loading
    try:
        with contextlib.redirect_stdout(sys.stderr):  # it must not get into JSON or DOT
            exec(compile(text, path, "exec", dont_inherit=True), vars(module))
    except Handover as handover:
        loading.workflows = [handover.workflow]
    except SystemExit as stop:
        problem = f"the workflow exited while it was being loaded: {stop.code}"
        refusal = JobyardError(problem, "Let it run to its end, so that its rules are known.")
        raise blame(refusal.with_traceback(stop.__traceback__), source.file) from stop
    except Exception as error:
        raise blame(error, source.file) from error
    finally:
        Builder._loading = None
    workflow = _only(loading.workflows, module, source.file)
    if source.settings:
        known = Config()
        known.merge(workflow._defaults)
        known.merge(read_config(source.config_files, ()))
        refuse_mistyped(source.settings, known, "\n".join([text, *_imported_code()]))
    if any(rule.function for rule in workflow._rules.values()):
        import cloudpickle

        cloudpickle.register_pickle_by_value(module)
    return blueprint_of(workflow)


def _imported_code() -> Iterator[str]:
    for module in list(sys.modules.values()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.endswith(".py") and is_users(file):
            yield "".join(linecache.getlines(file))


def _allow_imports_from(folder: str) -> None:
    """Put a folder on `sys.path`.

    It comes after the standard library, or a project's `queue.py` would be run by our own imports.
    """
    library = os.path.dirname(os.__file__)
    standard = [one for one in sys.path if one in (library, os.path.join(library, "lib-dynload"))]
    sys.path[:] = dict.fromkeys([*standard, folder, *sys.path])


def _only(workflows: list[Builder], module: ModuleType, file: str) -> Builder:
    if len(workflows) == 1:
        return workflows[0]
    if isinstance(named := getattr(module, "wf", None), Builder):
        return named
    if workflows:
        raise JobyardError("it makes several workflows", "Name the one to run `wf`.", file)
    raise JobyardError(
        "it makes no workflow", "Add `from jobyard import Workflow` and `wf = Workflow()`.", file
    )

"""Point at the user's own Python code, rather than show a traceback through ours."""

from __future__ import annotations

import os
import sys
from functools import cache

from jobyard.model.errors import JobyardError

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def blame(error: BaseException, fallback: str, doing: str = "") -> JobyardError:
    """An exception from the user's code, as an error at its line."""
    place = _locate(error) or fallback
    if isinstance(error, JobyardError):
        return error.at(place)
    if isinstance(error, SyntaxError) and error.filename:
        place = f"{short_path(error.filename)}:{error.lineno or 1}"
        shown = f": {error.text.strip()[:200]}" if error.text and error.text.strip() else "."
        return JobyardError(f"syntax error: {error.msg}", f"Correct this line{shown}", place)
    return JobyardError(
        f"{type(error).__name__}: {error}{f' ({doing})' * bool(doing)}",
        "Correct this line. Set JOBYARD_TRACEBACK=1 to see how it was reached.",
        place,
    )


@cache
def is_users(filename: str) -> bool:
    """Whether a file is the user's: not of Jobyard, the standard library or a package."""
    own = os.path.dirname(os.path.dirname(__file__))
    installed = filename.startswith((_STANDARD_LIBRARY, "<frozen", own + os.sep))
    return not installed and not any(
        folder in filename.split(os.sep) for folder in ("site-packages", "dist-packages")
    )


def _locate(error: BaseException) -> str:
    """The last line of the user's own code that an exception passed through."""
    place, step = "", error.__traceback__
    while step:
        filename = step.tb_frame.f_code.co_filename
        if is_users(filename) and not filename.startswith("<"):
            place = f"{short_path(filename)}:{step.tb_lineno}"
        step = step.tb_next
    return place


def caller() -> str:
    """The line that called the function which calls this."""
    frame = sys._getframe(2)
    return f"{short_path(frame.f_code.co_filename)}:{frame.f_lineno}"


@cache
def short_path(filename: str) -> str:
    return filename.removeprefix(os.getcwd() + os.sep)

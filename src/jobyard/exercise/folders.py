"""The sweeps' folders in a working folder, named as HTCondor's Pool Exerciser names its own."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import shutil
import time
from datetime import datetime
from typing import Final

import msgspec

from jobyard.control.queries.view import View
from jobyard.exercise.records import PLAN, RESOURCE_LIST, RESULT, SHARED_LOG, Plan, Request
from jobyard.model.errors import JobyardError
from jobyard.store.documents import read_document
from jobyard.worker.identity import ProcessId

USUAL_WORKING_FOLDER: Final = "working"
_STAMP: Final = "%Y-%m-%d_%H-%M"
_NAME: Final = re.compile(r"(\d{4}-\d\d-\d\d_\d\d-\d\d)(?:_(\d{1,9}))?", re.ASCII)
_PARTIAL_DATE: Final = re.compile(
    r"(\d{4})(?:-(\d\d?)(?:-(\d\d?)(?:[_ T](\d\d?)(?:[-:](\d\d?))?)?)?)?"
)
_DAY: Final = 86400.0


def sweep_folders(working: str) -> list[str]:
    """The oldest comes first."""
    names = os.listdir(working) if os.path.isdir(working) else []
    matches = filter(None, map(_NAME.fullmatch, names))
    ordered = sorted(matches, key=lambda match: (match[1], int(match[2] or 0)))
    paths = (os.path.abspath(os.path.join(working, match[0])) for match in ordered)
    return [path for path in paths if os.path.isdir(path) and not os.path.islink(path)]


def new_folder(working: str) -> str:
    stamp = time.strftime(_STAMP)
    try:
        os.makedirs(working, exist_ok=True)
    except OSError as error:
        raise JobyardError(
            f"cannot make {working}: {error.strerror}", "Name another with -w."
        ) from None
    # After the highest number, since a flush may have freed a lower one.
    matches = (_NAME.fullmatch(os.path.basename(path)) for path in sweep_folders(working))
    taken = (int(match[2] or 1) for match in matches if match and match[1] == stamp)
    for number in itertools.count(max(taken, default=0) + 1):
        path = os.path.abspath(os.path.join(working, f"{stamp}_{number}" if number > 1 else stamp))
        with contextlib.suppress(FileExistsError):
            os.mkdir(path)
            break
    return path


def unfinished(working: str, request: Request) -> tuple[str, Plan] | None:
    """A sweep of this request that was cut short, and still has jobs out or is of today."""
    for folder in reversed(sweep_folders(working)):
        plan = None if os.path.exists(f"{folder}/{RESULT}") else _plan_in(folder)
        if plan and plan.request == request:
            is_running, has_jobs = _activity(folder, plan)
            if not is_running and (has_jobs or time.time() - plan.started < _DAY):
                return folder, plan
    return None


def read_date(text: str) -> str:
    """What the names of the folders from before this date sort below."""
    with contextlib.suppress(ValueError):
        if match := _PARTIAL_DATE.fullmatch(text.strip()):
            year, month, day, hour, minute = map(int, _filled(match.groups()))
            return f"{year:04}" + datetime(year, month, day, hour, minute).strftime(_STAMP[2:])
    raise JobyardError(
        f"'{text}' is not a date", "Write YYYY-MM-DD_hh-mm, or any start of it.", "-d"
    )


def _filled(parts: tuple[str | None, ...]) -> list[str]:
    return [part or least for part, least in zip(parts, "11100", strict=True)]


def flush(working: str, before: str | None) -> tuple[list[str], list[str]]:
    """The names of the folders that were deleted, and of those that are live and so were not."""
    deleted: list[str] = []
    live: list[str] = []
    for folder in sweep_folders(working):
        name = os.path.basename(folder)
        if before is not None and name >= before:
            continue
        if plan := _plan_in(folder):
            is_live = any(_activity(folder, plan))
        elif os.path.isfile(f"{folder}/{RESOURCE_LIST}"):
            is_live = _log_has_open_jobs(f"{folder}/{SHARED_LOG}")
        else:
            continue
        (live if is_live else deleted).append(name)
        if not is_live:
            shutil.rmtree(folder)
    return deleted, live


def _plan_in(folder: str) -> Plan | None:
    try:
        return read_document(f"{folder}/{PLAN}", Plan)
    except (OSError, msgspec.DecodeError):
        return None


def _activity(folder: str, plan: Plan) -> tuple[bool, bool]:
    """Whether a process runs the sweep, and whether it has jobs out."""
    owner = ProcessId.parse(plan.owner)
    if owner and owner.is_alive():
        return True, True
    with contextlib.chdir(folder), View.open() as view:
        return bool(view.controller), bool(view.open_attempts())


def _log_has_open_jobs(path: str) -> bool:
    """For a folder of the Pool Exerciser itself, whose jobs never last a day."""
    try:
        if time.time() - os.path.getmtime(path) > _DAY:
            return False
        with open(path, "rb") as log:
            events = re.findall(rb"^(00[059]) \(([\d.]+)\)", log.read(), re.MULTILINE)
    except OSError:
        return False
    return b"000" in {job: event for event, job in events}.values()

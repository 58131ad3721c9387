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

from jobyard.exercise.records import (
    PLAN,
    RESOURCE_LIST,
    RESULT,
    SHARED_LOG,
    SweepPlan,
    SweepRequest,
)
from jobyard.model.errors import JobyardError, abridge
from jobyard.queries.view import StateView
from jobyard.store.documents import read_document
from jobyard.system.process_id import ProcessId

USUAL_WORKING_FOLDER: Final = "working"
_STAMP: Final = "%Y-%m-%d_%H-%M"
_NAME: Final = re.compile(r"(\d{4}-\d\d-\d\d_\d\d-\d\d)(?:_(\d{1,9}))?", re.ASCII)
_PARTIAL_DATE: Final = re.compile(
    r"(\d{4})(?:-(\d\d?)(?:-(\d\d?)(?:[_ T](\d\d?)(?:[-:](\d\d?))?)?)?)?"
)
_DAY: Final = 86400.0


def sweep_folders(working: str) -> list[str]:
    """List the sweeps' folders, the oldest first."""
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


def unfinished(working: str, request: SweepRequest) -> tuple[str, SweepPlan] | None:
    """Find a sweep of this request to resume: one with jobs still out, or under a day old."""
    for folder in reversed(sweep_folders(working)):
        plan = None if os.path.exists(f"{folder}/{RESULT}") else _plan_in(folder)
        if plan and plan.request == request:
            is_owned, has_jobs = _activity(folder, plan)
            if not is_owned and (has_jobs or time.time() - plan.started < _DAY):
                return folder, plan
    return None


def find(working: str, time_text: str) -> tuple[str, SweepPlan]:
    """Find the sweep that began at a time, or the last one within the start of a time."""
    wanted = os.path.basename(time_text.strip().rstrip("/"))
    if match := _PARTIAL_DATE.fullmatch(wanted):
        parts = zip(("", *"--_-"), match.groups(), strict=True)
        wanted = "".join(f"{sign}{part:0>2}" for sign, part in parts if part)
    elif not _NAME.fullmatch(wanted):
        remedy = "Write YYYY-MM-DD_hh-mm, or any start of it."
        raise JobyardError(f"'{time_text}' is not a time", remedy, "--show")
    by_name = {os.path.basename(folder): folder for folder in reversed(sweep_folders(working))}
    for name in sorted(by_name, key=lambda name: name != wanted):
        if name.startswith(wanted) and (plan := _plan_in(by_name[name])):
            return by_name[name], plan
    remedy = f"The latest: {abridge(by_name, 5)}." if by_name else "Name its folder with -w."
    raise JobyardError(f"'{working}' holds no sweep of {wanted}", remedy)


def is_running(folder: str, plan: SweepPlan) -> bool:
    return _activity(folder, plan)[0]


def read_date(text: str) -> str:
    """Turn a date, or the start of one, into a folder's name. Earlier folders sort below it."""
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
    """Delete the sweeps before a date. Returns their names, and those kept as still running."""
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


def _plan_in(folder: str) -> SweepPlan | None:
    try:
        return read_document(f"{folder}/{PLAN}", SweepPlan)
    except (OSError, msgspec.DecodeError):
        return None


def _activity(folder: str, plan: SweepPlan) -> tuple[bool, bool]:
    """Whether a process runs the sweep, and whether it has jobs out."""
    owner = ProcessId.parse(plan.owner)
    if owner and owner.is_alive():
        return True, True
    with contextlib.chdir(folder), StateView.open() as view:
        return bool(view.controller), bool(view.open_attempts())


def _log_has_open_jobs(path: str) -> bool:
    """Whether a log of the Pool Exerciser itself has unfinished jobs. Those never last a day."""
    try:
        if time.time() - os.path.getmtime(path) > _DAY:
            return False
        with open(path, "rb") as log:
            events = re.findall(rb"^(00[059]) \(([\d.]+)\)", log.read(), re.MULTILINE)
    except OSError:
        return False
    return b"000" in {job: event for event, job in events}.values()

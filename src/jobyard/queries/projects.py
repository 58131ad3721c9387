"""Sum up each project in which this user has work."""

from __future__ import annotations

import contextlib
import os
from collections import Counter

from msgspec import Struct

from jobyard.model.errors import JobyardError
from jobyard.model.files import STATE_FOLDER
from jobyard.model.records import IN_FLIGHT, State
from jobyard.queries.view import StateView
from jobyard.store.active_projects import ActiveProject, active_projects
from jobyard.store.queue_files import ClientFiles, client_numbers
from jobyard.system import fresh
from jobyard.system.process_id import is_this_user


class ProjectStatus(Struct):
    folder: str
    counts: dict[State, int]
    controller: dict[str, str | int] | None = None
    problem: str = ""  # why its jobs are not counted


def project_statuses() -> list[ProjectStatus]:
    """List the projects that have a controller, jobs that are out or held, or an unfinished run."""
    found = map(_status_of, active_projects())
    return sorted(filter(None, found), key=lambda project: project.folder)


def _status_of(project: ActiveProject) -> ProjectStatus | None:
    folder, counts = project.path.decode(errors="backslashreplace"), dict.fromkeys(State, 0)
    try:
        path = os.fsdecode(project.path)
        fresh.stat(f"{path}/{STATE_FOLDER}")
        with contextlib.chdir(path), StateView.open() as view:
            counts |= Counter([job.state for job in view.statuses()])
            has_queued = any(ClientFiles(number).is_ours() for number in client_numbers())
    except FileNotFoundError:
        if project.host != os.uname().nodename:
            return ProjectStatus(folder, counts, problem=f"not seen from here; try {project.host}")
        project.remove()
        return None
    except (JobyardError, OSError) as error:
        return ProjectStatus(folder, counts, problem=str(error).partition("\n")[0])
    run, controller = view.run, view.controller
    if run and not is_this_user(run.user):  # a colleague has taken it over
        waits = ProjectStatus(folder, dict.fromkeys(State, 0), problem=f"waits for {run.user}")
        return waits if has_queued else None
    if controller:
        return ProjectStatus(folder, counts, {"host": controller.host, "pid": controller.pid})
    is_unfinished = run and run.ended is None and counts[State.WAITING]
    has_jobs = any(counts[state] for state in (*IN_FLIGHT, State.HELD))
    return ProjectStatus(folder, counts) if is_unfinished or has_jobs or has_queued else None

"""Pieces of jobs, and ways to read how they ended."""

import json
import shlex
import sys

import psutil
from support.project import until

GATED = "echo $JOBYARD_JOB >> started; until [ -e go ]; do sleep 0.05; done"


def hog(megabytes, seconds=0):
    """A command that really uses this much memory."""
    code = f"import time; x = b'x' * ({megabytes} << 20); time.sleep({seconds})"
    return shlex.join([sys.executable, "-S", "-c", code])


def column(attempts, *fields):
    rows = [tuple(attempt[field] for field in fields) for attempt in attempts]
    return rows if len(fields) > 1 else [row[0] for row in rows]


def outcomes(project):
    """The state and the number of attempts of each job."""
    return {name: (job["state"], job["attempts"]) for name, job in project.jobs().items()}


def events(project, job=None):
    """From `--events events`, which a run may be writing."""
    lines = [line for line in project.lines("events") if line.endswith("}")]
    return [event for event in map(json.loads, lines) if job in (None, event.get("job"))]


def await_event(project, job, kind, times=1):
    until(lambda: column(events(project, job), "kind").count(kind) >= times)


def is_alive(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False

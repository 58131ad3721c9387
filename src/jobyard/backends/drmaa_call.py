"""One DRMAA session: a request as JSON on standard input, and the answer as the last line printed.

It is a program of its own because the C library allows one session a process, has no timeouts,
passes on the environment of its process, and may need a setting that glibc reads only at start.
"""

from __future__ import annotations

import json
import os
import sys
from contextlib import suppress
from typing import Any


def submit(drmaa: Any, script: str, name: str, size: int, native: str, record: str) -> list[str]:
    """Submit a job, held until its ids are on the disk, because DRMAA cannot search for one."""
    session = drmaa.Session
    template = session.createJobTemplate()
    template.remoteCommand = "/bin/sh"
    template.args = [script]
    template.jobName = name
    template.outputPath = ":/dev/null"
    template.joinFiles = True
    template.nativeSpecification = native
    template.jobSubmissionState = drmaa.JobSubmissionState.HOLD_STATE
    ids = session.runBulkJobs(template, 1, size, 1) if size > 1 else [session.runJob(template)]
    with open(f"{record}.part", "w") as file:
        json.dump(ids, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(f"{record}.part", record)
    release(drmaa, ids)
    return list(ids)


def release(drmaa: Any, ids: list[str]) -> None:
    for job in ids:
        with suppress(drmaa.InvalidJobException, drmaa.errors.ReleaseInconsistentStateException):
            drmaa.Session.control(job, drmaa.JobControlAction.RELEASE)


def terminate(drmaa: Any, ids: list[str]) -> None:
    for job in ids:
        with suppress(drmaa.InvalidJobException):
            drmaa.Session.control(job, drmaa.JobControlAction.TERMINATE)


def states(drmaa: Any, ids: list[str]) -> dict[str, str]:
    found = dict.fromkeys(ids, "absent")
    for job in ids:
        with suppress(drmaa.InvalidJobException):
            found[job] = drmaa.Session.jobStatus(job)
    return found


def answer(action: str, arguments: dict[str, Any]) -> dict[str, Any]:
    try:
        import drmaa
    except ImportError as error:
        return {"error": "NoPackage", "text": str(error)}
    except (OSError, RuntimeError, AttributeError) as error:
        return {"error": "NoLibrary", "text": str(error)}
    if action == "load":
        return {"result": None}
    actions: dict[str, Any] = {f.__name__: f for f in (submit, release, terminate, states)}
    try:
        with drmaa.Session():
            return {"result": actions[action](drmaa, **arguments)}
    except Exception as error:  # for some codes the package raises a plain Exception
        return {"error": type(error).__name__, "text": str(error)}


if __name__ == "__main__":
    print(f"\n{json.dumps(answer(**json.load(sys.stdin)))}")

"""The controller's part in a job that reads or writes URLs. Its worker does the copying."""

from __future__ import annotations

from hashlib import sha256

from msgspec import structs

from jobyard.model.errors import JobyardError
from jobyard.model.files import PIPE, PROTECTED, is_url, local_path_for
from jobyard.model.job import Job
from jobyard.model.layout import SCRATCH
from jobyard.model.outcome import Cause
from jobyard.plan.staleness import FORCED
from jobyard.schedule.task import Task
from jobyard.system.files import remove_quietly
from jobyard.system.observe import exists


def check_outputs(job: Job) -> None:
    """Refuse URLs that the job could not write.

    A missing bucket, package or credentials must not come to light only after the work.
    """
    rule = job.rule
    for url, mark in zip(job.outputs, rule.marks or [0] * len(job.outputs), strict=True):
        if not is_url(url):
            continue
        if mark & (PIPE | PROTECTED) or rule.decides or url.startswith(("http:", "https:")):
            problem = f"{url} cannot be this output of {job.id}"
            remedy = "A URL must be writable, and cannot be a pipe, be protected or decide jobs."
            raise JobyardError(problem, remedy, rule.place_of(job))
        try:
            exists(url)
        except JobyardError as error:
            raise error.at(rule.place_of(job)) from None


def localised(job: Job, task: Task) -> tuple[str, Job]:
    """The folder for its copies, and the job with their paths in place of the URLs."""
    folder = f"{SCRATCH}/urls-{sha256(job.id.encode()).hexdigest()[:20]}"
    if task.reason == FORCED and task.record.cause is not Cause.STAGE_OUT:
        remove_quietly(folder)  # results that are waiting there would stand for the command
    inputs, outputs = (
        tuple(local_path_for(path, folder) for path in paths) for paths in (job.inputs, job.outputs)
    )
    return folder, structs.replace(job, inputs=inputs, outputs=outputs)

"""`--controller`: leave a planned run to a controller in a batch job."""

from __future__ import annotations

import contextlib
import os
import resource
from collections.abc import Iterable, Iterator
from typing import Final

from msgspec import structs

from jobyard.backends.base import Barred, Busy, Refused, Unavailable
from jobyard.config.settings import read_settings
from jobyard.control.options import Options
from jobyard.model.errors import JobyardError
from jobyard.model.job import LOCAL
from jobyard.model.records import Source
from jobyard.model.resources import Resources
from jobyard.model.units import MIB
from jobyard.schedule.task import Task
from jobyard.sites.controller_job import ControllerJob, ControllerQueue
from jobyard.sites.settings import SiteSettings, site_table
from jobyard.store.lease import Lease
from jobyard.system.process_id import LINUX, this_process

_LEAST_MEMORY: Final = 2048 * MIB
_HEADROOM: Final = 3  # times the memory that planning has taken
_NOT_PASSED_ON: Final = ("sites", "submit_all", "controller")


def check_start(site: str, source: Source, options: Options) -> None:
    """Refuse, before anything is planned, a controller's job that could not work."""
    if options.on == LOCAL:
        remedy = "Leave out --on local. To run all in one allocation, use --on allocation there."
        raise JobyardError("a controller's job has no room for the other jobs", remedy)
    if holder := Lease.holder():
        raise JobyardError(
            f"this folder has a controller (process {holder.pid} on {holder.host})",
            "Leave out --controller to join it, or end it with `jobyard cancel --all`.",
        )
    with _asking(_settings(site, options)) as queue:
        queue.check()
        queue.place(Resources(), options.sites.values())
    _check_source(source)


def queue_controller(
    site: str, source: Source, until: tuple[str, ...], options: Options, tasks: Iterable[Task]
) -> str:
    """Queue the first job of a run's controller, and return its id."""
    import cloudpickle

    _check_source(source)
    cancel_controller_job()
    settings = _settings(site, options)
    given = structs.asdict(options) | {"resources": dict(options.resources)}
    kept = {name: value for name, value in given.items() if name not in _NOT_PASSED_ON}
    with _asking(settings) as queue:
        least = _least_size(settings, options, tasks)
        resources, partition = queue.place(least, options.sites.values())
        job = ControllerJob(
            source=source,
            until=until,
            options=cloudpickle.dumps(kept),
            environment=dict(os.environb),
            starter=this_process(),
            site=site,
            table=dict(settings.for_any_folder().table),
            resources=resources,
            partition=partition,
        )
        try:
            queue.submit(job)
        except (Busy, Refused, Unavailable):
            queue.end(job)
            raise
    return job.tickets[-1].native_id


def cancel_controller_job() -> None:
    """Take a controller that has not started out of its site's queue."""
    if job := ControllerJob.read():
        with _asking(job.settings) as queue:
            queue.end(job)


def _settings(site: str, options: Options) -> SiteSettings:
    return options.sites.get(site) or SiteSettings(site, site_table(site, read_settings().sites))


def _check_source(source: Source) -> None:
    """Refuse a workflow that cannot be loaded again, or would displace another's controller."""
    if not source.file:
        problem = "a controller's job could not load this workflow again"
        raise JobyardError(problem, "Put it in a file, and use `jobyard run FILE`.")
    if (earlier := ControllerJob.read()) and earlier.source != source:
        with _asking(earlier.settings) as queue:
            live = queue.live_tickets(earlier)
        if live:
            raise JobyardError(
                f"job {live[0].native_id} on {earlier.site} is to go on with another run here",
                "Wait for that, or end it with `jobyard cancel --all`.",
            )


def _least_size(settings: SiteSettings, options: Options, tasks: Iterable[Task]) -> Resources:
    """Size a job for the controller, and for the local rules that run beside it."""
    local = [task.resources for task in tasks if task.site == LOCAL]
    cores = options.local_cores or 1
    planning = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1024 if LINUX else 1)
    beside = sum(sorted((one.memory for one in local), reverse=True)[:cores])
    memory = settings.common.controller_memory or max(_LEAST_MEMORY, _HEADROOM * planning) + beside
    longest = max((one.time or 0 for one in local), default=0)
    return Resources(cores, int(memory), time=2 * longest or None)


@contextlib.contextmanager
def _asking(settings: SiteSettings) -> Iterator[ControllerQueue]:
    """Reach a site, and put its faults into words for people."""
    try:
        with contextlib.closing(ControllerQueue(settings)) as queue:
            yield queue
    except Barred as error:
        raise JobyardError(*error.args) from None
    except Refused as error:
        remedy = "Check the site's options, among them controller_time and controller_memory."
        problem = f"{settings.name} refuses the controller's job: {error}"
        raise JobyardError(problem, remedy) from None
    except (Busy, Unavailable) as error:
        problem = f"{settings.name} cannot see to the controller's job now: {error}"
        raise JobyardError(problem, "Try again later.") from None

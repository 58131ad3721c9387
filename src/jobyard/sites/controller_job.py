"""Queue and cancel the batch jobs in which a run's controller lives, one after another.

One file names the only job that may start a controller next. Any other leaves at once, so a
submission may be repeated, and deleting the file ends the chain.
"""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Final

import msgspec
from msgspec import Struct, structs

from jobyard.backends.base import Phase, Submission, Ticket, Unavailable
from jobyard.model import layout, partition
from jobyard.model.errors import JobyardError
from jobyard.model.records import Source
from jobyard.model.resources import Resources
from jobyard.model.tables import Table
from jobyard.sites.connection import Connection
from jobyard.sites.settings import SiteSettings
from jobyard.system import fresh
from jobyard.system.files import remove_quietly, write_whole

_USUAL_TIME: Final = 86400.0
_LEAST_JOBS: Final = 3  # the controller's, its successor, and one that does work


class ControllerJob(Struct, kw_only=True):
    """What a controller's job needs to go on with a run."""

    source: Source
    until: tuple[str, ...]  # see `Blueprint.until`
    options: bytes  # the run's, pickled
    environment: dict[bytes, bytes]
    starter: str  # the process that has planned it
    site: str
    table: dict[str, object]  # the site's options
    resources: Resources
    partition: str = ""  # where the site's options do not lead
    token: str = ""  # of the job that is next
    submitted: float = 0.0
    tickets: list[Ticket] = []  # of that job if it is known to be queued, after its predecessor's
    crashes: int = 0  # of the latest jobs, how many in a row have not handed over

    @classmethod
    def read(cls) -> ControllerJob | None:
        """Read this user's record in the current folder, if there is one."""
        fresh.refresh(_record())
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
            return msgspec.json.decode(Path(_record()).read_bytes(), type=cls)
        return None

    def save(self) -> None:
        write_whole(_record(), msgspec.json.encode(self), 0o600)

    @property
    def settings(self) -> SiteSettings:
        return SiteSettings(self.site, Table(self.table))

    @property
    def is_current(self) -> bool:
        """Whether no one has cancelled or replaced this chain."""
        stored = self.read()
        return stored is not None and stored.token == self.token

    @property
    def next_ticket(self) -> Ticket | None:
        return next((ticket for ticket in self.tickets if ticket.token == self.token), None)


class ControllerQueue:
    """A site's scheduler, for controllers' jobs. Its methods raise what a `Backend`'s do."""

    def __init__(self, settings: SiteSettings) -> None:
        self.settings = settings
        self._connection = Connection(settings)
        self._backend = self._connection.backend
        self._backend.opens_spool = False

    def close(self) -> None:
        self._connection.close()

    def check(self) -> None:
        name, remedy = self.settings.name, "Keep the controller on this machine, with --detach."
        if not self._backend.has_dependencies:
            problem = f"a controller's job waits for the one before it, and '{name}' cannot do that"
            raise JobyardError(problem, remedy)
        if self._connection.open().is_remote or self._backend.carries_files:
            raise JobyardError(f"a controller on '{name}' would not see this folder", remedy)

    def place(self, least: Resources, work: Iterable[SiteSettings]) -> tuple[Resources, str]:
        """Choose a job's time and its partition, which is one of shared nodes if possible.

        Refuses one that would leave no place for the jobs on the sites of `work`.
        """
        stated = float(self.settings.common.controller_time or 0)
        wanted = structs.replace(least, time=stated or least.time)
        known = self._backend.partitions(self.settings.options)
        fitting = [one for one in known if partition.choose([one], wanted)]
        seconds = stated or max(_USUAL_TIME, least.time or 0)
        if not fitting:
            return structs.replace(least, time=seconds), ""
        best = min(fitting, key=lambda one: (one.has_whole_nodes, -min(seconds, one.most_time)))
        remedy = "Use another account, or keep the controller on this machine, with --detach."
        if best.most_jobs < _LEAST_JOBS and best.most_jobs:
            raise JobyardError(
                f"'{self.settings.name}' lets you have {best.most_jobs} jobs, "
                "and a controller and its successor would leave none for the work",
                remedy,
            )
        if best.serial_limits and any(best.serial_limits & _serial_limits(one) for one in work):
            raise JobyardError(
                f"'{self.settings.name}' runs only one of your jobs at a time, "
                "and a controller would leave none for the work",
                remedy,
            )
        sized = structs.replace(least, time=min(seconds, best.most_time))
        return sized, "" if best.is_implied else best.name

    def submit(self, job: ControllerJob, after: Ticket | None = None) -> None:
        """Queue the next job. It is named in the record first, since the answer may be lost."""
        os.makedirs(spool := os.path.abspath(_folder()), 0o700, exist_ok=True)
        job.token = layout.allocation_token(time.time_ns() // 1000)
        job.submitted, job.tickets = time.time(), [after] if after else []
        job.save()
        options = self.settings.options
        if job.partition:
            options = self._backend.in_partition(options, job.partition)
        project = os.path.basename(os.getcwd())
        name = self.settings.common.job_name.format(
            job="controller", rule="controller", project=project
        )
        parents = tuple(ticket.native_id for ticket in job.tickets)
        submission = Submission(
            job.token, name, _script(job), 1, job.resources, options, os.getcwd(), spool, parents
        )
        (native_id,) = self._backend.submit(submission)
        job.tickets.append(Ticket(job.token, 0, native_id, time.time(), spool))
        job.save()

    def find_next(self, job: ControllerJob) -> Ticket | None:
        """Find the job that the record names, even if the answer to its submission was lost."""
        if not job.next_ticket:
            spool = os.path.abspath(_folder())
            found = self._backend.find(job.token, job.submitted, spool).values()
            job.tickets += (Ticket(job.token, 0, one, time.time(), spool) for one in found)
        return job.next_ticket

    def live_tickets(self, job: ControllerJob) -> list[Ticket]:
        reports = self._backend.poll(job.tickets).items() if job.tickets else ()
        return [one for one, report in reports if report.phase not in (Phase.ENDED, Phase.ABSENT)]

    def end(self, job: ControllerJob, *, spared: Ticket | None = None) -> None:
        """End the chain: delete its record, and cancel its jobs."""
        remove_quietly(_folder())
        with contextlib.suppress(Unavailable):  # a job that finds no record leaves at once
            self.find_next(job)
            if tickets := [ticket for ticket in reversed(job.tickets) if ticket != spared]:
                self._backend.cancel(tickets)


def _serial_limits(site: SiteSettings) -> frozenset[str]:
    """Name the limits under which a site's ordinary jobs run one at a time."""
    with contextlib.closing(Connection(site)) as connection:
        usual = partition.choose(connection.backend.partitions(site.options), Resources())
    return usual.serial_limits if usual else frozenset()


def _folder() -> str:
    return f"{layout.CONTROLLER_JOBS}{os.geteuid()}"


def _record() -> str:
    return f"{_folder()}/next.json"


def _script(job: ControllerJob) -> str:
    """Start this very Jobyard, also on a site that does not take the environment along."""
    needed = (name for name in ("PYTHONPATH", "LD_LIBRARY_PATH") if name in os.environ)
    variables = [f"{name}={os.environ[name]}" for name in needed]
    command = ["env", *variables, sys.executable, "-P", "-m", "jobyard", "resume", job.token]
    return f"exec {shlex.join(command)} >>{layout.CONTROLLER_LOG} 2>&1"

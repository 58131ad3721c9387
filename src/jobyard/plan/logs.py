"""Refuse a log that names a file which jobs need, since each attempt deletes its old logs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from jobyard.model.errors import JobyardError
from jobyard.model.files import STATE_FOLDER, folders_above
from jobyard.model.job import Job
from jobyard.plan.search import Finder


class LogCheck:
    """Compares logs with sources and outputs, by their real names, as a graph gains jobs."""

    def __init__(self, finder: Finder, fixed: Sequence[Job]) -> None:
        self._finder = finder
        self._unseen = [fixed]  # their files are looked at once there is a log
        self._logs: dict[str, tuple[str, Job]] = {}
        self._log_folders: dict[str, tuple[str, Job]] = {}
        self._makers: dict[str, Job] = {}
        self._readers: dict[str, Job] = {}

    def add(self, jobs: Sequence[Job]) -> None:
        logs = [(log, job) for job in jobs if job.rule.has_logs for log in separate_logs(job)]
        self._unseen.append(jobs)
        if not logs and not self._logs:
            return
        while self._unseen:
            for job in self._unseen.pop():
                self._add_files(job)
        for log, job in logs:
            self._add_log(log, job)

    def _add_files(self, job: Job) -> None:
        names, known = self._finder.names.files, self._finder.known
        for real in map(names.entry, job.outputs):
            self._makers[real] = job
            if found := self._logs.get(real) or self._log_folders.get(real):
                raise _is_output(*found, job)
        for path in job.inputs:
            for real in () if known.get(path) else (path, *names.further(path)):
                self._readers[real] = job
                # A Snakefile's log is a product of its job, even if that is known only now.
                if (found := self._logs.get(real)) and not job.rule.has_verdicts:
                    raise _is_input(*found, job)

    def _add_log(self, log: str, job: Job) -> None:
        real = self._finder.names.files.entry(log)
        if real in self._logs:
            return
        if real.startswith(STATE_FOLDER + "/"):
            problem = f"the log {log} is in Jobyard's own folder"
            raise JobyardError(problem, "Move it.", job.rule.place_of(job))
        folders = () if job.rule.has_verdicts else tuple(folders_above(real))
        for maker in filter(None, map(self._makers.get, (real, *folders))):
            if maker.id != job.id:
                raise _is_output(log, job, maker)
            return
        if reader := self._readers.get(real):
            raise _is_input(log, job, reader)
        self._logs[real] = log, job
        self._log_folders.update(dict.fromkeys(folders, (log, job)))


def separate_logs(job: Job) -> Iterator[str]:
    """Yield the job's logs that are no devices, and no part of its own outputs."""
    for log in job.rule.logs(job):
        within = (f"{log}/".startswith(f"{place}/") for place in ("/dev", *job.outputs))
        if not any(within):
            yield log


def _is_output(log: str, job: Job, maker: Job) -> JobyardError:
    problem = f"the log {log} of {job.id} would overwrite an output of {maker.id}"
    return JobyardError(problem, "Give the log another name.", job.rule.place_of(job))


def _is_input(log: str, job: Job, reader: Job) -> JobyardError:
    problem = f"the log {log} is an input too, of {reader.id}, and {job.id} would overwrite it"
    remedy = "Give the log another name."
    if reader.id != job.id and not job.rule.has_verdicts:
        remedy += " For a later job to read a log, list it among the outputs as well."
    return JobyardError(problem, remedy, job.rule.place_of(job))

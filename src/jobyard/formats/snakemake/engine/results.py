"""Say what decides a job's result, and read and write Snakemake's own records of results."""

from __future__ import annotations

import contextlib
import hashlib
import os
import time
from collections.abc import Iterable
from functools import cached_property, partial
from inspect import signature
from typing import Any

from msgspec import structs
from snakemake import exceptions, utils
from snakemake.io import is_flagged
from snakemake.settings.types import RerunTrigger

from jobyard.formats.snakemake.conditions import conditions_of
from jobyard.formats.snakemake.engine.graph import SnakefileGraph
from jobyard.formats.snakemake.engine.patching import SHELL
from jobyard.formats.snakemake.facts import TIMESTAMP, JobFacts
from jobyard.formats.snakemake.references import job_references
from jobyard.formats.snakemake.values import (
    OF_THE_JOB,
    NamedValues,
    could_have_given,
    root_of,
    value_of,
)
from jobyard.model.files import TEMP
from jobyard.model.fingerprint import NAME_OF
from jobyard.model.provenance import ALL_PARAMS, without_secret_change
from jobyard.model.references import UNKNOWN, References


class SnakefileResults(SnakefileGraph):
    """A Snakefile's jobs, with what tells whether each is up to date."""

    def verdict(self, step: JobFacts) -> str:
        """Why Snakemake would run it, or nothing."""
        self._settle()
        if not self._dag.needrun(job := self._current(step)):
            return "Snakemake made it with another command" * self._had_other_command(step)
        reason = self._dag.reason(job)
        if reason.missing_output or reason.updated_input_run:
            return "it has never run" if not step.defers else "Snakemake would run it"
        words = without_secret_change(str(reason)).rstrip(".")
        return f"Snakemake would run it: {words or 'its inputs change'}"

    def has_metadata(self, step: JobFacts) -> bool:
        """Whether Snakemake has recorded each output that is there, and none has changed since."""
        with self._inside(step.place):
            paths = [path for path in step.native.output if os.path.exists(path)]
            return all(self._workflow.async_run(self._is_recorded(path)) for path in paths)

    def has_made(self, step: JobFacts) -> bool:
        """Say whether Snakemake itself made the outputs as they are now."""
        with self._inside(step.place):
            return self._own_record(self._current(step)) is not None

    def _own_record(self, job: Any) -> Any:
        record, run = None, self._workflow.async_run
        for path in (one for one in job.output if run(one.exists())):
            record = self._workflow.persistence.metadata(path)
            written = run(path.mtime()).local_or_storage()
            if not record or record.endtime != written or (record.starttime or 0) > written:
                return None
        return record

    def _had_other_command(self, step: JobFacts) -> bool:
        """Compare values and inputs with the command that Snakemake recorded, as it does not."""
        job = self._current(step)
        if not job.rule.shellcmd or self._workflow.rerun_triggers != RerunTrigger.all():
            return False

        with self._inside(step.place):
            if not (record := self._own_record(job)) or not record.shellcmd:
                return False
            return not could_have_given(
                job.rule.shellcmd, record.shellcmd, partial(self._fill, job)
            )

    def _fill(self, job: Any, field: str) -> str | None:
        """Fill in a placeholder, unless it may differ between runs that give the same result."""
        root, is_ordered = root_of(field), self._values.has_fixed_order
        try:
            if root in ("input", "wildcards") or (root == "params" and self._has_fixed_params(job)):
                scope = {root: getattr(job, root)}
            elif root not in OF_THE_JOB:
                scope = {root: job.rule.run_func.__globals__[root]}
            else:
                return None
            value = value_of(field.partition(":")[0], scope)
            text: str = utils.format(f"{{{field}}}", **scope)
        except Exception:  # the job will report it
            return None
        is_fixed = isinstance(value, str | int | float | os.PathLike | None) or root == "config"
        is_fixed |= is_ordered and root != "input" and isinstance(value, list | tuple | dict)
        return text if is_fixed and not any(one in text for one in self._moving_folders) else None

    def _has_fixed_params(self, job: Any) -> bool:
        """Whether its parameters can be worked out as they were, whatever the run's resources."""
        functions = filter(callable, job.rule.params)
        if any({"threads", "resources"} & set(signature(one).parameters) for one in functions):
            return False
        return self._values.has_fixed_order and all(map(os.path.exists, job.input))

    def is_forced(self, step: JobFacts) -> bool:
        asked = self.given.keys() & {"force", "forceall", "forcerun"}
        return bool(asked and self._dag.reason(step.native).forced)

    def recipe(self, step: JobFacts) -> tuple[str, dict[str, str]]:
        """What Snakemake would rerun it for: its code, parameters and software."""
        job, persistence = step.native, self._workflow.persistence
        rule = job.rule
        if step.idle:
            return "", {}
        with self._inside(step.place):
            code, params = rule.shellcmd or rule.run_func_src or "", {}
            try:
                if rule.params:
                    job._params = job._non_derived_params = None
                    values = ", ".join(type(persistence)._params.__wrapped__(persistence, job))
                    params[ALL_PARAMS] = values.replace(self._source_cache, "")
                if rule.script or rule.notebook:
                    name = self._script(job)
                    text = self._snapshot.read(name)
                    code = name if text is None else hashlib.sha256(text).hexdigest()
            except (exceptions.RuleException, exceptions.WorkflowError):
                params[ALL_PARAMS] = "unknown"  # its inputs may be yet to come
            if self._has_software(job):
                self._settle()
                params["software"] = persistence._software_stack_hash(job)
        return code, params

    def references(self, step: JobFacts) -> References:
        job, folder = step.native, self.folder
        if step.idle:
            return ()
        rule, path = job.rule, ""
        with self._inside(step.place):
            if rule.script:
                with contextlib.suppress(exceptions.RuleException, exceptions.WorkflowError):
                    source = job._path_to_source_file(rule.script)
                    path = self._workdir.outside(source.get_path_or_uri(secret_free=True))
            found = job_references(job, folder, path, self._values)
        is_seen = not self._has_software(job)
        return found if is_seen else tuple(structs.replace(one, path=UNKNOWN) for one in found)

    def conditions(self, step: JobFacts) -> dict[str, str]:
        names: dict[str, list[str]] = {}
        for stand_in, name in sorted(set(step.hidden)):
            names.setdefault(NAME_OF + stand_in, []).append(name)
        found = {key: "\n".join(files) for key, files in names.items()}
        if step.idle:
            return found
        job, shell, text = step.native, SHELL.shell, b""
        with self._inside(step.place):
            with contextlib.suppress(exceptions.RuleException, exceptions.WorkflowError):
                text = self._snapshot.read(self._script(job) or ".") or b""
            around = f"{shell._process_prefix or ''} {shell._process_suffix}".strip()
            return found | conditions_of(job, self._values, text.decode(errors="replace"), around)

    @cached_property
    def _values(self) -> NamedValues:
        return NamedValues(self._code, self._moving_folders)

    @cached_property
    def _moving_folders(self) -> list[str]:
        """The folders that are others in the next run, or in a copy of the project."""
        return [self._source_cache, self._workdir.home]

    def conclude(self, done: Iterable[JobFacts]) -> None:
        """Leave the folder as Snakemake would, so that it finds these jobs up to date."""
        dag, run = self._dag, self._workflow.async_run
        jobs = {self._current(step) for step in done}
        with self._inside():
            self._settle()
            self._workflow.persistence.deactivate_cache()
            ordered = [job for level in dag.toposorted() for job in level if job in jobs]
            stale = set(filter(self._is_behind_update, jobs)) if self._has_updates else ()
            ordered = [job for job in (*jobs.difference(ordered), *ordered) if job not in stale]
            run(self._record(ordered))
            if self._started and "keep_incomplete" in self.given:
                run(self._mark_incomplete(set(dag.jobs) - jobs))
            if jobs.issuperset(dag.jobs) and "keep_storage_local_copies" not in self.given:
                run(dag.cleanup_storage_objects())
            if self._started:
                with contextlib.suppress(OSError):
                    dag.cleanup_workdir()

    def _is_behind_update(self, job: Any) -> bool:
        """Whether an `update` file is newer than this reader's outputs. Only times show that."""
        makers = self._dag.dependencies.get(job, ())
        updated = {path for one in makers for path in one.output if is_flagged(path, "update")}
        read = (path for path in job.input if path in updated and not path.is_ancient)
        newest = max(map(_modified, read), default=0.0)
        written = (_modified(path) for path in job.output if not is_flagged(path, "update"))
        return any(0 < moment < newest for moment in written)

    async def _record(self, jobs: list[Any]) -> None:
        dag, persistence, done = self._dag, self._workflow.persistence, set(jobs)
        type(persistence)._params.cache_clear()
        times: dict[str, float] = {}  # of absent outputs, as their inputs imply
        for job in jobs:
            if not job.output:
                continue
            inputs = [path for path in job.input if not path.is_ancient and not path.is_storage]
            if job.rule.script or job.rule.notebook:
                source = job._path_to_source_file(job.rule.script or job.rule.notebook)
                inputs.append(source.get_path_or_uri(secret_free=True))
            newest = max((times.get(path) or _modified(path) for path in inputs), default=0.0)
            changed = dag.needrun(job)
            for path in job.products(include_logfiles=False):
                if path.is_storage:
                    if self._marks(job, path) & TEMP and done.issuperset(dag.depending[job]):
                        await path.remove(remove_non_empty_dir=True)
                elif not os.path.exists(path):
                    times[path] = newest
                elif (await path.mtime()).local() < newest:
                    with contextlib.suppress(OSError):
                        path.touch((moment := max(newest, time.time()), moment))
            if changed or not await self._is_recorded(job.output[0]):
                job._params = job._non_derived_params = None
                try:
                    await persistence.finished(job)
                except (exceptions.RuleException, exceptions.WorkflowError):
                    persistence.cleanup(job)  # its parameters need a file that has been deleted

    async def _mark_incomplete(self, unfinished: Iterable[Any]) -> None:
        """Keep Snakemake from taking the outputs that failed jobs have left for results."""
        for job in unfinished:
            left = [path for path in job.output if os.path.exists(path)]
            if not all([await self._is_recorded(path) for path in left]):
                self._workflow.persistence.started(job)

    async def _is_recorded(self, path: Any) -> bool:
        if not (record := self._workflow.persistence.metadata(path)):
            return False
        return not os.path.exists(path) or record.endtime == (await path.mtime()).local_or_storage()


def _modified(path: str) -> float:
    """An input's time, as Snakemake sees it: a link is as new as itself or its target."""
    try:
        stamp = f"{path}/{TIMESTAMP}"
        time = os.stat(stamp if os.path.exists(stamp) else path).st_mtime
        return max(time, os.lstat(path).st_mtime) if os.path.islink(path) else time
    except OSError:
        return 0.0

"""Have Snakemake build the graph of jobs, and grow it as checkpoints finish."""

from __future__ import annotations

import contextlib
import math
import os
import re
import sys
import time
from collections.abc import Container, Iterable, Mapping
from itertools import chain
from typing import Any, Final

from snakemake import exceptions
from snakemake.io import get_flag_value, is_flagged
from snakemake.resources import Resources
from snakemake.settings.types import DeploymentMethod, RerunTrigger

from jobyard.formats.snakemake.engine.jobs import (
    awaited_files,
    is_hidden,
    job_id,
    software_of,
    stand_in_path,
    write_stand_in,
)
from jobyard.formats.snakemake.engine.parsing import ParsedSnakefile
from jobyard.formats.snakemake.engine.patching import replaced
from jobyard.formats.snakemake.facts import JobFacts
from jobyard.formats.snakemake.resources import threads_of
from jobyard.model.errors import JobyardError
from jobyard.model.files import DIRECTORY, PIPE, PROTECTED, TEMP
from jobyard.model.fingerprint import UNSEEN_SOURCE
from jobyard.model.provenance import without_passwords

_MARKS: Final = {"temp": TEMP, "directory": DIRECTORY, "protected": PROTECTED, "pipe": PIPE}


class _Everything(set[Any]):
    def __contains__(self, item: object) -> bool:
        return True


def _may_vary(resource: Any) -> bool:
    """Whether a resource may differ by job. Snakemake evaluates all text of a profile's."""
    if isinstance(resource.raw, str):
        uses_job = re.search(r"\b(wildcards|input|attempt|threads)\b(?!-)", resource.raw)
        return bool(resource.is_evaluable() and uses_job)
    return bool(resource.is_evaluable())


class SnakefileGraph(ParsedSnakefile):
    """A Snakefile's jobs, with their files, resources and software."""

    def steps(self) -> list[JobFacts]:
        """Build the graph, and describe its jobs.

        Jobs behind a checkpoint stay provisional: Jobyard says whether it is up to date.
        """
        dag, run = self._dag, self._workflow.async_run
        dag._checked_needrun_jobs = _Everything()  # protection is checked for what Jobyard runs
        with self._inside(), contextlib.redirect_stdout(sys.stderr):
            run(dag.init())
            self._workflow.checkpoints.created_output.update(dag._evicted_checkpoint_outputs)
            run(dag.postprocess(update_needrun=False))
            self._workflow.iocache.deactivate()
            self._workflow.persistence.deactivate_cache()
            while dag.has_unfinished_queue_input_jobs():
                time.sleep(self.given.get("queue_input_wait_time", 0.2))
                run(dag.update_queue_input_jobs())
            self._first = set(dag.jobs)
            for job in {job.rule: job for job in dag.jobs}.values():
                with contextlib.suppress(exceptions.RuleException, exceptions.WorkflowError):
                    self._script(job)  # which keeps it as it is now
            return self._describe(dag.jobs)

    def unfold(self, step: JobFacts, done: Container[str]) -> list[JobFacts]:
        """The step as it now is, and then the new jobs that it needs. `done` has ids."""
        dag = self._dag
        with self._inside(step.place), contextlib.redirect_stdout(sys.stderr):
            job = self._current(step)
            passed = [
                one for one in dag.dependencies[job] if one.is_checkpoint and job_id(one) in done
            ]
            self._workflow.checkpoints.created_output.update(*(one.output for one in passed))
            dag._finished.update(dag.bfs(dag.dependencies, *passed, stop=dag.finished))
            for waiting in {job}.union(*(dag.depending[one] for one in passed)):
                self._evaluate_again(waiting)
            if self._started or any(one.incomplete_input_expand for one in self._new_above(step)):
                self._settle()
            return self._describe(self._new_above(step))

    def makers(self, path: str) -> list[JobFacts]:
        """The jobs that would make a file, which Snakemake has left out for lack of inputs."""
        dag, name = self._dag, self._workdir.inside(path)
        with self._inside():
            try:
                found = self._workflow.async_run(dag.file2jobs(name))
            except (exceptions.MissingRuleException, exceptions.InputFunctionException):
                return []
            jobs = [job for job in found if job not in dag.dependencies]
            steps = [self._step(job, {}) for job in jobs if not any(map(is_hidden, job.output))]
            for job in jobs:  # looking at a job has put it into the graph
                dag.dependencies.pop(job, None)
                dag.depending.pop(job, None)
            return steps

    def _evaluate_again(self, job: Any) -> None:
        dag, run = self._dag, self._workflow.async_run
        created = self._workflow.checkpoints.created_output
        made = {path for paths in dag.dependencies[job].values() for path in paths}
        awaited = awaited_files(job)
        if awaited and all(path in created or path not in made for path in awaited):
            created.update(awaited)
            if awaited_files(new := run(job.updated())) == awaited:
                problem = f"the checkpoint that makes {awaited[0]} cannot be run"
                raise JobyardError(problem, "Provide its inputs.", self._place(job.rule))
            run(dag.replace_job(job, new, recursive=False))
            dag.update_jobids()
            dag._derived_targetfiles, self._has_grown = None, True

    def _new_above(self, step: JobFacts) -> list[Any]:
        job, dag = self._current(step), self._dag
        return list(
            dag.bfs(dag.dependencies, job, stop=lambda one: one is not job and one in self._first)
        )

    def _settle(self) -> None:
        """Have Snakemake process a graph that has grown.

        That looks at all of it, so it is put off until something needs it.
        """
        if self._has_grown:
            self._has_grown = False
            with self._inside():
                self._workflow.async_run(self._dag.postprocess_after_update())
                if self._started:
                    self._deploy()

    def _must_run(self, job: Any) -> bool:
        self._settle()
        return bool(self._dag.needrun(job))

    def _current(self, step: JobFacts) -> Any:
        job = step.native
        return self._dag.job_factory.cache[job.rule.name, *sorted(job.wildcards_dict.items())]

    def _describe(self, jobs: Iterable[Any]) -> list[JobFacts]:
        early_readers: dict[str, list[Any]] = {}
        for job in self._dag.jobs if self._has_updates else ():
            for path in job.input:
                if is_flagged(path, "before_update"):
                    early_readers.setdefault(path, []).append(job)
        return [self._step(job, early_readers) for job in jobs]

    def _step(self, job: Any, early_readers: Mapping[str, list[Any]]) -> JobFacts:
        dag, workflow, rule, outside = self._dag, self._workflow, job.rule, self._workdir.outside
        if job.is_service:
            remedy = "Start and stop the service in the rule that uses it."
            raise JobyardError("Jobyard cannot honour service()", remedy, self._place(rule))
        inputs, hidden = self._inputs(job)
        outputs = {}
        read = {path for paths in dag.depending[job].values() for path in paths} if job.log else ()
        for path in chain(job.products(include_logfiles=False), job.log):
            if is_hidden(path):
                outputs[name := outside(self._stand_in(job))] = 0
                hidden.append((name, self._real_name(path)))
            elif path not in job.log or path in read or path in dag.targetfiles:
                outputs[outside(path)] = self._marks(job, path)
        readers = [one for path in job.output for one in early_readers.get(path, ()) if one != job]
        overridden = workflow.group_settings.overwrite_groups.get(rule.name, rule._group)
        with replaced(type(rule), group=overridden):
            group = rule.expand_group(job.wildcards_dict) if self.invocation.remote else None
        priority = dag._priority.get(job) or (0 if callable(rule.priority) else rule.priority)
        return JobFacts(
            job_id(job),
            rule.name,
            self._place(rule),
            tuple(inputs),
            tuple(outputs),
            tuple(outputs.values()),
            frozenset(path for path, ancient in inputs.items() if ancient),
            tuple(map(job_id, readers)),
            math.ceil(min(priority, 2**31)),
            rule.restart_times or 0,
            str(group) if group and not awaited_files(job) else "",
            self._is_local(rule),
            job.pipe_group is not None,
            rule.norun,
            (not outputs and not rule.norun)
            or workflow.rerun_triggers != RerunTrigger.all()
            or bool(hidden),
            rule.is_checkpoint,
            bool(awaited_files(job)),
            job,
            bool(rule.cache and rule.cache.output),
            tuple(hidden),
        )

    def _inputs(self, job: Any) -> tuple[dict[str, bool], list[tuple[str, str]]]:
        """A job's inputs, each with whether it is ancient; and its part of `JobFacts.hidden`."""
        made = {
            path: (maker, path)
            for maker, paths in self._dag.dependencies[job].items()
            for path in maker.products()  # only the maker's spelling has the flags
            if path in paths
        }
        inputs, hidden = {}, []
        for path in job.input:
            maker, output = made.get(path, (None, path))
            if is_hidden(output):
                name = maker and self._stand_in(maker)
                stand_in = self._workdir.outside(name) if name else UNSEEN_SOURCE
                hidden.append((stand_in, self._real_name(output)))
            elif original := get_flag_value(path, "sourcecache_entry"):
                name = os.path.exists(original) and original
            else:  # a file that Snakemake takes as it is must not tie this job to its maker
                name = (maker or path not in self._dag._seen_outputs) and path
            if name and (maker or os.path.exists(name)):
                inputs[self._workdir.outside(name)] = path.is_ancient
        return inputs, hidden

    def _real_name(self, path: Any) -> str:
        if path.is_storage:
            return without_passwords(path.storage_object.print_query)
        return self._workdir.outside(path)

    def _marks(self, job: Any, path: Any) -> int:
        marks = sum(mark for flag, mark in _MARKS.items() if is_flagged(path, flag))
        return marks & ~TEMP if marks & TEMP and self._is_kept(job, path) else marks

    def _is_kept(self, job: Any, path: Any) -> bool:
        dag, workflow = self._dag, self._workflow
        if workflow.storage_settings.notemp or path in dag.derived_targetfiles:
            return True
        asked_for = job in dag.targetjobs and job.rule.name != workflow.default_target
        unread = not any(path in paths for paths in dag.depending[job].values())
        return bool(unread and (asked_for or job.is_checkpoint))

    def _stand_in(self, job: Any) -> str:
        """An output of ours in place of those that Jobyard must not move or cannot see."""
        path = stand_in_path(job)
        if not os.path.exists(path) and not self._must_run(job):
            write_stand_in(job)
        return path

    def resources(self, step: JobFacts, attempt: int) -> dict[str, Any]:
        """An attempt's resources, as Snakemake names them. Threads are `_cores`."""
        with self._inside(step.place):
            return dict(self._set_attempt(step.native, attempt).items())

    def rule_resources(self, name: str) -> tuple[dict[str, Any], set[str]]:
        """Give the resources that are the same for all of a rule's jobs, and the others' names."""
        rule = self._workflow.get_rule(name)
        fixed = {key: one for key, one in rule.resources.items() if not _may_vary(one)}
        only = Resources(dict(fixed))
        only["_cores"] = 1
        with self._inside(self._place(rule)), replaced(rule, resources=only):
            values = rule.expand_resources({}, type(rule.input)(), 1)
        return dict(values.items()), rule.resources.keys() - fixed.keys()

    def submit_command(
        self, step: JobFacts, template: str, resources: dict[str, Any]
    ) -> tuple[str, str]:
        """Fill in a command that submits a job with these resources, and give its properties."""
        job = step.native
        values = type(job.resources)(fromdict=resources)
        with self._inside(step.place), replaced(job, _resources=values):
            return job.format_wildcards(template, dependencies=""), job.properties()

    def components_in(self, group: str) -> int:
        """How many sets of connected jobs of a group share one allocation."""
        name = getattr(self._workflow, "parent_groupids", {}).get(group, group)
        return int(self._workflow.group_settings.group_components.get(name, 1))

    def _set_attempt(self, job: Any, attempt: int, threads: int = 0) -> Any:
        job.attempt = attempt
        if (fixed := self._fixed_resources.get(job.rule)) is not None:
            job._resources = fixed
        elif not self.resources_vary(job):
            self._fixed_resources[job.rule] = job.resources
        threads = threads_of(dict(job.resources.items()), threads)
        if threads and job.threads not in (0, threads):
            job._resources = type(job.resources)(
                fromdict=dict(job.resources.items()) | {"_cores": threads}
            )
        return job.resources

    def resources_vary(self, job: Any) -> bool:
        """Whether a rule's jobs may differ in their resources.

        Snakemake's default for `tmpdir` is a function too, but is the same for every job.
        """
        rule = job.rule
        evaluated = {name for name, one in rule.resources.items() if one.is_evaluable()}
        own = rule.ruleinfo.resources[1] if rule.ruleinfo.resources else {}
        is_set = "tmpdir" in own or self.given.keys() & {"default_resources", "set_resources"}
        return bool(evaluated if is_set else evaluated - {"tmpdir"})

    def _has_software(self, job: Any) -> bool:
        rule, methods = job.rule, self._workflow.deployment_settings.deployment_method
        return bool(methods) and any(
            DeploymentMethod[name] in methods for name in software_of(rule)
        )

    def unused_software(self) -> list[str]:
        """The deployment methods that rules could use, and that the options leave off."""
        methods = self._workflow.deployment_settings.deployment_method
        named = {
            name for rule in {job.rule for job in self._dag.jobs} for name in software_of(rule)
        }
        return [] if methods else sorted(name.lower().replace("_", "-") for name in named)

    def _deploy(self) -> None:
        methods = self._workflow.deployment_settings.deployment_method
        if DeploymentMethod.APPTAINER in methods:
            self._dag.pull_container_imgs()
        if DeploymentMethod.CONDA in methods:
            self._dag.create_conda_envs()

    def locked_file(self) -> str:
        """Find a file that a run of Snakemake has locked, and that it or this workflow writes."""
        with self._inside():
            if not (locks := list(self._workflow.persistence._read_locks())):
                return ""
        written = {str(path) for job in self._dag.jobs for path in job.output}
        read = {str(path) for job in self._dag.jobs for path in job.input}
        shared = (
            path for use, path in locks if path in written or (use == "output" and path in read)
        )
        return next(shared, "")

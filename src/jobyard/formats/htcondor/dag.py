"""A DAGMan file as a workflow."""

from __future__ import annotations

import os
import re
from collections import Counter
from graphlib import CycleError, TopologicalSorter
from typing import Final

from jobyard.formats.htcondor.commands import truth
from jobyard.formats.htcondor.dag_file import DagNode, read_dag
from jobyard.formats.htcondor.nodes import NodeJobs, new_job
from jobyard.formats.htcondor.reading import FileReader, placed, whole_number
from jobyard.formats.htcondor.scripts import (
    MOST_SCRIPTS,
    SCRIPTS,
    DagScriptRule,
    Records,
    ending,
    is_done,
)
from jobyard.model.errors import JobyardError, abridge
from jobyard.model.files import normal_path
from jobyard.model.finalizer import Finalizer
from jobyard.model.job import Blueprint, Job
from jobyard.system.text import warn

_MOST_LINKS: Final = 1000  # from one PARENT line; more go through a job that joins them
# Settings that only pace DAGMan, or say how it logs, checks and recovers.
_HARMLESS_SETTINGS: Final = re.compile(
    r"(MAX_)?DAGMAN_(LOG\w*|DEBUG\w*|VERBOSITY|USE_STRICT|\w+_INTERVAL|SUBMIT_DELAY|\w+_FIRST"
    r"|MAX_(JOBS_IDLE|SUBMIT_ATTEMPTS|RESCUE_NUM)|\w+_LOG(_\w+)?|ALLOW_EVENTS|HOLD_CLAIM_TIME"
    r"|USE_(DIRECT_SUBMIT|JOIN_NODES)|SUPPRESS_NOTIFICATION|WRITE_PARTIAL_RESCUE"
    r"|ABORT_(DUPLICATES|ON_SCARY_SUBMIT)|STARTUP_CYCLE_DETECT|RECORD_MACHINE_ATTRS)"
)


def load(path: str) -> Blueprint:
    reader = FileReader()
    reader.limits[SCRIPTS] = MOST_SCRIPTS
    dag = DagJobs(path, ".", reader)
    if twice := [name for name, n in Counter(job.id for job in dag.jobs).items() if n > 1]:
        raise JobyardError(f"two jobs would be called {twice[0]}", "Rename that node.", path)
    if not dag.jobs:
        warn(path, "it has no nodes")
    return Blueprint(
        jobs=dag.jobs,
        default_jobs=dag.jobs,
        place=path,
        limits=reader.limits,
        keep_going=True,
        verdict=dag.verdict,
    )


class DagJobs:
    """The jobs of one DAG. For a SUBDAG, `outer` is its node in the enclosing DAG."""

    def __init__(
        self,
        path: str,
        folder: str,
        reader: FileReader,
        outer: NodeJobs | None = None,
        after: tuple[str, ...] = (),
        finalizers: tuple[Finalizer, ...] = (),
    ) -> None:
        self.reader = reader
        self.prefix: str = f"{outer.id}+" if outer else ""
        self.part_of: tuple[str, ...] = outer.body_part_of if outer else ()
        self.identity: str = outer.dag.identity if outer else os.path.basename(path)
        file = normal_path(os.path.join(folder, path))
        self.files: tuple[str, ...] = (*(outer.dag.files if outer else ()), file)
        self.jobs: list[Job] = []
        self._dag = dag = read_dag(path, folder, reader)
        self._configure()
        inherited = outer.dag.overall_limits if outer else {}
        self.overall_limits = inherited | {f"{self.prefix}dag_jobs": self._most_jobs}
        self._check_limits()
        # Only a FINAL node or an abort needs a job that stands for the end of all the others.
        has_end = dag.final or any(node.abort for node in dag.nodes.values())
        self.end = f"{self.prefix}{os.path.basename(path)}[end]" if has_end else ""
        inner = finalizers
        if has_end:
            inner = (
                Finalizer(self.end, self.prefix, accepts_failures=False, resumes=True),
                *finalizers,
            )
        self.parent_names: dict[DagNode, list[str]] = {}
        parents = self._link(inner)
        self._nodes = [
            NodeJobs(node, self, tuple(parents[node]) or after, inner)
            for node in dag.nodes.values()
        ]
        self.last = tuple(node.id for node in self._nodes) or after
        self.verdict = self.end
        if has_end:
            rule = DagScriptRule("dag", file, "end", None if dag.final else self._conclusion)
            self.jobs.append(new_job(self.end, rule, self.last, finalizers))
            self.last = (self.end,)
        self.jobs += (job for node in self._nodes for job in node.jobs)
        if dag.final:
            dag.final.abort = None
            self.jobs += (final := NodeJobs(dag.final, self, self.last, finalizers)).jobs
            self.verdict, self.last = final.id, (final.id,)

    def subdag(
        self, node: NodeJobs, after: tuple[str, ...], finalizers: tuple[Finalizer, ...]
    ) -> DagJobs:
        path = os.path.realpath(os.path.join(node.node.folder, node.node.file))
        if path in map(os.path.realpath, self.files):
            raise JobyardError(f"'{node.node.file}' is a SUBDAG of itself", "Break the cycle.")
        self.reader.check_depth(len(self.files))
        return DagJobs(node.node.file, node.node.folder, self.reader, node, after, finalizers)

    def limits_on(self, node: DagNode) -> list[str]:
        """The named resources that each of the node's jobs takes."""
        limits = dict(self.overall_limits)
        limits[f"category:{self.prefix}{node.category}"] = self._dag.limits.get(node.category, 0)
        self.reader.limits |= (limits := {name: most for name, most in limits.items() if most > 0})
        return list(limits)

    def failed(self, records: Records) -> list[str]:
        return [node.node.name for node in self._nodes if node.has_failed(records)]

    def counts(self, records: Records) -> tuple[int, int]:
        """The number of nodes, and the number that are done."""
        done = sum(is_done(records, node.id) for node in self._nodes)
        return len(self._nodes) + bool(self._dag.final), done

    def status(self, records: Records) -> int:
        """The value of $DAG_STATUS."""
        if any(node.has_aborted(records) for node in self._nodes):
            return 3
        return 2 if self.failed(records) else 0

    def _conclusion(self, records: Records) -> str:
        """The command of the last job of a DAG that can abort and has no FINAL node."""
        for node in self._nodes:
            if node.node.abort and node.has_aborted(records):
                return ending(node.node.abort[1], f"node {node.node.name} aborted the DAG")
        left = [one.node.name for one in self._nodes if not is_done(records, one.id)]
        return ending(1, f"these nodes did not succeed: {abridge(left)}") if left else "true"

    def _configure(self) -> None:
        left = dict(self._dag.configuration)

        def switch(name: str) -> bool:
            text, place = left.pop(name, ("false", ""))
            with placed(place):
                return truth(text)

        self.always_runs_post = switch("DAGMAN_ALWAYS_RUN_POST")
        self.appends_vars = switch("DAGMAN_DEFAULT_APPEND_VARS")
        self._most_jobs = whole_number(left.pop("DAGMAN_MAX_JOBS_SUBMITTED", ("0", ""))[0]) or 0
        for name, (_, place) in left.items():
            if not _HARMLESS_SETTINGS.fullmatch(name):
                remedy = "Remove it, or use DAGMan itself."
                if name.endswith("_SCRIPTS"):
                    remedy = f"Remove it, and limit all scripts with --resource {SCRIPTS}=N."
                raise JobyardError(f"Jobyard cannot carry out {name[:200]}", remedy, place)
        if left:
            place = next(iter(left.values()))[1]
            warn(place, f"only DAGMan has a use for these settings: {abridge(left, 20)}")

    def _check_limits(self) -> None:
        """Refuse a category that should hold back a SUBDAG, since limits count only processes."""
        nodes = self._dag.nodes.values()
        sizes = Counter(node.category for node in nodes)
        for node in nodes:
            if node.is_subdag and 0 < self._dag.limits.get(node.category, 0) < sizes[node.category]:
                problem = "Jobyard cannot count a SUBDAG towards MAXJOBS"
                remedy = "Make it a SPLICE whose nodes have a +CATEGORY, or remove the limit."
                raise JobyardError(problem, remedy, node.place)

    def _link(self, finalizers: tuple[Finalizer, ...]) -> dict[DagNode, dict[str, None]]:
        """The ids of the jobs that each node comes after."""
        after: dict[DagNode, dict[str, None]] = {node: {} for node in self._dag.nodes.values()}
        order: TopologicalSorter[DagNode | int] = TopologicalSorter()
        for number, (parents, children) in enumerate(self._dag.links):
            names = tuple(self.prefix + parent.name for parent in parents)
            if min(len(parents), len(children)) > 1 and len(parents) * len(children) > _MOST_LINKS:
                join_job = f"{names[0]}[to={children[0].name}]"
                rule = DagScriptRule("dag", self.files[-1], "")
                self.jobs.append(new_job(join_job, rule, names, finalizers))
                names = (join_job,)
            self.reader.spend(50 * len(names) * len(children))
            order.add(number, *parents)
            listed = ",".join(parent.name for parent in parents)
            for child in children:
                after[child] |= dict.fromkeys(names)
                self.parent_names.setdefault(child, []).append(listed)
                order.add(child, number)
        try:
            order.prepare()
        except CycleError as error:
            cycle = [node for node in error.args[1] if isinstance(node, DagNode)]
            problem = (
                f"these nodes form a cycle: {abridge(dict.fromkeys(n.name for n in cycle), 10)}"
            )
            raise JobyardError(problem, "Remove a PARENT line.", cycle[0].place) from None
        return after

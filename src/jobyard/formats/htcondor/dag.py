"""A DAGMan file as a workflow."""

from __future__ import annotations

import os
from collections import Counter
from graphlib import CycleError, TopologicalSorter
from typing import Final

from jobyard.formats.htcondor.commands import truth
from jobyard.formats.htcondor.dag_file import Node, read_dag
from jobyard.formats.htcondor.nodes import NodeJobs, new_job
from jobyard.formats.htcondor.reading import Reader, placed, whole_number
from jobyard.formats.htcondor.scripts import MOST_SCRIPTS, SCRIPTS, Records, Step, ending, is_done
from jobyard.formats.text import warn
from jobyard.model.errors import JobyardError, abridge
from jobyard.model.files import normal_path
from jobyard.model.job import Blueprint, Job
from jobyard.model.ward import Guardian

_MOST_LINKS: Final = 1000  # from one PARENT line; more go through a joint


def load(path: str) -> Blueprint:
    reader = Reader()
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
    """The jobs of one DAG. For a SUBDAG, `outer` is the node that it is."""

    def __init__(
        self,
        path: str,
        folder: str,
        reader: Reader,
        outer: NodeJobs | None = None,
        after: tuple[str, ...] = (),
        guardians: tuple[Guardian, ...] = (),
    ) -> None:
        self.reader = reader
        self.prefix: str = f"{outer.id}+" if outer else ""
        self.identity: str = outer.dag.identity if outer else os.path.basename(path)
        file = normal_path(os.path.join(folder, path))
        self.files: tuple[str, ...] = (*(outer.dag.files if outer else ()), file)
        self.jobs: list[Job] = []
        self._dag = dag = read_dag(path, folder, reader)
        self._configure()
        # Only a FINAL node or an abort needs a job that stands for the end of all the others.
        has_end = dag.final or any(node.abort for node in dag.nodes.values())
        self.end = f"{self.prefix}{os.path.basename(path)}[end]" if has_end else ""
        inner = (Guardian(self.end, absolves=False, resumes=True),) * bool(has_end) + guardians
        self.parent_names: dict[Node, list[str]] = {}
        parents = self._link(inner)
        self._nodes = [
            NodeJobs(node, self, tuple(parents[node]) or after, inner)
            for node in dag.nodes.values()
        ]
        self.last = tuple(node.id for node in self._nodes) or after
        self.verdict = self.end
        if has_end:
            rule = Step("dag", file, "end", None if dag.final else self._conclusion)
            self.jobs.append(new_job(self.end, rule, self.last, guardians))
            self.last = (self.end,)
        self.jobs += (job for node in self._nodes for job in node.jobs)
        if dag.final:
            dag.final.abort = None
            self.jobs += (final := NodeJobs(dag.final, self, self.last, guardians)).jobs
            self.verdict, self.last = final.id, (final.id,)

    def subdag(
        self, node: NodeJobs, after: tuple[str, ...], guardians: tuple[Guardian, ...]
    ) -> DagJobs:
        path = os.path.realpath(os.path.join(node.node.folder, node.node.file))
        if path in map(os.path.realpath, self.files):
            raise JobyardError(f"'{node.node.file}' is a SUBDAG of itself", "Break the cycle.")
        self.reader.check_depth(len(self.files))
        return DagJobs(node.node.file, node.node.folder, self.reader, node, after, guardians)

    def limits_on(self, node: Node) -> list[str]:
        """The named resources that each of the node's jobs takes."""
        limits = {f"{self.prefix}dag_jobs": self._most_jobs}
        limits[f"category:{self.prefix}{node.category}"] = self._dag.limits.get(node.category, 0)
        self.reader.limits |= (limits := {name: most for name, most in limits.items() if most > 0})
        return list(limits)

    def failed(self, records: Records) -> list[str]:
        return [node.node.name for node in self._nodes if node.has_failed(records)]

    def counts(self, records: Records) -> tuple[int, int]:
        """Of all nodes, and of those that are done."""
        done = sum(is_done(records, node.id) for node in self._nodes)
        return len(self._nodes) + bool(self._dag.final), done

    def status(self, records: Records) -> int:
        """As in $DAG_STATUS."""
        if any(node.has_aborted(records) for node in self._nodes):
            return 3
        return 2 if self.failed(records) else 0

    def _conclusion(self, records: Records) -> str:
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
        if left:
            warn(next(iter(left.values()))[1], f"these settings are ignored: {abridge(left, 20)}")

    def _link(self, guardians: tuple[Guardian, ...]) -> dict[Node, dict[str, None]]:
        """The ids of the jobs that each node comes after."""
        after: dict[Node, dict[str, None]] = {node: {} for node in self._dag.nodes.values()}
        order: TopologicalSorter[Node | int] = TopologicalSorter()
        for number, (parents, children) in enumerate(self._dag.links):
            names = tuple(self.prefix + parent.name for parent in parents)
            if min(len(parents), len(children)) > 1 and len(parents) * len(children) > _MOST_LINKS:
                joint, rule = f"{names[0]}[to={children[0].name}]", Step("dag", self.files[-1], "")
                self.jobs.append(new_job(joint, rule, names, guardians))
                names = (joint,)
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
            cycle = [node for node in error.args[1] if isinstance(node, Node)]
            problem = (
                f"these nodes form a cycle: {abridge(dict.fromkeys(n.name for n in cycle), 10)}"
            )
            raise JobyardError(problem, "Remove a PARENT line.", cycle[0].place) from None
        return after

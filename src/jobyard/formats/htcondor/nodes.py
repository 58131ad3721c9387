"""The jobs that one node of a DAG becomes.

The job with the node's name stands for its verdict. In a plain node that is the process itself.
With scripts, it runs the POST script if any, as the finalizer of `NAME[pre]` and `NAME[job]`.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Final, Protocol

from jobyard.formats.htcondor.dag_file import DagNode, Script
from jobyard.formats.htcondor.jobs import ProcessRule, rule_name, rules_of
from jobyard.formats.htcondor.macros import Definition
from jobyard.formats.htcondor.reading import FileReader, MissingFile, placed
from jobyard.formats.htcondor.scripts import (
    DagScriptRule,
    Records,
    ending,
    is_done,
    references_of,
    script_command,
)
from jobyard.formats.htcondor.submit_file import Context, Description, Process, made_up_number
from jobyard.model.errors import JobyardError, abridge
from jobyard.model.finalizer import Coverage, Finalizer
from jobyard.model.job import Job, Rule
from jobyard.model.records import State

_REMOVED: Final = -1002  # DAGMan's $RETURN for a job that left the queue without ending
_SKIPPED: Final = -1004  # and for one whose PRE script failed
_OWN_NAME: Final = re.compile(r"\$\(JOB\)", re.I)


class EnclosingDag(Protocol):
    """What a node needs of the DAG that it is in."""

    reader: FileReader
    prefix: str
    part_of: tuple[str, ...]  # for a SUBDAG, its node and those around that
    identity: str
    files: tuple[str, ...]
    jobs: list[Job]
    last: tuple[str, ...]
    end: str
    verdict: str
    parent_names: dict[DagNode, list[str]]
    overall_limits: dict[str, int]  # named resources for all its processes, and its SUBDAGs'
    appends_vars: bool
    always_runs_post: bool

    def subdag(
        self, node: NodeJobs, after: tuple[str, ...], finalizers: tuple[Finalizer, ...]
    ) -> EnclosingDag: ...
    def limits_on(self, node: DagNode) -> list[str]: ...
    def failed(self, records: Records) -> list[str]: ...
    def counts(self, records: Records) -> tuple[int, int]: ...
    def status(self, records: Records) -> int: ...


def new_job(name: str, rule: Rule, after: Sequence[str], finalizers: tuple[Finalizer, ...]) -> Job:
    rule.after, rule.coverage = tuple(after), Coverage(finalizers) if finalizers else None
    return Job(name, rule)


class _Placeholder(DagScriptRule):
    """Stands for a node's job until its submit file is read, as an earlier job may write that."""

    def __init__(self, name: str, place: str, read: Callable[[], list[Job]]) -> None:
        super().__init__(name, place, "")
        self._read = read

    def unfold(self, job: Job) -> Sequence[Job]:
        return self._read()


class NodeJobs:
    """Makes the jobs of one node, and tells from their records how the node has ended."""

    def __init__(
        self,
        node: DagNode,
        dag: EnclosingDag,
        parents: tuple[str, ...],
        finalizers: tuple[Finalizer, ...],
    ) -> None:
        self.node = node
        self.dag = dag
        self.id = dag.prefix + node.name
        self._name = rule_name(node.file) if node.inline is None else self.id
        self._has_scripts = bool(node.pre or node.post) and not node.is_done
        self._body = f"{self.id}[job]" if self._has_scripts else self.id
        self._pre = f"{self.id}[pre]" if node.pre else ""
        self._members = [self._body]  # the jobs whose exit status is that of the node's job
        self._has_finalizer = self._has_scripts  # its verdict is that of a finalizer
        self.body_part_of: tuple[str, ...] = (self._body, self.id, *dag.part_of)
        self._stamp: object = None
        self._cluster = 0
        with placed(node.place):
            if node.is_done:
                self.jobs = [
                    new_job(self.id, DagScriptRule("dag", node.place, "DONE"), parents, finalizers)
                ]
            elif self._has_scripts:
                self.jobs = self._with_scripts(parents, finalizers)
            else:
                self.jobs = self._body_or_placeholder(parents, finalizers)

    def has_failed(self, records: Records) -> bool:
        """Whether the node has failed. One that an abort cancelled before it started has not."""
        return any(
            record.state is State.FAILED or (record.state is State.CANCELLED and record.attempts)
            for record in filter(None, map(records.get, self._deciding()))
        )

    def has_aborted(self, records: Records) -> bool:
        found = filter(None, map(records.get, self._deciding())) if self.node.abort else ()
        return any(
            record.state in (State.DONE, State.FAILED)
            and self.node.abort is not None
            and record.exit_status == self.node.abort[0]
            for record in found
        )

    def _deciding(self) -> list[str]:
        return [self.id] if self._has_finalizer else self._members

    # The jobs

    def _with_scripts(
        self, parents: tuple[str, ...], finalizers: tuple[Finalizer, ...]
    ) -> list[Job]:
        node, inner = self.node, (Finalizer(self.id, f"{self.id}["), *finalizers)
        jobs = []
        if node.pre:
            rule = DagScriptRule(
                "pre", node.pre.place, self._code(node.pre), partial(self._run, node.pre)
            )
            rule.script_references = references_of(node.pre, node.folder)
            rule.part_of, rule.rivals = self.body_part_of[1:], (self.id,)
            jobs.append(new_job(self._pre, rule, parents, inner))
        inner = (Finalizer(self.id, f"{self.id}[", judges=bool(node.post)), *finalizers)
        jobs += self._body_or_placeholder((self._pre,) if node.pre else parents, inner)
        place = node.post.place if node.post else node.place
        rule = DagScriptRule(
            "post" if node.post else "dag", place, self._code(node.post), self._verdict
        )
        rule.script_references = references_of(node.post, node.folder)
        return [
            *jobs,
            self._with_node_policy(new_job(self.id, rule, (*parents, self._body), finalizers)),
        ]

    def _body_or_placeholder(
        self, after: tuple[str, ...], finalizers: tuple[Finalizer, ...]
    ) -> list[Job]:
        """The node's jobs, or a placeholder if its file must be read when due, as DAGMan does."""
        if not after or self.node.is_noop:
            return self._as_body(self._read_body(after, finalizers))
        if not self.node.is_subdag and not self.node.pre:
            try:
                return self._as_body(self._read_body(after, finalizers, is_early=True))
            except MissingFile:
                pass
        read = partial(self._read_when_due, after, finalizers)
        job = new_job(
            self._body, _Placeholder(self._name, self.node.place, read), after, finalizers
        )
        job.provisional = True
        return self._as_body([job])

    def _as_body(self, jobs: list[Job]) -> list[Job]:
        """Mark these jobs as parts of this node. A SUBDAG's own may be already."""
        for job in jobs:
            job.rule.part_of = job.rule.part_of or self.body_part_of
        return jobs

    def _read_when_due(
        self, after: tuple[str, ...], finalizers: tuple[Finalizer, ...]
    ) -> list[Job]:
        """Read the node's file at last. A bad one fails its node, and the DAG goes on."""
        try:
            return self._as_body(self._read_body(after, finalizers))
        except JobyardError as error:
            words = str(error.at(self.node.place))
        rule = DagScriptRule(self._name, self.node.place, words, lambda _: ending(1, words))
        self._members = [self._body]
        return self._as_body([self._as_deciding(new_job(self._body, rule, after, finalizers))])

    def _read_body(
        self, after: tuple[str, ...], finalizers: tuple[Finalizer, ...], *, is_early: bool = False
    ) -> list[Job]:
        """Make the jobs between the node's scripts. The one named `_body` comes first."""
        node = self.node
        if node.is_noop:
            return [
                self._as_deciding(
                    new_job(self._body, DagScriptRule("dag", node.place, "NOOP"), after, finalizers)
                )
            ]
        if node.is_subdag:
            return self._subdag(after, finalizers)
        description = self._describe(self.dag.reader)
        if is_early and description.reads_other_files:
            raise MissingFile("")
        rules = rules_of(self._name, description, self.dag.reader)
        for index, rule in enumerate(rules):
            self._fit(rule, index)
        is_simple = len(rules) == 1 and not (node.retries and rules[0].has_own_exit_rules)
        forms = self.id, f"{self.id}[job]", f"{self.id}[0]"
        if is_simple or (len(rules) == 1 and self._has_scripts):
            self._members = [self._body]
            rules[0].rivals = tuple(name for name in forms if name != self._body)
            return [self._as_deciding(_process_job(self._body, rules[0], after, finalizers))]
        self._members = [f"{self.id}[{index}]" for index in range(len(rules))]
        needs_finalizer = bool(node.retries) and not self._has_scripts
        self._has_finalizer |= needs_finalizer
        inner = (Finalizer(self.id, f"{self.id}["),) * needs_finalizer + finalizers
        jobs = [
            _process_job(*pair, after, inner) for pair in zip(self._members, rules, strict=True)
        ]
        for rule in rules:
            rule.rivals, rule.peers = forms[:2], jobs
        step = DagScriptRule(self._name, node.place, "", self._verdict if needs_finalizer else None)
        join_job = new_job(self._body, step, (*after, *self._members), finalizers)
        for job in [join_job] if needs_finalizer else jobs:
            self._as_deciding(job)
        return [join_job, *jobs]

    def _subdag(self, after: tuple[str, ...], finalizers: tuple[Finalizer, ...]) -> list[Job]:
        own = Finalizer(self._body, f"{self.id}+", resumes=True)
        inner = self.dag.subdag(self, after, (own, *finalizers))

        def verdict(records: Records) -> str:
            if all(is_done(records, name) for name in inner.last):
                return "true"
            failed = abridge(inner.failed(records)) or inner.verdict
            return ending(1, f"{self.node.file} failed at {failed}")

        self._has_finalizer = True
        step = DagScriptRule(self._name, self.node.place, "", verdict)
        return [
            self._as_deciding(new_job(self._body, step, (*after, *inner.last), finalizers)),
            *inner.jobs,
        ]

    def _as_deciding(self, job: Job) -> Job:
        """Apply the node's RETRY and ABORT-DAG-ON to this job, unless the node has scripts."""
        return job if self._has_scripts else self._with_node_policy(job)

    def _with_node_policy(self, job: Job) -> Job:
        """Apply the node's RETRY and ABORT-DAG-ON to this job."""
        node, rule = self.node, job.rule
        if node.retries:
            stops = {node.unless_exit, node.abort and node.abort[0]} - {None}
            rule.policy = {**rule.policy, "retries": node.retries, "stop_codes": frozenset(stops)}
        if node.abort and rule.coverage:
            rule.coverage = Coverage(rule.coverage.finalizers, (node.abort[0], self.dag.end))
        return job

    def _fit(self, rule: ProcessRule, index: int) -> None:
        rule.check_files()
        rule.when_due = partial(self._when_due, rule.process, index)
        self._cluster = rule.process.cluster_id()
        if self.node.priority is not None:
            rule.priority = self.node.priority
        for name in self.dag.limits_on(self.node):
            rule.take_resource(name)

    # The submit description

    def _describe(self, reader: FileReader) -> Description:
        node, name = self.node, self.node.name
        own = [Definition(key, name, node.place) for key in ("JOB", "DAG_NODE_NAME", "NODE_NAME")]
        own.append(Definition("DAGManJobId", str(made_up_number(self.dag.identity)), node.place))
        parents = ",".join(self.dag.parent_names.get(node, ()))
        own.append(Definition("DAG_PARENT_NAMES", parents, node.place))
        unplaced = ([], node.unplaced) if self.dag.appends_vars else (node.unplaced, [])
        before, after = (
            tuple(Definition(d.name, _OWN_NAME.sub(lambda _: name, d.text), d.place) for d in some)
            for some in ((*own, *node.before, *unplaced[0]), (*node.after, *unplaced[1]))
        )
        context = Context(f"{self.dag.identity} {self.id}", node.folder, before, after)
        description = Description(context, reader)
        description.variables.update(one.name.lower() for one in own)
        self._stamp = self._file_stamp()
        if node.inline is not None:
            return description.read_inline(node.inline, node.place)
        return description.read_file(node.file)

    def _file_stamp(self) -> object:
        path = os.path.join(self.node.folder, self.node.file)
        return self.node.inline is None and os.path.isfile(path) and os.stat(path).st_ctime_ns

    def _when_due(
        self, process: Process, index: int, records: Records
    ) -> tuple[Process, Mapping[str, Callable[[], object]]]:
        """The process as its file now has it, and the values that the DAG decides.

        An earlier node, or a PRE script before a retry, may have rewritten the file.
        """
        if self._file_stamp() != self._stamp:
            stamp, processes = self._stamp, self._describe(FileReader()).processes
            self._stamp = stamp
            if len(processes) != len(self._members):
                problem = f"{self.node.file} now queues another number of jobs"
                raise JobyardError(problem, "Run the DAG again.")
            process = processes[index]
        return process, self._facts(records)

    # Scripts

    def _facts(self, records: Records) -> dict[str, Callable[[], object]]:
        record = records.get(self.id)
        return {
            "retry": lambda: record.failures if record and record.in_series else 0,
            "max_retries": lambda: self.node.retries,
            "dag_status": lambda: self.dag.status(records),
            "failed_count": lambda: len(self.dag.failed(records)),
        }

    def _code(self, script: Script | None) -> str:
        skip = f" PRE_SKIP {self.node.pre_skip}" * (self.node.pre_skip is not None)
        return f"{self.node.folder}: {' '.join(script.words)}{skip}" if script else skip

    def _run(self, script: Script, records: Records, **more: object) -> str:
        facts, name = self._facts(records), self.node.name
        facts["node_count"] = lambda: self.dag.counts(records)[0]
        facts["done_count"] = lambda: self.dag.counts(records)[1]
        known = {"job": name, "node": name, "dagid": made_up_number(self.dag.identity), **more}

        def value_of(word: str) -> object:
            return facts[key]() if (key := word[1:].lower()) in facts else known.get(key)

        return script_command(script, self.node.folder, value_of)

    def _verdict(self, records: Records) -> str:
        """The command that ends the node: its POST script, or an exit with its job's status."""
        node = self.node
        pre = _status(records, self._pre) if self._pre else 0
        if pre and pre == node.pre_skip:
            return "true"
        if pre and not (node.post and self.dag.always_runs_post):
            return ending(pre, "its PRE script failed")
        statuses = [_SKIPPED] if pre else [_status(records, name) for name in self._members]
        status = next(filter(None, statuses), 0)
        if not node.post:
            return ending(status, "its job failed") if status else "true"
        return self._run(
            node.post,
            records,
            jobid=f"{self._cluster}.{len(statuses) - 1}",
            clusterid=self._cluster,
            job_count=len(statuses),
            pre_script_return=pre if node.pre else -1,
            success=not status,
            exit_codes=",".join(map(str, sorted(set(statuses)))),
            **{"return": status},
        )


def _process_job(
    name: str, rule: ProcessRule, after: tuple[str, ...], finalizers: tuple[Finalizer, ...]
) -> Job:
    """Make the job of a process, with only its executable as an input.

    Other inputs decide no rerun, since later nodes often change or delete them.
    """
    job = new_job(name, rule, after, finalizers)
    job.inputs = (rule.program.executable,) if rule.program.is_own and not rule.is_noop else ()
    return job


def _status(records: Records, name: str) -> int:
    if (record := records.get(name)) is None:
        return 0
    if record.state is State.CANCELLED or record.exit_status is None:
        return _REMOVED
    return record.exit_status or int(record.state is State.FAILED)

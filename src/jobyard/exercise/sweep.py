"""One sweep from start to end. It is an ordinary run, in a folder of its own."""

from __future__ import annotations

import contextlib
import io
import os
import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from fractions import Fraction

from msgspec import Struct, structs

from jobyard.control.nodes import node_standing
from jobyard.control.options import Options, Reporter
from jobyard.control.queries.view import View
from jobyard.control.run import run
from jobyard.control.sites.site_settings import SiteSettings
from jobyard.exercise import folders, history, judging, sampling
from jobyard.exercise.built_in import BuiltIn
from jobyard.exercise.folder_tests import FolderTest
from jobyard.exercise.pool import Pool
from jobyard.exercise.probes import Limits, Probe, Prober
from jobyard.exercise.records import (
    PLAN,
    RESOURCE_LIST,
    RESULT,
    SHARED_LOG,
    Plan,
    Request,
    Result,
)
from jobyard.exercise.tests import Test
from jobyard.formats.settings import Settings
from jobyard.model.errors import JobyardError
from jobyard.model.job import Blueprint
from jobyard.model.records import Attempt, JobRecord, Source, State
from jobyard.model.standing import Standing
from jobyard.notify.text import one_line
from jobyard.plan.resolve import resolve
from jobyard.store.documents import write_document
from jobyard.worker.identity import ProcessId


class Manner(Struct, frozen=True):
    """How to run it. Unlike the `Request`, this may change when a sweep is resumed."""

    site: SiteSettings | None
    limits: Limits = Limits()
    software: Sequence[str] = ()
    overridden: Sequence[str] = ()  # the site options that were given on the command line


def plan_sweep(request: Request, pool: Pool, working: str, manner: Manner) -> Plan:
    standings = {one.node: one.standing for one in node_standing.standings([request.site])}
    listed = {node.name for nodes in pool.resources.values() for node in nodes}
    skipped = {node for node in listed if standings.get(node) is Standing.EXCLUDED}
    targets = sampling.choose(
        {
            name: [n for n in nodes if n.name not in skipped]
            for name, nodes in pool.resources.items()
        },
        pool.attribute,
        Fraction(request.fraction),
        history.last_tested(working, request.site),
        node_standing.due_for_test(
            request.site, manner.site.common.probe_after if manner.site else 0
        ),
    )
    if not targets:
        raise JobyardError(f"every node of '{request.site}' is excluded", "See `jobyard nodes`.")
    return Plan(request, time.time(), "", targets, sorted(skipped))


class Sweep:
    def __init__(self, folder: str, plan: Plan, manner: Manner) -> None:
        self.folder = folder
        self._plan = plan
        self._manner = manner
        self._tests: list[Test] = [
            FolderTest(name, source)
            if source
            else BuiltIn(name, manner.software, manner.limits.running)
            for name, source in plan.request.tests.items()
        ]
        self.probes: list[Probe] = []

    @classmethod
    def begin(cls, working: str, plan: Plan, manner: Manner) -> Sweep:
        """Leaves no folder if a test is found to be malformed."""
        sweep = cls(folders.new_folder(working), plan, manner)
        try:
            with contextlib.chdir(sweep.folder):
                for test in sweep._tests:
                    test.prepare()
            sweep.load()
        except BaseException:
            shutil.rmtree(sweep.folder, ignore_errors=True)
            raise
        return sweep

    def load(self) -> None:
        """Make every job, and so validate every test. Then take the folder for this process."""
        manner, plan = self._manner, self._plan
        with contextlib.chdir(self.folder):
            prober = Prober(manner.site, manner.limits, manner.overridden)
            with contextlib.redirect_stderr(io.StringIO()) as warnings:  # each sample has the same
                self.probes = prober.probes(self._tests, plan.targets)
            sys.stderr.writelines(dict.fromkeys(warnings.getvalue().splitlines(keepends=True)))
            write_document(PLAN, structs.replace(plan, owner=str(ProcessId.of(os.getpid()))))
            with open(RESOURCE_LIST, "w", encoding="utf-8") as file:
                resources = dict.fromkeys(target.resource for target in plan.targets)
                file.writelines(f"{one_line(name, 1000)}\n" for name in resources)

    def run(self, reporter: Reporter) -> int:
        """The run's exit status. One that is refused outright leaves nothing to resume."""
        try:
            return self._run(reporter)
        except JobyardError:
            with contextlib.chdir(self.folder), View.open() as view:
                has_begun = view.run or view.controller
            if not has_begun:
                shutil.rmtree(self.folder, ignore_errors=True)
            raise

    def _run(self, reporter: Reporter) -> int:
        site = self._manner.site
        with contextlib.chdir(self.folder):
            over = _already_failed()
            jobs = [job for probe in self.probes for job in probe.jobs if job.id not in over]
            if site and not any(key.replace("-", "_") == "max_queued" for key in site.table):
                # Probes that wait for busy nodes must not keep the others from being submitted.
                site.common = structs.replace(site.common, max_queued=len(jobs) + 1)
            options = Options(
                on=self._plan.request.site,
                sites={site.name: site} if site else {},
                keep_going=True,
                policy=self._manner.limits.policy(),
                notify={"user_log": SHARED_LOG},
            )
            blueprint = Blueprint(jobs=jobs, default_jobs=jobs)
            return run(
                blueprint, resolve(blueprint), Source(), Settings(), options, reporter
            ).exit_status

    def conclude(self, seen: Mapping[str, float]) -> Result:
        """`seen` has when each job's end was heard of."""
        with contextlib.chdir(self.folder), View.open() as view:
            records = {record.id: record for record in view.store.read("jobs", JobRecord)}
            attempts = {attempt.order.job: attempt for attempt in view.attempts()}
        return self.judge(records, attempts, seen)

    def judge(
        self,
        records: Mapping[str, JobRecord],
        attempts: Mapping[str, Attempt],
        seen: Mapping[str, float],
    ) -> Result:
        """Keep the result, and what it proves of nodes. Every step can be repeated."""
        plan, site = self._plan, self._plan.request.site
        with contextlib.chdir(self.folder):
            cells = judging.matrix(self.probes, records, attempts, seen)
            accused = {one.node for one in node_standing.standings([site]) if one.evidence}
            if facts := judging.facts_from(cells, accused):
                node_standing.record(site, facts)
            name = os.path.basename(self.folder)
            result = Result(name, site, plan.started, time.time(), cells, plan.skipped)
            write_document(RESULT, result)
        return result


def _already_failed() -> set[str]:
    """A run would try these again, but to a sweep their failure is the answer."""
    with View.open() as view:
        return {
            record.id
            for record in view.store.read("jobs", JobRecord)
            if record.state in (State.FAILED, State.CANCELLED)
            and record.id not in view.unjudged
            and not record.by_user
        }

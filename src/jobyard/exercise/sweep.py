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

from jobyard.config.settings import Settings
from jobyard.control.options import Options, Reporter
from jobyard.control.run import run
from jobyard.exercise import folders, history, judging, sampling
from jobyard.exercise.built_in import BuiltIn
from jobyard.exercise.folder_tests import FolderTest
from jobyard.exercise.pairing import Pairings
from jobyard.exercise.pool import PoolSnapshot
from jobyard.exercise.probes import Limits, Probe, Prober
from jobyard.exercise.records import (
    PLAN,
    RESOURCE_LIST,
    RESULT,
    SHARED_LOG,
    SweepPlan,
    SweepRequest,
    SweepResult,
)
from jobyard.exercise.tests import Test
from jobyard.model.errors import JobyardError
from jobyard.model.job import Blueprint
from jobyard.model.records import FINAL, Attempt, JobRecord, Source, State
from jobyard.model.standing import Standing
from jobyard.notify.text import one_line
from jobyard.plan.resolve import resolve
from jobyard.queries.view import StateView
from jobyard.sites import node_standing
from jobyard.sites.settings import SiteSettings
from jobyard.store.documents import write_document
from jobyard.system.process_id import this_process


class SweepSettings(Struct, frozen=True):
    """How to run a sweep. Unlike the `SweepRequest`, this may change when it is resumed."""

    site: SiteSettings | None
    limits: Limits = Limits()
    software: Sequence[str] = ()
    overridden: Sequence[str] = ()  # the site options that were given on the command line


def plan_sweep(
    request: SweepRequest, pool: PoolSnapshot, working: str, settings: SweepSettings
) -> SweepPlan:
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
            request.site, settings.site.common.probe_after if settings.site else 0
        ),
    )
    if not targets:
        raise JobyardError(f"every node of '{request.site}' is excluded", "See `jobyard nodes`.")
    return SweepPlan(request, time.time(), "", targets, sorted(skipped))


class Sweep:
    def __init__(self, folder: str, plan: SweepPlan, settings: SweepSettings) -> None:
        self.folder = folder
        self._plan = plan
        self._settings = settings
        self._tests: list[Test] = [
            FolderTest(name, source)
            if source
            else BuiltIn(name, settings.software, settings.limits.running)
            for name, source in plan.request.tests.items()
        ]
        self._prober = Prober(settings.site, settings.limits, settings.overridden, plan.skipped)
        self._rounds = 1
        self.probes: list[Probe] = []

    @classmethod
    def begin(cls, working: str, plan: SweepPlan, settings: SweepSettings) -> Sweep:
        """Make a new sweep and its folder, which is removed again if a test is malformed."""
        sweep = cls(folders.new_folder(working), plan, settings)
        try:
            with contextlib.chdir(sweep.folder):
                for test in sweep._tests:
                    test.prepare()
            sweep.load()
            sweep.take()
        except BaseException:
            shutil.rmtree(sweep.folder, ignore_errors=True)
            raise
        return sweep

    def load(self) -> None:
        """Make every job, and so validate every test."""
        with contextlib.chdir(self.folder), contextlib.redirect_stderr(io.StringIO()) as warnings:
            self.probes = self._prober.probes(self._tests, self._plan.targets)
        sys.stderr.writelines(dict.fromkeys(warnings.getvalue().splitlines(keepends=True)))
        while self._pair_anew():  # the rounds that it has been through
            pass

    def take(self) -> None:
        """Mark the folder as this process's."""
        plan = self._plan
        with contextlib.chdir(self.folder):
            write_document(PLAN, structs.replace(plan, owner=this_process()))
            with open(RESOURCE_LIST, "w", encoding="utf-8") as file:
                resources = dict.fromkeys(target.resource for target in plan.targets)
                file.writelines(f"{one_line(name, 1000)}\n" for name in resources)

    def run(self, reporter: Reporter) -> int:
        """Run the probes, and return the exit status. A refused sweep leaves nothing to resume."""
        try:
            status = self._run(reporter)
            while status in (0, 1) and self._pair_anew():
                status = self._run(reporter)
            return status
        except JobyardError:
            with contextlib.chdir(self.folder), StateView.open() as view:
                has_begun = view.run or view.controller
            if not has_begun:
                shutil.rmtree(self.folder, ignore_errors=True)
            raise

    def _run(self, reporter: Reporter) -> int:
        site = self._settings.site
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
                restarts_failed=False,
                policy=self._settings.limits.policy(),
                notify={"user_log": SHARED_LOG},
            )
            blueprint = Blueprint(jobs=jobs, default_jobs=jobs)
            return run(
                blueprint, resolve(blueprint), Source(), Settings(), options, reporter
            ).exit_status

    def _pair_anew(self) -> bool:
        """Add the next round of the tests on several nodes, if the last has ended in doubt."""
        if not (paired := [probe for probe in self.probes if probe.has_partners]):
            return False
        records, attempts = self._stored()
        jobs = (records.get(job.id) for probe in paired for job in probe.jobs)
        if not all(record and record.state in FINAL and not record.by_user for record in jobs):
            return False
        known = len(self.probes)
        with contextlib.chdir(self.folder), contextlib.redirect_stderr(io.StringIO()):
            for test in self._tests:
                own = (probe for probe in paired if probe.test is test)
                trials = [(p.target, judging.sample_of(p, records, attempts, {})) for p in own]
                taken = (probe.target for probe in self.probes if probe.test is test)
                targets = Pairings(trials, taken).next_targets(self._rounds)
                self.probes += self._prober.probes([test], targets)
        self._rounds += len(self.probes) > known
        return len(self.probes) > known

    def _stored(self) -> tuple[dict[str, JobRecord], dict[str, Attempt]]:
        with contextlib.chdir(self.folder), StateView.open() as view:
            records = {record.id: record for record in view.store.read("jobs", JobRecord)}
            return records, {attempt.order.job: attempt for attempt in view.attempts()}

    def so_far(self) -> SweepResult:
        """Judge a sweep that has not finished. No node's standing changes."""
        plan, stored = self._plan, self._stored()
        with contextlib.chdir(self.folder):
            cells = judging.matrix(self.probes, *stored, {})
        name, site = os.path.basename(self.folder), plan.request.site
        return SweepResult(name, site, plan.started, time.time(), cells, plan.skipped, False)

    def conclude(self, seen: Mapping[str, float]) -> SweepResult:
        """Judge the sweep from its state folder. `seen` has when each job's end was heard of."""
        return self.judge(*self._stored(), seen)

    def judge(
        self,
        records: Mapping[str, JobRecord],
        attempts: Mapping[str, Attempt],
        seen: Mapping[str, float],
    ) -> SweepResult:
        """Keep the result, and what it proves of nodes. Every step can be repeated."""
        plan, site = self._plan, self._plan.request.site
        with contextlib.chdir(self.folder):
            cells = judging.matrix(self.probes, records, attempts, seen)
            suspects = {one.node for one in node_standing.standings([site]) if one.evidence}
            if facts := judging.facts_from(cells, suspects):
                node_standing.record(site, facts)
            name = os.path.basename(self.folder)
            result = SweepResult(name, site, plan.started, time.time(), cells, plan.skipped)
            write_document(RESULT, result)
        return result


def _already_failed() -> set[str]:
    """The jobs that failed before a resume. A run would retry them, but failing is their result."""
    with StateView.open() as view:
        return {
            record.id
            for record in view.store.read("jobs", JobRecord)
            if record.state in (State.FAILED, State.CANCELLED)
            and record.id not in view.unjudged
            and not record.by_user
        }

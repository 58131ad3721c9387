"""Snakemake's jobs in the common model."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jobyard.formats.own_modules import carried, imported_modules
from jobyard.formats.snakemake import node
from jobyard.formats.snakemake.engine import Snakefile
from jobyard.formats.snakemake.facts import JobFacts, Shell
from jobyard.formats.snakemake.resources import Budget
from jobyard.formats.snakemake.shell import environment, own_command, script
from jobyard.formats.snakemake.site_requests import SiteRequests
from jobyard.model.errors import JobyardError
from jobyard.model.job import LOCAL, Call, Job, Rule, Setting
from jobyard.model.references import References
from jobyard.model.resources import Resources


class Pipeline:
    """The jobs of one Snakefile, as far as they are known."""

    def __init__(self, snakefile: Snakefile, budget: Budget) -> None:
        self.snakefile = snakefile
        self.invocation = snakefile.invocation
        self.budget = budget
        self.requests = SiteRequests(snakefile, budget)
        self.declared = {rule[0]: _Declared(self, *rule) for rule in snakefile.rules()}
        self._modules = imported_modules()
        self._functions: dict[object, bytes] = {}
        self._rules: dict[object, _Rule] = {}
        self._groups: dict[str, list[str]] = {}  # for each job, the ids of those in its group

    def jobs(self, steps: Sequence[JobFacts]) -> list[Job]:
        self._connect([step for step in steps if step.group])
        return [self._job(step) for step in steps]

    def would_make(self, path: str) -> list[Job]:
        return [self._job(step) for step in self.snakefile.makers(path)]

    def group_of(self, step: JobFacts) -> str:
        return f"{step.group}:{self._groups[step.id][0]}"

    def leads_group(self, step: JobFacts) -> bool:
        return self._groups[step.id][0] == step.id

    def conclude(self, done: Iterable[Job]) -> None:
        self.snakefile.conclude(job.details for job in done if not job.provisional)

    def function(self, step: JobFacts, watched: frozenset[str]) -> bytes:
        if (key := (self.snakefile.script_of(step), watched)) not in self._functions:
            modules = carried(self._modules, watched)
            files = self.snakefile.snapshot(step)
            self._functions[key] = node.function_for(self.invocation, files, modules)
        return self._functions[key]

    def _connect(self, steps: Sequence[JobFacts]) -> None:
        """Join the jobs of one group that files connect, and then as many such sets as asked."""
        groups = self._groups
        new = [step for step in steps if step.id not in groups]
        makers = {(step.group, path): step.id for step in steps for path in step.outputs}
        for step in steps:
            groups.setdefault(step.id, [step.id])
        for step in steps:
            for maker in filter(None, (makers.get((step.group, path)) for path in step.inputs)):
                self._join(step.id, maker)
        leaders: dict[str, list[str]] = {}
        for step in filter(self.leads_group, new):
            leaders.setdefault(step.group, []).append(step.id)
        for group, ids in leaders.items():
            size = self.snakefile.components_in(group)
            ids.sort()
            for index, leader in enumerate(ids if size > 1 else ()):
                self._join(leader, ids[index - index % size])

    def _join(self, one: str, other: str) -> None:
        small, large = sorted((self._groups[one], self._groups[other]), key=len)
        if small is not large:
            large += small
            self._groups.update(dict.fromkeys(small, large))

    def _job(self, step: JobFacts) -> Job:
        traits = step.marks, step.ancient, step.after, step.priority, step.defers, step.piped
        kind = step.rule, bool(step.group), traits
        if (rule := self._rules.get(kind)) is None:
            rule = self._rules[kind] = _Rule(self, step)
        return Job(
            step.id, rule, step.inputs, step.outputs, details=step, provisional=step.provisional
        )


class _Declared(Rule):
    """A rule as its site knows it, whether or not it has jobs yet."""

    def __init__(self, pipeline: Pipeline, name: str, place: str, local: bool) -> None:
        super().__init__(name, place)
        self._requests = pipeline.requests
        self.site = LOCAL if local else None
        self.output_folders = pipeline.snakefile.output_folders(name)

    def fit_site(self, backend: str, options: Mapping[str, Any]) -> Mapping[str, Any] | None:
        own = self._requests.for_rule(self.name, options)
        self.site_options_vary = own == {}
        return own


class _Rule(Rule):
    """Those jobs of a Snakemake rule that agree in all that Jobyard keeps for each rule."""

    has_verdicts = has_logs = True

    def __init__(self, pipeline: Pipeline, step: JobFacts) -> None:
        super().__init__(step.rule, step.place)
        self._pipeline = pipeline
        self._snakefile = pipeline.snakefile
        self._on_site = pipeline.invocation.remote and not step.local
        self._latest: tuple[Job, Setting, Shell | None] | None = None
        self.marks = step.marks if any(step.marks) else ()
        self.ancient = step.ancient
        self.after = step.after
        self.defers = step.defers
        self.leaves_to_runner = "rerun_triggers" in self._snakefile.given
        self.decides = step.decides
        self.cache = step.cache
        self.priority = step.priority or None
        self.group = step.group if self._on_site else ""
        self.site = LOCAL if step.local else None
        self.policy = {"retries": step.retries} if step.retries else {}
        self.keeps_incomplete = "keep_incomplete" in self._snakefile.given
        self.resources_vary = self._on_site or self._snakefile.resources_vary(step.native)
        if self.group and (cores := self._snakefile.given.get("cores")):
            self.at_once = max(1, cores // self._request(step, 1).cores)
        if not self.resources_vary:
            self.resources = self._request(step, 1)

    def unfold(self, job: Job) -> Sequence[Job]:
        done = {parent.id for parent in job.awaited}
        return self._pipeline.jobs(self._snakefile.unfold(job.details, done))

    def group_of(self, job: Job) -> str:
        return self._pipeline.group_of(job.details)

    def verdict(self, job: Job) -> str:
        return self._snakefile.verdict(job.details)

    def is_vouched_for(self, job: Job) -> bool:
        return self._snakefile.has_metadata(job.details)

    def recipe(self, job: Job) -> tuple[str, dict[str, str]]:
        return self._snakefile.recipe(job.details)

    def conditions(self, job: Job) -> dict[str, str]:
        return self._snakefile.conditions(job.details)

    def has_made(self, job: Job) -> bool:
        return self._snakefile.has_made(job.details)

    def references(self, job: Job) -> References:
        return self._snakefile.references(job.details)

    def resources_for(self, job: Job, input_size: int, attempt: int) -> Resources:
        return self._request(job.details, attempt) if self.resources_vary else self.resources

    def site_options(self, job: Job, attempt: int, resources: Resources) -> Mapping[str, Any]:
        try:
            return self._pipeline.requests.for_job(job.details, attempt, resources)
        except JobyardError as error:
            raise error.at(self.place) from None

    def command(self, job: Job, setting: Setting) -> str:
        if shell := self._shell(job, setting):
            return script(shell, on_site=self._on_site)
        return self._snakefile.body(job.details, setting.attempt, setting.resources.cores)

    def gist(self, job: Job, setting: Setting) -> str:
        if not (shell := self._shell(job, setting)):
            return ""
        return "" if (own := own_command(shell)) == self.command(job, setting) else own or ":"

    def logs(self, job: Job) -> tuple[str, ...]:
        return self._snakefile.logs(job.details)

    def software_names(self, job: Job) -> dict[str, str]:
        return self._snakefile.software_names(job.details)

    def shell_set_up(self, job: Job, setting: Setting, enter: str) -> str:
        shell = self._snakefile.in_place_of(job.details, setting.resources.cores, enter)
        return script(shell, on_site=self._on_site)

    def environment(self, setting: Setting) -> dict[str, str]:
        return environment(setting.resources.cores, on_site=self._on_site)

    def call(self, job: Job, setting: Setting) -> Call | None:
        self._latest = None
        if self._shell(job, setting):
            return None
        step, cores, shares = job.details, setting.resources.cores, not setting.extras_folder
        request = self._snakefile.request(step, setting.attempt, cores, shares_files=shares)
        function = self._pipeline.function(step, setting.watched)
        return Call(function, pickle.dumps(request), node.PRELOAD)

    def _shell(self, job: Job, setting: Setting) -> Shell | None:
        """What the job's shell must do, if it needs no more than that.

        An order asks for its call and then for its command, and the two must agree.
        """
        if not self._latest or self._latest[0] is not job or self._latest[1] is not setting:
            shell = self._snakefile.shell(job.details, setting.attempt, setting.resources.cores)
            self._latest = job, setting, shell
        return self._latest[2]

    def _request(self, step: JobFacts, attempt: int) -> Resources:
        values = self._snakefile.resources(step, attempt)
        pipeline, on_site = self._pipeline, self._on_site
        counts = pipeline.leads_group(step) if self.group else not step.piped
        counts &= on_site or not pipeline.invocation.remote
        return pipeline.budget.request(values, on_site=on_site, piped=step.piped, counts=counts)

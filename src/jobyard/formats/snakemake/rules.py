"""Snakemake's jobs in the common model."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from jobyard.formats.snakemake import node
from jobyard.formats.snakemake.engine import Snakefile
from jobyard.formats.snakemake.facts import Invocation, Step
from jobyard.formats.snakemake.resources import Budget, is_for_slurm, slurm_options
from jobyard.formats.snakemake.shell import environment, script
from jobyard.model.errors import JobyardError
from jobyard.model.job import LOCAL, Call, Job, Rule, Setting
from jobyard.model.resources import Resources


class Pipeline:
    """The jobs of one Snakefile, as far as they are known."""

    def __init__(self, snakefile: Snakefile, invocation: Invocation, budget: Budget) -> None:
        self.snakefile = snakefile
        self.invocation = invocation
        self.budget = budget
        self.declared = {rule[0]: _Declared(self, *rule) for rule in snakefile.rules()}
        self._rules: dict[object, _Rule] = {}
        self._groups: dict[str, list[str]] = {}  # for each job, the ids of those in its group

    def jobs(self, steps: Sequence[Step]) -> list[Job]:
        self._connect([step for step in steps if step.group])
        return [self._job(step) for step in steps]

    def group_of(self, step: Step) -> str:
        return f"{step.group}:{self._groups[step.id][0]}"

    def conclude(self, done: Iterable[Job]) -> None:
        self.snakefile.conclude(job.details for job in done if not job.provisional)

    @cached_property
    def function(self) -> bytes:
        sources = self.snakefile.sources() if self.invocation.remote else ()
        return node.function_for(self.invocation, sources)

    def _connect(self, steps: Sequence[Step]) -> None:
        """Jobs of one group share an allocation only where files connect them."""
        groups = self._groups
        makers = {(step.group, path): step.id for step in steps for path in step.outputs}
        for step in steps:
            groups.setdefault(step.id, [step.id])
        for step in steps:
            for maker in filter(None, (makers.get((step.group, path)) for path in step.inputs)):
                small, large = sorted((groups[step.id], groups[maker]), key=len)
                if small is not large:
                    large += small
                    groups.update(dict.fromkeys(small, large))

    def _job(self, step: Step) -> Job:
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
        self._snakefile = pipeline.snakefile
        self._for_slurm: Mapping[str, Any] = {}
        self.site = LOCAL if local else None

    def fit_site(self, backend: str, options: Mapping[str, Any]) -> Mapping[str, Any] | None:
        if backend != "slurm":
            return None
        self._for_slurm = self._snakefile.rule_resources(self.name, is_for_slurm)
        try:
            return slurm_options(self._for_slurm, options) or None
        except JobyardError as error:
            raise error.at(self.place) from None

    def check(self, values: Mapping[str, Any]) -> None:
        for name, value in self._for_slurm.items():
            if values.get(name) != value:
                problem = f"Jobyard cannot honour a resource {name} that differs between jobs"
                raise JobyardError(problem, "Give it one value for the rule.", self.place)


class _Rule(Rule):
    """Those jobs of a Snakemake rule that agree in all that Jobyard keeps for each rule."""

    has_verdicts = True

    def __init__(self, pipeline: Pipeline, step: Step) -> None:
        super().__init__(step.rule, step.place)
        self._pipeline = pipeline
        self._snakefile = pipeline.snakefile
        self._on_site = pipeline.invocation.remote and not step.local
        self._latest: tuple[Job, Setting, str | None] | None = None
        self.marks = step.marks if any(step.marks) else ()
        self.ancient = step.ancient
        self.after = step.after
        self.defers = step.defers
        self.decides = step.decides
        self.priority = step.priority or None
        self.group = step.group if self._on_site else ""
        self.site = LOCAL if step.local else None
        self.policy = {"retries": step.retries} if step.retries else {}
        self.resources_vary = self._snakefile.resources_vary(step.native)
        if not self.resources_vary:
            self.resources = self._request(step, 1)

    def unfold(self, job: Job) -> Sequence[Job]:
        done = {parent.id for parent in job.awaited}
        return self._pipeline.jobs(self._snakefile.unfold(job.details, done))

    def group_of(self, job: Job) -> str:
        return self._pipeline.group_of(job.details)

    def verdict(self, job: Job) -> str:
        return self._snakefile.verdict(job.details)

    def recipe(self, job: Job) -> tuple[str, dict[str, str]]:
        return self._snakefile.recipe(job.details)

    def resources_for(self, job: Job, input_size: int, attempt: int) -> Resources:
        return self._request(job.details, attempt) if self.resources_vary else self.resources

    def command(self, job: Job, setting: Setting) -> str:
        if command := self._script(job, setting):
            return command
        return f"{self._snakefile.body(job.details)}  # through Snakemake, {self.place}"

    def environment(self, setting: Setting) -> dict[str, str]:
        return environment(setting.resources.cores, on_site=self._on_site)

    def call(self, job: Job, setting: Setting) -> Call | None:
        self._latest = None
        if self._script(job, setting):
            return None
        ticket = self._snakefile.ticket(job.details, setting.attempt, setting.resources.cores)
        return Call(self._pipeline.function, pickle.dumps(ticket), node.PRELOAD)

    def _script(self, job: Job, setting: Setting) -> str | None:
        """An order asks for its call and then for its command, and the two must agree."""
        if not self._latest or self._latest[0] is not job or self._latest[1] is not setting:
            shell = self._snakefile.shell(job.details, setting.attempt, setting.resources.cores)
            self._latest = job, setting, script(shell, on_site=self._on_site) if shell else None
        return self._latest[2]

    def _request(self, step: Step, attempt: int) -> Resources:
        values = self._snakefile.resources(step, attempt)
        self._pipeline.declared[self.name].check(values)
        return self._pipeline.budget.request(values, on_site=self._on_site, piped=step.piped)

"""Work back from the targets to the graph of jobs that they need."""

from __future__ import annotations

import re
from collections.abc import Sequence
from copy import copy
from functools import cached_property

from msgspec.structs import replace

from jobyard.model.errors import JobyardError, closest, suggest
from jobyard.model.files import PIPE, TEMP, normal_path
from jobyard.model.job import Blueprint, Job, Rule
from jobyard.plan.graph import Graph, output_holding
from jobyard.plan.pipes import link_pipes
from jobyard.plan.prerequisites import can_wait_for_growth, found_too_late, link_prerequisites
from jobyard.plan.search import Finder
from jobyard.worker.observe import forget_urls


def resolve(blueprint: Blueprint, targets: Sequence[str] = ()) -> Graph:
    """A target is a path, a job's id or a rule's name. With none, the workflow's own are used."""
    forget_urls()
    return Resolver(blueprint, () if targets == blueprint.made_for else targets).graph()


class Resolver:
    def __init__(self, blueprint: Blueprint, targets: Sequence[str]) -> None:
        self._given = self._blueprint = blueprint
        self._targets = targets
        if any(job.provisional for job in blueprint.jobs):  # unfolding changes them
            self._blueprint = blueprint = _with_copies(blueprint)
        self._finder = Finder(blueprint)
        self._fixed = {job.id: job for job in blueprint.jobs}
        self._rules = {rule.name: rule for rule in blueprint.rules}
        self._roots: list[Job | None] = []
        self._asked_for: list[Sequence[str]] = []  # kept, even if they are marked as temporary
        self._members: set[Job] = set()  # of a graph that can grow
        self._early: dict[str, list[Job]] = {}  # by rule, its jobs from before any growth
        self._awaited: dict[str, list[Job]] = {}  # stand-ins, for rules in an `after` with no jobs

    def graph(self) -> Graph:
        finder, blueprint = self._finder, self._blueprint
        for target in self._targets:
            self._want_target(target)
        if not self._targets:
            self._want_defaults()
        has_after = any(rule.after for rule in blueprint.rules) or any(
            job.rule.after for job in blueprint.jobs
        )
        if finder.backtracked or has_after:
            needed = self._needed()
            jobs = [job for job in finder.jobs if job in needed]
            producers = {path: job for path, job in finder.known.items() if job and job in needed}
        else:
            jobs, producers = finder.jobs, {path: job for path, job in finder.known.items() if job}
        graph = Graph(link_prerequisites(jobs) if has_after else jobs, producers, set())
        self._complete(graph, graph.jobs)
        link_pipes(graph, graph.jobs)
        if any(job.provisional for job in jobs):
            graph.resolver, self._members = self, set(jobs)
            for job in jobs:
                self._early.setdefault(job.rule.name, []).append(job)
            if has_after:
                self._await_growth(graph)
        graph.asked_for = self._asked_for
        graph.default_jobs = () if self._targets else blueprint.default_jobs
        return graph

    def afresh(self) -> Graph:
        """The graph as it was before it grew."""
        return resolve(self._given, self._targets)

    def extend(self, graph: Graph, job: Job, unfolded: Sequence[Job]) -> list[Job]:
        """Make `job` the first of `unfolded`. Returns the jobs that this brings into the graph."""
        finder, successor = self._finder, unfolded[0]
        unknown = [copy(one) for one in unfolded[1:] if one.id not in self._fixed]
        finder.add_fixed(unknown)
        self._fixed.update((one.id, one) for one in unknown)
        successor.parents = finder.makers_of(successor)
        found: dict[Job, None] = {}
        stack = [successor]
        while stack:
            if (one := stack.pop()).rule.after:
                one.after = tuple({p: None for n in one.rule.after for p in self._named(one, n)})
                one.parents = tuple(dict.fromkeys(one.parents + one.after))
            for parent in one.parents:
                if parent not in self._members and parent not in found:
                    found[parent] = None
                    stack.append(parent)
        new = list(found)
        for rule in {one.rule for one in new if one.wildcards}:
            if rule.name not in self._awaited and (follower := self._followers.get(rule.name)):
                raise found_too_late(follower, rule)
        for one in (*new, successor):
            for path in (*one.inputs, *one.outputs):
                if maker := finder.known.get(path):
                    graph.producers[path] = maker
        self._complete(graph, new)
        self._members.update(new)
        for field in "rule", "inputs", "details", "parents", "after", "provisional":
            setattr(job, field, getattr(successor, field))
        link_pipes(graph, [*new, job])
        return new

    def _await_growth(self, graph: Graph) -> None:
        """A job that is found in mid-run is done before the provisional one that needs it."""
        provisional = [job for job in graph.jobs if job.provisional]
        for name in self._followers.keys() & self._rules.keys() - self._early.keys():
            if can_wait_for_growth(graph.jobs, name):
                self._awaited[name] = provisional
        if self._awaited:
            graph.jobs = link_prerequisites(graph.jobs, self._awaited)

    def _named(self, job: Job, name: str) -> list[Job]:
        if name in self._awaited:
            raise found_too_late(job.rule, self._rules[name])
        if name in self._rules:
            return self._early.get(name, [])
        return self._prerequisites(job, name)

    def _want_defaults(self) -> None:
        finder = self._finder
        for job in self._blueprint.default_jobs:
            finder.want_job(job)
        self._roots += self._blueprint.default_jobs
        for paths, place in self._blueprint.default_paths:
            self._roots += [finder.want_path(path, place) for path in paths]
            self._asked_for.append(paths)

    def _want_target(self, target: str) -> None:
        jobs = self._want_named(target)
        if jobs is None:
            self._want_file(target)
        elif jobs:
            self._roots += jobs
            self._asked_for += (job.outputs for job in jobs)
        else:
            rule = self._rules[target]
            problem = (
                f"rule '{target}' has wildcards, and the workflow's targets give them no value"
            )
            raise JobyardError(problem, "Name the files that it should make.", rule.place)

    def _want_file(self, target: str) -> None:
        path = normal_path(target)
        try:
            self._roots.append(self._finder.want_path(path, ""))
        except JobyardError as error:
            if not error.place and (name := closest(target, [*self._names, *self._default_paths])):
                raise JobyardError(error.problem, f"Did you mean '{name}'?") from None
            raise
        self._asked_for.append([path])

    def _want_named(self, name: str) -> list[Job] | None:
        """None if `name` is no job or rule. A rule stands for its jobs in the default graph."""
        if job := self._fixed.get(name):
            self._finder.want_job(job)
            return [job]
        if name in self._rules:
            jobs = [job for job in self._default_jobs if job.rule.name == name]
        elif job := self._job_with_id(name):
            jobs = [job]
        else:
            return None
        makers = [self._finder.want_path(job.outputs[0], job.rule.place) for job in jobs]
        return list(filter(None, makers))

    def _job_with_id(self, name: str) -> Job | None:
        if rule := self._rules.get(name.partition("[")[0]):
            fields = ",".join(f"{wildcard}=(.+)" for wildcard in rule.wildcards)
            if match := re.fullmatch(rf"{re.escape(rule.name)}\[{fields}\]", name, re.DOTALL):
                escaped = len(rule.wildcards) > 1
                return rule.job(
                    tuple(v.replace("\\,", ",") if escaped else v for v in match.groups())
                )
        return None

    def _needed(self) -> set[Job]:
        """The roots, with all that they need through files or through `after`."""
        needed: set[Job] = set()
        followed: set[str] = set()
        stack = list(filter(None, self._roots))
        while stack:
            if (job := stack.pop()) not in needed:
                needed.add(job)
                stack += job.parents
                for name in job.rule.after:
                    if name not in followed:
                        followed.add(name)
                        stack += self._prerequisites(job, name)
        return needed

    def _prerequisites(self, job: Job, name: str) -> list[Job]:
        if name in self._rules and not self._targets:
            return []  # this is the default graph, so they are here already
        if (jobs := self._want_named(name)) is None:
            raise JobyardError(
                f"{job.id} comes after '{name}', which is no rule or job",
                suggest(name, self._names),
                job.rule.place_of(job),
            )
        if not jobs:  # they may be found during the run
            unknown = (one.id for one in self._default_jobs if one.provisional)
            return [one for other in unknown for one in self._want_named(other) or ()]
        return jobs

    def _complete(self, graph: Graph, jobs: Sequence[Job]) -> None:
        """What was asked for by name is in the graph from the start."""
        self._finder.check_nesting(graph, jobs)
        for job in jobs:
            if job.rule.marks:
                marked = zip(job.outputs, job.rule.marks, strict=True)
                graph.temporary.update(path for path, mark in marked if mark & (TEMP | PIPE))
        for paths in self._asked_for if graph.temporary and not graph.resolver else ():
            for path in paths:
                if maker := graph.producers.get(path):
                    graph.temporary.discard(output_holding(maker, path))

    @cached_property
    def _followers(self) -> dict[str, Rule]:
        """For each name in an `after`, a rule that has it there."""
        rules = *self._blueprint.rules, *(job.rule for job in self._blueprint.jobs)
        return {name: rule for rule in rules for name in rule.after}

    @cached_property
    def _default_jobs(self) -> list[Job]:
        return resolve(_with_copies(self._given)).jobs  # resolving links them

    @property
    def _names(self) -> list[str]:
        return [*self._rules, *self._fixed][:10_000]

    @property
    def _default_paths(self) -> list[str]:
        return [path for paths, _ in self._blueprint.default_paths for path in paths][:10_000]


def _with_copies(blueprint: Blueprint) -> Blueprint:
    copies = {job: copy(job) for job in blueprint.jobs}
    defaults = [copies[job] for job in blueprint.default_jobs]
    return replace(blueprint, jobs=[*copies.values()], default_jobs=defaults)

"""Work back from the targets to the jobs that make them."""

from __future__ import annotations

import os
import re
from collections.abc import Generator, Iterator, Sequence
from typing import Final

from jobyard.model.errors import JobyardError, closest
from jobyard.model.files import DIRECTORY, STATE_FOLDER, TEMP, normal_path
from jobyard.model.job import Blueprint, Job, Rule
from jobyard.plan.graph import Graph
from jobyard.plan.prerequisites import link_prerequisites

MOST_JOBS: Final = 20_000_000
DEEPEST_RECURSION: Final = 200_000  # jobs of wildcard rules in one chain
_MOST_GROWTH: Final = 3  # times that a rule may reappear in a chain with a longer wildcard
_LONGEST_PATH: Final = 4096


class _DeadEnd:
    """Why a file cannot be made. It becomes an error only if no other way is found."""

    def __init__(self, path: str, problem: str = "", remedy: str = "") -> None:
        self.path = path
        self.problem = problem
        self.remedy = remedy
        self.needed_by: list[Job] = []  # the nearest first

    def error(self, place: str) -> JobyardError:
        if self.needed_by:
            place = self.needed_by[0].rule.place_of(self.needed_by[0])
        if self.problem:
            return JobyardError(self.problem, self.remedy, place)
        role = "the target"
        if self.needed_by:
            role = f"{self.needed_by[0].id} needs the input"
        return JobyardError(
            f"{role} '{self.path}'{', which' * bool(self.needed_by)} does not exist, "
            "and no rule makes it",
            _neighbour(self.path) or "Create the file, correct its name, or add a rule for it.",
            place,
        )


# A search yields each input that is not yet known, and is sent what became of it.
_Found = Job | _DeadEnd | None
_Search = Generator[str, _Found, _Found]


class _Resolver:
    def __init__(self, blueprint: Blueprint) -> None:
        self.jobs: list[Job] = []
        self.known: dict[str, Job | None] = {}  # None for a source
        self.backtracked = False
        self._matchers = [
            (matcher.fullmatch, rule) for rule in blueprint.rules for matcher in rule.matchers
        ]
        self._fixed: dict[str, Job] = {}
        for job in blueprint.jobs:
            for path in job.outputs:
                if (other := self._fixed.setdefault(path, job)) is not job:
                    raise _two_producers(path, other, job)
        self._has_folders = any(
            mark & DIRECTORY
            for rule in (*blueprint.rules, *(job.rule for job in blueprint.jobs))
            for mark in rule.marks
        )
        self._linked: set[Job] = set()  # of the fixed jobs
        self._chain: dict[str, Job] = {}  # each path being searched for, and its candidate
        self._growth: dict[Rule, tuple[str, int]] = {}  # of the rule's nearest use in the chain
        self._depth = 0

    def want_path(self, path: str, place: str) -> None:
        if path not in self.known:
            self._drive(self._search(path, self._candidates(path)), place)

    def want_job(self, job: Job) -> None:
        if job not in self._linked:
            self._drive(self._search(f"\0{job.id}", [job]), job.rule.place_of(job))

    def _drive(self, search: _Search, place: str) -> None:
        """Searches nest as deep as the graph, so they are stacked here rather than called."""
        stack = [search]
        found: _Found = None
        while stack:
            try:
                path = stack[-1].send(found)
            except StopIteration as finished:
                stack.pop()
                found = finished.value
                continue
            if path in self._chain:
                found = self._cycle(path)
            elif candidates := self._candidates(path):
                stack.append(self._search(path, candidates))
                found = None
            else:
                found = self._source(path)
        if type(found) is _DeadEnd:
            raise found.error(place)

    def _candidates(self, path: str) -> list[Job]:
        if self._fixed and (job := self._fixed.get(path)):
            return [job]
        found: list[Job] = []
        for fullmatch, rule in self._matchers:
            if (match := fullmatch(path)) and not (found and found[-1].rule is rule):
                found.append(rule.job(_values(match, rule)))
        if self._has_folders and not found:
            for folder in _folders_above(path):
                if found := [job for job in self._makers(folder) if _makes_folder(job, folder)]:
                    break
        return found

    def _makers(self, path: str) -> list[Job]:
        if job := self.known.get(path) or self._fixed.get(path):
            return [job]
        return [
            rule.job(_values(match, rule))
            for fullmatch, rule in self._matchers
            if (match := fullmatch(path))
        ]

    def _search(self, path: str, candidates: list[Job]) -> _Search:
        known, chain = self.known, self._chain
        chosen, dead_end = None, None
        for job in candidates:
            rule, failure = job.rule, None
            if job.inputs and job not in self._linked:
                chain[path] = job
                outer = self._growth.get(rule)
                if job.wildcards:
                    failure = self._descend(job, path, outer)
                parents: dict[Job | None, None] = {}
                for needed in job.inputs if failure is None else ():
                    found = known[needed] if needed in known else (yield needed)
                    if isinstance(found, _DeadEnd):
                        failure = found
                        failure.needed_by.append(job)
                        break
                    parents[found] = None
                job.parents = tuple(filter(None, parents))
                del chain[path]
                if job.wildcards:
                    self._ascend(rule, outer)
            if failure:
                self.backtracked = True
                dead_end = dead_end or failure
            elif chosen:
                raise _ambiguous(path, chosen, job)
            else:
                chosen = job
        if chosen:
            return self._register(chosen, path)
        if all(job.wildcards for job in candidates):  # a source may happen to match a pattern
            return self._source(path) and (dead_end or _DeadEnd(path))
        return dead_end

    def _descend(self, job: Job, path: str, outer: tuple[str, int] | None) -> _DeadEnd | None:
        self._depth += 1
        rule, name = job.rule, job.wildcards[0] if len(job.wildcards) == 1 else job.id
        growth = outer[1] + (len(name) > len(outer[0])) if outer else 0
        self._growth[rule] = name, growth
        if self._depth > DEEPEST_RECURSION or len(path) > _LONGEST_PATH:
            raise self._endless(job).error("")
        return self._endless(job) if growth > _MOST_GROWTH and not rule.inputs_vary else None

    def _ascend(self, rule: Rule, outer: tuple[str, int] | None) -> None:
        self._depth -= 1
        if outer:
            self._growth[rule] = outer
        else:
            del self._growth[rule]

    def _register(self, job: Job, path: str) -> Job:
        known = self.known
        if job in self._linked:
            known[path] = job
            return job
        for output in job.outputs:
            if other := known.get(output):
                if other.id == job.id:  # reached through a file inside its output folder
                    known[path] = other
                    return other
                raise _two_producers(output, other, job)
            if job.wildcards and output in self._fixed:
                raise _two_producers(output, self._fixed[output], job)
            if output in known or output.startswith(STATE_FOLDER):
                _check_output(output, job, is_source=output in known)
            known[output] = job
        if path[0] != "\0":
            known[path] = job
        if not job.wildcards:
            self._linked.add(job)
        self.jobs.append(job)
        if len(self.jobs) > MOST_JOBS:
            raise JobyardError(f"the graph has over {MOST_JOBS:,} jobs", "Run it in parts.")
        return job

    def _source(self, path: str) -> _DeadEnd | None:
        if not os.access(path, os.F_OK):
            return _DeadEnd(path)
        self.known[path] = None
        return None

    def _cycle(self, path: str) -> _DeadEnd:
        jobs = list(self._chain.values())[list(self._chain).index(path) :]
        steps = [job.id for job in jobs]
        steps = steps if len(steps) <= 8 else [*steps[:4], "...", *steps[-3:]]
        return _DeadEnd(
            path,
            f"the jobs form a cycle through '{path}': {' needs '.join([*steps, jobs[0].id])}",
            "A job cannot depend on its own output. Give one of the files another name.",
        )

    def _endless(self, job: Job) -> _DeadEnd:
        paths = [path for path, user in self._chain.items() if user.rule is job.rule][:3]
        dead_end = _DeadEnd(
            "",
            f"rule '{job.rule.name}' recurses without end: {' needs '.join(paths)} needs ...",
            "Its input matches an output pattern again. Supply the first file, constrain the "
            "wildcard, as in {name,[^.]+}, or write outputs to another folder.",
        )
        dead_end.needed_by.append(job)
        return dead_end

    def check_nesting(self, graph: Graph) -> None:
        """A job that remakes its folder would destroy another job's output in it."""
        if not self._has_folders:
            return
        for job in graph.jobs:
            for path in job.outputs:
                for folder in _folders_above(path):
                    owner = graph.producers.get(folder)
                    if owner and owner is not job and _makes_folder(owner, folder):
                        raise _two_producers(path, owner, job)


def resolve(blueprint: Blueprint, targets: Sequence[str] = ()) -> Graph:
    """A target is a path, a job's id or a rule's name. With none, the workflow's own are used."""
    resolver = _Resolver(blueprint)
    fixed = {job.id: job for job in blueprint.jobs}
    by_rule = {rule.name for rule in blueprint.rules}
    rules_wanted = {target for target in targets if target in by_rule and target not in fixed}
    roots: list[Job] = []
    paths: list[Sequence[str]] = []
    if rules_wanted or not targets:
        for job in blueprint.default_jobs:
            resolver.want_job(job)
        for group, place in blueprint.default_paths:
            for path in group:
                resolver.want_path(path, place)
    if not targets:
        roots += blueprint.default_jobs
        paths += (group for group, _ in blueprint.default_paths)
    for target in targets:
        if target in rules_wanted:
            paths += (job.outputs for job in resolver.jobs if job.rule.name == target)
        elif job_named := fixed.get(target):
            resolver.want_job(job_named)
            roots.append(job_named)
            paths.append(job_named.outputs)
        else:
            paths.append([_want_target(resolver, target, blueprint, [*fixed, *by_rule])])
    if resolver.backtracked or rules_wanted:
        roots += filter(None, (resolver.known[path] for group in paths for path in group))
        _prune(resolver, roots)
    graph = Graph(resolver.jobs, {}, set())
    if any(rule.after for rule in blueprint.rules) or any(job.rule.after for job in fixed.values()):
        graph.jobs = link_prerequisites(resolver.jobs, fixed, by_rule, resolver.want_job)
    graph.producers = {path: job for path, job in resolver.known.items() if job}
    resolver.check_nesting(graph)
    for job in graph.jobs:
        if job.rule.marks:
            marked = zip(job.outputs, job.rule.marks, strict=True)
            graph.temporary.update(path for path, mark in marked if mark & TEMP)
    if graph.temporary:
        graph.temporary.difference_update(*paths)
    return graph


def _want_target(resolver: _Resolver, target: str, blueprint: Blueprint, names: list[str]) -> str:
    path = normal_path(target)
    for rule in blueprint.rules:
        fields = ",".join(f"{name}=(.+)" for name in rule.wildcards)
        if match := re.fullmatch(rf"{re.escape(rule.name)}\[{fields}\]", target):
            path = rule.job(match.groups()).outputs[0]
    try:
        resolver.want_path(path, "")
    except JobyardError as error:
        if not error.place and (name := closest(target, names[:10_000])):
            raise JobyardError(error.problem, f"Did you mean '{name}'?") from None
        raise
    return path


def _prune(resolver: _Resolver, roots: list[Job]) -> None:
    """Drop the jobs that were found for a candidate which then came to nothing."""
    needed = set(roots)
    for job in reversed(resolver.jobs):
        if job in needed:
            needed.update(job.parents)
    resolver.jobs[:] = [job for job in resolver.jobs if job in needed]
    resolver.known = {path: job for path, job in resolver.known.items() if not job or job in needed}
    resolver._linked &= needed


def _values(match: re.Match[str], rule: Rule) -> tuple[str, ...]:
    names = rule.wildcards
    return (match[names[0]],) if len(names) == 1 else tuple(map(match.group, names))


def _folders_above(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


def _makes_folder(job: Job, path: str) -> bool:
    return any(
        mark & DIRECTORY and output == path
        for output, mark in zip(job.outputs, job.rule.marks, strict=False)
    )


def _check_output(path: str, job: Job, *, is_source: bool) -> None:
    place = job.rule.place_of(job)
    if is_source:
        raise JobyardError(
            f"{job.id} would overwrite '{path}', which another job reads as a source",
            "Give the output another name, or constrain the rule's wildcards.",
            place,
        )
    if path.partition("/")[0] == STATE_FOLDER:
        raise JobyardError(f"the output '{path}' is in Jobyard's own folder", "Move it.", place)


def _two_producers(path: str, first: Job, second: Job) -> JobyardError:
    return JobyardError(
        f"two jobs make '{path}': {first.id} ({first.rule.place_of(first)}) and {second.id}",
        "Give each job outputs of its own.",
        second.rule.place_of(second),
    )


def _ambiguous(path: str, first: Job, second: Job) -> JobyardError:
    return JobyardError(
        f"the rules are ambiguous: '{path}' can be made by {first.id} ({first.rule.place}) "
        f"and by {second.id}",
        r"Constrain a wildcard so that only one matches, as in {name,\d+}, or rename an output.",
        second.rule.place,
    )


def _neighbour(path: str) -> str:
    folder, name = os.path.split(path)
    try:
        names = os.listdir(folder or ".")
    except (OSError, ValueError):
        return ""
    match = closest(name, names[:2000], 0.8)
    if match == name:
        return "It is a link to nothing. Mend the link."
    return f"Did you mean '{os.path.join(folder, match)}'?" if match else ""

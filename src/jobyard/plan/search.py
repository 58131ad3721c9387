"""Find the job that makes a file, and the jobs that it needs in turn."""

from __future__ import annotations

import re
from collections.abc import Generator, Iterable, Sequence
from typing import Final

from jobyard.model.errors import JobyardError
from jobyard.model.files import DIRECTORY, STATE_FOLDER, folders_above
from jobyard.model.job import Blueprint, Job, Rule
from jobyard.plan import faults
from jobyard.plan.faults import DeadEnd
from jobyard.plan.graph import Graph
from jobyard.worker.observe import exists

MOST_JOBS: Final = 20_000_000
DEEPEST_RECURSION: Final = 200_000  # jobs of wildcard rules in one chain
_MOST_GROWTH: Final = 3  # times that a rule may reappear in a chain with a longer wildcard
_LONGEST_PATH: Final = 4096

# A search yields each input that is not yet known, and is sent what became of it.
_Found = Job | DeadEnd | None
_Search = Generator[str, _Found, _Found]


class Finder:
    def __init__(self, blueprint: Blueprint) -> None:
        self.jobs: list[Job] = []
        self.known: dict[str, Job | None] = {}  # None for a source
        self.backtracked = False  # if so, `jobs` has some that only a rejected candidate needed
        self._matchers = [
            (matcher.fullmatch, rule) for rule in blueprint.rules for matcher in rule.matchers
        ]
        self._fixed: dict[str, Job] = {}
        self._has_folders = _any_folder(blueprint.rules)
        self.add_fixed(blueprint.jobs)
        self._linked: set[Job] = set()  # of those that can be a candidate more than once
        self._chain: dict[str, Job] = {}  # each path being searched for, and its candidate
        self._growth: dict[Rule, tuple[str, int]] = {}  # of the rule's nearest use in the chain
        self._depth = 0

    def add_fixed(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            job.parents = job.after = ()  # an earlier graph may have linked it
            for path in job.outputs:
                if (other := self._fixed.setdefault(path, job)) is not job:
                    raise faults.two_producers(path, other, job)
        self._has_folders |= _any_folder(job.rule for job in jobs)

    def makers_of(self, job: Job) -> tuple[Job, ...]:
        """The parents of a job that is in the graph already, and now has other inputs."""
        self._chain, self._growth, self._depth = {}, {}, 0  # an earlier search may have failed
        for path in job.inputs:
            if path not in self.known:
                self._drive(self._search(path, self._candidates(path)), "", job)
        return tuple(filter(None, dict.fromkeys([self.known[path] for path in job.inputs])))

    def want_path(self, path: str, place: str) -> Job | None:
        """Its maker, or None for a source."""
        if path not in self.known:
            self._drive(self._search(path, self._candidates(path)), place)
        return self.known[path]

    def want_job(self, job: Job) -> None:
        if job not in self._linked:
            self._drive(self._search(f"\0{job.id}", [job]), job.rule.place_of(job))

    def _drive(self, search: _Search, place: str, needed_by: Job | None = None) -> None:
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
                jobs = list(self._chain.values())
                found = faults.cycle(path, jobs[list(self._chain).index(path) :])
            elif candidates := self._candidates(path):
                stack.append(self._search(path, candidates))
                found = None
            else:
                found = self._source(path)
        if type(found) is DeadEnd:
            found.needed_by = found.needed_by or needed_by
            raise found.error(place)

    def _candidates(self, path: str) -> list[Job]:
        if self._fixed and (job := self._fixed.get(path)):
            return [job]
        found: list[Job] = []
        for fullmatch, rule in self._matchers:
            if match := fullmatch(path):
                values = _values(match, rule)
                if not found or found[-1].rule is not rule:
                    found.append(rule.job(values))
                elif sum(map(len, values)) < sum(map(len, found[-1].wildcards)):
                    found[-1] = rule.job(values)  # a.log.txt is {x}.log.txt rather than {x}.txt
        for folder in folders_above(path) if self._has_folders and found else ():
            if (owner := self.known.get(folder)) and _makes_folder(owner, folder):
                # parts/a/1 lies in the parts/{x} that is known, and is no other such folder
                found = [job for job in found if job.rule is not owner.rule]
        return found or self._folder_makers(path)

    def _folder_makers(self, path: str) -> list[Job]:
        for folder in folders_above(path) if self._has_folders else ():
            if found := [job for job in self._makers(folder) if _makes_folder(job, folder)]:
                return found
        return []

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
                    if isinstance(found, DeadEnd):
                        failure = found
                        failure.needed_by = failure.needed_by or job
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
                raise faults.ambiguous(path, chosen, job)
            else:
                chosen = job
        if chosen:
            return self._register(chosen, path)
        matched = any(job.wildcards and path in job.outputs for job in candidates)
        if matched and (makers := self._folder_makers(path)):
            return (yield from self._search(path, makers))
        if all(job.wildcards for job in candidates):  # a source may happen to match a pattern
            return self._source(path) and (dead_end or DeadEnd(path))
        return dead_end

    def _descend(self, job: Job, path: str, outer: tuple[str, int] | None) -> DeadEnd | None:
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
                raise faults.two_producers(output, other, job)
            if job.wildcards and output in self._fixed:
                raise faults.two_producers(output, self._fixed[output], job)
            if output in known or output.startswith(STATE_FOLDER):
                faults.check_output(output, job, is_source=output in known)
            known[output] = job
        if path[0] != "\0":
            known[path] = job
        if not job.wildcards or (job.rule.marks and _any_folder([job.rule])):
            self._linked.add(job)
        self.jobs.append(job)
        if len(self.jobs) > MOST_JOBS:
            raise JobyardError(f"the graph has over {MOST_JOBS:,} jobs", "Run it in parts.")
        return job

    def _source(self, path: str) -> DeadEnd | None:
        if not exists(path):
            return DeadEnd(path)
        self.known[path] = None
        return None

    def _endless(self, job: Job) -> DeadEnd:
        return faults.endless(job, [p for p, user in self._chain.items() if user.rule is job.rule])

    def check_nesting(self, graph: Graph, jobs: Sequence[Job]) -> None:
        """A job that remakes its folder would destroy another job's output in it."""
        if not self._has_folders:
            return
        for job in jobs:
            for path in () if job.rule.has_verdicts else job.outputs:  # its own runner checks
                for folder in folders_above(path):
                    owner = graph.producers.get(folder)
                    if owner and owner is not job and _makes_folder(owner, folder):
                        raise faults.two_producers(path, owner, job)


def _values(match: re.Match[str], rule: Rule) -> tuple[str, ...]:
    names = rule.wildcards
    return (match[names[0]],) if len(names) == 1 else tuple(map(match.group, names))


def _any_folder(rules: Iterable[Rule]) -> bool:
    return any(mark & DIRECTORY for rule in rules for mark in rule.marks)


def _makes_folder(job: Job, path: str) -> bool:
    return any(
        mark & DIRECTORY and output == path
        for output, mark in zip(job.outputs, job.rule.marks, strict=False)
    )

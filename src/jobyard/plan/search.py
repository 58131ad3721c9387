"""Find the job that makes a file, and the jobs that it needs in turn."""

from __future__ import annotations

import re
from collections.abc import Generator, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Final

from jobyard.model.errors import JobyardError
from jobyard.model.files import DIRECTORY, STATE_FOLDER, folders_above, is_inside
from jobyard.model.job import Blueprint, Job, Rule
from jobyard.plan import faults
from jobyard.plan.aliases import Aliases
from jobyard.plan.faults import DeadEnd
from jobyard.plan.graph import Graph
from jobyard.system.names import join, split
from jobyard.system.observe import exists

MOST_JOBS: Final = 20_000_000
DEEPEST_RECURSION: Final = 200_000  # jobs of wildcard rules in one chain
_MOST_GROWTH: Final = 3  # times that a rule may reappear in a chain with a longer wildcard
_LONGEST_PATH: Final = 4096

# A search yields each input that is not yet known, and is sent what became of it.
_Found = Job | DeadEnd | None
_Search = Generator[str, _Found, _Found]


class Finder:
    def __init__(self, blueprint: Blueprint, hints: Mapping[str, str]) -> None:
        """Start a search.

        `hints` has inputs that an earlier search took for sources, with the outputs they are.
        """
        self.jobs: list[Job] = []
        self.known: dict[str, Job | None] = {}  # None for a source
        self.aliases: dict[str, str] = {}  # see `Graph.aliases`
        self.source_folders: dict[str, DeadEnd | None] = {}  # each with the error, if it is missing
        self._blueprint = blueprint
        self.backtracked = False  # if so, `jobs` has some that only a rejected candidate needed
        self._matchers = [
            (matcher.fullmatch, rule) for rule in blueprint.rules for matcher in rule.matchers
        ]
        self._fixed: dict[str, Job] = {}
        self.has_folders = _any_folder(blueprint.rules)
        self.names = Aliases(hints, lambda path: bool(self.makers(path)))
        self.add_fixed(blueprint.jobs)
        self.names.add_folders({one for rule in blueprint.rules for one in rule.output_folders})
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
        self.has_folders |= _any_folder(job.rule for job in jobs)
        self.names.add_folders({split(path)[0] for job in jobs for path in job.outputs})

    def makers_of(self, job: Job) -> tuple[Job, ...]:
        """The parents of a job that is in the graph already, and now has other inputs."""
        self._chain, self._growth, self._depth = {}, {}, 0  # an earlier search may have failed
        self.names.look_again()
        for path in job.inputs:
            if path not in self.known and (dead_end := self._find(path)):
                dead_end.needed_by = dead_end.needed_by or job
                raise dead_end.error("")
        return tuple(filter(None, dict.fromkeys([self.known[path] for path in job.inputs])))

    def want_path(self, path: str, place: str) -> Job | None:
        """Find the job that makes a file, or None for a source. Raises if it is neither."""
        if path not in self.known and (dead_end := self._find(path)):
            raise dead_end.error(place)
        return self.known[path]

    def try_path(self, path: str) -> Job | None:
        """Find the job that makes a file, if there is one whose inputs can be had."""
        if path not in self.known:
            self._find(path)
        return self.known.get(path)

    def maker_behind(self, link: str) -> Job | None:
        """The maker of the output that a link leads to, unless the link is an output itself."""
        if link not in self.known and not self.makers(self.names.files.entry(link)):
            self._run_search(self._follow(link, as_source=False))
        return self.known[link] if link in self.aliases else None

    def want_job(self, job: Job) -> None:
        if job not in self._linked and (
            end := self._run_search(self._search(f"\0{job.id}", [job]))
        ):
            raise end.error(job.rule.place_of(job))

    def _find(self, path: str) -> DeadEnd | None:
        candidates = self._candidates(path)
        return self._run_search(
            self._search(path, candidates) if candidates else self._follow(path)
        )

    def _run_search(self, search: _Search) -> DeadEnd | None:
        """Run a search to its end.

        Searches nest as deep as the graph, so they are stacked here rather than called.
        """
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
            elif self.names.is_mere_file(path):
                found = self.known[path] = None
            else:
                stack.append(self._follow(path))
                found = None
        return found if type(found) is DeadEnd else None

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
        for folder in folders_above(path) if self.has_folders and found else ():
            if (owner := self.known.get(folder)) and _makes_folder(owner, folder):
                # parts/a/1 lies in the parts/{x} that is known, and is no other such folder
                found = [job for job in found if job.rule is not owner.rule]
        return found if found or not self.has_folders else self._folder_makers(path)

    def _folder_makers(self, path: str) -> list[Job]:
        for folder in folders_above(path) if self.has_folders else ():
            if f"{path}/".startswith("/../", len(folder)):
                break
            if found := [job for job in self.makers(folder) if _makes_folder(job, folder)]:
                return found
        return []

    def makers(self, path: str) -> list[Job]:
        if job := self.known.get(path) or self._fixed.get(path):
            return [job]
        return [
            rule.job(_values(match, rule))
            for fullmatch, rule in self._matchers
            if (match := fullmatch(path))
        ]

    def _search(self, path: str, candidates: list[Job], *, follows: bool = True) -> _Search:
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
            return (yield from self._search(path, makers, follows=follows))
        if not all(job.wildcards for job in candidates):
            return dead_end
        if not follows:
            return None
        found = yield from self._follow(path)  # a source may happen to match a pattern
        return dead_end if type(found) is DeadEnd else found

    def _follow(self, path: str, *, as_source: bool = True) -> _Search:
        """Search under its other names for a file that nothing makes under this one."""
        for name in self.names.others(path):
            found: _Found = self.known.get(name)
            if name in self._chain:
                return self._cycle(name)
            if not found and (candidates := self._candidates_for_alias(name)):
                found = yield from self._search(name, candidates, follows=False)
            if type(found) is Job:
                self.known[path], self.aliases[path] = found, self.aliases.get(name, name)
            if found:
                return found
        return self._source(path) if as_source else None

    def _candidates_for_alias(self, name: str) -> list[Job]:
        """A pattern such as {x}.fq is not meant for the far end of a link out of the project."""
        return [
            job
            for job in self._candidates(name)
            if is_inside(name) or not job.wildcards or set(job.rule.output_folders) != {"."}
        ]

    def _cycle(self, path: str) -> DeadEnd:
        return faults.cycle(path, list(self._chain.values())[list(self._chain).index(path) :])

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
        names = self.names.files
        if not exists(path, names.view):
            if not self._is_expected_folder(path):
                return DeadEnd(path)
            self.source_folders[path] = DeadEnd(path)
        elif names.is_folder(path):
            self.source_folders[path] = None
        self.known[path] = None
        return None

    def _is_expected_folder(self, path: str) -> bool:
        """Whether a missing file is a folder that jobs will make, to put their outputs in."""
        return not self._expected_folders.isdisjoint([path, *self.names.others(path)])

    @cached_property
    def _expected_folders(self) -> set[str]:
        blueprint = self._blueprint
        paths = [*self._fixed, *(path for some, _ in blueprint.default_paths for path in some)]
        folders = {split(path)[0] for path in paths}
        folders.update(folder for rule in blueprint.rules for folder in rule.output_folders)
        return folders.union(*map(folders_above, folders))

    def fixed_outputs(self) -> Iterable[str]:
        return self._fixed

    def _endless(self, job: Job) -> DeadEnd:
        return faults.endless(job, [p for p, user in self._chain.items() if user.rule is job.rule])

    def check_nesting(self, graph: Graph, jobs: Sequence[Job]) -> None:
        """A job that remakes its folder would destroy another job's output in it."""
        if not self.has_folders:
            return
        for job in jobs:
            for path in () if job.rule.has_verdicts else job.outputs:  # its own runner checks
                for folder in self.folders_holding(path):
                    owner = graph.producers.get(folder)
                    if owner and owner is not job and _makes_folder(owner, folder):
                        raise faults.two_producers(path, owner, job)

    def folders_holding(self, output: str) -> list[str]:
        """The folders above an output, under every name that a job might give them."""
        folder, name = split(output)
        names = [output, *(join(one, name) for one in self.names.others_for_folder(folder))]
        return [
            above
            for one in names
            for above in folders_above(one)
            if "/../" not in one[len(above) :]
        ]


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

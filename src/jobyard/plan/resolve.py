"""Work back from the targets to the graph of jobs that they need."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from copy import copy
from functools import cached_property
from itertools import chain

from msgspec.structs import replace

from jobyard.model.errors import JobyardError, closest, suggest
from jobyard.model.files import PIPE, TEMP, normal_path
from jobyard.model.job import NOTHING, Blueprint, Job, Rule
from jobyard.plan.folder_inputs import FolderInputs
from jobyard.plan.graph import Graph, parents_first
from jobyard.plan.logs import LogCheck
from jobyard.plan.named_outputs import NamedOutputs
from jobyard.plan.pipes import link_pipes
from jobyard.plan.prerequisites import can_wait_for_growth, found_too_late, link_prerequisites
from jobyard.plan.search import Finder
from jobyard.system.observe import forget_urls


def resolve(blueprint: Blueprint, targets: Sequence[str] = ()) -> Graph:
    """A target is a path, a job's id or a rule's name. With none, the workflow's own are used."""
    forget_urls()
    return Resolver(
        blueprint, blueprint.until if targets == blueprint.made_for else targets
    ).graph()


class Resolver:
    def __init__(
        self, blueprint: Blueprint, targets: Sequence[str], hints: Mapping[str, str] = NOTHING
    ) -> None:
        self._given = self._blueprint = blueprint
        self._targets = targets
        if any(job.provisional for job in blueprint.jobs):  # unfolding changes them
            self._blueprint = blueprint = _with_copies(blueprint)
        self._finder = Finder(blueprint, hints)
        self._hints = hints
        self._folders = FolderInputs(self._finder, blueprint.rules, self._default_outputs)
        self._logs = LogCheck(self._finder, blueprint.jobs)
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
        has_folders = self._link_folders(has_after=has_after)
        if hints := finder.names.check_outputs(finder.known).items() - self._hints.items():
            return Resolver(self._given, self._targets, {**self._hints, **dict(hints)}).graph()
        if finder.backtracked or has_after or has_folders:
            needed = self._needed()
            jobs = [job for job in finder.jobs if job in needed]
            producers = {path: job for path, job in finder.known.items() if job and job in needed}
        else:
            jobs, producers = finder.jobs, {path: job for path, job in finder.known.items() if job}
        jobs = parents_first(jobs) if has_folders else jobs
        graph = Graph(link_prerequisites(jobs) if has_after else jobs, producers, set())
        graph.aliases, graph.folders = finder.aliases, self._folders.by_reader
        graph.source_folders = finder.source_folders
        self._logs.add(graph.jobs)
        self._complete(graph, graph.jobs)
        link_pipes(graph, graph.jobs)
        if any(job.provisional for job in jobs):
            graph.resolver, self._members = self, set(jobs)
            for job in jobs:
                self._early.setdefault(job.rule.name, []).append(job)
            if has_after:
                self._await_growth(graph)
        self._named_outputs = NamedOutputs(graph)
        if self._named_outputs.link(graph.jobs):
            graph.jobs = parents_first(graph.jobs)
        if graph.resolver:
            self._named_outputs.prepare_for_growth()
        graph.asked_for = self._asked_for
        graph.would_make = blueprint.would_make or finder.makers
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
        self._folders.link_growth(job, successor, self._members)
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
        finder.names.check_outputs(finder.known)
        self._logs.add([*new, successor])
        self._complete(graph, new)
        graph.temporary -= self._folders.read_unawares(new)
        self._members.update(new)
        for field in "rule", "inputs", "details", "parents", "after", "provisional":
            setattr(job, field, getattr(successor, field))
        link_pipes(graph, [*new, job])
        self._named_outputs.link([*new, job])
        return new

    def unlink(self, grown: Job) -> dict[Job, set[Job]]:
        """See `NamedOutputs.unlink`."""
        return self._named_outputs.unlink(grown)

    def _link_folders(self, *, has_after: bool) -> bool:
        """Make the readers of folders wait for the jobs that write there. False if none need."""
        finder, known = self._finder, -1
        while known != len(finder.jobs):  # each of the two can bring in jobs for the other
            known = len(finder.jobs)
            if has_after:
                self._needed()
            if not finder.source_folders:
                return False
            self._folders.find_makers()
        self._folders.link(finder.jobs)
        for folder in finder.source_folders.keys() & chain(*self._asked_for):
            paths = self._folders.lasting_outputs_in(folder)
            if not paths and (missing := finder.source_folders[folder]):
                raise missing.error("")
            self._roots += map(finder.known.get, paths)
            self._asked_for.append(paths)
        self._folders.check_missing(self._needed())
        return True

    def _default_outputs(self) -> list[str]:
        """What a run with no targets would make, if this is another run and that one can work."""
        try:
            jobs = self._default_jobs if self._targets else ()
        except JobyardError:
            return []
        return [path for job in jobs for path in job.outputs]

    def _await_growth(self, graph: Graph) -> None:
        """Have an `after` that names a rule with no jobs yet wait for the provisional jobs.

        A job that is found in mid-run is done before the provisional one that needs it.
        """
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
        elif (rule := self._rules.get(target)) is None:
            remedy = "Bring back its sources, or name one of its outputs to see which are missing."
            raise JobyardError(f"{target} cannot be made from the files that are here", remedy)
        else:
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
        """Add the jobs that a name stands for to the search.

        None if `name` is no job or rule. A rule stands for its jobs in the default graph.
        """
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
        """Check the new jobs, and note their marks in the graph.

        What was asked for by name is in the graph from the start.
        """
        self._finder.check_nesting(graph, jobs)
        for job in jobs:
            if job.rule.marks:
                marked = zip(job.outputs, job.rule.marks, strict=True)
                graph.temporary.update(path for path, mark in marked if mark & (TEMP | PIPE))
        marked_temporary = set(graph.temporary) if self._targets and not graph.resolver else set()
        for paths in self._asked_for if graph.temporary and not graph.resolver else ():
            for path in paths:
                if path in graph.producers:
                    graph.temporary.discard(graph.output_at(path))
        if self._blueprint.until:
            graph.left |= marked_temporary - graph.temporary
        self._keep_enclosing_folders(graph, jobs)
        if self._blueprint.until:
            return  # a later run may delete the temporary files that this one stops at
        graph.requested |= marked_temporary - graph.temporary
        if named := set(map(normal_path, self._blueprint.made_for)):  # the format has seen to them
            graph.requested.update(
                path for job in jobs for path in job.outputs if {path, job.rule.name} & named
            )

    def _keep_enclosing_folders(self, graph: Graph, jobs: Sequence[Job]) -> None:
        """Keep each temporary folder in which a lasting output lies."""
        if not graph.temporary or not self._finder.has_folders:
            return
        holding = self._finder.folders_holding
        enclosed = [
            (path, folder)
            for job in jobs
            for path in job.outputs
            for folder in holding(path)
            if folder in graph.temporary
        ]
        graph.temporary -= {folder for path, folder in enclosed if path not in graph.temporary}
        graph.enclosed.update(pair for pair in enclosed if pair[1] in graph.temporary)

    @cached_property
    def _followers(self) -> dict[str, Rule]:
        """For each name in an `after`, a rule that has it there."""
        rules = *self._blueprint.rules, *(job.rule for job in self._blueprint.jobs)
        return {name: rule for rule in rules for name in rule.after}

    @cached_property
    def _default_jobs(self) -> list[Job]:
        whole = replace(self._given, until=())
        return resolve(_with_copies(whole)).jobs  # resolving links them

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

"""Tell each job's own files and programs. A reference is followed once, for all that have it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from functools import cached_property
from hashlib import sha256
from typing import Final, Protocol

from msgspec import Struct, structs

from jobyard.model.files import STATE_FOLDER, FileState, folders_above, normal_path
from jobyard.model.fingerprint import variable_conditions
from jobyard.model.job import Job, Rule
from jobyard.model.references import ANY_KEY, UNKNOWN, OwnFiles, Reference, References, Role, Scan
from jobyard.model.software import Software
from jobyard.plan.graph import Graph
from jobyard.plan.references.per_job import value_references
from jobyard.plan.references.probe import FileProbe
from jobyard.plan.references.shell import conda_path
from jobyard.plan.references.variables import is_users_variable
from jobyard.plan.references.walk import Closure, Walker
from jobyard.plan.results import OtherResults
from jobyard.system.digests import hash_listing

_MOST_LISTED: Final = 12  # files of one reference in a fingerprint; the rest share a digest
_SETTINGS: Final = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf")  # people write these


class Lookup(Struct, gc=False):
    references: References
    software: Software | None
    files: OwnFiles
    watching: list[Closure]  # what can change in the course of a run

    def may_write(self, job: Job) -> tuple[str, ...]:
        """The files that a job names and may turn out to write: data, and any that is missing."""
        missing = [path for one in self.watching for path in one.missing]
        data = [path for path in self.files.data if not path.endswith(_SETTINGS)]
        return tuple({path: None for path in missing + data if path not in job.inputs})


_NOTHING_YET: Final = Lookup((), None, OwnFiles(), [])


class Knowledge(Protocol):
    """What is kept from run to run."""

    def scans(self) -> Iterable[Scan]: ...
    def save_scan(self, scan: Scan) -> None: ...
    def written(self) -> Iterable[str]: ...


class OwnFileFinder:
    def __init__(
        self,
        graph: Graph,
        others: OtherResults,
        state_of: Callable[[str], FileState | None],
        knowledge: Knowledge,
    ) -> None:
        self.has_patterns = False  # then jobs outside the graph bear on what counts
        self.probe = probe = FileProbe(state_of, knowledge.scans(), knowledge.save_scan)
        self.written = set(knowledge.written())  # what jobs write without declaring it
        self._graph = graph
        self._others = others
        self._walker = Walker(probe, self._is_written)
        self._followed: dict[tuple[Reference, str | None], Closure] = {}
        self._merged: dict[tuple[Closure, ...], OwnFiles] = {}
        self._inherited: dict[frozenset[str], dict[str, str]] = {}
        self._latest_variables: tuple[object, dict[str, str]] = None, {}
        self._checked: set[Closure] = set()  # those that are known to hold since `look_again`
        self._latest = _NOTHING_YET  # a rule's jobs come in a row, and most name the same

    def look_again(self) -> None:
        """Notice, from now on, the files that have changed since they were looked at."""
        if self._checked:
            self._checked.clear()
            self.probe.look_again()
        if self._latest.watching:
            self._latest = _NOTHING_YET

    def note_written(self, path: str) -> None:
        """Leave out, from now on, a file that a job has turned out to write."""
        self.written.add(path)
        self._latest = _NOTHING_YET

    def replaced_programs(self) -> list[str]:
        """Name the installed programs and packages that have changed since they were first seen."""
        first: dict[str, tuple[str, FileState]] = {}
        for files in self._merged.values():
            for name, state in files.installed.items():
                first.setdefault(state.path, (name, state))
        now = ((name, old, self.probe.file(path)) for path, (name, old) in first.items())
        return [name for name, old, new in now if not new or new.contents != old.contents]

    def look_up(self, job: Job) -> Lookup:
        """Find the user's files and the programs that a job uses without declaring them."""
        references, software, latest = job.rule.references(job), job.rule.software, self._latest
        if references == latest.references and software is latest.software:
            return latest
        path = _path_of(software) if software else None
        named = references + value_references(software.variables.values() if software else ())
        every = [self._follow(one, path) for one in named if one.role is not Role.WRITTEN]
        key = tuple([one for one in every if not one.is_empty])
        if (files := self._merged.get(key)) is None:
            files = self._merged[key] = self._merge(key)
        self._latest = Lookup(references, software, files, [one for one in every if one.watched])
        return self._latest

    def variable_conditions(self, rule: Rule, names: frozenset[str]) -> dict[str, str]:
        """Give the conditions for the variables that a job's own files may look up."""
        if names not in self._inherited:
            values = {name: self.probe.variable(name) for name in names if is_users_variable(name)}
            self._inherited[names] = {k: value for k, value in values.items() if value is not None}
        if (rule, names) != self._latest_variables[0]:
            given = rule.variables_for_scripts(self._inherited[names])
            read = {name: value for name, value in given.items() if name in names}
            self._latest_variables = (rule, names), variable_conditions(read, in_script=True)
        return self._latest_variables[1]

    def _follow(self, reference: Reference, path: str | None) -> Closure:
        found = self._followed.get((reference, path))
        if found is None or not self._holds(found):
            found = self._followed[reference, path] = self._walker.follow(reference, path)
        self._checked.add(found)
        return found

    def _holds(self, found: Closure) -> bool:
        if not self.written.isdisjoint(found.watched):
            return False
        stamp_of = self.probe.stamp
        return found in self._checked or all(stamp_of(p) == old for p, old in found.watched.items())

    def _is_written(self, path: str) -> bool:
        producers = self._graph.producers
        if path in producers or path in self.written or path.startswith(STATE_FOLDER + "/"):
            return True
        return "/" in path and any(folder in producers for folder in folders_above(path))

    @cached_property
    def _written_by_commands(self) -> set[str]:
        """What any job plainly writes, as with `>>`. Another that names it must not chase it."""
        return {
            normal_path(f"./{one.folder}/{one.word}")
            for references in {job.rule.references(job) for job in self._graph.jobs}
            for one in references
            if one.role is Role.WRITTEN
        }

    def _divide(self, matches: dict[str, FileState]) -> tuple[dict[str, str], dict[str, FileState]]:
        """The digests of the matches that other graphs' jobs made, and those that no job writes.

        All graphs must agree on a pattern's sources.
        """
        made, sources = {}, {}
        for path, state in matches.items():
            if self._others.of_path(path):
                made[path] = state.contents
            elif path not in self._written_by_commands:
                sources[path] = state
        return made, sources

    def _merge(self, every: Iterable[Closure]) -> OwnFiles:
        files, names = OwnFiles(), set[str]()
        for found in every:
            files.programs.update(found.programs)
            files.installed.update(found.installed)
            (files.code if found.is_counted else files.loaded).update(found.code)
            if found.is_counted:
                files.digests.update(_digests(found))
                names |= found.variables
            for path, state in found.data.items():
                if path not in self._written_by_commands:
                    files.data[path], files.digests[path] = state, state.contents
            for pattern, matches in found.matches.items():
                self.has_patterns = True
                made, sources = self._divide(matches)
                files.made_elsewhere[pattern] = made
                if sources:
                    files.data.update(sources)
                    contents = {path: state.contents for path, state in sources.items()}
                    files.digests[pattern] = hash_listing("", contents)
        for path in files.code:
            files.data.pop(path, None)
        watched = frozenset(map(os.path.relpath, files.code))
        variables = frozenset(names if ANY_KEY in names else ())
        return structs.replace(files, watched=watched, variables=variables)


def _digests(found: Closure) -> dict[str, str]:
    """The digests of the code, for a fingerprint.

    Every result stores these, so a large package is not listed in full.
    A file comes after the one that imports it, so the first that has changed keeps its place.
    """
    pairs = [(path, state.contents) for path, state in found.code.items()]
    digests = dict(pairs[:_MOST_LISTED])
    if rest := " ".join(digest for _, digest in pairs[_MOST_LISTED:]):
        digests[f"something that {pairs[0][0]} imports"] = sha256(rest.encode()).hexdigest()[:32]
    return digests


def _path_of(software: Software) -> str | None:
    """Where jobs with this software find programs. What Jobyard cannot see, the rule names."""
    if software.container or software.modules or software.definition:
        return UNKNOWN
    return conda_path(software.conda) if software.conda else software.variables.get("PATH")

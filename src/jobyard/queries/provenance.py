"""Trace a file back to its sources, through the results that really went into it.

A result names its inputs by their digests. So each input leads to the result that gave it those
contents, even if its job has since run again, been renamed or left the workflow.
"""

from __future__ import annotations

import json
import os
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, Final, TypeVar

from msgspec import Raw, Struct, structs

from jobyard.model.errors import JobyardError, closest
from jobyard.model.files import MADE_BY, PIPE, TEMP, FileState, folders_above, is_url, normal_path
from jobyard.model.fingerprint import (
    NAME_OF,
    ORDER_OF,
    UNSEEN_SOURCE,
    WILDCARDS,
    Fingerprint,
    is_stand_in,
    real_names,
    word_of,
)
from jobyard.model.provenance import ALL_PARAMS, HIDDEN, VARIABLES, Origin, without_secret
from jobyard.model.records import Attempt, OtherResult, Result, Run
from jobyard.model.references import is_pattern
from jobyard.model.resources import Resources
from jobyard.plan.choosing import choose, spellings
from jobyard.plan.graph import parents_first
from jobyard.store.store import Store
from jobyard.system import fresh
from jobyard.system.observe import observe

T = TypeVar("T")

_UNKNOWN: Final = ("ancient", "missing", "unproven", "never seen")  # stand in place of digests
# Snakemake's conditions on paths
_LAYOUT: Final = ("input", "output", "{input", "{output", NAME_OF, WILDCARDS)
_UNSEEN: Final = "contents not recorded"


class TracedFile(Struct, gc=False):
    path: str
    digest: str  # empty if it is not known
    size: int | None = None
    steps: tuple[int, ...] = ()  # that made it, or files in it; none for a source
    note: str = ""


class TracedProgram(Struct, frozen=True, gc=False):
    version: str  # of a package; a program has its digest here
    path: str


class TracedStep(Struct, eq=False, gc=False):
    """One job's result, with the attempt that gave it."""

    id: int
    job: str
    rule: str
    recipe: str  # see `Rule.recipe`
    parameters: dict[str, str]
    variables: list[str]  # their values may be secrets
    software: dict[str, str]
    own_files: dict[str, str]
    programs: dict[str, TracedProgram]
    inputs: list[TracedFile]
    outputs: list[TracedFile]
    after: list[int]
    note: str = ""
    # A step whose outputs were adopted has none of these, and no code, settings or software.
    command: str = ""
    resources: Resources | None = None
    node: str | None = None
    native_id: str | None = None
    started: float | None = None
    seconds: float | None = None
    run: int | None = None
    origin: Origin | None = None

    @property
    def parents(self) -> list[int]:
        return [number for one in self.inputs for number in one.steps] + self.after


class TracedRun(Struct):
    number: int
    started: float
    site: str
    file: str
    version: str  # Jobyard's
    files: dict[str, str]
    config_files: tuple[str, ...]
    config: dict[str, Any]


class Provenance(Struct):
    files: list[TracedFile]  # that were asked about, with what has become of them
    steps: list[TracedStep]  # each after those that it needs
    sources: list[TracedFile]
    runs: list[TracedRun]
    complete: bool = True


class _OutputPath(Struct, array_like=True, gc=False):
    path: str


class _ResultPaths(Struct, array_like=True, gc=False):
    fingerprint: Raw
    outputs: tuple[_OutputPath, ...]


class _JobPaths(Struct, gc=False):
    """As little of a job's record as finds its outputs."""

    row: int
    id: str
    rule: str
    result: _ResultPaths | None = None


class _JobResult(Struct, gc=False):
    id: str
    result: Result
    parents: frozenset[int] = frozenset()


class Tracer:
    """Answers questions of provenance from one copy of the store."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._jobs: dict[str, tuple[int, str]] = {}  # the row and rule of each with a result
        self._rows: dict[str, tuple[int, ...]] = {}  # by output
        for job in store.read("jobs", _JobPaths):
            if job.result:
                self._jobs[job.id] = job.row, job.rule
                for output in job.result.outputs:
                    self._rows[output.path] = *self._rows.get(output.path, ()), job.row
        self._records: dict[int, _JobResult] = {}
        self._runs: dict[int, TracedRun | None] = {}

    def trace(self, words: Iterable[str]) -> Provenance:
        """Trace files, or the outputs of jobs, and compare them with what is there now."""
        files: list[tuple[TracedFile, OtherResult]] = []
        roots: list[OtherResult] = []
        for word in words:
            if found := self._file(word):
                files += found
                continue
            for one in self._results_of_jobs(word):
                roots.append(one)
                for state in one.result.outputs:
                    files += _as_it_is(state.path, [one])
        walk = _Walk(self)
        for file, maker in files:
            file.steps = (walk.add(maker),)
        for root in roots:
            walk.add(root)
        return walk.finish([file for file, _ in files])

    def trace_job(self, job: str, most: int) -> Provenance | None:
        """Trace a job's result through at most so many steps, and look at no output."""
        if job not in self._jobs:
            return None
        walk = _Walk(self, most)
        walk.add(self._current(self._jobs[job][0]))
        return walk.finish([])

    def last_maker(self, word: str) -> tuple[str, int | None] | None:
        """The job that last had this output, and the run in which it made it."""
        makers = (one for path in spellings(word) for one in self._makers_of_file(path))
        if not (maker := max(makers, key=lambda one: one.result.token, default=None)):
            return None
        attempt = self.attempt(maker.result.token)
        return maker.job, attempt.run if attempt else None

    def text(self, digest: str) -> bytes | None:
        """A workflow's file, as a run read it."""
        return _one(self._store, "texts", bytes, digest)

    def source_state(self, path: str) -> FileState | None:
        return _one(self._store, "sources", FileState, path)

    def attempt(self, token: int) -> Attempt | None:
        return _one(self._store, "attempts", Attempt, token) if token else None

    def run(self, number: int) -> TracedRun | None:
        if number not in self._runs:
            run = _one(self._store, "runs", Run, number)
            self._runs[number] = self._traced_run(run) if run else None
        return self._runs[number]

    def makers(self, path: str) -> list[OtherResult]:
        """All results that have had this output."""
        return self._with_replaced(path, self._rows.get(path, ()), _has_output(path))

    def results_of(self, job: str) -> list[OtherResult]:
        rows = self._jobs[job][:1] if job in self._jobs else ()
        return self._with_replaced(job, rows, lambda one: one.job == job)

    def outputs_in(self, folder: str) -> Iterator[str]:
        start = "" if folder == "." else folder + "/"
        for index in range(bisect_left(self._outputs, start), len(self._outputs)):
            if not self._outputs[index].startswith(start):
                return
            yield self._outputs[index]

    def outputs_named(self, word: str, reader: str) -> list[str]:
        """The outputs that a job has named by a path or a pattern."""
        if word in self._rows or not is_pattern(word):
            return [word] if word in self._rows else []
        row, _ = self._jobs.get(reader, (0, ""))
        parts = word.split("/")
        parents = self._store.read_keys("jobs", _JobPaths, self._record(row).parents if row else ())
        paths = (one.path for job in parents if job.result for one in job.result.outputs)
        return sorted(path for path in paths if all(map(fnmatchcase, path.split("/"), parts)))

    def is_parent(self, path: str, reader: str) -> bool:
        """Whether an output's job was a parent of this one, when that was last planned."""
        row, _ = self._jobs.get(reader, (0, ""))
        return bool(row) and not self._record(row).parents.isdisjoint(self._rows[path])

    def as_accepted(self, made: OtherResult) -> Result:
        """A result as its job's record has it now, which `--touch` may have changed."""
        for state in made.result.outputs[:1]:
            for row in self._rows.get(state.path, ()):
                if (now := self._current(row).result).token == made.result.token:
                    return now
        return made.result

    def _with_replaced(
        self, name: str, rows: Iterable[int], fits: Callable[[OtherResult], bool]
    ) -> list[OtherResult]:
        """The results in these rows, and earlier ones. Each is as its attempt left it."""
        replaced = {one.result.token: one for one in self._store.replaced(name) if fits(one)}
        replaced_adoption = replaced.pop(0, None)
        found = [one for one in map(self._current, rows) if one.result.token not in replaced]
        return [*found, *replaced.values(), *filter(None, [replaced_adoption])]

    def _current(self, row: int) -> OtherResult:
        return OtherResult(self._record(row).id, self._record(row).result)

    def _record(self, row: int) -> _JobResult:
        if row not in self._records:
            if not (record := _one(self._store, "jobs", _JobResult, row)):
                raise JobyardError(self._store.damage, "The next `jobyard run` mends it.")
            self._records[row] = record
        return self._records[row]

    @cached_property
    def _outputs(self) -> list[str]:
        return sorted(self._rows)

    def _file(self, word: str) -> list[tuple[TracedFile, OtherResult]]:
        """The output that a word names or lies in; or the outputs in the folder that it names."""
        for path in spellings(word):
            if makers := self._makers_of_file(path):
                found = _as_it_is(self._stand_ins.get(path, path), makers)
                return [one for one in found if one[0].path == path]
        if word in self._jobs or not os.path.isdir(word) or word in self._rules:
            return []
        inside = filter(fresh.View().exists, self.outputs_in(normal_path(word)))
        return [one for path in inside for one in _as_it_is(path, self.makers(path))]

    def _makers_of_file(self, path: str) -> list[OtherResult]:
        return self.makers(self._stand_ins.get(path, path))

    @cached_property
    def _stand_ins(self) -> dict[str, str]:
        """For each file that has one, its stand-in."""
        return {
            name: path
            for path in filter(is_stand_in, self._rows)
            for row in self._rows[path]
            for name in real_names(path, self._record(row).result.fingerprint.conditions)
        }

    @cached_property
    def _rules(self) -> set[str]:
        return {rule for _, rule in self._jobs.values()}

    def _results_of_jobs(self, word: str) -> list[OtherResult]:
        jobs = choose([word], self._jobs, lambda job: (job, self._jobs[job][1]), strict=False)
        if jobs:
            return [max(self.results_of(job), key=self._is_current) for job in jobs]
        if fresh.exists(word):
            problem = f"no job here has {word} as an output"
            raise JobyardError(problem, f"It is a source, or `jobyard why {word}` says more.")
        near = closest(word, [*self._rules, *self._rows][:20_000])
        remedy = f"Did you mean '{near}'?" if near else "`jobyard status` shows what is done."
        raise JobyardError(f"no job here has made '{word}', and none by that name is done", remedy)

    def _is_current(self, one: OtherResult) -> bool:
        return one.result.token == self._current(self._jobs[one.job][0]).result.token

    def _traced_run(self, run: Run) -> TracedRun:
        source, known = run.source, run.definition
        config = json.loads(self.text(known.config) or "{}") if known else {}
        version, files = (known.version, known.files) if known else ("", {})
        file = source.file or next(iter(files), "")
        return TracedRun(
            run.number, run.started, run.on, file, version, files, source.config_files, config
        )


class _Walk:
    """The steps behind some results, each found once."""

    def __init__(self, tracer: Tracer, most: int | None = None) -> None:
        self._tracer = tracer
        self._most = most
        self._view = fresh.View()
        self._ids: dict[object, int] = {}
        self._found: list[OtherResult] = []
        self._sources: dict[tuple[str, str], TracedFile] = {}
        self._is_complete = True

    def add(self, made: OtherResult) -> int:
        result = made.result
        key = result.token or (made.job, result.version)
        if key not in self._ids:
            self._found.append(made)
            self._ids[key] = len(self._found)
        return self._ids[key]

    def finish(self, files: list[TracedFile]) -> Provenance:
        steps: list[TracedStep] = []
        while len(steps) < len(self._found):  # each may find more
            steps.append(self._step(len(steps) + 1, self._found[len(steps)]))
        ordered = parents_first(steps, lambda step: [steps[n - 1] for n in step.parents])
        runs = map(self._tracer.run, sorted({step.run for step in steps if step.run}))
        sources = [self._sources[key] for key in sorted(self._sources)]
        return Provenance(files, ordered, sources, list(filter(None, runs)), self._is_complete)

    def _has_room(self) -> bool:
        if self._most and len(self._found) + len(self._sources) >= self._most:
            self._is_complete = False
        return self._is_complete

    def _step(self, number: int, made: OtherResult) -> TracedStep:
        result, fingerprint = made.result, made.result.fingerprint
        attempt = self._tracer.attempt(result.token)
        marks = (
            dict(zip(attempt.order.outputs, attempt.order.marks, strict=False)) if attempt else {}
        )
        inputs = []
        for path, version in fingerprint.inputs.items():
            if not self._has_room():
                break
            inputs += _real_files(self._input(path, version, made), result)
        if NAME_OF + UNSEEN_SOURCE in (fingerprint.conditions or ()):
            for path in real_names(UNSEEN_SOURCE, fingerprint.conditions):
                file = TracedFile(path, "", note=_UNSEEN)
                inputs.append(self._sources.setdefault((path, ""), file))
        outputs = [_output(state, marks.get(state.path, 0)) for state in result.outputs]
        if not result.token:  # it has the code and settings of the day of its adoption
            fingerprint = Fingerprint("", {}, {}, {})
        elif attempt and (run := self._tracer.run(attempt.run)) and run.file and not run.version:
            # 0.1.0 recorded none of these, and the upgrade filled in those of its own day.
            fingerprint = structs.replace(fingerprint, conditions=None, own_files={}, programs={})
        own_files, named = {}, dict[str, TracedFile]()
        for name, digest in (fingerprint.own_files or {}).items():
            word = word_of(name) or ("" if is_pattern(name) else name)  # that stands for sources
            if found := {one.path: one for one in self._named_outputs(word, digest, made)}:
                named |= found
            else:
                own_files[word or name] = digest
        inputs += (one for path, one in named.items() if path not in result.fingerprint.inputs)
        step = TracedStep(
            number,
            made.job,
            made.job.partition("[")[0],
            fingerprint.code,
            *_settings(fingerprint),
            own_files,
            {
                name: TracedProgram(*found.partition(" ")[::2])
                for name, found in (fingerprint.programs or {}).items()
            },
            inputs,
            [file for one in outputs for file in _real_files(one, result)],
            list(self._prerequisites(result)),
        )
        if attempt:
            _add_attempt(step, attempt)
        if not result.token:
            step.note = "its outputs were adopted, with these inputs: Jobyard did not see them made"
        elif not attempt:
            step.note = "the record of its attempt is lost"
        elif change := self._tracer.as_accepted(made).fingerprint.change_since(fingerprint):
            step.note = f"it was marked as up to date, without running, after {change}"
        return step

    def _prerequisites(self, result: Result) -> Iterator[int]:
        for job, version in result.fingerprint.after.items():
            if self._has_room():
                same = [
                    one for one in self._tracer.results_of(job) if one.result.version == version
                ]
                if parent := _latest(same, result.token):
                    yield self.add(parent)

    def _input(self, path: str, version: str, reader: OtherResult) -> TracedFile:
        """Find what made an input as its reader saw it."""
        token, digest = reader.result.token, version.partition(MADE_BY)[0]
        if known := self._sources.get((path, digest)):
            return known
        file = TracedFile(path, "" if digest in _UNKNOWN else digest)
        for output in spellings(path):
            makers = [one for one in self._tracer.makers(output) if one.job != reader.job]
            same = [one for one in makers if _state(one, output).version == version]
            if maker := _latest(same, token):
                state = _state(maker, output)
                return TracedFile(path, file.digest and state.contents, state.size, self._of(maker))
            if maker := _latest([one for one in makers if _ran_before(one, token)], token):
                is_comparable = file.digest and output not in folders_above(path)
                file.note = "changed after it was made" if is_comparable else ""
                file.steps = self._of(maker)
                return file
            if makers:
                file.note = "an earlier version of an output, of which there is no record"
        file.steps = tuple(self._writers_in(path, reader))
        if (source := self._tracer.source_state(path)) and source.digest == digest:
            file.digest, file.size = source.contents, source.size
        if not file.steps:
            self._sources[path, digest] = file
        return file

    def _named_outputs(self, word: str, digest: str, reader: OtherResult) -> Iterator[TracedFile]:
        """The outputs behind a path or a pattern that a command names, as the job saw them."""
        token = reader.result.token
        for path in self._tracer.outputs_named(word, reader.job):
            makers = self._tracer.makers(path)
            if path == word:
                makers = [one for one in makers if _state(one, path).contents == digest]
            if self._has_room() and (maker := _latest(makers, token)):
                state = _state(maker, path)
                yield TracedFile(path, state.contents, state.size, self._of(maker))

    def _of(self, maker: OtherResult) -> tuple[int]:
        return (self.add(maker),)

    def _writers_in(self, folder: str, reader: OtherResult) -> Iterator[int]:
        """The steps whose outputs lay in a folder that a job read."""
        if is_url(folder) or os.path.isfile(folder):
            return
        for path in self._tracer.outputs_in(folder):
            if not self._has_room():
                return
            if self._view.exists(path) or self._tracer.is_parent(path, reader.job):
                token = reader.result.token
                earlier = [one for one in self._tracer.makers(path) if one.result.token < token]
                if maker := _latest(earlier, token):
                    yield self.add(maker)


def _one(store: Store, table: str, kind: type[T], key: object) -> T | None:
    return next(iter(list(store.read(table, kind, "WHERE key = ?", key))), None)


def _has_output(path: str) -> Callable[[OtherResult], bool]:
    return lambda one: any(state.path == path for state in one.result.outputs)


def _state(made: OtherResult, path: str) -> FileState:
    return next(state for state in made.result.outputs if state.path == path)


def _ran_before(made: OtherResult, token: int) -> bool:
    return 0 < made.result.token < token


def _latest(results: Sequence[OtherResult], before: int) -> OtherResult | None:
    """The last result from before an attempt; or else a later one, as after a lost record."""
    return max(results, key=lambda one: (_ran_before(one, before), one.result.token), default=None)


def _as_it_is(path: str, makers: Sequence[OtherResult]) -> list[tuple[TracedFile, OtherResult]]:
    """An output with the latest result that gave it its present contents, or else the latest."""
    makers = sorted(makers, key=lambda one: -one.result.token)
    known = _state(makers[0], path)
    now = known if known.url or is_url(path) else observe(path, known, fresh.View())
    same = [one for one in makers if now and _state(one, path).contents == now.contents]
    maker = (same or makers)[0]
    file = _output(_state(maker, path), 0)
    file.note = "" if same else "changed since it was made" if now else "deleted since it was made"
    return [(one, maker) for one in _real_files(file, maker.result)]


def _real_files(file: TracedFile, result: Result) -> list[TracedFile]:
    """Replace a stand-in with the files that it stands for."""
    if not is_stand_in(file.path):
        return [file]
    names = real_names(file.path, result.fingerprint.conditions)
    return [TracedFile(name, "", None, file.steps, _UNSEEN) for name in names]


def _output(state: FileState, mark: int) -> TracedFile:
    digest = "" if mark & PIPE or state.contents in _UNKNOWN else state.contents
    note = "a pipe" if mark & PIPE else "temporary" if mark & TEMP else ""
    return TracedFile(state.path, digest, state.size if digest else None, note=note)


def _settings(fingerprint: Fingerprint) -> tuple[dict[str, str], list[str], dict[str, str]]:
    """Sort a fingerprint's values into parameters, names of variables, and software."""
    parameters, variables, software = {}, [], {}
    conditions = fingerprint.conditions or {}
    for name, value in (fingerprint.params | conditions).items():
        if name.startswith(VARIABLES):
            variables.append(name.lstrip("$").removeprefix("env "))
        elif name.startswith("software "):
            software[name.removeprefix("software ")] = value
        elif name not in conditions or not name.startswith((ORDER_OF, *_LAYOUT)):
            parameters[name] = without_secret(name, value)
    if any(name.startswith("params.") for name in conditions):
        parameters.pop(ALL_PARAMS, None)  # the same values, without their names
    elif fingerprint.conditions is None and ALL_PARAMS in parameters:
        parameters[ALL_PARAMS] = HIDDEN  # no name tells which of them are secrets
    return parameters, list(dict.fromkeys(variables)), software


def _add_attempt(step: TracedStep, attempt: Attempt) -> None:
    order = attempt.order
    step.rule, step.run, step.resources = order.rule, attempt.run or None, order.resources
    step.command, step.native_id = order.executable.shown, attempt.native_id
    step.node, step.started = attempt.node, attempt.started
    step.seconds = attempt.outcome.wall if attempt.outcome else None
    names = order.executable.software
    if origin := attempt.origin:
        step.origin, step.command, names = origin, origin.command, origin.software
        step.node, step.started, step.seconds = origin.node, origin.started, origin.seconds
    if names:
        step.software = names
        step.parameters.pop("software", None)  # Snakemake's digest of the same

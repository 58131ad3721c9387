"""Find the results that cannot be made again as they were, because their sources have gone."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from hashlib import sha256
from itertools import chain

import msgspec
from msgspec import structs

from jobyard.model.errors import JobyardError, abridge
from jobyard.model.files import TEMP, folders_above, is_url
from jobyard.model.fingerprint import UNDECIDED, Fingerprint
from jobyard.model.job import Job
from jobyard.model.question import Topic
from jobyard.model.records import OtherResult, Result
from jobyard.plan.graph import Graph, mark_of
from jobyard.plan.inventory import Inventory
from jobyard.plan.questions import Questions
from jobyard.plan.results import OtherResults
from jobyard.system import fresh
from jobyard.system.names import Names
from jobyard.system.observe import exists


class LostSources:
    def __init__(
        self, graph: Graph, others: OtherResults, inventory: Inventory, questions: Questions
    ) -> None:
        self.unmakeable: dict[Job, OtherResult] = {}  # the graph takes their outputs for sources
        self._graph = graph
        self._others = others
        self._inventory = inventory
        self._questions = questions
        self._names = Names()
        self._seen: set[str] = set()
        self._empty: dict[str, bool] = {}

    # A job that would run without its sources

    def loss(self, job: Job, new: Fingerprint, old: Fingerprint) -> str:
        """What has vanished of the folders that a result was made from, or nothing.

        A file that has gone from among others is an ordinary change, and so are files that have
        moved. A whole folder may be on a disk that is not mounted.
        """
        if len(new.inputs) < len(old.inputs):
            gone = self._gone_sources(old.inputs.keys() - new.inputs.keys())
            folders = sorted({os.path.dirname(path) or "." for path in gone})
            if empty := list(filter(self._is_empty, folders)):
                return f"folder {abridge(empty)} is missing or empty"
            if gone and not new.inputs:
                return f"its source {abridge(sorted(gone))} has gone"
        filled = {path for path, one in self._graph.folders.get(job, {}).items() if one.makers}
        for path, digest in new.inputs.items():
            is_source = path not in self._graph.producers and path not in filled
            if (
                is_source
                and digest != old.inputs.get(path, digest)
                and os.path.isdir(path)
                and self._is_empty(path)
            ):
                return f"folder {path} is empty"
        return ""

    def ask_to_replace(self, job: Job, result: Result, new: Fingerprint, loss: str) -> str:
        """Ask whether to replace a result whose sources have vanished.

        Returns why the job must run, if the user has said so.
        """
        case = _case(new, new.inputs_changed_since(result.fingerprint))
        return self._questions.ask_once(job, result, Topic.SOURCES_GONE, loss, case)

    def _gone_sources(self, paths: Iterable[str]) -> list[str]:
        """List the sources behind these files that are not there."""
        stack, gone = list(paths), []
        seen = set(stack)
        while stack:
            if is_url(path := stack.pop()):
                continue
            names = path, *self._names.further(path)
            places = [place for name in names for place in (name, *folders_above(name))]
            if not self._graph.producers.keys().isdisjoint(places):
                continue
            is_there = exists(path, self._inventory.view)
            if result := self._result_behind(places, is_there=is_there):
                inputs = result.fingerprint.inputs.keys() - seen
                seen |= inputs
                stack += inputs
            elif not is_there and not any(m & TEMP for one in names for m in self._marks_of(one)):
                gone.append(path)
        return gone

    def _result_behind(self, places: Iterable[str], *, is_there: bool) -> Result | None:
        """The result that has one of these. A missing file that no rule would make is a source."""
        for place in places:
            if (others := self._others.of_path(place)) and (is_there or self._marks_of(place)):
                return others[0].result
        return None

    def _marks_of(self, path: str) -> list[int]:
        """The marks that each job which would make this file gives it."""
        return [mark_of(job, path) for job in self._graph.would_make(path) if path in job.outputs]

    def _is_empty(self, folder: str) -> bool:
        """Hidden files do not count, nor do links that lead nowhere."""
        if folder not in self._empty:
            try:
                names = [name for name in fresh.listdir(folder) if not name.startswith(".")]
            except OSError:
                names = []
            paths = (os.path.join(folder, name) for name in names)
            self._empty[folder] = not any(map(os.path.exists, paths))
        return self._empty[folder]

    # A result that the graph takes for a source, since its job cannot run

    def ask_about_unmakeable(
        self, jobs: Iterable[Job], pending: Collection[Job], will_differ: Callable[[Job], bool]
    ) -> None:
        """Ask about each such result, behind these jobs or among the targets, that is stale."""
        graph = self._graph
        stack = [
            path
            for path in chain(*graph.asked_for, *(job.inputs for job in jobs))
            if path not in graph.producers
        ]
        while stack:
            if (path := stack.pop()) in self._seen or path in graph.producers:
                continue
            self._seen.add(path)
            for job, other, gone in self._makers_of(path):
                self.unmakeable[job] = other
                self._seen.update(job.outputs)
                stack += other.result.fingerprint.inputs
                with contextlib.suppress(JobyardError):  # its parameters may need what has gone
                    self._ask_if_stale(job, other.result, gone, pending, will_differ)

    def _makers_of(self, path: str) -> Iterator[tuple[Job, OtherResult, list[str]]]:
        """The job that made a file, as the workflow now has it; its result; its lost sources."""
        if not (others := self._others.of_path(path)):
            return
        other = max(others, key=lambda one: one.result.token)
        made = next(state for state in other.result.outputs if state.path == path)
        if (found := self._inventory.find(path, made)) and found.digest != made.digest:
            return  # the user has put a file of their own there
        inputs = other.result.fingerprint.inputs
        if gone := self._gone_sources(inputs):
            for job in self._graph.would_make(path):
                if job.id == other.job or not inputs.keys().isdisjoint(job.inputs):
                    yield job, other, sorted(gone)
                    return

    def _ask_if_stale(
        self,
        job: Job,
        result: Result,
        gone: list[str],
        pending: Collection[Job],
        will_differ: Callable[[Job], bool],
    ) -> None:
        inventory, producers, old = self._inventory, self._graph.producers, result.fingerprint
        new = inventory.fingerprint(job, pending)
        known = {
            path: digest
            for path, digest in new.inputs.items()
            if path in producers or exists(path, inventory.view)
        }
        new = structs.replace(new, inputs=old.inputs | known, after=old.after)
        coming = [
            p for p, digest in known.items() if digest == UNDECIDED and will_differ(producers[p])
        ]
        change = new.change_since(old) or (f"input {abridge(coming)} is to change" * bool(coming))
        obstacle = f", but {job.outputs[0]} cannot be made without {abridge(gone)}"
        if change:
            case = _case(new, [*coming, *new.inputs_changed_since(old)])
            if old.conditions is None and not pending:  # format 1 had mixed it in already
                whole, kept = old.completed_from(new), (*result.kept, case)
                inventory.unsaved[job] = structs.replace(result, fingerprint=whole, kept=kept)
            else:
                self._questions.ask_once(job, result, Topic.CANNOT_REMAKE, change + obstacle, case)
        elif (whole := old.completed_from(new)) != old:
            inventory.unsaved[job] = structs.replace(result, fingerprint=whole)
        self._questions.ask_about_programs(job, result, new, obstacle)


def _case(new: Fingerprint, changed: Iterable[str]) -> str:
    """A digest of a job as it is now, which stays the same while the run makes the job's inputs."""
    parts = new.code, new.params, new.conditions, new.own_files, sorted(new.inputs), sorted(changed)
    return sha256(msgspec.json.encode(parts)).hexdigest()[:16]

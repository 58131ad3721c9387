"""Keep a run's temporary files within a disk budget, as the banker's algorithm does.

The budget keeps a sequence in which the jobs could finish one at a time, and updates it as jobs
start out of turn. A job is booked before it may start. From then on its temporary outputs count in
full, and it is taken to end before any job that is not booked. So if the booked bytes fit, and the
rest of the sequence fits, the run can neither exceed the budget nor deadlock.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Final, Protocol

from msgspec import Struct

from jobyard.model.job import Job
from jobyard.plan.graph import Graph
from jobyard.schedule.disk_profile import DiskProfile
from jobyard.schedule.disk_search import SequenceSearch
from jobyard.schedule.disk_ties import temporary_inputs, units_of

_MOST_CREDITED: Final = 32  # with more files, what a job frees is not counted when it asks


class TemporarySizes(Protocol):
    """What is known of temporary files, in bytes."""

    def expected(self, job: Job) -> Mapping[str, int | None]:
        """Give the size of each temporary output of the job, or None where it is not known."""

    def on_disk(self, path: str) -> int: ...

    def is_kept(self, path: str) -> bool:
        """Whether a file that is on the disk will stay after its last reader."""


class _BudgetedFile(Struct, eq=False, gc=False):
    held: int  # on the disk, or booked
    size: int  # once it is made
    users: list[DiskStep]  # its maker and its readers, in turn; booked ones are dropped lazily
    kept: bool = False
    end: int = 0  # the first turn at which it has gone


class DiskStep(Struct, eq=False, gc=False):
    jobs: tuple[Job, ...]  # one, or all that pipes connect
    makes: dict[str, _BudgetedFile]
    uses: list[_BudgetedFile]  # those that it makes or reads, unless they are kept
    unknown: bool = False  # the size of one of its outputs
    turn: int = 0  # from 1; 0 once it is booked

    @property
    def grows(self) -> int:
        return sum([file.size - file.held for file in self.makes.values()])


class DiskBudget:
    """Books jobs' temporary outputs against a `limit`; without one, it only finds the sequence.

    `taken` is room that it can never have.
    """

    def __init__(
        self, limit: int | None, sizes: TemporarySizes, cores: int, taken: int = 0
    ) -> None:
        self.cores = cores
        self.limit = limit
        self.sizes = sizes
        self.steps: dict[Job, DiskStep] = {}  # of the jobs that are not done
        self.held = self.present = self.needed = self._taken = taken
        self.turns: dict[str, int] = {}  # by job id, as the last plan or an earlier run had them
        self.new_turns: dict[str, int] = {}  # for whoever stores them to take away
        self._files: dict[str, _BudgetedFile] = {}
        self._waiting: list[DiskStep] = []  # the last turn first; booked ones are dropped lazily
        self._profile = DiskProfile(1)

    def plan(
        self,
        graph: Graph,
        jobs: Sequence[Job],
        booked: Collection[Job],
        postponed: Collection[Job] = (),
    ) -> None:
        """Find a sequence for `jobs`, and set `needed` to the bytes that it takes.

        The `postponed` jobs come after them all, in their old order, so what those read stays.
        """
        self._count_files(graph, jobs, booked, postponed)
        steps = self.unbooked()
        numbers = {job: number for number, step in enumerate(steps) for job in step.jobs}
        files = {file: None for step in steps for file in step.uses}
        file_numbers = {file: number for number, file in enumerate(files)}
        lasting = [file for file in self._files.values() if file.kept or file in files]
        self.present = self._taken + sum([file.held for file in lasting])
        search = SequenceSearch(
            [[n for n in _parents_of(step, numbers) if n != own] for own, step in enumerate(steps)],
            [step.grows for step in steps],
            [[file_numbers[file] for file in step.uses] for step in steps],
            [file.size for file in files],
            self.present,
        )
        earlier = [self.turns.get(step.jobs[0].id, 0) for step in steps]
        if self.limit is None:
            sequence = search.solve_for_cores(earlier, self.cores)
        else:
            sequence = search.solve(earlier, self.limit)
        self.needed = sequence.peak
        self._lay_out([steps[number] for number in sequence.order], lasting)
        if self.limit is not None and self.needed > self.limit:
            return  # the last sequence that did fit may serve again
        for step in self.steps.values():
            self._note_turn(step)
        for job in postponed:
            turn = len(steps) + 1 + self.turns.get(job.id, 0)
            self.turns[job.id] = self.new_turns[job.id] = turn

    def unbooked(self) -> list[DiskStep]:
        """List the steps that are not booked, parents first."""
        return [step for job, step in self.steps.items() if step.turn and job is step.jobs[0]]

    def files_held(self) -> list[str]:
        return [path for path, file in self._files.items() if file.held]

    def is_next(self, step: DiskStep) -> bool:
        while not self._waiting[-1].turn:
            self._waiting.pop()
        return self._waiting[-1] is step

    def fits(self, step: DiskStep) -> bool:
        return self.limit is None or self.held + step.grows <= self.limit

    def is_safe(self, step: DiskStep, spare: int = 0) -> bool:
        """Whether the rest can finish if this job goes now, with `spare` bytes left throughout."""
        assert self.limit is not None
        profile, limit = self._profile, self.limit - spare
        changes = [(0, step.turn, step.grows)]
        for file in step.uses if len(step.uses) <= _MOST_CREDITED else ():
            changes.append((self._end_without(step, file), file.end, -file.size))
        for start, end, amount in changes:
            profile.add(start, end, amount)
        peak = profile.peak()
        for start, end, amount in changes:
            profile.add(start, end, -amount)
        return peak <= limit

    def book(self, step: DiskStep) -> None:
        if not step.turn:
            return
        self.held += (grows := step.grows)
        self._profile.add(0, step.turn, grows)
        for file in step.makes.values():
            file.held = file.size
        for file in step.uses:
            end = self._end_without(step, file)
            self._profile.add(end, file.end, -file.size)
            file.end = end
        step.turn = 0
        self._note_turn(step)

    def look_again(self, step: DiskStep) -> None:
        """Update the sizes of a ready job that is not booked yet, as more may be known now."""
        expected = self._expected(step.jobs)
        step.unknown = None in expected.values()
        for path, file in step.makes.items():
            size = _room_for(expected[path], file.held)
            self._profile.add(step.turn, file.end, size - file.size)
            file.size = size

    def finish(self, job: Job) -> bool:
        """Count a finished job's outputs as they are. True if their sizes were not foreseen."""
        if (step := self.steps.pop(job, None)) is None:
            return False
        self.book(step)
        grown = [self.recount(path) for path in step.makes]
        return step.unknown or any(grown)

    def recount(self, path: str) -> bool:
        """Count a file again that was made or deleted. True if it takes more than was counted."""
        if (file := self._files.get(path)) is None:
            return False
        change = self.sizes.on_disk(path) - file.held
        self._profile.add(0, file.end, change)
        self.held += change
        file.held, file.size = file.held + change, file.size + change
        return change > 0

    def _count_files(
        self, graph: Graph, jobs: Sequence[Job], booked: Collection[Job], postponed: Iterable[Job]
    ) -> None:
        sizes, self.steps, running = self.sizes, {}, set(jobs)
        files: dict[str, _BudgetedFile] = {}

        def file_at(path: str) -> _BudgetedFile:
            if (file := files.get(path)) is None:
                held = sizes.on_disk(path)
                kept = held > 0 and graph.producers[path] not in running and sizes.is_kept(path)
                file = files[path] = _BudgetedFile(held, held, [], kept)
            return file

        for path in self.files_held() if self._files else graph.temporary:
            file_at(path)
        self._files = files
        for job in postponed:
            for path in temporary_inputs(graph, job):
                file_at(path).kept = True
        for unit in units_of(graph, jobs):
            expected = self._expected(unit)
            makes = {path: file_at(path) for path in expected}
            turn = 0 if all(job in booked for job in unit) else 1
            for path, file in makes.items():
                file.size = _room_for(expected[path], file.held)
                if not turn:
                    file.held = file.size
            paths = {path: None for job in unit for path in temporary_inputs(graph, job)} | makes
            uses = [file for file in map(file_at, paths) if not file.kept]
            step = DiskStep(unit, makes, uses, None in expected.values(), turn)
            self.steps.update(dict.fromkeys(unit, step))
        self.held = self._taken + sum([file.held for file in files.values()])

    def _lay_out(self, order: list[DiskStep], lasting: list[_BudgetedFile]) -> None:
        never = len(order) + 1
        profile = self._profile = DiskProfile(never)
        for turn, step in enumerate(order, 1):
            step.turn = turn
            for file in step.uses:
                file.users.append(step)
        profile.add(0, never, self._taken)
        for file in lasting:
            file.end = never if file.kept else file.users[-1].turn + 1
            profile.add(0, file.end, file.held)
        for step in order:
            for file in step.makes.values():
                profile.add(step.turn, file.end, file.size - file.held)
        self._waiting = order[::-1]

    def _note_turn(self, step: DiskStep) -> None:
        for job in step.jobs:
            if self.turns.get(job.id, 0) != step.turn:
                self.turns[job.id] = self.new_turns[job.id] = step.turn

    def _expected(self, jobs: tuple[Job, ...]) -> dict[str, int | None]:
        return {path: size for job in jobs for path, size in self.sizes.expected(job).items()}

    @staticmethod
    def _end_without(step: DiskStep, file: _BudgetedFile) -> int:
        users = file.users
        while users and not users[-1].turn:
            users.pop()
        if users[-1] is not step:
            return file.end
        while len(users) > 1 and not users[-2].turn:
            del users[-2]
        return users[-2].turn + 1 if len(users) > 1 else 0


def _parents_of(step: DiskStep, numbers: Mapping[Job, int]) -> Iterable[int]:
    return {numbers[p]: None for job in step.jobs for p in job.parents if p in numbers}


def _room_for(expected: int | None, held: int) -> int:
    """Give the bytes to book. An unknown size counts one, so the sequence keeps such files few."""
    return max(1 if expected is None else expected, held)

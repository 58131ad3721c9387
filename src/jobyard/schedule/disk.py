"""The disk budget: a way to finish one job at a time, kept true as jobs start out of turn.

A job is booked before it may start. From then on its temporary outputs count in full, and it is
taken to end before any job that is not booked. So if the booked bytes fit, and the rest of the way
fits, the run can neither exceed the budget nor deadlock.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Final, Protocol

from msgspec import Struct

from jobyard.model.job import Job
from jobyard.plan.graph import Graph
from jobyard.schedule.disk_profile import Profile
from jobyard.schedule.disk_search import Puzzle
from jobyard.schedule.disk_ties import temporary_inputs, units_of

_MOST_CREDITED: Final = 32  # files of a job whose going is counted in its favour when it asks


class Stock(Protocol):
    """What is known of temporary files, in bytes."""

    def expected(self, job: Job) -> Mapping[str, int | None]:
        """Each of its temporary outputs, with None for a size that is not known."""

    def on_disk(self, path: str) -> int: ...

    def is_kept(self, path: str) -> bool:
        """Whether a file that is on the disk will stay after its last reader."""


class _File(Struct, eq=False, gc=False):
    held: int  # on the disk, or booked
    size: int  # once it is made
    users: list[Step]  # its maker and its readers, in turn; booked ones are dropped lazily
    kept: bool = False
    end: int = 0  # the first turn at which it has gone


class Step(Struct, eq=False, gc=False):
    jobs: tuple[Job, ...]  # one, or all that pipes connect
    makes: dict[str, _File]
    uses: list[_File]  # those that it makes or reads, unless they are kept
    unknown: bool = False  # the size of one of its outputs
    turn: int = 0  # from 1; 0 once it is booked

    @property
    def grows(self) -> int:
        return sum([file.size - file.held for file in self.makes.values()])


class Budget:
    """Without a `limit` it only finds the order. `taken` is room that it can never have."""

    def __init__(self, limit: int | None, stock: Stock, cores: int, taken: int = 0) -> None:
        self.cores = cores
        self.limit = limit
        self.stock = stock
        self.steps: dict[Job, Step] = {}  # of the jobs that are not done
        self.held = self.present = self.needed = self._taken = taken
        self.turns: dict[str, int] = {}  # by job id, as the last plan or an earlier run had them
        self.new_turns: dict[str, int] = {}  # for whoever stores them to take away
        self._files: dict[str, _File] = {}
        self._waiting: list[Step] = []  # the last turn first; booked ones are dropped lazily
        self._profile = Profile(1)

    def plan(
        self,
        graph: Graph,
        jobs: Sequence[Job],
        booked: Collection[Job],
        postponed: Collection[Job] = (),
    ) -> None:
        """Find a way through `jobs`, which will take `needed` bytes.

        The `postponed` jobs come after them all, in their old order, so what those read stays.
        """
        self._take_stock(graph, jobs, booked, postponed)
        steps = self.unbooked()
        numbers = {job: number for number, step in enumerate(steps) for job in step.jobs}
        files = {file: None for step in steps for file in step.uses}
        file_numbers = {file: number for number, file in enumerate(files)}
        lasting = [file for file in self._files.values() if file.kept or file in files]
        self.present = self._taken + sum([file.held for file in lasting])
        puzzle = Puzzle(
            [[n for n in _parents_of(step, numbers) if n != own] for own, step in enumerate(steps)],
            [step.grows for step in steps],
            [[file_numbers[file] for file in step.uses] for step in steps],
            [file.size for file in files],
            self.present,
        )
        earlier = [self.turns.get(step.jobs[0].id, 0) for step in steps]
        if self.limit is None:
            way = puzzle.solve_for_cores(earlier, self.cores)
        else:
            way = puzzle.solve(earlier, self.limit)
        self.needed = way.peak
        self._lay_out([steps[number] for number in way.order], lasting)
        if self.limit is not None and self.needed > self.limit:
            return  # the last way that did fit may serve again
        for step in self.steps.values():
            self._note_turn(step)
        for job in postponed:
            turn = len(steps) + 1 + self.turns.get(job.id, 0)
            self.turns[job.id] = self.new_turns[job.id] = turn

    def unbooked(self) -> list[Step]:
        """Parents first."""
        return [step for job, step in self.steps.items() if step.turn and job is step.jobs[0]]

    def files_held(self) -> list[str]:
        return [path for path, file in self._files.items() if file.held]

    def is_next(self, step: Step) -> bool:
        while not self._waiting[-1].turn:
            self._waiting.pop()
        return self._waiting[-1] is step

    def fits(self, step: Step) -> bool:
        return self.limit is None or self.held + step.grows <= self.limit

    def leaves_a_way(self, step: Step, spare: int = 0) -> bool:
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

    def book(self, step: Step) -> None:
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

    def look_again(self, step: Step) -> None:
        """A job that is not booked yet is ready, so more may be known of its outputs."""
        expected = self._expected(step.jobs)
        step.unknown = None in expected.values()
        for path, file in step.makes.items():
            size = _room_for(expected[path], file.held)
            self._profile.add(step.turn, file.end, size - file.size)
            file.size = size

    def finish(self, job: Job) -> bool:
        """Count its outputs as they are. True if they were not foreseen."""
        if (step := self.steps.pop(job, None)) is None:
            return False
        self.book(step)
        grown = [self.recount(path) for path in step.makes]
        return step.unknown or any(grown)

    def recount(self, path: str) -> bool:
        """A file has been made or deleted. True if it takes more than was counted."""
        if (file := self._files.get(path)) is None:
            return False
        change = self.stock.on_disk(path) - file.held
        self._profile.add(0, file.end, change)
        self.held += change
        file.held, file.size = file.held + change, file.size + change
        return change > 0

    def _take_stock(
        self, graph: Graph, jobs: Sequence[Job], booked: Collection[Job], postponed: Iterable[Job]
    ) -> None:
        stock, self.steps, running = self.stock, {}, set(jobs)
        files: dict[str, _File] = {}

        def file_at(path: str) -> _File:
            if (file := files.get(path)) is None:
                held = stock.on_disk(path)
                kept = held > 0 and graph.producers[path] not in running and stock.is_kept(path)
                file = files[path] = _File(held, held, [], kept)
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
            step = Step(unit, makes, uses, None in expected.values(), turn)
            self.steps.update(dict.fromkeys(unit, step))
        self.held = self._taken + sum([file.held for file in files.values()])

    def _lay_out(self, order: list[Step], lasting: list[_File]) -> None:
        never = len(order) + 1
        profile = self._profile = Profile(never)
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

    def _note_turn(self, step: Step) -> None:
        for job in step.jobs:
            if self.turns.get(job.id, 0) != step.turn:
                self.turns[job.id] = self.new_turns[job.id] = step.turn

    def _expected(self, jobs: tuple[Job, ...]) -> dict[str, int | None]:
        return {path: size for job in jobs for path, size in self.stock.expected(job).items()}

    @staticmethod
    def _end_without(step: Step, file: _File) -> int:
        users = file.users
        while users and not users[-1].turn:
            users.pop()
        if users[-1] is not step:
            return file.end
        while len(users) > 1 and not users[-2].turn:
            del users[-2]
        return users[-2].turn + 1 if len(users) > 1 else 0


def _parents_of(step: Step, numbers: Mapping[Job, int]) -> Iterable[int]:
    return {numbers[p]: None for job in step.jobs for p in job.parents if p in numbers}


def _room_for(expected: int | None, held: int) -> int:
    """A file of unknown size counts one byte, so that the order still keeps such files few."""
    return max(1 if expected is None else expected, held)

"""The runs of a folder: which are going on, and which one each job belongs to."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable

from msgspec import Struct

from jobyard.model.records import ControllerState, Run, RunKind, State
from jobyard.store.queue_files import client_numbers
from jobyard.store.store import Store
from jobyard.system.process_id import ProcessId


class RunStatus(Struct):
    number: int
    kind: RunKind
    command: str
    user: str
    started: float
    counts: dict[State, int]


class Runs:
    def __init__(self, store: Store, controller: ProcessId | None) -> None:
        self.all = {run.number: run for run in store.read("runs", Run, "ORDER BY key")}
        own = (run for run in reversed(self.all.values()) if run.kind is RunKind.CONTROLLER)
        self._first = first = next(own, None)  # the latest that held the lease itself
        clients = set(client_numbers())
        self.has_controller = bool(controller)
        holders = (str(controller), "") if controller else ()  # 0.1.0 stored no process
        # Those that are going on or are queued, oldest first.
        self.live = [
            run
            for run in self.all.values()
            if run.ended is None
            and (run.client in clients or (run is first and run.process in holders))
        ]
        self._live = {run.number for run in self.live}
        self.is_served = bool(controller and self.live)  # else jobs can end, but none starts
        stored = list(store.read("controller", ControllerState)) if self.is_served else []
        unknown = ControllerState(capacity=first.capacity if first else {})
        self.state = next((one for one in stored if one.process == str(controller)), unknown)

    @property
    def has_clients(self) -> bool:
        """Whether anything has come through the queue beside the first run, or after it."""
        latest = max(self.all, default=0)
        return any(run.client for run in self.live) or bool(latest and self.all[latest].client)

    def of(self, wanted_by: int) -> Run | None:
        """The run that a job belongs to, given its record's `run`. Of several, it is the latest."""
        first, run = self._first, self.all.get(wanted_by)
        if not run or not first:
            return run or first
        if run.number in self._live or run.is_durable:
            return run
        is_passed_on = first.number in self._live and first.source.is_like(run.source)
        return first if run.number < first.number or is_passed_on else run

    def is_going(self, run: Run | None) -> bool:
        return bool(run and self.is_served and run.number in self._live)

    def statuses(self, jobs: Iterable[tuple[int, State]]) -> list[RunStatus]:
        """Sum up the live runs, given each job's `run` and state."""
        counts: dict[int, Counter[State]] = defaultdict(Counter)
        for (wanted_by, state), number in Counter(jobs if self.live else ()).items():
            if run := self.of(wanted_by):
                counts[run.number][state] += number
        none = dict.fromkeys(State, 0)
        return [
            RunStatus(r.number, r.kind, r.command, r.user, r.started, none | counts[r.number])
            for r in self.live
        ]

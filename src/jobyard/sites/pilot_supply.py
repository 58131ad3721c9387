"""Where a site's pilots come from: its scheduler, or workers that join by themselves."""

from __future__ import annotations

import re
import subprocess
import sys
import time
from typing import Final

from msgspec import structs

from jobyard.model import layout
from jobyard.model.errors import JobyardError, count
from jobyard.model.resources import Resources
from jobyard.schedule.pilot_sizing import PilotRequest
from jobyard.schedule.pilots import PilotPool, PilotRules
from jobyard.sites.allocations import Allocation
from jobyard.sites.batch_client import BatchClient
from jobyard.sites.pilot_channel import PilotChannel
from jobyard.sites.pilot_kinds import PilotKind, PilotKinds
from jobyard.sites.submitter import Submitter
from jobyard.store.logs import tail_of_file

MOST_FAILURES: Final = 3
_SHORTEST_PILOT: Final = 600.0
_TOO_LONG: Final = re.compile(r"time ?limit(?!s)|wall|run ?limit|too long", re.IGNORECASE)
_TOO_LARGE: Final = re.compile(r"cpu|core|processor|memory|config", re.IGNORECASE)


class SubmittedPilots:
    """Asks the scheduler for pilots of each kind, until it is plain that they cannot work."""

    def __init__(
        self, client: BatchClient, kinds: PilotKinds, channel: PilotChannel, submitter: Submitter
    ) -> None:
        self._client = client
        self._pool = client.context.scheduler.pools[client.name]
        self._kinds = kinds
        self._channel = channel
        self._submitter = submitter
        self._is_fitted = bool(kinds.usual.rules.node)

    def knows_nodes(self) -> bool:
        """Survey a site that has no partitions to tell its nodes' sizes.

        False until a dispatch has followed that, and taken out the jobs that fit no node.
        """
        if self._is_fitted:
            return True
        self._client.survey()
        if self._client.is_surveyed:
            self._is_fitted = True
            self._client.context.wake()
            self._kinds.fit_to_survey()
        return False

    def request(self, request: PilotRequest) -> list[Allocation]:
        client, common, now = self._client, self._client.settings.common, time.monotonic()
        rules, kind = request.rules, self._kinds[request.rules.kind]
        if request.is_at_limit:
            self._wait_at_limit(kind, now)
        if not request.number or now < kind.not_before:
            return []
        if not self._channel.open(common.listen, common.port) and client.carries_files:
            self._pool.is_open = False
            why = "they share no files with this folder, and it cannot listen for them"
            self._say_no_more("", why)
            return []
        rule = request.first.record.rule
        client.explain_route(rule, client.settings.for_rule(rule)[1], request.first.resources)
        allocations = self._submitter.add_pilots(request, kind.settings, kind.options)
        for allocation in allocations:
            allocation.record.pilot_kind, allocation.record.size = rules.kind, request.size
            client.context.allocations.save(allocation)
        return allocations

    def turned_away(self, members: list[Allocation]) -> None:
        """Halve a wave that has met the scheduler's submit limit, or pause if it was one pilot."""
        kind, now = self._kind_of(members[0]), time.monotonic()
        others = set(self._client.allocations).difference(members, self._client.unsubmitted)
        accepted = sum(
            not (one.is_for_one_job or one.is_by_hand or one.is_over) and self._kind_of(one) is kind
            for one in others
        )
        kind.rules.most = max(1, accepted + len(members) // 2)
        kind.next_raise = now + self._client.timer.longest
        if len(members) == 1:
            kind.not_before = now + min(self._client.timer.longest, 10)

    def refused(self, allocation: Allocation, words: str) -> None:
        """Ask for less of what the scheduler's words blame from now on, or else of everything."""
        rules, size = self._kind_of(allocation).rules, allocation.record.size or Resources()
        if size.cores > rules.cores or (size.time or 0) > rules.time:
            return  # another of its wave has been counted, and the smaller size is yet to be tried
        blames_time = bool(_TOO_LONG.search(words))
        if blames_time or not _TOO_LARGE.search(words):
            rules.time = max(rules.time / 2, min(rules.time, _SHORTEST_PILOT))
        if not blames_time:
            rules.cores = size.cores // 2 or rules.cores
        if not blames_time or rules.time == size.time:
            self.failed(allocation, words)

    def joined(self, allocation: Allocation, lifetime: float) -> None:
        """Note a pilot that was given less time than it asked for, as the next will be too."""
        rules = self._kind_of(allocation).rules
        if lifetime < rules.longest_limit * 1.01:
            rules.shortest_life = lifetime

    def succeeded(self, allocation: Allocation) -> None:
        self._kind_of(allocation).failures = 0

    def failed(self, allocation: Allocation, words: str) -> None:
        kind = self._kind_of(allocation)
        kind.failures += 1
        if kind.failures >= MOST_FAILURES and kind.rules.is_open:
            kind.rules.is_open, pilots = False, count(kind.failures, "pilot")
            self._say_no_more(
                kind.title, f"{pilots} in a row did not start. The last said:\n{words}"
            )

    def _kind_of(self, allocation: Allocation) -> PilotKind:
        """Give a pilot's kind, or a closed one if only an earlier run's options led to it."""
        if kind := self._kinds.get(allocation.record.pilot_kind):
            return kind
        return structs.replace(self._kinds.usual, rules=PilotRules(0, 0, 0, 0, is_open=False))

    def _wait_at_limit(self, kind: PilotKind, now: float) -> None:
        """Say that the user's limit keeps more pilots back, or try now and then whether it does."""
        rules, client = kind.rules, self._client
        if rules.most < kind.most and now >= kind.next_raise:
            rules.most = min(kind.most, rules.most + max(1, rules.most // 4))
            kind.next_raise = now + client.timer.longest
        elif rules.most == kind.most < self._pool.most:
            limit = count(int(rules.partition.most_jobs), "job")
            client.say_once(
                f"You may have {limit} on {client.name}, so the run keeps to "
                f"{count(kind.most, 'pilot')}{kind.title}. The rest of its jobs wait their turn."
            )

    def _say_no_more(self, title: str, why: str) -> None:
        self._client.context.notice(
            f"No more pilots{title} go to {self._client.name}, and jobs are submitted one by one: "
            + why
        )


class JoiningWorkers:
    """Starts the workers of a site that takes no submissions, or says what the run waits for."""

    def __init__(self, client: BatchClient, pool: PilotPool) -> None:
        self._context = client.context
        self._say_once = client.say_once
        self._pool = pool
        self._starts_workers = client.backend.starts_workers
        self._launcher: subprocess.Popen[bytes] | None = None
        self._launches = 0  # since a new worker last started a job
        self._last_empty = self._context.scheduler.now

    def succeeded(self) -> None:
        self._launches = 0

    def seek(self) -> None:
        """Start workers, or say that the run waits for some, since there is work that none took."""
        if self._pool.pilots:
            self._report_misfits()
        elif not self._starts_workers:
            self._say_once("Waiting for workers: start `jobyard worker` in this folder.")
        else:
            self._last_empty = self._context.scheduler.now
            if self._launcher is None or self._launcher.poll() is not None:
                self._launch()

    def _report_misfits(self) -> None:
        pool, scheduler = self._pool, self._context.scheduler
        workers = [pilot for pilot in pool.pilots.values() if not pilot.closing]
        firsts = [shape.first_task() for shape in pool.queue.shapes.values()] if workers else []
        misfits = [t for t in firsts if not any(pool.suits(w, t, scheduler.now) for w in workers)]
        for task in misfits:
            self._say_once(f"No worker has the room or time for {task.job.id} ({task.resources}).")
        # By now all of an allocation's nodes have joined, and waiting would only waste it.
        complete = self._starts_workers and scheduler.now - self._last_empty > pool.rules.idle
        if complete and misfits and misfits == firsts and not scheduler.in_flight:
            problem = "this allocation has no room or time for"
            if own := [task for task in pool.queue.tasks() if task.is_own]:
                scheduler.halt(f"{problem} {next((t for t in misfits if t.is_own), own[0]).job.id}")
            else:
                self._context.give_up(list(pool.queue.tasks()), JobyardError(f"{problem} it"))

    def _launch(self) -> None:
        if self._launches >= MOST_FAILURES:
            self._launches = 0
            error = JobyardError(f"no worker could start:\n{tail_of_file(layout.WORKERS_LOG)}")
            self._context.give_up(list(self._pool.queue.tasks()), error)
            return
        self._launches += 1
        with open(layout.WORKERS_LOG, "ab") as log:
            self._launcher = subprocess.Popen(
                [sys.executable, "-P", "-m", "jobyard", "worker", "--wait", "52w"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

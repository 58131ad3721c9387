"""A scheduler that runs real workers and pilots, and is as unreliable as it is told to be."""

from __future__ import annotations

import math
import os
import signal
from dataclasses import dataclass

from campaign.kernel import Kernel
from campaign.promises import Promises
from msgspec import Struct

from jobyard import pilot
from jobyard.backends import registry
from jobyard.backends.base import (
    Backend,
    Busy,
    Node,
    Phase,
    Report,
    Submission,
    Survey,
    Unavailable,
)
from jobyard.model.messages import Offer, PilotSettings
from jobyard.model.outcome import Cause
from jobyard.worker import __main__ as worker

NODES = ("n1", "n2", "n3")
_GRACE = 8.0


@dataclass
class Member:
    submission: Submission
    index: int
    listed_from: float
    history: list[Report]
    cause: Cause | None = None  # once it is being ended

    @property
    def name(self) -> str:
        return f"{self.submission.token}/{self.index}"


class Cluster:
    def __init__(self, kernel: Kernel, promises: Promises, note) -> None:
        self.members: dict[str, Member] = {}  # by native id
        self.chances: dict[str, float] = {}  # of each fault, at each call that it can spoil
        self.kernel, self.promises, self.note = kernel, promises, note
        Simulated.cluster = self
        registry._BUILT_IN["simulated"] = f"{__name__}:Simulated"
        pilot.find_offer = lambda cores, memory, seconds: Offer(
            cores, memory or 16 << 30, (), seconds, kernel.time() + seconds
        )

    def suffers(self, fault: str) -> bool:
        if happens := self.kernel.random.random() < self.chances.get(fault, 0):
            self.note(f"FAULT {fault}")
        return happens

    def travel(self) -> None:
        """A message goes to or from the scheduler."""
        self.kernel.step()
        self.kernel.sleep(self.kernel.random.uniform(0, 10 if self.suffers("late") else 0.1))

    def enqueue(self, submission: Submission, index: int, delay: float) -> str:
        member = Member(submission, index, self.kernel.now + delay, [Report(Phase.QUEUED)])
        self.members[native_id := str(len(self.members) + 1)] = member
        self.kernel.spawn("scheduler", lambda: self._serve(member), host="head")
        return native_id

    def end(self, member: Member, cause: Cause) -> None:
        member.cause = member.cause or cause

    def running(self) -> list[Member]:
        return [one for one in self.members.values() if one.history[-1].phase is Phase.RUNNING]

    def _serve(self, member: Member) -> None:
        kernel, random, asked = self.kernel, self.kernel.random, member.submission
        wait = member.listed_from - kernel.now + random.choice([0.1, 1, 6]) * random.random()
        nodes = [name for name in NODES if name not in asked.avoid] or NODES
        node = asked.resources.pin.node if asked.resources.pin else random.choice(nodes)

        def processes():
            return kernel.living(lambda one: one.session == member.name)

        def is_free():
            return all(self.members[one].history[-1].phase is Phase.ENDED for one in asked.after)

        kernel.wait_for(lambda: member.cause or is_free(), math.inf, 1)
        if not kernel.wait_for(lambda: member.cause, wait):
            member.history.append(Report(Phase.RUNNING, node))
            first = self._start(member, node)
            if self.suffers("repeated"):
                kernel.wait_for(lambda: os.path.exists(f"{asked.spool}/{member.index}.claim"), 5)
                self._start(member, random.choice(nodes))
            limit = asked.resources.time or 1e6
            if not kernel.wait_for(lambda: member.cause or not first.alive, limit, 1):
                member.cause = Cause.OUT_OF_TIME
            for process in processes() if member.cause else ():
                kernel.signal(process, signal.SIGTERM)
            kernel.wait_for(lambda: not processes(), _GRACE)
            kernel.kill_all(lambda one: one.session == member.name)
            member.cause = member.cause or (Cause.SIGNAL if first.status else Cause.SUCCESS)
        member.history.append(Report(Phase.ENDED, node, str(member.cause), member.cause))

    def _start(self, member: Member, node: str):
        size = member.submission.resources

        def script() -> None:
            if "jobyard.pilot" in member.submission.script:
                pilot.main(member.name, PilotSettings(size.cores, size.memory, size.time, 20))
            else:
                worker.main(member.name)

        return self.kernel.spawn("worker", script, host=node, session=member.name)


class Options(Struct, frozen=True):
    pass


class Simulated(Backend[Options]):
    options_type = Options
    places_jobs = has_dependencies = True
    cluster: Cluster

    def largest_submission(self):
        return 3

    def submit(self, submission):
        cluster = self.cluster
        self._request()
        if cluster.suffers("busy"):
            raise Busy("too many jobs")
        is_ambiguous = cluster.suffers("ambiguous")
        delay = cluster.kernel.random.choice([0, 3, 20]) * is_ambiguous
        ids = [cluster.enqueue(submission, index, delay) for index in range(submission.size)]
        cluster.note(f"submitted {submission.token} as {ids}")
        if is_ambiguous:
            raise Unavailable("timed out")
        return self._answer(ids)

    def poll(self, tickets):
        cluster, reports = self.cluster, {}
        cluster.promises.polled()
        self._request()
        for ticket in tickets:
            history = cluster.members[ticket.native_id].history
            if cluster.suffers("forgotten"):
                reports[ticket] = Report(Phase.ABSENT)
            elif cluster.suffers("stale"):
                reports[ticket] = cluster.kernel.random.choice(history)
            elif not cluster.suffers("lost"):
                reports[ticket] = history[-1]
        return self._answer(reports)

    def cancel(self, tickets):
        self._request()
        for ticket in tickets:
            self.cluster.note(f"cancels {ticket.native_id}")
            if not self.cluster.suffers("lost"):
                self.cluster.end(self.cluster.members[ticket.native_id], Cause.CANCELLED)
        self._answer(None)

    def find(self, token, submitted, spool):
        self._request()
        now, members = self.cluster.kernel.now, self.cluster.members.items()
        return self._answer(
            {
                member.index: native_id
                for native_id, member in members
                if member.submission.token == token and member.listed_from <= now
            }
        )

    def survey(self):
        return Survey(tuple(Node(name, "up", True, 16, 64 << 30) for name in NODES))

    def _request(self) -> None:
        self._answer(None)

    def _answer(self, answer):
        self.cluster.travel()
        if self.cluster.suffers("lost"):
            raise Unavailable("no answer")
        return answer

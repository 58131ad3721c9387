"""Who has how much of a pool, and whether there is room for more."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from enum import StrEnum
from typing import Final

from msgspec import Struct

from jobyard.model.buffer import Persistent
from jobyard.model.errors import abridge
from jobyard.model.pool import Pool, Terms
from jobyard.model.units import format_size

FORMAT: Final = 1
INPUT_PREFIX: Final = "input-"  # starts the key of a copy that the jobs on a node share
PENDING_EXPIRY: Final = 60.0  # seconds for which a request keeps its turn without being renewed


class BufferPhase(StrEnum):
    PENDING = "pending"
    STAGING_IN = "staging_in"
    STAGED_IN = "staged_in"  # also a persistent buffer that is ready
    RUNNING = "running"
    STAGING_OUT = "staging_out"
    TEARDOWN = "teardown"
    COMPLETE = "complete"
    STAGE_IN_FAILED = "stage_in_failed"
    STAGE_OUT_FAILED = "stage_out_failed"
    TEARDOWN_FAILED = "teardown_failed"


LEAVING: Final = frozenset(
    {BufferPhase.STAGE_IN_FAILED, BufferPhase.TEARDOWN, BufferPhase.TEARDOWN_FAILED}
)
_USING: Final = frozenset(BufferPhase) - LEAVING - {BufferPhase.PENDING}


class Owner(Struct, frozen=True, omit_defaults=True):
    user: str
    account: str = ""
    partition: str = ""
    qos: str = ""


class Entry(Struct, omit_defaults=True):
    """A buffer, or a request for one. Its key is also the name of its folder."""

    key: str
    size: int  # rounded up
    owner: Owner
    state: BufferPhase = BufferPhase.PENDING
    name: str = ""  # of a persistent buffer
    shared: bool = False
    job: str = ""
    folder: str = ""  # the project's
    project: str = ""  # tells that state folder from any other
    work: str = ""  # a digest of the job's fingerprint
    process: str = ""  # whoever will see it through
    mover: str = ""  # the process that last copied for it
    uses: tuple[str, ...] = ()
    creates: tuple[Persistent, ...] = ()
    destroys: tuple[str, ...] = ()
    hurry: bool = False
    expected: float = 0.0  # when its job should start
    turn: float = 0.0  # the earliest that has been, so that a request never moves back
    seen: float = 0.0
    since: float = 0.0  # when it got its space
    error: str = ""
    used: int = 0  # bytes that it was last seen to hold
    inputs: tuple[str, ...] = ()  # the keys of the shared copies that its job has
    source: str = ""  # of a shared copy, whose `work` is its stamp

    @property
    def title(self) -> str:
        return self.name or self.job or self.source or self.key

    @property
    def taken(self) -> int:
        """What it counts for: its booking, or more if it holds more."""
        return max(self.size, self.used)

    @property
    def is_input(self) -> bool:
        return self.key.startswith(INPUT_PREFIX)

    @property
    def is_lasting(self) -> bool:
        """Whether only a person, or a job that says so, will free it."""
        return self.state is BufferPhase.STAGE_OUT_FAILED or bool(
            self.name and self.state in _USING
        )

    def awaits_its_run(self, user: str) -> bool:
        """Whether it needs its own run: if that has gone, no sweep by this user will free it."""
        return (
            self.state in (BufferPhase.RUNNING, BufferPhase.STAGING_OUT) or self.owner.user != user
        )


class SpaceAnswer(StrEnum):
    START = "can start"
    LIMIT = "exceeds a limit"
    SPACE = "not enough space now"


class Answer(Struct, frozen=True):
    reply: SpaceAnswer
    detail: str = ""
    final: bool = False  # waiting will not help
    stuck: bool = False  # the end of other jobs will not help, so it keeps none waiting
    short: int = 0  # bytes

    def __str__(self) -> str:
        return f"{self.reply}: {self.detail}" if self.detail else self.reply.value


def persistent_key(name: str) -> str:
    return f"persistent-{name}"


def overrun_words(used: int, size: int) -> str:
    return f"it had {format_size(used)} in a buffer of {format_size(size)}"


class StatedTerms(Struct, frozen=True):
    terms: Terms
    user: str
    file: str
    since: float


class Ledger(Struct):
    format: int = FORMAT
    entries: dict[str, Entry] = {}
    spent: list[tuple[Owner, float]] = []  # byte-seconds, of buffers that have gone
    lost: int = 0  # bytes that the site's `state` command calls unusable
    terms: StatedTerms | None = None

    def holders(self) -> list[Entry]:
        """List what takes space. A shared copy that a job has is part of that job's buffer."""
        granted = [one for one in self.entries.values() if one.state is not BufferPhase.PENDING]
        linked = {key for one in granted for key in one.inputs}
        return [one for one in granted if one.key not in linked] if linked else granted

    def users_of(self, name: str) -> list[Entry]:
        return [one for one in self.entries.values() if name in one.uses and one.state in _USING]

    def grant(self, pool: Pool, entry: Entry, now: float) -> None:
        """Give a request its space.

        Everything that a job needs is taken at once, so none holds a part and waits for more.
        """
        for new in self._to_create(entry):
            key = persistent_key(new.name)
            made = Entry(key, pool.rounded(new.size), entry.owner, BufferPhase.STAGING_IN, new.name)
            made.shared, made.process, made.since = new.shared, entry.process, now
            made.work = entry.key  # it goes with that job, unless the stage-in succeeds
            self.entries[key] = made
        for name in entry.destroys:
            if unwanted := self.entries.get(persistent_key(name)):
                unwanted.state, unwanted.process = BufferPhase.TEARDOWN, entry.process
        entry.state, entry.since = BufferPhase.STAGING_IN, now
        self.entries[entry.key] = entry

    def withdraw(self, key: str) -> None:
        """Remove a request, unless it has been granted."""
        if key in self.entries and self.entries[key].state is BufferPhase.PENDING:
            del self.entries[key]

    def release(self, key: str, now: float) -> None:
        entry = self.entries.pop(key, None)
        if entry and entry.size and entry.since:
            totals = dict(self.spent)
            totals[entry.owner] = totals.get(entry.owner, 0.0) + _byte_seconds(entry, now)
            self.spent = list(totals.items())

    def byte_hours(self, now: float) -> dict[Owner, float]:
        totals = dict(self.spent)
        for entry in filter(lambda one: one.since, self.holders()):
            totals[entry.owner] = totals.get(entry.owner, 0.0) + _byte_seconds(entry, now)
        return {owner: seconds / 3600 for owner, seconds in totals.items()}

    def need(self, pool: Pool, entry: Entry) -> int:
        return entry.size + sum(pool.rounded(new.size) for new in self._to_create(entry))

    def answer(
        self, pool: Pool, entry: Entry, room: int, now: float, is_abandoned: Callable[[Entry], bool]
    ) -> Answer:
        """Say whether a request can have its space now.

        `room` is the capacity, less what cannot be had. Earlier requests go first.
        """
        lasting = [
            one
            for one in self.holders()
            if one.is_lasting or (one.awaits_its_run(entry.owner.user) and is_abandoned(one))
        ]
        ahead: list[Entry] = []
        capped: list[Entry] = []  # these hold up only their own user or account
        for other in self.entries.values():
            waits = other.state is BufferPhase.PENDING and now - other.seen < PENDING_EXPIRY
            if (
                waits
                and (other.turn, other.key) < (entry.turn, entry.key)
                and other.key != entry.key
            ):
                theirs = self._answer(pool, other, room, lasting, [], [])
                if not theirs.final and not theirs.stuck:
                    (capped if theirs.reply is SpaceAnswer.LIMIT else ahead).append(other)
        return self._answer(pool, entry, room, lasting, ahead, capped)

    def _answer(
        self,
        pool: Pool,
        entry: Entry,
        room: int,
        lasting: list[Entry],
        ahead: list[Entry],
        capped: list[Entry],
    ) -> Answer:
        need = self.need(pool, entry)
        holders = [one for one in self.holders() if one.key not in entry.inputs]
        if objection := refusal_by(pool, entry, need) or self._about_persistent(pool, entry):
            return objection
        if not need:
            return Answer(SpaceAnswer.START)
        needs = f"it needs {format_size(need)}"
        limited = None
        for kind, name, limit in _limits(pool, entry.owner):
            has = _total(one for one in holders if getattr(one.owner, kind) == name)
            earlier = (one for one in ahead + capped if getattr(one.owner, kind) == name)
            if has + sum(self.need(pool, one) for one in earlier) + need > limit:
                kept = _total(one for one in lasting if getattr(one.owner, kind) == name)
                words = f"{needs}, and {kind} {name} has {format_size(has)} of {format_size(limit)}"
                limited = Answer(
                    SpaceAnswer.LIMIT, f"{words} in {pool.name}", stuck=kept + need > limit
                )
                if limited.stuck:
                    return limited
        free = room - _total(holders)
        words = f"{needs}, and {pool.name} has {format_size(max(free, 0))} free"
        if need > room - _total(lasting):
            causes = [abridge(map(_as_obstacle, lasting))] if lasting else []
            causes += ["unusable space"] if room < pool.capacity else []
            return Answer(
                SpaceAnswer.SPACE, f"{words}, because of {' and '.join(causes)}", stuck=True
            )
        if limited:
            return limited
        if (short := need + sum(self.need(pool, one) for one in ahead) - free) > 0:
            behind = f"; it comes after {abridge(one.title for one in ahead)}" if ahead else ""
            others = {one.folder: None for one in holders if one.folder not in ("", entry.folder)}
            shared = f"; jobs in {abridge(others)} use the pool too" if others else ""
            return Answer(SpaceAnswer.SPACE, words + behind + shared, short=short)
        return Answer(SpaceAnswer.START)

    def _about_persistent(self, pool: Pool, entry: Entry) -> Answer | None:
        creates = {new.name for new in entry.creates}
        for name in (*entry.uses, *entry.destroys):
            found, title = self.entries.get(persistent_key(name)), f"the buffer {name}"
            if found is None:
                if name not in creates and name in entry.uses:
                    words = f"{pool.name} has no persistent buffer {name}"
                    return Answer(SpaceAnswer.LIMIT, words, final=True)
            elif found.owner.user != entry.owner.user and not (found.shared and name in entry.uses):
                return Answer(
                    SpaceAnswer.LIMIT, f"{title} belongs to {found.owner.user}", final=True
                )
            elif name in entry.destroys:
                if not entry.hurry and (users := self.users_of(name)):
                    words = f"{title} is in use by {abridge(one.title for one in users)}"
                    return Answer(SpaceAnswer.SPACE, words, stuck=True)
            elif found.state is not BufferPhase.STAGED_IN:
                doing = "created" if found.state is BufferPhase.STAGING_IN else "destroyed"
                return Answer(SpaceAnswer.SPACE, f"{title} is being {doing}", stuck=True)
        return None

    def _to_create(self, entry: Entry) -> list[Persistent]:
        return [new for new in entry.creates if persistent_key(new.name) not in self.entries]


def refusal_by(pool: Pool, entry: Entry, need: int = 0) -> Answer | None:
    """What even an empty pool would refuse."""
    need = need or entry.size
    if not pool.admits_user(user := entry.owner.user):
        return Answer(SpaceAnswer.LIMIT, f"{user} may not use the pool {pool.name}", final=True)
    bounds = {f"the pool {pool.name} holds": int(pool.capacity)} | {
        f"in {pool.name} the {kind} {name} may have": limit
        for kind, name, limit in _limits(pool, entry.owner)
    }
    for whose, most in bounds.items():
        if need > most:
            words = f"it needs {format_size(need)}, and {whose} {format_size(most)}"
            return Answer(SpaceAnswer.LIMIT, words, final=True)
    return None


def _as_obstacle(entry: Entry) -> str:
    if entry.is_lasting:
        return entry.title
    return f"{entry.title} (its run has gone; `jobyard run` in {entry.folder} collects it)"


def _limits(pool: Pool, owner: Owner) -> list[tuple[str, str, int]]:
    names = ("user", owner.user), ("account", owner.account)
    return [(*pair, limit) for pair in names if (limit := pool.limit(*pair)) is not None]


def _total(entries: Iterable[Entry]) -> int:
    return sum(entry.taken for entry in entries)


def _byte_seconds(entry: Entry, now: float) -> float:
    return entry.size * max(0.0, now - entry.since)

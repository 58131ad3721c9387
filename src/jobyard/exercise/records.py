"""What a sweep's folder keeps: its plan, and at the end its result."""

from __future__ import annotations

from enum import StrEnum
from typing import Any, Final

from msgspec import Struct

from jobyard.store.documents import Document

PLAN: Final = "sweep.json"
RESULT: Final = "result.json"
RESOURCE_LIST: Final = "resource_list.txt"
SHARED_LOG: Final = "shared_exerciser.log"


class Status(StrEnum):
    """How a test went, in order from the best to the worst."""

    PASS = "pass"
    UNREACHED = "unreached"
    TIMEOUT = "timeout"
    FAIL = "fail"
    ERROR = "error"  # a fault of the test itself


class Target(Struct, frozen=True, gc=False):
    """A node that is sampled for a resource."""

    resource: str
    number: int
    node: str
    attribute: str = ""  # the one whose value names the resource
    gpus: int = 0
    obstacle: str = ""  # why no job is sent
    avoid: tuple[str, ...] = ()  # as its partners, in a test on several nodes


class SweepRequest(Struct, frozen=True):
    """What a person asked for. Asking for the same again resumes a sweep that was cut short."""

    site: str
    options: dict[str, Any]
    tests: dict[str, str]  # the folder of each; empty for one that is built in
    by: str
    fraction: str


class SweepPlan(Document):
    request: SweepRequest
    started: float
    owner: str  # the process that runs it
    targets: list[Target]
    skipped: list[str]  # the nodes that a person has excluded


class Sample(Struct, gc=False):
    """The result of one test on one node."""

    number: int
    node: str
    status: Status
    reason: str = ""
    output: str = ""
    seconds: float | None = None
    partners: list[str] = []  # the other nodes of a test on several
    undecided: bool = False  # it failed, but maybe through no fault of this node


class Cell(Struct, gc=False):
    """The result of one test on one resource, which is that of its worst sample."""

    resource: str
    test: str
    status: Status
    reason: str
    output: str
    samples: list[Sample]

    @classmethod
    def of(cls, resource: str, test: str, samples: list[Sample]) -> Cell:
        worst = worst_of(samples)
        named = worst.reason and worst.node != resource and worst.status is not Status.ERROR
        reason = f"{worst.node}: {worst.reason}" if named else worst.reason
        return cls(resource, test, worst.status, reason, worst.output, samples)


class SweepResult(Document):
    sweep: str  # its folder's name
    site: str
    started: float
    ended: float
    results: list[Cell]
    skipped: list[str]
    finished: bool = True  # only a finished one is stored


_BADNESS: Final = {status: rank for rank, status in enumerate(Status)}


def worst_of(samples: list[Sample]) -> Sample:
    return max(samples, key=lambda sample: _BADNESS[sample.status])

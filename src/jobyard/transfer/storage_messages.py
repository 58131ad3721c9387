"""What a controller and a node leave for each other in storage, below `allocations/TOKEN/`."""

from __future__ import annotations

from typing import Final, TypeVar

import msgspec
from msgspec import Struct

from jobyard.model.errors import JobyardError
from jobyard.model.files import FileState

ALLOCATIONS: Final = "allocations"
FORMAT: Final = 1


class _Versioned(Struct, kw_only=True):
    format: int = FORMAT


class MemberTask(Struct):
    """What one allocation of a submission fetches, runs and stores."""

    inbox: str
    inputs: dict[str, str]  # path to URL
    outputs: tuple[str, ...]
    extras: tuple[str, ...]  # that need not exist


class SubmissionTask(_Versioned):
    """All that the members of a submission need. Its key is `task`."""

    script: str
    stand_in: str
    source: str  # the URL of the workflow's source, if it has any
    members: list[MemberTask]


class Delivery(_Versioned):
    """What one allocation sends back. It is written last, so the files that it names are whole."""

    journal: str
    printed: str  # by the script, rather than by the job
    files: list[FileState]
    problem: str = ""  # with a file that could not be stored


T = TypeVar("T", bound=_Versioned)


def task_key(token: str) -> str:
    return f"{ALLOCATIONS}/{token}/task"


def member_key(allocation: str, kind: str) -> str:
    return f"{ALLOCATIONS}/{allocation}.{kind}"


def decode(data: bytes, kind: type[T]) -> T:
    if (found := msgspec.json.decode(data, type=_Versioned).format) > FORMAT:
        raise JobyardError(
            f"the storage holds format {found}, from a newer Jobyard",
            "Use the same version of Jobyard on the nodes and for the controller.",
        )
    return msgspec.json.decode(data, type=kind)

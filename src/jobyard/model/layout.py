"""Where things are in the state folder. Paths are relative to the project's folder."""

from __future__ import annotations

import os
from typing import Final

from jobyard.model.files import STATE_FOLDER

DATABASE: Final = f"{STATE_FOLDER}/state.db"
SEAL: Final = f"{STATE_FOLDER}/state.seal"
UP_TO_DATE: Final = f"{STATE_FOLDER}/up-to-date"
LEASES: Final = f"{STATE_FOLDER}/lease"
REQUESTS: Final = f"{STATE_FOLDER}/requests"
QUEUE: Final = f"{STATE_FOLDER}/queue"
ALLOCATIONS: Final = f"{STATE_FOLDER}/allocations"
ASIDE: Final = f"{STATE_FOLDER}/aside"
STAGED_OUT: Final = f"{STATE_FOLDER}/staged-out"
CHECKPOINTS: Final = f"{STATE_FOLDER}/checkpoints"
DIGESTS: Final = f"{STATE_FOLDER}/digests"
SCRATCH: Final = f"{STATE_FOLDER}/scratch"
TRASH: Final = f"{STATE_FOLDER}/trash"
EXTRA_FILES: Final = f"{STATE_FOLDER}/extra-files"
BUFFERS: Final = f"{STATE_FOLDER}/buffers"
FUNCTIONS: Final = f"{STATE_FOLDER}/functions"
SHELLS: Final = f"{STATE_FOLDER}/shells"
VALUES: Final = f"{STATE_FOLDER}/values"
CALLS: Final = f"{STATE_FOLDER}/calls"
SOFTWARE: Final = f"{STATE_FOLDER}/software"
SOURCE: Final = f"{STATE_FOLDER}/source"
JOINING: Final = f"{STATE_FOLDER}/joining"
WORKERS_LOG: Final = f"{STATE_FOLDER}/workers.log"
STDIN: Final = f"{STATE_FOLDER}/stdin.txt"
CONTROLLER_LOG: Final = f"{STATE_FOLDER}/controller.log"
CONTROLLER_JOBS: Final = f"{STATE_FOLDER}/controller-of-"  # and a user's id
# What every member of a group that shares the project must be able to write:
FOLDERS: Final = (
    *(LEASES, REQUESTS, QUEUE, f"{QUEUE}/numbers", ALLOCATIONS),
    *(ASIDE, CHECKPOINTS, SCRATCH, FUNCTIONS, JOINING, CALLS),
)
REWRITTEN: Final = (
    *(DATABASE, f"{DATABASE}-wal", SEAL, UP_TO_DATE),
    *(WORKERS_LOG, STDIN, CONTROLLER_LOG),
)


def allocation_token(microseconds: int) -> str:
    """Tokens sort by age, and differ between folders that share a cluster."""
    return f"{microseconds:013x}{os.urandom(2).hex()}"


class Spool:
    """The files of one allocation. Those of one submission share a folder."""

    def __init__(self, name: str) -> None:
        self.token, _, self.index = name.partition("/")
        self.folder = f"{ALLOCATIONS}/{self.token}"
        self.shell_worker = f"{self.folder}/worker.sh"
        self.stem = f"{ALLOCATIONS}/{name}"
        self.claim = f"{self.stem}.claim"
        self.inbox = f"{self.stem}.inbox"
        self.journal = f"{self.stem}.journal"
        self.log = f"{self.stem}.log"
        self.out = f"{self.stem}.out"  # what the worker itself printed
        self.result = f"{self.stem}.result"  # an archive of all that a back end has carried home

    def large_log(self, token: int) -> str:
        """Where an attempt's output stays if it is too large to add to `log`."""
        return f"{self.stem}.{token}.log"

    def slot(self, number: int) -> str:
        return f"{self.stem}.slot{number}"

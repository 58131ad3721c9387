"""What `engine` says about a Snakefile, as plain data."""

from __future__ import annotations

from typing import Any, Final

from msgspec import Struct

TIMESTAMP: Final = ".snakemake_timestamp"


class Invocation(Struct, frozen=True):
    """All that is needed to read a Snakefile in the same way again."""

    file: str
    arguments: tuple[str, ...]  # of Snakemake's own command line
    settings: tuple[str, ...]  # KEY=VALUE
    cores: int | None  # unless the arguments or a profile say
    remote: bool
    set_resources: tuple[str, ...] = ()  # see `Source`
    has_site: bool = False  # the user has named one, whatever executor a profile has


class JobFacts(Struct, eq=False):
    """One of Snakemake's jobs. Its paths are relative to the project's folder."""

    id: str
    rule: str
    place: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    marks: tuple[int, ...]
    ancient: frozenset[str]  # inputs whose changes do not count
    after: tuple[str, ...]  # jobs that read a file before this one updates it
    priority: int
    retries: int
    group: str
    local: bool
    piped: bool
    idle: bool  # it has no body
    defers: bool  # only Snakemake can tell whether it is up to date
    decides: bool  # it is a checkpoint
    provisional: bool
    native: Any
    cache: bool = False
    hidden: tuple[tuple[str, str], ...] = ()  # each a stand-in, and a file that it stands for


class Shell(Struct):
    """What Snakemake would do for a plain shell job. Paths are relative to `folder`."""

    executable: str
    command: str
    variables: dict[str, str]
    folder: str
    temporary_folder: str  # empty for the node's own
    logs: list[str]
    touched: list[str]
    stamped: list[str]  # output folders, which get a file that holds their time


class JobRequest(Struct):
    """Tells a Snakemake on a node which job to run."""

    rule: str
    wildcards: dict[str, str]
    number: int
    attempt: int
    threads: int
    inputs: str = ""  # a digest of their names, as they were planned
    shares_files: bool = False
    on_site: bool = False


Ticket = JobRequest  # as the stored arguments of format 1 name it

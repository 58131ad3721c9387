"""How to run a workflow, and how a run reports back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from jobyard.model.job import LOCAL
from jobyard.model.records import Attempt, JobRecord, State

if TYPE_CHECKING:
    from jobyard.control.sites.site_settings import SiteSettings
    from jobyard.schedule.scheduler import Scheduler
    from jobyard.schedule.task import Moved


class Options(Struct, frozen=True, kw_only=True):
    cores: int | None = None
    memory: int | None = None
    resources: Mapping[str, int] = {}
    force: tuple[str, ...] = ()
    on: str = LOCAL
    site_options: Mapping[str, object] = {}
    sites: Mapping[str, SiteSettings] = {}  # all that the run uses, other than this machine
    local_cores: int | None = None
    pilots: str | None = None
    submit_all: bool = False
    offline: bool = False  # leave alone the sites on which jobs are out
    keep_going: bool = False
    wait: bool = False
    policy: Mapping[str, Any] = {}  # fields of `Policy`
    output_wait: float = 5.0
    grace: float = 5.0
    notify: Mapping[str, str] = {}  # overrides for the [notify] table
    disk: int | None = None  # bytes of temporary files
    order: str = "time"

    @property
    def minds_disk(self) -> bool:
        return self.disk is not None or self.order == "disk"


class Summary(Struct):
    exit_status: int
    seconds: float
    counts: dict[State, int]  # of every job in the graph
    ran: int  # of those that are done, how many needed an attempt
    halted: str
    troubled: list[tuple[JobRecord, Attempt | None]]  # failed, held or cancelled
    handed_over: bool = False  # a scheduler has jobs that the run did not wait for


class Reporter:
    """This one says nothing."""

    def notice(self, text: str) -> None:
        """Something that the user should know, even with `-q`."""

    def begin(self, scheduler: Scheduler, total: int) -> None:
        """The plan is accepted and stored, and jobs are about to start."""

    def grew(self, tasks: int) -> None:
        """This many more jobs may have to run."""

    def moved(self, move: Moved) -> None: ...

    def tick(self) -> None: ...

    def pause(self) -> None:
        """Something else is about to write to the terminal."""

    def hang_up(self) -> None:
        """The terminal has gone."""

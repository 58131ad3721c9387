"""How to run a workflow, and how a run reports back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from jobyard.model.cache import CacheSettings
from jobyard.model.job import LOCAL
from jobyard.model.question import Choice, Question
from jobyard.model.records import Attempt, JobRecord, State

if TYPE_CHECKING:
    from jobyard.schedule.scheduler import Scheduler
    from jobyard.schedule.task import Moved
    from jobyard.sites.settings import SiteSettings


class Options(Struct, frozen=True, kw_only=True):
    cores: int | None = None
    memory: int | None = None
    resources: Mapping[str, int] = {}
    set_resources: tuple[str, ...] = ()  # RULE:KEY=VALUE
    force: tuple[str, ...] = ()
    answer: Choice | None = None  # to all that the run would ask
    on: str = LOCAL
    has_site: bool = False  # the user has given `on`
    site_options: Mapping[str, object] = {}
    sites: Mapping[str, SiteSettings] = {}  # all that the run uses, other than this machine
    local_cores: int | None = None
    pilots: str | None = None
    submit_all: bool = False
    controller: str = ""  # the site on which the controller is to run, in batch jobs
    resumes: bool = False  # such a job goes on with a run, whose failures and cancellations stand
    offline: bool = False  # leave alone the sites on which jobs are out
    out_of_turn: bool = False  # go on although another user's jobs are out
    keep_going: bool = False
    restarts_failed: bool = True  # the jobs that failed while no controller was running
    wait: bool = False
    policy: Mapping[str, Any] = {}  # fields of `Policy`
    output_wait: float = 5.0
    grace: float = 5.0
    notify: Mapping[str, str] = {}  # overrides for the [notify] table
    disk: int | None = None  # bytes of temporary files
    order: str = "time"
    command: str = ""  # as it was typed
    cache: CacheSettings = CacheSettings()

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
    controller_job: str = ""  # the one that is to go on with the run, in words
    questions: Sequence[Question] = ()  # that came up in mid-run
    cache_hits: int = 0  # among those that `ran`


class Reporter:
    """Tells the user how a run is going. This base class says nothing."""

    def notice(self, text: str) -> None:
        """Something that the user should know, even with `-q`."""

    def progress(self, text: str) -> None:
        """How far some long work of the controller's own has got."""

    def begin(self, scheduler: Scheduler, total: int) -> None:
        """The plan is accepted and stored, and jobs are about to start."""

    def grew(self, tasks: int) -> None:
        """This many more jobs may have to run."""

    def moved(self, move: Moved) -> None: ...

    def troubled(self, record: JobRecord, attempt: Attempt) -> None:
        """This attempt has left its job failed or held."""

    def tick(self) -> None: ...

    def pause(self) -> None:
        """Something else is about to write to the terminal."""

    def hang_up(self) -> None:
        """The terminal has gone."""

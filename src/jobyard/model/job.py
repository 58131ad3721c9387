"""Rules and jobs: what every workflow format turns into."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Final

from msgspec import Struct

from jobyard.model.layout import FUNCTIONS
from jobyard.model.resources import Resources

if TYPE_CHECKING:
    from jobyard.model.buffer import BufferRequest
    from jobyard.model.cargo import Cargo
    from jobyard.model.event import Audience
    from jobyard.model.records import JobRecord
    from jobyard.model.software import Software
    from jobyard.model.ward import Ward

LOCAL: Final = "local"  # the site that is the controller's own machine
NOTHING: Mapping[str, Any] = MappingProxyType({})


class Job(Struct, eq=False, gc=False):
    id: str
    rule: Rule
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    wildcards: tuple[str, ...] = ()
    details: Any = None  # the format's own
    parents: tuple[Job, ...] = ()  # set by the planner, as is `after`
    after: tuple[Job, ...] = ()  # the parents that were named, rather than found through files
    provisional: bool = False  # more is known of it once its parents are done; see `Rule.unfold`

    @property
    def awaited(self) -> tuple[Job, ...]:
        """The parents that must be done before it can run, or be worked out."""
        if not self.provisional:
            return self.parents
        return tuple([parent for parent in self.parents if parent.rule.decides]) or self.parents


class Setting(Struct, frozen=True, gc=False):
    """What may differ between the attempts of a job without making it another job."""

    resources: Resources
    attempt: int = 1
    checkpoint: str = ""
    scratch: str = ""
    alone: bool = False  # it has a site's allocation to itself
    cargo: str = ""  # set if its node shares no files with us; see `Cargo.folder`
    records: Mapping[str, JobRecord] = NOTHING  # to read how others have ended; none in a dry run
    buffers: tuple[tuple[str, str], ...] = ()  # the names and paths of persistent ones


class Call(Struct, frozen=True):
    """A Python function and its argument, serialised."""

    function: bytes
    argument: bytes
    preload: str = ""  # a slow module, which a worker imports once before it forks


class Rule:
    """Makes jobs and says what they run. Formats subclass it; the defaults suit a bare name."""

    wildcards: tuple[str, ...] = ()
    matchers: tuple[re.Pattern[str], ...] = ()  # one for each output, where there are wildcards
    marks: tuple[int, ...] = ()  # one for each output, or none if no output is marked
    after: tuple[str, ...] = ()  # names of rules, or ids of jobs
    resources = Resources()
    resources_vary = False  # `resources_for` depends on the job
    inputs_vary = False  # a function gives the inputs, so the rule may end its own recursion
    uses_scratch = False
    buffer: BufferRequest | None = None
    ward: Ward | None = None
    audience: Audience | None = None
    traces: tuple[str, ...] = ()  # files that it leaves however it ends; it reruns if one is gone
    uses_checkpoint = False  # it wants the folder, whatever its policy says
    priority: int | None = None
    policy: Mapping[str, Any] = NOTHING  # fields of `Policy`
    site: str | None = None
    software: Software | None = None
    ancient: frozenset[str] = frozenset()  # inputs that must be there, but whose changes are moot
    has_verdicts = False  # another runner works in this folder too; see `verdict`
    defers = False  # that runner's verdict counts even where Jobyard has a record
    attachments: Mapping[str, bytes] = NOTHING  # by path; see `attach`
    decides: bool = False  # its outputs decide what provisional jobs turn out to be
    group: str = ""  # see `group_of`
    in_turn = False  # the members of its group run one at a time

    def __init__(self, name: str, place: str = "") -> None:
        self.name = name
        self.place = place

    def job(self, wildcards: tuple[str, ...] = ()) -> Job:
        return Job(self.name, self)

    def unfold(self, job: Job) -> Sequence[Job]:
        """What a provisional job turns out to be, now that those that it awaited are done and
        their outputs are there. First the job itself, with the same id and outputs, and
        provisional again if there is more to await. Then any new jobs that no rule would give."""
        raise NotImplementedError

    def memo(self, unfolded: Job) -> bytes:
        """What lets `recall` stand in for `unfold` once a temporary deciding file has gone."""
        return b""

    def recall(self, job: Job, memo: bytes) -> Sequence[Job]:
        """Nothing if the rule has changed since. The deciding file is then made again."""
        return ()

    def group_of(self, job: Job) -> str:
        """Jobs with the same name share an allocation. Asked only if the rule has a `group`."""
        return self.group

    def verdict(self, job: Job) -> str:
        """Why the format's own runner would run the job, or nothing if it would not."""
        raise NotImplementedError

    def recipe(self, job: Job) -> tuple[str, dict[str, str]]:
        """The code and the parameters that decide the result, without resources or comments."""
        return self.command(job, Setting(self.resources)), {}

    def command(self, job: Job, setting: Setting) -> str:
        """The shell command; for a function, a description."""
        return ""

    def gist(self, job: Job) -> str:
        """What to show in place of a command that is mostly Jobyard's own wrapping."""
        return ""

    def environment(self, setting: Setting) -> dict[str, str]:
        """More variables. Unlike an `export`, these let a plain command run with no shell."""
        return {}

    def call(self, job: Job, setting: Setting) -> Call | None:
        return None

    def resources_for(self, job: Job, input_size: int, attempt: int) -> Resources:
        return self.resources

    def buffer_for(self, job: Job, input_size: int) -> BufferRequest | None:
        """Asked only if `buffer` is set."""
        return self.buffer

    def attach(self, name: str, content: bytes) -> str:
        """The path of an executable file that will be there, on any node, for this rule's jobs."""
        from hashlib import sha256

        path = f"{FUNCTIONS}/{sha256(content).hexdigest()[:20]}.d/{name}"
        self.attachments = {**self.attachments, path: content}
        return path

    def fit_site(self, backend: str, options: Mapping[str, Any]) -> Mapping[str, Any] | None:
        """Learn where the jobs will run, before they are planned. Returns site options of the
        rule's own, if any; with those, even none, each job has an allocation to itself."""
        return None

    def declared_size(self, job: Job, output: int, input_size: Callable[[], int]) -> int | None:
        """The bytes that a temporary output will take, by its place among the outputs."""
        return None

    def cargo(self, job: Job, setting: Setting) -> Cargo | None:
        """Asked only if `setting.cargo` is set."""
        return None

    def directives(self, job: Job) -> tuple[tuple[str, ...], ...]:
        """For each component, lines that have the scheduler itself stage the job's data."""
        return ()

    def record_path(self, job: Job) -> str | None:
        """Where the user wants the job's final record."""
        return None

    def place_of(self, job: Job) -> str:
        return self.place


Hook = str | Callable[..., object]


class Blueprint(Struct):
    """A loaded workflow."""

    rules: Sequence[Rule] = ()  # those with wildcards
    jobs: Sequence[Job] = ()  # those known without a target
    default_jobs: Sequence[Job] = ()
    default_paths: Sequence[tuple[Sequence[str], str]] = ()  # each list with its place
    policy: Mapping[str, Any] = NOTHING
    hooks: Mapping[str, Sequence[Hook]] = NOTHING  # for start, success and failure
    place: str = ""
    limits: Mapping[str, int] = NOTHING  # named resources that the workflow itself offers
    keep_going: bool = False
    made_for: tuple[str, ...] = ()  # targets that the format has resolved into its default jobs
    options: Mapping[str, Any] = NOTHING  # fields of `Options` that the workflow sets
    conclude: Callable[[Sequence[Job]], None] | None = None  # given the done jobs, after any run
    verdict: str = ""  # a job: if that is done the run has succeeded, whatever became of others

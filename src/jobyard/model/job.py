"""Rules and jobs: what every workflow format turns into."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Final

from msgspec import Struct

from jobyard.model.fingerprint import is_stand_in, real_names
from jobyard.model.layout import FUNCTIONS
from jobyard.model.resources import Resources

if TYPE_CHECKING:
    from jobyard.model.buffer import BufferRequest
    from jobyard.model.event import Audience
    from jobyard.model.extra_files import ExtraFiles
    from jobyard.model.finalizer import Coverage
    from jobyard.model.records import JobRecord
    from jobyard.model.references import References
    from jobyard.model.software import Software

LOCAL: Final = "local"  # the site that is the controller's own machine
NOTHING: Mapping[str, Any] = MappingProxyType({})
NO_CONDITIONS: Final[dict[str, str]] = {}  # one for all jobs, and never changed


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

    @property
    def real_outputs(self) -> Sequence[str]:
        """Its outputs as the user knows them, with no stand-in."""
        if not any(map(is_stand_in, self.outputs)):
            return self.outputs
        conditions = self.rule.conditions(self)
        return [name for path in self.outputs for name in real_names(path, conditions)]


class Setting(Struct, frozen=True, gc=False):
    """What may differ between the attempts of a job without making it another job."""

    resources: Resources
    attempt: int = 1
    checkpoint: str = ""
    scratch: str = ""
    alone: bool = False  # it has a site's allocation to itself
    extras_folder: str = ""  # `ExtraFiles.folder`, if its node shares no files with us
    records: Mapping[str, JobRecord] = NOTHING  # to read how others have ended; none in a dry run
    buffers: tuple[tuple[str, str], ...] = ()  # the names and paths of persistent ones
    # The files of code that its fingerprint takes as they are now. A call carries no older text.
    watched: frozenset[str] = frozenset()


class Call(Struct, frozen=True):
    """A Python function and its argument, serialised."""

    function: bytes
    argument: bytes
    preload: str = ""  # a slow module that is safe for the worker itself to import, before it forks
    imports: tuple[str, ...] = ()  # what it starts by importing; see `worker.fork_servers`
    files: dict[str, bytes] = {}  # by path: the large values that the argument refers to


class Rule:
    """Makes jobs and says what they run. Formats subclass it; the defaults suit a bare name."""

    wildcards: tuple[str, ...] = ()
    matchers: tuple[re.Pattern[str], ...] = ()  # one for each output, where there are wildcards
    output_folders: tuple[str, ...] = ()  # of those outputs, as far as no wildcard is in them
    marks: tuple[int, ...] = ()  # one for each output, or none if no output is marked
    after: tuple[str, ...] = ()  # names of rules, or ids of jobs
    resources = Resources()
    set_resources: Collection[str] = ()  # the names of those that the command line has replaced
    resources_vary = False  # `resources_for` depends on the job
    inputs_vary = False  # a function gives the inputs, so the rule may end its own recursion
    uses_scratch = False
    buffer: BufferRequest | None = None
    coverage: Coverage | None = None
    part_of: tuple[str, ...] = ()  # ids of the jobs that stand for it and others; forced with them
    rivals: tuple[str, ...] = ()  # ids that its work has in other forms; see `plan.results`
    peers: Sequence[Job] = ()  # the jobs of a list that are named by their place in it
    audience: Audience | None = None
    traces: tuple[str, ...] = ()  # files that it leaves however it ends; it reruns if one is gone
    has_logs = False  # else `logs` gives none
    log_names: Mapping[str, int | slice] = NOTHING  # places among its `logs`
    uses_checkpoint = False  # it wants the folder, whatever its policy says
    priority: int | None = None
    policy: Mapping[str, Any] = NOTHING  # fields of `Policy`
    site: str | None = None
    software: Software | None = None
    ancient: frozenset[str] = frozenset()  # inputs that must be there, but whose changes are moot
    has_verdicts = False  # another runner works in this folder too; see `verdict`
    defers = False  # that runner's verdict counts even where Jobyard has a record
    leaves_to_runner = False  # and then even against that record, as the user has asked
    attachments: Mapping[str, bytes] = NOTHING  # by path; see `attach`
    decides: bool = False  # its outputs decide what provisional jobs turn out to be
    cache = False  # its results are shared through the run's cache, if that has one
    group: str = ""  # see `group_of`
    site_options_vary = False  # `site_options` gives each job its own
    at_once = 0  # the most members of its group that run side by side; 0 for all
    keeps_incomplete = False  # the outputs of a job that has failed for good stay in place
    needs_allocation = False  # no pilot can run its jobs, whatever their site options
    fails_allocation = False  # the scheduler must see a failure, as its own jobs may depend on that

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
        """Unfold a job from its `memo`.

        Nothing if the rule has changed since: the deciding file is then made again.
        """
        return ()

    def group_of(self, job: Job) -> str:
        """Name the job's group.

        Jobs with the same name share an allocation. Asked only if the rule has a `group`.
        """
        return self.group

    def reads_own_place(self) -> bool:
        """Whether its place among its `peers` may decide its result, though not in its recipe."""
        return False

    def verdict(self, job: Job) -> str:
        """Why the format's own runner would run the job, or nothing if it would not."""
        raise NotImplementedError

    def is_vouched_for(self, job: Job) -> bool:
        """Whether that runner has a record of the job's outputs as they are now."""
        return False

    def has_made(self, job: Job) -> bool:
        """Say whether that runner itself made the job's outputs as they are now."""
        raise NotImplementedError

    def recipe(self, job: Job) -> tuple[str, dict[str, str]]:
        """The code and the parameters that decide the result, without resources or comments."""
        return self.command(job, Setting(self.resources)), {}

    def conditions(self, job: Job) -> dict[str, str]:
        """What else decides the result, such as `variable_conditions`. Reasons say "NAME changed".

        A result that is too old to have any adopts them, where a new recipe would rerun it.
        """
        return NO_CONDITIONS

    def variables_for_scripts(self, inherited: Mapping[str, str]) -> Mapping[str, str]:
        """The variables that decide a result if the job's own files read them.

        `inherited` has the user's, as this process has them. Leave out those that jobs do not get.
        """
        own = self.software.variables if self.software else ()
        return {name: value for name, value in inherited.items() if name not in own}

    def references(self, job: Job) -> References:
        """What its code names, which leads to the user's own files and to installed programs.

        Work them out once for the rule, where they are the same for all of its jobs.
        """
        return ()

    def command(self, job: Job, setting: Setting) -> str:
        """The shell command; for a function, a description."""
        return ""

    def gist(self, job: Job, setting: Setting) -> str:
        """The user's own command, filled in, where `command` has Jobyard's wrapping around it."""
        return ""

    def logs(self, job: Job) -> tuple[str, ...]:
        """The files in which the job tells how it went. They stay in place when it fails."""
        return ()

    def software_names(self, job: Job) -> dict[str, str]:
        """Its modules, conda environment and container, as the user has named them."""
        if not (software := self.software):
            return {}
        modules = " ".join(software.modules)
        names = {"modules": modules, "conda": software.conda, "container": software.container}
        return {kind: name for kind, name in names.items() if name}

    def shell_set_up(self, job: Job, setting: Setting, enter: str) -> str:
        """For `jobyard shell`: lines that do what `command` does first, and then run `enter`.

        If `command` could not run from there, give `enter` the words that can, as its arguments.
        """
        return f"exec {enter}"

    def environment(self, setting: Setting) -> dict[str, str]:
        """More environment variables for the job.

        Unlike an `export`, these let a plain command run with no shell.
        """
        return {}

    def call(self, job: Job, setting: Setting) -> Call | None:
        return None

    def resources_for(self, job: Job, input_size: int, attempt: int) -> Resources:
        return self.resources

    def replace_resources(self, values: Mapping[str, float]) -> None:
        """Use these amounts in place of the declared ones. Other names are named resources."""
        self.resources = self.resources.changed(values)

    def buffer_for(self, job: Job, input_size: int) -> BufferRequest | None:
        """Work out what the job asks of a pool. Asked only if `buffer` is set."""
        return self.buffer

    def attach(self, name: str, content: bytes) -> str:
        """Attach an executable file, and return its path on any node of this rule's jobs."""
        from hashlib import sha256

        path = f"{FUNCTIONS}/{sha256(content).hexdigest()[:20]}.d/{name}"
        self.attachments = {**self.attachments, path: content}
        return path

    def fit_site(self, backend: str, options: Mapping[str, Any]) -> Mapping[str, Any] | None:
        """Learn where the jobs will run, before they are planned.

        Returns the rule's own site options, or None. With an empty mapping, as with
        `needs_allocation`, each job has an allocation to itself.
        """
        return None

    def site_options(self, job: Job, attempt: int, resources: Resources) -> Mapping[str, Any]:
        """The site options of one allocation with these `resources`, where they differ by job.

        A rule that has any sets `site_options_vary`, and returns `{}` from `fit_site`.
        """
        return NOTHING

    def declared_size(self, job: Job, output: int, input_size: Callable[[], int]) -> int | None:
        """The bytes that a temporary output will take, by its place among the outputs."""
        return None

    def extra_files(self, job: Job, setting: Setting) -> ExtraFiles | None:
        """Name the undeclared files that travel with the job.

        Asked only if `setting.extras_folder` is set.
        """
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
    sets_resources: bool = False  # the format has applied `Source.set_resources` itself
    made_for: tuple[str, ...] = ()  # targets that the format has resolved into its default jobs
    until: tuple[str, ...] = ()  # ids of the jobs that stand in for those targets; see `cli.until`
    texts: Mapping[str, bytes] = NOTHING  # its files as they were read, the main one first
    config: Mapping[Any, Any] = NOTHING  # like `texts`, for provenance
    options: Mapping[str, Any] = NOTHING  # fields of `Options` that the workflow sets
    # Given the run's back end and its site's options, returns those that the workflow changes.
    site_options: Callable[[str, Mapping[str, Any]], Mapping[str, Any]] | None = None
    conclude: Callable[[Sequence[Job]], None] | None = None  # given the done jobs, after any run
    would_make: Callable[[str], Sequence[Job]] | None = None  # see `Graph`; if `rules` cannot tell
    verdict: str = ""  # a job: if that is done the run has succeeded, whatever became of others

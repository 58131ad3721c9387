"""The rules of clients' jobs, as the controller holds them."""

from __future__ import annotations

import pickle
from collections.abc import Mapping

from jobyard.config.policy import read_policy
from jobyard.config.settings import read_settings
from jobyard.control.queue.connection import ClientConnection
from jobyard.formats.template import Template, compile_command
from jobyard.model.errors import JobyardError
from jobyard.model.job import LOCAL, Job, Rule, Setting
from jobyard.model.policy import Checkpoint, Policy
from jobyard.model.queue import QueuedRule
from jobyard.model.records import IN_FLIGHT, JobRecord
from jobyard.model.references import References
from jobyard.plan.references.shell import shell_references
from jobyard.schedule.scheduler import Scheduler
from jobyard.schedule.task import Task
from jobyard.sites.open_sites import OpenSites


class ClientRule(Rule):
    def __init__(self, queued: QueuedRule, client: ClientConnection, sites: OpenSites) -> None:
        """Open the rule's site, and read its policy on top of the folder's.

        What is wrong with it is kept for `check`, and so for the answer about its jobs.
        """
        super().__init__(queued.name)
        self.client = client
        self.executable = queued.executable
        self.resources, self.priority, self.marks = queued.resources, queued.priority, queued.marks
        self.wildcards = queued.wildcards
        self.whole_policy = Policy()
        self._command: Template | str = ""
        self.runs_on = LOCAL
        self._problem: JobyardError | None = None
        self._copies_files = False
        try:
            self._command = compile_command(queued.command, queued.wildcards, ())
            heads = () if isinstance(self._command, str) else self._command.heads
            self.uses_scratch = "scratch" in heads
            self.whole_policy = _policy_of(queued, uses_checkpoint="checkpoint" in heads)
            self.runs_on = sites.open_for_client(queued.site, queued.site_options, queued.name)
            if site := sites.batch.get(self.runs_on):
                site.client.settings.check_request(queued.name, queued.resources)
                self._copies_files = site.client.job_settings.sandbox
        except JobyardError as error:
            self._problem = error
        except Exception as error:  # as from another package's back end; other clients go on
            self._problem = JobyardError(f"{queued.name} cannot run on {queued.site}: {error!r}")

    def check(self, scheduler: Scheduler) -> None:
        """Refuse a rule whose jobs could never start."""
        if self._problem:
            raise self._problem
        resources, capacity = self.resources, scheduler.capacity
        if self.runs_on == LOCAL and (resources.nodes > 1 or resources.components):
            raise JobyardError("this machine is only one node", "Run it with --on SITE.")
        if self.runs_on == LOCAL and resources.cores > (cores := self.client.hello.cores):
            problem = f"{self.name} needs {resources.cores} cores, and may use {cores}"
            raise JobyardError(problem, "Ask for less, or use a site with --on.")
        if excess := scheduler.selector.excess(capacity.demand(self.runs_on, resources)):
            problem = f"{self.name} can never start: it {capacity.shortage(*excess)}"
            raise JobyardError(problem, "Ask for less, or use a site with --on.")

    def serve(self, job: Job, record: JobRecord, scheduler: Scheduler) -> Task:
        """Have the scheduler run one of the rule's jobs."""
        task = Task(job, record, self.whole_policy, self.runs_on, resources=self.resources)
        task.client, task.priority = self.client.share, self.priority or 0
        if record.state not in IN_FLIGHT:
            record.asks, record.site = self.resources, self.runs_on  # saved with its next move
        return scheduler.serve(task)

    def command(self, job: Job, setting: Setting) -> str:
        command = self._command
        return command if isinstance(command, str) else command.render(job, setting)

    def variables_for_scripts(self, inherited: Mapping[str, str]) -> Mapping[str, str]:
        return {}  # its jobs have their client's variables, not the controller's

    def references(self, job: Job) -> References:
        """The scripts that must travel. Elsewhere, editing one is no reason to repeat the job."""
        if not self._copies_files:
            return ()
        return shell_references(self.command(job, Setting(self.resources)))


def _policy_of(rule: QueuedRule, *, uses_checkpoint: bool) -> Policy:
    if not rule.pickled_policy:
        policy = Policy().overridden_by(read_settings().policy)
        policy = policy.overridden_by(read_policy(rule.policy))
        needs_folder = uses_checkpoint and not policy.checkpoint
        return policy.overridden_by({"checkpoint": Checkpoint()} if needs_folder else {})
    try:
        whole: Policy = pickle.loads(rule.pickled_policy)  # from a file that is this user's alone
    except Exception as error:
        problem = f"the controller cannot load the policy of {rule.name}: {error}"
        raise JobyardError(problem, "Let its functions use only installed packages.") from None
    return whole

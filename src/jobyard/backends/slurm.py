"""Slurm, through sbatch, squeue and scancel, and through sacct where there is one."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain

from msgspec.structs import replace

from jobyard.backends import slurm_site
from jobyard.backends.base import (
    Barred,
    Busy,
    Node,
    Phase,
    Refused,
    Report,
    Submission,
    Survey,
    Ticket,
    Unavailable,
)
from jobyard.backends.commands import CommandBackend, chunks, complaint
from jobyard.backends.slurm_listing import (
    SACCT_FORMAT,
    SINFO_FORMAT,
    SQUEUE_FORMAT,
    JobListing,
    as_reserved,
    read_sacct,
    read_sinfo,
    read_squeue,
)
from jobyard.backends.slurm_submit import (
    SlurmOptions,
    arguments_for,
    ending_with,
    excluded_nodes,
    given_value,
    job_id_of,
)
from jobyard.backends.transport import Reply
from jobyard.model.errors import JobyardError, abridge
from jobyard.model.partition import Partition
from jobyard.model.resources import Resources

_NO_ANSWER = re.compile(
    r"timed out|unable to contact|zero bytes|connection|communicat|unexpected message"
    r"|transport endpoint|standby mode|authentication|munge",
    re.IGNORECASE,
)
_LIMIT = re.compile(
    r"(Max|Grp)SubmitJob|temporarily un|inactive or drain|submissions disabled|I/O error writing"
)
_OF_THE_ACCOUNT = re.compile(r"SubmitJob|Invalid account")
_WAITS_AT_LIMIT = re.compile(
    r"(Assoc|QOS|Max)\w+|Licenses|Partition(Down|Inactive)|.*Reserved for maintenance"
)
# Arguments that say only where, and at whose cost, an allocation runs.
_PLACEMENT = re.compile(
    r"--(partition|account|qos|constraint|prefer|reservation|exclude|nodelist|comment|wckey|nice)=.*"
    r"|--exclusive"
)
_ALREADY_OVER = re.compile(r"Invalid job id|already (completing|finished)")
_HAS_STARTED = re.compile(r"no longer pending|already (completing|finished)")
# With these, a job would be lost to us or would run a second time.
_RESERVED = re.compile(
    r"(--(array|clusters?|job-name|output|requeue|test-only|wait|wrap)(=.*)?|-[aJMoW].*|:)"
)
# A user's own defaults, which would hide our jobs from the command.
_FILTERS = {
    "squeue": "ACCOUNT LICENSES NAMES PARTITION QOS STATES USERS",
    "scancel": "ACCOUNT BATCH FULL INTERACTIVE NAME PARTITION QOS STATE USER WCKEY",
}
# From 22.05 on, srun does not take this over from sbatch.
_SHARE_CORES = 'export SRUN_CPUS_PER_TASK="${SLURM_CPUS_PER_TASK:-1}"'
_NAME_NODE = 'export JOBYARD_NODE="$SLURMD_NODENAME"'
# Of Slurm's commands, sacct alone does not read this variable.
_ON_CLUSTER = ("sh", "-c", 'exec "$@" ${SLURM_CLUSTERS:+"--clusters=$SLURM_CLUSTERS"}', "sh")
_CLOCK_MARGIN = 3600  # seconds by which Slurm's clock may lag ours


class SlurmBackend(CommandBackend[SlurmOptions]):
    options_type = SlurmOptions
    passes_environment = True
    has_dependencies = True
    places_jobs = True
    opens_spool = True
    tells_grant = True
    has_shells = True
    commands = ("sbatch", "squeue", "scancel", "scontrol")
    _config = ""

    def run(self, argv: Sequence[str], *, stdin: str = "", timeout: float = 180) -> Reply:
        if self.options.cluster:
            argv = ["env", f"SLURM_CLUSTERS={self.options.cluster}", *argv]
        return super().run(argv, stdin=stdin, timeout=timeout)

    def check_request(self, resources: Resources, options: SlurmOptions) -> None:
        if options.cluster != self.options.cluster:
            raise JobyardError("cluster cannot differ by rule", "Give it a site of its own.")
        named = options.cluster or os.environ.get("SLURM_CLUSTERS", "")
        if "," in named or named == "all":  # each has job ids of its own
            raise JobyardError(f"a site cannot be the clusters '{named}'", "Set `cluster` to one.")
        if not options.cluster and os.environ.get("SBATCH_CLUSTERS", named) != named:
            problem = "SBATCH_CLUSTERS would send jobs where squeue does not look"
            raise JobyardError(problem, "Set the site's `cluster`, as with -o cluster=NAME.")
        for argument in filter(_RESERVED.fullmatch, chain(options.extra, *options.component_extra)):
            raise JobyardError(
                f"extra cannot hold '{argument}'", "Remove it: Jobyard could not follow the job."
            )
        for part in (resources, *resources.components):
            if part.cores % part.tasks:
                raise JobyardError(
                    f"{part.tasks} tasks cannot share cores={part.cores} evenly",
                    "Make `cores`, the number on each node, a multiple of `tasks`.",
                )

    def largest_submission(self) -> int:
        limits = re.findall(r"\b(?:MaxArraySize|max_array_tasks) *= *(\d+)", self._read_config())
        return max(1, min(map(int, limits), default=1))

    def submit(self, submission: Submission[SlurmOptions]) -> list[str]:
        is_array = submission.size > 1
        if is_array and submission.resources.components:
            raise Refused("Slurm has no arrays of heterogeneous jobs")
        if not submission.resources.components:
            submission = replace(submission, script=f"{_SHARE_CORES}\n{submission.script}")
        submission = self._placed(submission)
        script = self.write_script(submission, "$SLURM_ARRAY_TASK_ID" if is_array else "0")
        arguments = arguments_for(submission)
        if not self.opens_spool:
            arguments = [
                re.sub(r"(?s)^--output=.*", "--output=/dev/null", one) for one in arguments
            ]
        reply = self.run(["sbatch", "--parsable", *arguments, script])
        ids = re.findall(r"^(\d+)(?:;\S+)?$", reply.stdout, re.MULTILINE)
        if reply.status != 0 or not ids:
            raise self._failure(reply, submission)
        return [f"{ids[-1]}_{index}" for index in range(submission.size)] if is_array else ids[-1:]

    def _placed(self, submission: Submission[SlurmOptions]) -> Submission[SlurmOptions]:
        options = submission.options
        if pin := submission.resources.pin:
            submission = replace(submission, avoid=(*submission.avoid, *pin.avoid))
        if submission.avoid:
            options = ending_with(options, f"--exclude={excluded_nodes(submission)}")
        if pin:
            attribute, partition = pin.resource or ("", "")
            if attribute != "partition":  # the node may be outside the default one
                partition = options.partition or self._first_partitions.get(pin.node, "")
            options = ending_with(replace(options, partition=partition), f"--nodelist={pin.node}")
        return replace(submission, options=options, script=f"{_NAME_NODE}\n{submission.script}")

    @cached_property
    def _first_partitions(self) -> dict[str, str]:
        return {node.name: dict(reversed(node.attributes))["partition"] for node in self._nodes()}

    def redirect(self, tickets: Sequence[Ticket], submission: Submission[SlurmOptions]) -> bool:
        queue = self._queue()  # an id may have passed to another job
        waiting = (t for t in tickets if (r := queue.get(t)) and r.phase is Phase.QUEUED)
        for job in {job_id_of(ticket.native_id) for ticket in waiting}:
            change = f"JobId={job}", f"ExcNodeList={excluded_nodes(submission)}"
            reply = self.run(["scontrol", "update", *change])
            if reply.status != 0 and not _HAS_STARTED.search(reply.stderr):
                return False
        return True

    def _failure(self, reply: Reply, submission: Submission[SlurmOptions]) -> Exception:
        words = complaint(reply).replace("sbatch: error: ", "")
        if reply.status not in (1, 255) or _NO_ANSWER.search(words.rpartition("; ")[2]):
            return Unavailable(f"sbatch gave no job id: {words}")
        if _OF_THE_ACCOUNT.search(words) and (accounts := self._site.open_accounts()):
            account = self._site.account(submission.options)
            if account not in accounts:
                problem = f"you may submit no jobs under the account '{account}' ({words})"
                return Barred(problem, f"Give -o account=NAME. You have {abridge(accounts, 8)}.")
        if _LIMIT.search(words):
            return Busy(words)
        # Sites word their own errors, so make sure that this one was a refusal.
        reports = self._queue().of(submission.token).values()
        if any(report.phase is not Phase.ENDED for report in reports):
            return Unavailable(f"sbatch failed, yet the job is queued: {words}")
        return Refused(words)

    def poll(self, tickets: Sequence[Ticket]) -> Mapping[Ticket, Report]:
        queue, history = self._queue(), JobListing()
        forgotten = {job_id_of(ticket.native_id) for ticket in tickets if not queue.get(ticket)}
        for ids in chunks(sorted(forgotten)):
            history.update(self._history(f"--jobs={','.join(ids)}"))
        absent = Report(Phase.ABSENT)
        return {ticket: queue.get(ticket) or history.get(ticket) or absent for ticket in tickets}

    def cancel(self, tickets: Sequence[Ticket]) -> None:
        queue = self._queue()  # an id may have passed to another job
        live = (t.native_id for t in tickets if (r := queue.get(t)) and r.phase is not Phase.ENDED)
        for ids in chunks(live):
            reply = self._unfiltered("scancel", *ids)
            if reply.status != 0 and not _ALREADY_OVER.search(reply.stderr):
                raise Unavailable(f"scancel failed: {complaint(reply)}")

    def find(self, token: str, submitted: float, spool: str) -> Mapping[int, str]:
        queue = self._queue()
        age = max(0, round(time.time() - submitted)) + _CLOCK_MARGIN
        reports = self._history(f"--starttime=now-{age}seconds").of(token) | queue.of(token)
        # A rejected submission can leave a failed job of the same name: prefer live, then recent.
        ids = sorted(reports, key=lambda id: (reports[id].phase != Phase.ENDED, int(job_id_of(id))))
        return {int(id.partition("_")[2] or 0): id for id in ids}

    def survey(self) -> Survey:
        nodes = self._nodes()
        states = self._squeue("--states=PENDING,RUNNING", "--format=%T").split()
        return Survey(tuple(nodes), states.count("PENDING"), states.count("RUNNING"))

    def nodes_for(self, options: SlurmOptions, attribute: str = "") -> Sequence[Node]:
        partition = given_value(options, "partition", "p") or options.partition
        filters = {"partition": partition, "nodes": given_value(options, "nodelist", "w")}
        nodes = self._nodes(*(f"--{name}={value}" for name, value in filters.items() if value))
        if partition:
            nodes = [replace(node, on_request=False) for node in nodes]
        if excluded := self._host_names(given_value(options, "exclude", "x")):
            nodes = [node for node in nodes if node.name not in excluded]
        if reservation := given_value(options, "reservation") or options.reservation:
            reserved = self._host_names(self._reserved(reservation))
            nodes = [as_reserved(node) for node in nodes if node.name in reserved]
        constraint = given_value(options, "constraint", "C") or options.constraint
        wanted = {("feature", name) for name in re.split("[&,|]", constraint)}
        if re.fullmatch(r"[\w.&,-]+", constraint):
            return [node for node in nodes if wanted.issubset(node.attributes)]
        if re.fullmatch(r"[\w.|-]+", constraint):
            return [node for node in nodes if not wanted.isdisjoint(node.attributes)]
        return nodes  # Slurm alone reads the others

    def _reserved(self, names: str) -> str:
        """The host lists of these reservations."""
        lists = []
        for row in self.output(["scontrol", "--oneliner", "show", "reservation"]).splitlines():
            found = re.match(r"ReservationName=(\S+) .*?\bNodes=(\S*)", row)
            if found and found[1] in names.split(",") and found[2] != "(null)":
                lists.append(found[2])
        return ",".join(lists)

    def _host_names(self, hosts: str) -> set[str]:
        if "/" in hosts:  # a file of names
            hosts = ",".join(self.output(["cat", "--", hosts]).split())
        return set(self.output(["scontrol", "show", "hostnames", hosts]).split() if hosts else ())

    def shell_command(
        self, ticket: Ticket, node: str, argv: Sequence[str], *, terminal: bool
    ) -> list[str]:
        cluster = ["env", f"SLURM_CLUSTERS={self.options.cluster}"] * bool(self.options.cluster)
        step = "--overlap", "--nodes=1", "--ntasks=1", *["--pty"] * terminal
        return [*cluster, "srun", "--quiet", f"--jobid={ticket.native_id}", *step, *argv]

    def partitions(self, options: SlurmOptions) -> Sequence[Partition]:
        return self._site.partitions(options)

    def in_partition(self, options: SlurmOptions, name: str) -> SlurmOptions:
        return replace(options, partition=name)

    def suits_pilots(self, options: SlurmOptions) -> bool:
        own = set(options.extra).difference(self.options.extra)
        return not options.component_extra and all(map(_PLACEMENT.fullmatch, own))

    def is_limit(self, reason: str) -> bool:
        return bool(_WAITS_AT_LIMIT.fullmatch(reason))

    @cached_property
    def _site(self) -> slurm_site.SlurmSite:
        if not (config := slurm_site.read_settings(self._read_config())):
            return slurm_site.SlurmSite()
        user = slurm_site.read_settings(self._optional("sh", "-c", slurm_site.USER_SCRIPT))
        rows = self._optional("scontrol", "--all", "--oneliner", "show", "partition")
        layout = ",".join(f"{field}:|" for field in slurm_site.NODE_FIELDS).removesuffix("|")
        nodes = self._optional("sinfo", "--all", "--exact", "-h", f"--Format={layout}")
        associations = qos = []
        if self.options.accounting and "assoc" in config.get("AccountingStorageEnforce", ""):
            whose = f"name={user.get('Name')}", f"cluster={config.get('ClusterName')}"
            associations = self._accounting(slurm_site.ACCOUNT_FIELDS, "user", "withassoc", *whose)
            qos = self._accounting(slurm_site.QOS_FIELDS, "qos") if associations else []
        return slurm_site.SlurmSite(
            config,
            user,
            slurm_site.read_partitions(rows),
            slurm_site.read_table(nodes, slurm_site.NODE_FIELDS),
            associations,
            {row["Name"]: row for row in qos},
        )

    def _accounting(self, fields: tuple[str, ...], *query: str) -> list[slurm_site.Row]:
        text = self._optional("sacctmgr", "-nP", "show", *query, f"format={','.join(fields)}")
        return slurm_site.read_table(text, fields)

    def _read_config(self) -> str:
        self._config = self._config or self._optional("scontrol", "show", "config")
        return self._config

    def _optional(self, *argv: str) -> str:
        """Run a command that only adds knowledge, and return nothing if it fails."""
        try:
            return self.output(argv, timeout=30)
        except Unavailable:
            return ""

    def _nodes(self, *filters: str) -> list[Node]:
        return read_sinfo(self.output(["sinfo", "-hN", f"--Format={SINFO_FORMAT}", *filters]))

    def _queue(self) -> JobListing:
        # By user, because a list of ids makes squeue fail when it holds one forgotten job.
        return read_squeue(self._squeue("--me", "--states=all", f"--format={SQUEUE_FORMAT}"))

    def _squeue(self, *arguments: str) -> str:
        reply = self._unfiltered("squeue", "--all", "--array", *arguments)
        if reply.status != 0:
            raise Unavailable(f"squeue failed: {complaint(reply)}")
        if "STATE" not in reply.stdout:  # the heading tells an empty queue from a mute command
            raise Unavailable("squeue printed no table")
        return reply.stdout

    def _history(self, selection: str) -> JobListing:
        """List ended jobs by sacct. It only adds causes to squeue's answer, so it may be empty."""
        if not self.options.accounting:
            return JobListing()
        argv = ["sacct", "-nPX", "--duplicates", f"--format={SACCT_FORMAT}", selection]
        try:
            return read_sacct(self.output([*_ON_CLUSTER, *argv], timeout=60))
        except Unavailable:
            return JobListing()

    def _unfiltered(self, command: str, *arguments: str) -> Reply:
        unset = [f"-u{command.upper()}_{name}" for name in _FILTERS[command].split()]
        return self.run(["env", *unset, command, *arguments])

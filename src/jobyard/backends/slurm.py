"""Slurm, through sbatch, squeue and scancel, and through sacct where there is one."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain

from msgspec.structs import replace

from jobyard.backends.base import (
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
    Listing,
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
from jobyard.model.errors import JobyardError
from jobyard.model.resources import Resources

_NO_ANSWER = re.compile(
    r"timed out|unable to contact|zero bytes|connection|communicat|unexpected message"
    r"|transport endpoint|standby mode|authentication|munge",
    re.IGNORECASE,
)
_LIMIT = re.compile(
    r"(Max|Grp)SubmitJob|temporarily un|inactive or drain|submissions disabled|I/O error writing"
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
_CLOCK_MARGIN = 3600  # seconds by which Slurm's clock may lag ours


class SlurmBackend(CommandBackend[SlurmOptions]):
    options_type = SlurmOptions
    has_dependencies = True
    places_jobs = True
    commands = ("sbatch", "squeue", "scancel", "scontrol")
    _largest_array = 0

    def check_request(self, resources: Resources, options: SlurmOptions) -> None:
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
        if not self._largest_array:
            try:
                config = self.output(["scontrol", "show", "config"])
            except Unavailable:
                return 1
            limits = re.findall(r"\b(?:MaxArraySize|max_array_tasks) *= *(\d+)", config)
            self._largest_array = max(1, min(map(int, limits), default=1))
        return self._largest_array

    def submit(self, submission: Submission[SlurmOptions]) -> list[str]:
        is_array = submission.size > 1
        if is_array and submission.resources.components:
            raise Refused("Slurm has no arrays of heterogeneous jobs")
        if not submission.resources.components:
            submission = replace(submission, script=f"{_SHARE_CORES}\n{submission.script}")
        submission = self._placed(submission)
        script = self.write_script(submission, "$SLURM_ARRAY_TASK_ID" if is_array else "0")
        reply = self.run(["sbatch", "--parsable", *arguments_for(submission), script])
        ids = re.findall(r"^(\d+)(?:;\S+)?$", reply.stdout, re.MULTILINE)
        if reply.status != 0 or not ids:
            raise self._failure(reply, submission.token)
        return [f"{ids[-1]}_{index}" for index in range(submission.size)] if is_array else ids[-1:]

    def _placed(self, submission: Submission[SlurmOptions]) -> Submission[SlurmOptions]:
        options = submission.options
        if submission.avoid:
            options = ending_with(options, f"--exclude={excluded_nodes(submission)}")
        if pin := submission.resources.pin:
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

    def _failure(self, reply: Reply, token: str) -> Exception:
        words = complaint(reply).replace("sbatch: error: ", "")
        if reply.status not in (1, 255) or _NO_ANSWER.search(words.rpartition("; ")[2]):
            return Unavailable(f"sbatch gave no job id: {words}")
        if _LIMIT.search(words):
            return Busy(words)
        # Sites word their own errors, so make sure that this one was a refusal.
        if any(report.phase is not Phase.ENDED for report in self._queue().of(token).values()):
            return Unavailable(f"sbatch failed, yet the job is queued: {words}")
        return Refused(words)

    def poll(self, tickets: Sequence[Ticket]) -> Mapping[Ticket, Report]:
        queue, history = self._queue(), Listing()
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
        if not re.fullmatch(r"[\w.&,-]+", options.constraint):  # Slurm alone reads the others
            return nodes
        wanted = {("feature", name) for name in re.split("[&,]", options.constraint)}
        return [node for node in nodes if wanted.issubset(node.attributes)]

    def _nodes(self, *filters: str) -> list[Node]:
        return read_sinfo(self.output(["sinfo", "-hN", f"--Format={SINFO_FORMAT}", *filters]))

    def _queue(self) -> Listing:
        # By user, because a list of ids makes squeue fail when it holds one forgotten job.
        return read_squeue(self._squeue("--me", "--states=all", f"--format={SQUEUE_FORMAT}"))

    def _squeue(self, *arguments: str) -> str:
        reply = self._unfiltered("squeue", "--all", "--array", *arguments)
        if reply.status != 0:
            raise Unavailable(f"squeue failed: {complaint(reply)}")
        if "STATE" not in reply.stdout:  # the heading tells an empty queue from a mute command
            raise Unavailable("squeue printed no table")
        return reply.stdout

    def _history(self, selection: str) -> Listing:
        """Ended jobs. It only adds causes to what squeue proves, so it may come back empty."""
        if not self.options.accounting:
            return Listing()
        argv = ["sacct", "-nPX", "--duplicates", f"--format={SACCT_FORMAT}", selection]
        try:
            return read_sacct(self.output(argv, timeout=60))
        except Unavailable:
            return Listing()

    def _unfiltered(self, command: str, *arguments: str) -> Reply:
        unset = [f"-u{command.upper()}_{name}" for name in _FILTERS[command].split()]
        return self.run(["env", *unset, command, *arguments])

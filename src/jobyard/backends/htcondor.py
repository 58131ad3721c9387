"""HTCondor, through its command-line tools."""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property

from msgspec.structs import replace

from jobyard.backends import htcondor_submit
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
from jobyard.backends.commands import CommandBackend, chunks, complaint, script_path
from jobyard.backends.htcondor_listing import JOB_ATTRIBUTES, Ad, id_of, nodes_of, report_of
from jobyard.backends.htcondor_submit import HTCondorOptions
from jobyard.model.delegation import Delegation
from jobyard.model.partition import Partition
from jobyard.model.resources import Resources
from jobyard.model.units import MIB
from jobyard.transfer.archive import PACK, as_arguments

_LIMIT = re.compile(r"MAX_JOBS_(PER_OWNER|SUBMITTED)")
_NONE_LEFT = re.compile(r"Couldn't find/remove all jobs")
_DOWN = re.compile(
    r"connect|can't find address|communicat|time(d )?out|SECMAN|CEDAR|AUTHENTICATE"
    r"|Failed to commit job submission into the queue\.\s*$",
    re.I,
)
_KEY = 'strcat(JobyardToken, "/", ClusterId, ".", ProcId)'
_MEMORY_PER_CORE = 1024 * MIB
_BATCH = 2000  # names in one constraint, which is one argument
# Prints the paths that lead through, or contain, a link to a folder. HTCondor holds their jobs.
_LINKED_FOLDERS = """
cd "$1" || exit
while IFS= read -r path; do
    part=./${path%/}
    until [ "$part" = . ] || [ -h "$part" -a -d "$part" ]; do part=${part%/*}; done
    [ -d "./$path" ] && odd=$(find "./$path" ! -type f ! -type d) || odd=
    if [ "$part" != . ] || [ -n "$odd" ]; then
        printf '%s\\n' "$path"
    fi
done
"""


class HTCondorBackend(CommandBackend[HTCondorOptions]):
    options_type = HTCondorOptions
    placement_options = ("requirements", "accounting_group")
    commands = ("condor_submit", "condor_q", "condor_history", "condor_rm", "condor_status")
    places_jobs = True
    has_shells = True
    resource_attribute = htcondor_submit.RESOURCE_NAME

    @cached_property
    def carries_files(self) -> bool:  # type: ignore[override]
        if self.options.transfer_files is not None:
            return self.options.transfer_files
        theirs = self.output([*self._status, "-af", "FileSystemDomain"])
        return set(theirs.lower().split()) != {self._domain.lower()}

    @cached_property
    def _domain(self) -> str:
        return self.output(["condor_config_val", "FILESYSTEM_DOMAIN"]).strip()

    @property
    def _status(self) -> list[str]:
        return ["condor_status", *(["-pool", self.options.pool] if self.options.pool else [])]

    def check_request(self, resources: Resources, options: HTCondorOptions) -> None:
        super().check_request(resources, options)
        htcondor_submit.check_options(options)

    def largest_submission(self) -> int:
        return self._largest_submission

    @cached_property
    def _largest_submission(self) -> int:
        """Read the pool's two limits on jobs. A submission above either could never be accepted."""
        reply = self.run(["condor_config_val", "MAX_JOBS_PER_SUBMISSION", "MAX_JOBS_PER_OWNER"])
        return min([5000, *map(int, re.findall(r"^[1-9]\d*$", reply.stdout, re.M))])

    def partitions(self, options: HTCondorOptions) -> Sequence[Partition]:
        pool_default, per_core = self._memory_defaults
        return [Partition(job_memory=pool_default, core_memory=per_core)]

    def default_memory(self, cores: int) -> int:
        """The memory for a job that states none. The pool's own default ignores its cores."""
        pool_default, per_core = self._memory_defaults
        return max(pool_default, per_core * max(1, cores))

    @cached_property
    def _memory_defaults(self) -> tuple[int, int]:
        """The pool's default for a job, and ours for a core, which some machine must have."""
        text = self.run(["condor_config_val", "JOB_DEFAULT_REQUESTMEMORY"]).stdout.strip()
        pool_default = int(text) * MIB if text.isdecimal() else 0
        wanted = max(pool_default, _MEMORY_PER_CORE)
        slots = self.run([*self._status, "-af", "int(TotalSlotMemory / TotalSlotCpus)"]).stdout
        offered = (int(word) * MIB for word in slots.split() if word.isdecimal())
        return pool_default, min(wanted, max(offered, default=wanted))

    def submit(self, submission: Submission[HTCondorOptions]) -> list[str]:
        if not (asked := submission.resources).memory:
            memory = self.default_memory(asked.cores)
            submission = replace(submission, resources=replace(asked, memory=memory))
        carries = self.carries_files
        bundled = self._bundle_awkward_inputs(submission) if carries else set()
        script = htcondor_submit.script(submission, carries)
        self.write(script_path(submission), script, executable=True)
        delegation = Delegation.from_directives(submission.directives) or Delegation()
        if carries and delegation.streams:  # HTCondor opens these files as the job starts
            paths = (os.path.join(submission.folder, path) for path in delegation.streams.values())
            self.run(["mkdir", "-p", *map(os.path.dirname, paths)])
        has_urls = delegation.downloads or delegation.uploads
        domain = self._domain if has_urls and not carries else ""
        # Starting there keeps the folder's name, which may be any text, out of the description.
        folder = submission.folder if carries else submission.spool
        reply = self.run(
            ["sh", "-c", 'cd "$1" && exec condor_submit -terse -', "sh", folder],
            stdin=htcondor_submit.description(submission, carries, bundled, domain),
        )
        queued = re.search(rf"^(\d+)\.0 - \1\.{submission.size - 1}$", reply.stdout, re.M)
        if queued and reply.status == 0:
            return [f"{queued[1]}.{index}" for index in range(submission.size)]
        said = complaint(reply)
        if _LIMIT.search(said):
            raise Busy(said)
        if "Please visit" in reply.stdout:  # to grant an OAuth token
            raise Refused(" ".join(reply.stdout.split()))
        if queued or reply.status != 1 or _DOWN.search(said):
            raise Unavailable(said)
        raise Refused(said)

    def poll(self, tickets: Sequence[Ticket]) -> Mapping[Ticket, Report]:
        by_key = {f"{ticket.token}/{ticket.native_id}": ticket for ticket in tickets}
        reports = {}
        for tokens in chunks({ticket.token for ticket in tickets}, _BATCH):
            for ad in self._jobs("condor_q", _among("JobyardToken", tokens)):
                reports[_key(ad)] = report_of(ad, in_queue=True)
        # The history comes second, so a job that moves between the two is not missed.
        for keys in chunks(by_key.keys() - reports.keys(), _BATCH):
            with suppress(Unavailable):  # these stay unknown; the queue's answer still holds
                for ad in self._history(_among(_KEY, keys), "-match", str(len(keys))):
                    reports[_key(ad)] = report_of(ad, in_queue=False)
                if absent := set(keys) - reports.keys():
                    self._prove_that_the_queue_answers()
                    reports |= dict.fromkeys(absent, Report(Phase.ABSENT))
        return {ticket: reports[key] for key, ticket in by_key.items() if key in reports}

    def cancel(self, tickets: Sequence[Ticket]) -> None:
        for keys in chunks((f"{ticket.token}/{ticket.native_id}" for ticket in tickets), _BATCH):
            reply = self.run(["condor_rm", "-constraint", _among(_KEY, keys)])
            if reply.status != 0 and not _NONE_LEFT.search(reply.stderr):
                raise Unavailable(complaint(reply))

    def find(self, token: str, submitted: float, spool: str) -> Mapping[int, str]:
        constraint = _among("JobyardToken", [token])
        ads = self._jobs("condor_q", constraint) + self._history(constraint)
        if not ads:
            self._prove_that_the_queue_answers()
        ads.sort(key=lambda ad: -ad["ClusterId"])  # of two submissions, the first wins
        return {ad["ProcId"]: id_of(ad) for ad in ads}

    def shell_command(
        self, ticket: Ticket, node: str, argv: Sequence[str], *, terminal: bool
    ) -> list[str]:
        return [
            "condor_ssh_to_job",
            "-auto-retry",
            *["-t"] * terminal,
            ticket.native_id,
            shlex.join(argv),
        ]

    def survey(self) -> Survey:
        slots = self._slots(self.resource_attribute)
        totals = "TotalIdleJobs,TotalRunningJobs"
        queues = self._ads([*self._status, "-schedd", "-json", "-attributes", totals])
        waiting, running = (sum(ad.get(name, 0) for ad in queues) for name in totals.split(","))
        # The collector's totals lag by minutes, so count at least the slots that are taken.
        running = max(running, sum(slot.get("State") == "Claimed" for slot in slots))
        return Survey(nodes_of(slots, self.resource_attribute), waiting, running)

    def nodes_for(self, options: HTCondorOptions, attribute: str = "") -> Sequence[Node]:
        attribute = attribute or self.resource_attribute
        # Without a job to match, whatever refers to one is undefined, which rules nothing out.
        wanted = re.sub(r"(?i)\bTARGET\.", "", " ".join(options.requirements.splitlines()))
        clauses = [f"({wanted or 'true'}) =!= false"]
        if self.options.transfer_files is False:
            clauses.append(f"FileSystemDomain == {json.dumps(self._domain)}")
        return nodes_of(self._slots(attribute, "-constraint", " && ".join(clauses)), attribute)

    def redirect(self, tickets: Sequence[Ticket], submission: Submission[HTCondorOptions]) -> bool:
        ours = _among("JobyardToken", [submission.token])
        change = "JobyardAvoid", htcondor_submit.avoided(submission)
        return self.run(["condor_qedit", "-constraint", ours, *change]).status == 0

    def _slots(self, attribute: str, *flags: str) -> list[Ad]:
        attributes = f"Machine,State,TotalCpus,TotalMemory,TotalGPUs,{attribute}"
        return self._ads([*self._status, "-json", "-attributes", attributes, *flags])

    def _bundle_awkward_inputs(self, submission: Submission[HTCondorOptions]) -> set[str]:
        """Pack the inputs that HTCondor cannot carry into one archive a member, and name them."""
        paths = {path for transfer in submission.transfers for path in transfer.inputs}
        plain = set(filter(htcondor_submit.is_plain, paths))
        listing = "".join(f"{path}\n" for path in plain)
        linked = self.output(["sh", "-c", _LINKED_FOLDERS, "sh", submission.folder], stdin=listing)
        bundled = paths - plain | set(linked.splitlines())
        commands = [
            f"pack {shlex.join(own)} >{shlex.quote(f'{submission.spool}/{index}.tar')}"
            for index, transfer in enumerate(submission.transfers)
            if (own := as_arguments(path for path in transfer.inputs if path in bundled))
        ]
        if commands:
            script = "\n".join([PACK, shlex.join(["cd", submission.folder]), *commands, ""])
            reply = self.run(["sh", "-e"], stdin=script, timeout=3600)
            if reply.status != 0:
                raise Refused(f"cannot pack the inputs: {complaint(reply)}")
        return bundled

    def _prove_that_the_queue_answers(self) -> None:
        """Raise `Unavailable` unless condor_q works: an empty answer may also be a broken one."""
        if "Total" not in self.output(["condor_q", "-totals"]):
            raise Unavailable("condor_q answered with nothing")

    def _history(self, constraint: str, *flags: str) -> list[Ad]:
        try:
            return self._jobs("condor_history", constraint, *flags)
        except Unavailable as error:
            if re.search("HISTORY is unset|No history file", str(error)):  # the pool keeps none
                return []
            raise

    def _jobs(self, command: str, constraint: str, *flags: str) -> list[Ad]:
        query = ["-json", "-attributes", JOB_ATTRIBUTES, "-constraint", constraint]
        return self._ads([command, *query, *flags])

    def _ads(self, argv: list[str]) -> list[Ad]:
        text = self.output(argv)
        try:
            return list(json.loads(text.strip() or "[]"))
        except ValueError:
            raise Unavailable(f"cannot read the answer of {argv[0]}: {text[:80]!r}") from None


def _key(ad: Ad) -> str:
    return f"{ad['JobyardToken']}/{id_of(ad)}"


def _among(expression: str, values: Iterable[str]) -> str:
    listed = ",".join(map(json.dumps, values))
    return f"JobyardToken =!= undefined && member({expression}, {{{listed}}})"

"""AWS Batch: one job, or one array, for each submission."""

from __future__ import annotations

import contextlib
import json
import math
import re
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from hashlib import sha256
from typing import Final

from msgspec import field

from jobyard.backends import containers
from jobyard.backends.aws import (
    AwsBackend,
    AwsError,
    AwsOptions,
    Object,
    container_script,
    memory_of,
    with_hint,
)
from jobyard.backends.base import Phase, Refused, Report, Submission, Survey, Ticket, Unavailable
from jobyard.backends.commands import chunks, safe_name
from jobyard.model.errors import JobyardError
from jobyard.model.outcome import Cause
from jobyard.model.resources import Resources
from jobyard.model.units import MIB

_LARGEST_ARRAY: Final = 10_000
_DESCRIBED: Final = 100  # jobs in one request
_LONGEST_OVERRIDES: Final = 8192  # ECS finds out only when the job is to start
_SETTLING: Final = 60.0  # seconds for a new job to show
_WAITING: Final = ("SUBMITTED", "PENDING", "RUNNABLE")
_LIVE: Final = ("STARTING", "RUNNING")
_INDEX: Final = "export JOBYARD_INDEX=${AWS_BATCH_JOB_ARRAY_INDEX:-0}"
_CANCELLED: Final = "Cancelled by Jobyard"
_LOG_PAGES: Final = 10
_FARGATE: Final = {  # the GiB that go with each number of vCPUs
    1: range(2, 9),
    2: range(4, 17),
    4: range(8, 31),
    8: range(16, 61, 4),
    16: range(32, 121, 8),
    32: (60, 120, 244),
}
_CAUSES: Final = (
    (r"OutOfMemoryError", Cause.OUT_OF_MEMORY),
    (r"Host EC2 .*(terminated|stopped)|Spot Task was interrupted", Cause.PREEMPTED),
    (r"duration exceeded timeout", Cause.OUT_OF_TIME),
    (r"Cannot(Pull|Start|Create)Container|ResourceInitializationError", Cause.MISSED_START),
    (_CANCELLED, Cause.CANCELLED),
)


class AwsBatchOptions(AwsOptions, frozen=True, kw_only=True):
    queue: str = ""
    job_definition: str = ""
    job_role: str = ""
    share: str = ""
    environment: dict[str, str | int | float] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)


class AwsBatchBackend(AwsBackend[AwsBatchOptions]):
    options_type = AwsBatchOptions
    submit_rate = 10.0  # of the 50 a second that an account has
    for_whole_site = ("queue",)

    def check_account(self) -> None:
        queue = self.options.queue
        found = self.aws.call("batch", "describe_job_queues", jobQueues=[queue])["jobQueues"]
        if not found:
            problem = f"there is no job queue '{queue}' in {self.aws.region}"
            raise JobyardError(problem, "Correct `queue` or `region`.")
        if found[0].get("state", "ENABLED") != "ENABLED":
            raise JobyardError(f"the job queue '{queue}' is disabled", "Enable it, or use another.")

    def check_request(self, resources: Resources, options: AwsBatchOptions) -> None:
        super().check_request(resources, options)
        if not options.queue:
            raise JobyardError("AWS Batch needs a job queue", 'Set queue = "NAME".')
        if not options.image and not options.job_definition:
            remedy = "Set `image` to one that has Jobyard, or set `job_definition`."
            raise JobyardError("AWS Batch needs an image", remedy)
        for name in options.environment:
            if name.startswith("AWS_BATCH"):
                raise JobyardError(f"environment cannot set {name}", "AWS Batch reserves it.")

    def largest_submission(self) -> int:
        return _LARGEST_ARRAY

    def launch(self, submission: Submission[AwsBatchOptions]) -> list[str]:
        options, size = submission.options, submission.size
        overrides = {
            "command": containers.container_command(container_script(submission, _INDEX)),
            "environment": [{"name": k, "value": str(v)} for k, v in options.environment.items()],
            "resourceRequirements": self._requirements(submission),
        }
        if len(json.dumps(overrides)) > _LONGEST_OVERRIDES:
            raise Refused(f"precommand and environment must fit in {_LONGEST_OVERRIDES} characters")
        optional = {
            "arrayProperties": size > 1 and {"size": size},
            "shareIdentifier": options.share,
            "tags": options.tags,
        }
        answer = self.aws.call(
            "batch",
            "submit_job",
            jobName=_prefix(submission.token) + safe_name(submission.name, 80),
            jobQueue=options.queue,
            jobDefinition=self._definition(options),
            containerOverrides=overrides,
            retryStrategy={"attempts": 1},  # a second would find its claim taken
            **{key: value for key, value in optional.items() if value},
        )
        return _members(answer["jobId"], size)

    def poll(self, tickets: Sequence[Ticket]) -> Mapping[Ticket, Report]:
        jobs = self._describe(ticket.native_id for ticket in tickets)
        # An array's members appear some time after the array.
        missing = {ticket.native_id for ticket in tickets} - jobs.keys()
        arrays = self._describe({name.partition(":")[0] for name in missing if ":" in name})
        reports = {}
        for ticket in tickets:
            job = jobs.get(ticket.native_id) or arrays.get(ticket.native_id.partition(":")[0])
            if job and _is_ours(job, ticket):
                reports[ticket] = self._report(job)
            elif job or time.time() - ticket.submitted > _SETTLING:
                reports[ticket] = Report(Phase.ABSENT)
            else:
                reports[ticket] = Report(Phase.QUEUED)
        return reports

    def cancel(self, tickets: Sequence[Ticket]) -> None:
        """End jobs by TerminateJob, since CancelJob does nothing to one that has begun to start."""
        jobs = self._describe(ticket.native_id for ticket in tickets)
        for ticket in tickets:
            job = jobs.get(ticket.native_id)
            if job and _is_ours(job, ticket) and job["status"] in _WAITING + _LIVE:
                self.aws.call("batch", "terminate_job", jobId=job["jobId"], reason=_CANCELLED)

    def find(self, token: str, submitted: float, spool: str) -> Mapping[int, str]:
        named = [{"name": "JOB_NAME", "values": [f"{_prefix(token)}*"]}]
        if not (found := self._list(filters=named)):
            return {}
        first = min(found, key=lambda job: job.get("createdAt", 0))["jobId"].partition(":")[0]
        size = self._describe([first]).get(first, {}).get("arrayProperties", {}).get("size")
        return dict(enumerate(_members(first, size or 1)))

    def survey(self) -> Survey:
        counts: Counter[str] = Counter()
        arrays = []
        for status in _WAITING + _LIVE:
            for job in self._list(jobStatus=status):
                if job.get("arrayProperties", {}).get("size"):
                    arrays.append(job["jobId"])
                else:
                    counts[status] += 1
        for job in self._describe(arrays).values():  # it stays PENDING while its members run
            counts.update(job["arrayProperties"].get("statusSummary", {}))
        return Survey((), *(sum(counts[one] for one in some) for some in (_WAITING, _LIVE)))

    @cached_property
    def _definitions(self) -> dict[str, str]:
        return {}

    @cached_property
    def _described(self) -> dict[str, Object]:
        return {}

    def _definition(self, options: AwsBatchOptions) -> str:
        """Find or register a job definition, named by its image and role so that runs share it."""
        if not options.image:
            return options.job_definition
        sizes = [{"type": "VCPU", "value": "1"}, {"type": "MEMORY", "value": "2048"}]
        container: Object = {"image": options.image, "resourceRequirements": sizes}
        container |= {"jobRoleArn": options.job_role} if options.job_role else {}
        name = f"jobyard-{sha256(json.dumps(container).encode()).hexdigest()[:20]}"
        if name not in self._definitions:
            listed = self.aws.items(
                *("batch", "describe_job_definitions", "jobDefinitions"),
                jobDefinitionName=name,
                status="ACTIVE",
            )
            found = next(listed, None) or self.aws.call(
                *("batch", "register_job_definition"),
                jobDefinitionName=name,
                type="container",
                containerProperties=container,
            )
            self._definitions[name] = found["jobDefinitionArn"]
        return self._definitions[name]

    def _list(self, **request: object) -> list[Object]:
        request["jobQueue"] = self.options.queue
        return list(self.aws.items("batch", "list_jobs", "jobSummaryList", **request))

    def _describe(self, ids: Iterable[str]) -> dict[str, Object]:
        return {
            job["jobId"]: job
            for some in chunks(dict.fromkeys(ids), _DESCRIBED)
            for job in self.aws.call("batch", "describe_jobs", jobs=some)["jobs"]
        }

    def _report(self, job: Object) -> Report:
        status, container = job["status"], job.get("container", {})
        words = "; ".join(filter(None, (job.get("statusReason"), container.get("reason"))))
        if status in _WAITING:  # Batch would leave a job that can never be placed there for ever
            return Report(Phase.HELD if "MISCONFIGURATION" in words else Phase.QUEUED, reason=words)
        if status in _LIVE:
            return Report(Phase.RUNNING)
        cause = next((cause for sign, cause in _CAUSES if re.search(sign, words)), None)
        if status == "SUCCEEDED" and cause is not Cause.OUT_OF_MEMORY:
            cause = Cause.SUCCESS
        elif not cause and (job.get("isTerminated") or job.get("isCancelled")):
            cause = Cause.CANCELLED
        elif not cause and (code := container.get("exitCode")):
            printed = with_hint(self._printed(container) or words)
            cause, words = Cause.EXIT_CODE, f"exit code {code}: {printed}"
        return Report(Phase.ENDED, reason=words, cause=cause)

    def _printed(self, container: Object) -> str:
        """Read the end of a container's log: a script that fails has not reached the storage."""
        group = container.get("logConfiguration", {}).get("options", {}).get("awslogs-group")
        with contextlib.suppress(Unavailable, KeyError):
            request = {"logStreamName": container["logStreamName"], "limit": 5}
            request["logGroupName"] = group or "/aws/batch/job"
            for _ in range(_LOG_PAGES):  # a page may be empty, with more behind it
                page = self.aws.call("logs", "get_log_events", **request)
                if page["events"] or page["nextBackwardToken"] == request.get("nextToken"):
                    return "; ".join(event["message"] for event in page["events"])
                request["nextToken"] = page["nextBackwardToken"]
        return ""

    def _requirements(self, submission: Submission[AwsBatchOptions]) -> list[dict[str, str]]:
        """List a job's resources. A user's definition keeps its memory unless the job has some."""
        wanted, options = submission.resources, submission.options
        memory = memory_of(submission) if options.image else wanted.memory
        cores, mebibytes = max(1, wanted.cores), memory and max(4, math.ceil(memory / MIB))
        own = {} if options.image else self._own_definition(options.job_definition)
        if "FARGATE" in own.get("platformCapabilities", ()):
            stated = own.get("containerProperties", {}).get("resourceRequirements", ())
            usual = sum(int(one["value"]) for one in stated if one["type"] == "MEMORY")
            cores, mebibytes = _fargate_size(cores, mebibytes or usual)
        amounts = {"VCPU": cores, "MEMORY": mebibytes, "GPU": wanted.gpus}
        return [{"type": kind, "value": str(amount)} for kind, amount in amounts.items() if amount]

    def _own_definition(self, name: str) -> Object:
        """Describe a job definition of the user's. Empty if this account may not look."""
        if name not in self._described:
            request = {"jobDefinitions": [name]} if ":" in name else {"jobDefinitionName": name}
            found = []
            with contextlib.suppress(AwsError):
                listing = "batch", "describe_job_definitions", "jobDefinitions"
                found = [*self.aws.items(*listing, **request)]
            active = (one for one in found if one.get("status") != "INACTIVE")
            self._described[name] = max(active, key=lambda one: one["revision"], default={})
        return self._described[name]


def _fargate_size(cores: int, mebibytes: int) -> tuple[int, int]:
    """Round a request up to a pair that Fargate offers."""
    for offered, sizes in _FARGATE.items():
        for gibibytes in sizes:
            if offered >= cores and gibibytes * 1024 >= mebibytes:
                return offered, gibibytes * 1024
    raise Refused(f"Fargate has no size with {cores} cores and {mebibytes} MiB")


def _prefix(token: str) -> str:
    """Give the start of a job's name. A filter on names takes a wildcard only at its end."""
    return f"jobyard-{token}-"


def _is_ours(job: Object, ticket: Ticket) -> bool:
    return str(job["jobName"]).startswith(_prefix(ticket.token))


def _members(job_id: str, size: int) -> list[str]:
    return [job_id] if size == 1 else [f"{job_id}:{index}" for index in range(size)]

"""Tibanna: one execution of its step function, and so one EC2 instance, for each allocation.

It talks to the deployed step function itself. Tibanna's own client exits the process when it has
no credentials, and runs a job again under a new name when the name is taken.
"""

from __future__ import annotations

import contextlib
import json
import math
import re
import shlex
import time
from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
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
from jobyard.backends.base import Busy, Phase, Report, Submission, Survey, Ticket, Unavailable
from jobyard.backends.commands import chunks
from jobyard.model.errors import JobyardError
from jobyard.model.outcome import Cause
from jobyard.model.resources import Resources
from jobyard.model.tables import Size
from jobyard.model.units import MIB

_GIB: Final = 1024 * MIB
_TAG: Final = "awsem-"  # before the job's id, in its instance's name
_FILTER_VALUES: Final = 200
_LIVE: Final = ("pending", "running", "shutting-down", "stopping")
_OURS: Final = ("run_name", "log_bucket", "instance_type", "cpu", "mem", "ebs_size")
_SETUP: Final = "export JOBYARD_INDEX=0", f'export {containers.WORK_FOLDER}="$PWD"'  # on its disk
_QUOTA: Final = re.compile(r"VcpuLimitExceeded|Max(SpotInstance|Fleet)CountExceeded")
_QUOTA_PAUSE: Final = 90.0
_CAUSES: Final = {
    "SUCCEEDED": Cause.SUCCESS,
    "ABORTED": Cause.CANCELLED,
    "TIMED_OUT": Cause.OUT_OF_TIME,
    "JobAbortedException": Cause.CANCELLED,
    "AWSEMJobErrorException": Cause.EXIT_CODE,
    "EC2UnintendedTerminationException": Cause.NODE_LOST,
    "EC2IdleException": Cause.NODE_LOST,
}


class TibannaOptions(AwsOptions, frozen=True, kw_only=True):
    step_function: str = "tibanna_unicorn"
    log_bucket: str = ""
    instance_type: str = ""
    disk: Size = Size(10 * _GIB)
    spot: bool = False
    config: Object = field(default_factory=dict)


class TibannaBackend(AwsBackend[TibannaOptions]):
    options_type = TibannaOptions
    poll_interval = 30.0
    submit_rate = 1.0  # each launches an instance
    for_whole_site = ("step_function", "log_bucket")
    _over_quota = 0.0, ""  # until when nothing is launched, and EC2's words

    def check_account(self) -> None:
        try:
            self.aws.call("stepfunctions", "describe_state_machine", stateMachineArn=self._machine)
        except AwsError as error:
            if error.code != "StateMachineDoesNotExist":
                raise
            remedy = "Deploy it with `tibanna deploy_unicorn`, or correct `step_function`."
            raise JobyardError(f"there is no step function {self._machine}", remedy) from None
        try:
            self.aws.call("s3", "list_objects_v2", Bucket=self._log_bucket, MaxKeys=1)
        except AwsError as error:
            if error.code != "NoSuchBucket":
                raise
            problem = f"the bucket '{self._log_bucket}' does not exist"
            raise JobyardError(problem, "Name one that Tibanna was deployed with.") from None

    def check_request(self, resources: Resources, options: TibannaOptions) -> None:
        super().check_request(resources, options)
        if not re.fullmatch(r"\w[\w./:@-]*", options.image, re.ASCII):  # Tibanna does not quote it
            problem = f"'{options.image}' is no image" if options.image else "it needs an image"
            raise JobyardError(problem, "Set `image` to a Docker image that has Jobyard.")
        if resources.gpus and not options.instance_type:
            problem = "Tibanna chooses an instance by cores and memory alone"
            raise JobyardError(problem, "Set `instance_type` for a rule with GPUs.")
        for key in options.config.keys() & _OURS:
            raise JobyardError(f"config cannot set {key}", "Jobyard sets that itself.")

    def launch(self, submission: Submission[TibannaOptions]) -> list[str]:
        """Start an execution. This may be repeated: Step Functions never gives a name twice."""
        if time.monotonic() < self._over_quota[0]:
            raise Busy(self._over_quota[1])
        name = _name(submission.token)
        try:
            self.aws.call(
                *("stepfunctions", "start_execution"),
                stateMachineArn=self._machine,
                name=name,
                input=json.dumps(self._job(submission)),
            )
        except AwsError as error:
            if error.code != "ExecutionAlreadyExists":
                raise
        self._register(name)
        return [name]

    def poll(self, tickets: Sequence[Ticket]) -> Mapping[Ticket, Report]:
        ours = [ticket for ticket in tickets if ticket.native_id == _name(ticket.token)]
        running = {execution["name"] for execution in self._running()}
        executions = {
            name: {"status": "RUNNING"} if name in running else self._execution(name)
            for name in (ticket.native_id for ticket in ours)
        }
        instances = self._instances(executions)  # last, so that none is launched unseen
        return dict.fromkeys(tickets, Report(Phase.ABSENT)) | {
            one: self._report(one.native_id, executions[one.native_id], instances) for one in ours
        }

    def cancel(self, tickets: Sequence[Ticket]) -> None:
        """Stop executions and then their instances, so that none is launched after the search."""
        names = [ticket.native_id for ticket in tickets if ticket.native_id == _name(ticket.token)]
        for name in names:
            if self._execution(name).get("status") == "RUNNING":
                arn = self._arn(name)
                self.aws.call("stepfunctions", "stop_execution", executionArn=arn, error="Aborted")
        if live := [one["InstanceId"] for one in self._instances(names).values() if _is_live(one)]:
            for some in chunks(live):
                self.aws.call("ec2", "terminate_instances", InstanceIds=some)

    def find(self, token: str, submitted: float, spool: str) -> Mapping[int, str]:
        return {0: _name(token)} if self._execution(_name(token)) else {}

    def survey(self) -> Survey:
        executions, running = len(self._running()), 0
        for instance in self._instances(["*"]).values():
            running += instance["State"]["Name"] == "running"
        return Survey((), max(0, executions - running), running)

    @cached_property
    def _machine(self) -> str:
        if (name := self.options.step_function).startswith("arn:"):
            return name
        caller = self.aws.call("sts", "get_caller_identity")
        partition = caller["Arn"].split(":")[1]
        return f"arn:{partition}:states:{self.aws.region}:{caller['Account']}:stateMachine:{name}"

    @property
    def _log_bucket(self) -> str:
        return self.options.log_bucket or self.storage.partition("://")[2].partition("/")[0]

    def _arn(self, name: str) -> str:
        return f"{self._machine.replace(':stateMachine:', ':execution:')}:{name}"

    def _job(self, submission: Submission[TibannaOptions]) -> Object:
        options, name = submission.options, _name(submission.token)
        start = shlex.join(containers.container_command(container_script(submission, *_SETUP)))
        # Tibanna's shell would expand `$`, backticks and backslashes before the container's did.
        packed = b64encode(f"exec {start}".encode()).decode()
        size: Object = {"instance_type": options.instance_type}
        if not options.instance_type:
            gibibytes = math.ceil(memory_of(submission) / _GIB)
            size = {"cpu": max(1, submission.resources.cores), "mem": gibibytes}
        return {
            "jobid": name,
            "args": {
                "language": "shell",
                "container_image": options.image,
                "command": f"echo {packed} | base64 -d >jobyard.sh && exec sh jobyard.sh",
                "input_files": {},
                "output_target": {},
                "output_S3_bucket": self._log_bucket,
            },
            "config": {
                "behavior_on_capacity_limit": "wait_and_retry",
                "spot_instance": options.spot,
                **options.config,
                **size,
                "ebs_size": math.ceil(options.disk / _GIB),
                "log_bucket": self._log_bucket,
                "run_name": name,
            },
        }

    def _register(self, name: str) -> None:
        """Enter a job in the table for `tibanna log -j` and the like, if there is such a table."""
        fields = {
            "Job Id": name,
            "Execution Name": name,
            "Step Function": self._machine.rpartition(":")[2],
            "Log Bucket": self._log_bucket,
            "Time Stamp": time.strftime("%Y%m%d-%H:%M:%S-UTC", time.gmtime()),
        }
        with contextlib.suppress(Unavailable):
            item = {key: {"S": value} for key, value in fields.items()}
            self.aws.call("dynamodb", "put_item", TableName="tibanna-master", Item=item)

    def _running(self) -> list[Object]:
        request = {"stateMachineArn": self._machine, "statusFilter": "RUNNING", "maxResults": 1000}
        return list(self.aws.items("stepfunctions", "list_executions", "executions", **request))

    def _execution(self, name: str) -> Object:
        """Describe an execution. Empty if there is none."""
        try:
            arn = self._arn(name)
            return self.aws.call("stepfunctions", "describe_execution", executionArn=arn)
        except AwsError as error:
            if error.code != "ExecutionDoesNotExist":
                raise
            return {}

    def _instances(self, names: Iterable[str]) -> dict[str, Object]:
        """Find each job's instance. Of several, a live one is chosen."""
        found = [
            instance
            for some in chunks(names, _FILTER_VALUES)
            for reservation in self.aws.items(
                *("ec2", "describe_instances", "Reservations"),
                Filters=[{"Name": "tag:Name", "Values": [_TAG + name for name in some]}],
            )
            for instance in reservation["Instances"]
        ]
        return {
            tag["Value"].removeprefix(_TAG): instance
            for instance in sorted(found, key=_is_live)
            for tag in instance["Tags"]
            if tag["Key"] == "Name"
        }

    def _report(self, name: str, execution: Object, instances: Mapping[str, Object]) -> Report:
        status, instance = execution.get("status"), instances.get(name, {})
        node, why = instance.get("InstanceId", ""), instance.get("StateReason", {})
        if instance and _is_live(instance):  # whatever its execution says, the job may be running
            words = "" if status == "RUNNING" else "its instance has outlived its execution"
            return Report(Phase.RUNNING, node, words)
        if why.get("Code", "").startswith("Server.Spot"):
            return Report(Phase.ENDED, node, why.get("Message", ""), Cause.PREEMPTED)
        if status == "RUNNING":  # Tibanna looks every five minutes
            if instance:
                return Report(Phase.RUNNING, node, "its instance has ended")
            return Report(Phase.QUEUED, reason="Tibanna is launching its instance")
        if not status:
            return Report(Phase.ABSENT)
        cause = _CAUSES.get(status) or _CAUSES.get(execution.get("error", ""))
        words = execution.get("cause") or execution.get("error") or status.lower()
        with contextlib.suppress(ValueError, LookupError, TypeError):
            words = json.loads(words)["errorMessage"]
        if cause is Cause.EXIT_CODE:
            words = with_hint(self._printed(name) or words)
        elif not instance and _QUOTA.search(words):  # Tibanna does not wait for these
            self._over_quota = time.monotonic() + _QUOTA_PAUSE, words
            cause = Cause.NODE_LOST  # which costs a job nothing if it has not started
        return Report(Phase.ENDED, node, words, cause or (None if instance else Cause.MISSED_START))

    def _printed(self, name: str) -> str:
        """Read the end of a job's log: a script that fails has not reached the storage."""
        with contextlib.suppress(Unavailable):
            where = {"Bucket": self._log_bucket, "Key": f"{name}.log"}
            tail = self.aws.call("s3", "get_object", Range="bytes=-1000", **where)["Body"].read()
            lines = filter(None, tail.decode(errors="replace").splitlines()[-5:])
            return f"{'; '.join(lines)}; see s3://{self._log_bucket}/{name}.log"
        return ""


def _name(token: str) -> str:
    """Name the execution, which is also Tibanna's id for the job."""
    return f"jobyard-{token}"


def _is_live(instance: Object) -> bool:
    return instance["State"]["Name"] in _LIVE

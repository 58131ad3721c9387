"""Stands in for AWS Batch and for a Tibanna deployment, and really runs what it is given.

It speaks HTTP, so boto3 and the back ends run unchanged. Limits and defaults follow AWS's API
reference and Tibanna's source; pages are short, so that a client that does not page is caught.
"""

import contextlib
import fnmatch
import json
import os
import re
import signal
import subprocess
import tempfile
import threading
import time
import uuid
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl

import boto3
import psutil

QUEUE = "main"
MACHINE = "arn:aws:states:us-east-1:123456789012:stateMachine:tibanna_unicorn"
_SERVICES = ("BATCH", "SFN", "EC2", "STS", "CLOUDWATCH_LOGS", "DYNAMODB")
_PAGE = 2


class Fault(Exception):
    def __init__(self, words, code="ClientException", status=400):
        self.words, self.code, self.status = words, code, status


def require(condition, words, code="ClientException"):
    if not condition:
        raise Fault(words, code)


def page(items, request, key):
    start = int(request.get("nextToken", 0))
    more = {"nextToken": str(start + _PAGE)} if len(items) > start + _PAGE else {}
    return {key: items[start : start + _PAGE], **more}


class Container:
    """A process session in an empty folder. `ending` is set when it is ended from outside."""

    def __init__(self, argv, root, variables=None):
        self.folder = Path(tempfile.mkdtemp(dir=root))
        self.ending = {}
        environment = os.environ | {"TMPDIR": str(self.folder)} | (variables or {})
        with open(f"{self.folder}.log", "wb") as log:
            self.process = subprocess.Popen(
                argv,
                cwd=self.folder,
                env=environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def log(self):
        return Path(f"{self.folder}.log").read_text()

    def end(self, **ending):
        if self.process.poll() is None:
            self.ending = ending
            first = psutil.Process(self.process.pid)
            for process in [first, *first.children(recursive=True)]:
                with contextlib.suppress(psutil.Error):
                    process.send_signal(signal.SIGKILL)
            self.process.wait()


class Batch:
    def __init__(self, root):
        self.root, self.jobs, self.containers, self.definitions = root, {}, {}, []
        self.is_stalled = False  # nothing is placed, and arrays get no members
        self._submitted = []

    def describejobqueues(self, request):
        known = [name for name in request["jobQueues"] if name == QUEUE]
        return {"jobQueues": [{"jobQueueName": name, "state": "ENABLED"} for name in known]}

    def describejobdefinitions(self, request):
        name = request["jobDefinitionName"]
        found = [one for one in self.definitions if one["jobDefinitionName"] == name]
        return page(found, request, "jobDefinitions")

    def registerjobdefinition(self, request):
        self.definitions.append(request | {"jobDefinitionArn": request["jobDefinitionName"]})
        return self.definitions[-1]

    def submitjob(self, request):
        if sum(time.monotonic() - 1 < one for one in self._submitted) >= 50:
            raise Fault("Too Many Requests", "TooManyRequestsException", 429)
        self._submitted.append(time.monotonic())
        size, overrides = (
            request.get("arrayProperties", {}).get("size"),
            request["containerOverrides"],
        )
        amounts = {one["type"]: int(one["value"]) for one in overrides["resourceRequirements"]}
        definitions = [one["jobDefinitionArn"] for one in self.definitions]
        require(re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,127}", request["jobName"]), "bad name")
        require(size is None or 2 <= size <= 10_000, "an array has 2 to 10,000 members")
        require(len(json.dumps(request)) <= 30 << 10, "the request is over 30 KiB")
        require(1 <= request["retryStrategy"]["attempts"] <= 10, "1 to 10 attempts")
        require(amounts["VCPU"] >= 1 and amounts.get("MEMORY", 4) >= 4, "too small")
        require(request["jobQueue"] == QUEUE, "no such queue")
        require(request["jobDefinition"] in definitions, "no such job definition")
        job_id = str(uuid.uuid4())
        self.jobs[job_id] = request | {"jobId": job_id, "status": "PENDING" if size else "RUNNABLE"}
        return {"jobId": job_id, "jobName": request["jobName"]}

    def describejobs(self, request):
        require(1 <= len(request["jobs"]) <= 100, "1 to 100 jobs")
        return {"jobs": [self.jobs[name] for name in request["jobs"] if name in self.jobs]}

    def listjobs(self, request):
        jobs = [job for name, job in self.jobs.items() if ":" not in name]
        if filters := request.get("filters"):
            (pattern,) = filters[0]["values"]
            require("*" not in pattern[:-1], "a wildcard must be last")
            jobs = [job for job in jobs if fnmatch.fnmatch(job["jobName"].lower(), pattern.lower())]
        else:
            jobs = [job for job in jobs if job["status"] == request.get("jobStatus", "RUNNING")]
        return page(jobs, request, "jobSummaryList")

    def terminatejob(self, request):
        self.end(request["jobId"], statusReason=request["reason"], isTerminated=True)
        return {}

    def GetLogEvents(self, request):
        if "nextToken" not in request:  # any page may be empty
            return {"events": [], "nextBackwardToken": "b/1"}
        lines = self.containers[request["logStreamName"]].log.splitlines()
        return {"events": [{"message": line} for line in lines[-request["limit"] :]]}

    def end(self, job_id, **ending):
        if job_id in self.containers:
            self.containers[job_id].end(**ending)
        else:
            self.jobs[job_id] |= {"status": "FAILED", **ending}

    def advance(self):
        for name, job in [] if self.is_stalled else list(self.jobs.items()):
            if size := job.get("arrayProperties", {}).get("size"):
                for index in range(size):
                    member = {"jobId": f"{name}:{index}", "arrayProperties": {"index": index}}
                    self.jobs.setdefault(member["jobId"], job | member | {"status": "RUNNABLE"})
                members = (self.jobs[f"{name}:{index}"]["status"] for index in range(size))
                job["arrayProperties"]["statusSummary"] = Counter(members)
            elif job["status"] == "RUNNABLE":
                overrides, (_, _, index) = job["containerOverrides"], name.partition(":")
                variables = {one["name"]: one["value"] for one in overrides["environment"]}
                variables |= {"AWS_BATCH_JOB_ARRAY_INDEX": index} if index else {}
                self.containers[name] = Container(overrides["command"], self.root, variables)
                job["status"] = "RUNNING"
            elif job["status"] == "RUNNING" and self.containers[name].process.poll() is not None:
                code = self.containers[name].process.returncode
                job["status"] = "FAILED" if code else "SUCCEEDED"
                job["container"] = {"exitCode": code % 256, "logStreamName": name}
                job |= self.containers[name].ending


class Tibanna:
    def __init__(self, root):
        self.root, self.executions, self.containers = root, {}, {}

    def GetCallerIdentity(self, request):
        caller = "<Account>123456789012</Account><Arn>arn:aws:iam::123456789012:user/one</Arn>"
        return f"<R><GetCallerIdentityResult>{caller}</GetCallerIdentityResult></R>"

    def DescribeStateMachine(self, request):
        require(request["stateMachineArn"] == MACHINE, "no", "StateMachineDoesNotExist")
        return {}

    def StartExecution(self, request):
        self.DescribeStateMachine(request)
        name, job = request["name"], json.loads(request["input"])
        args, config = job["args"], job["config"]
        require(re.fullmatch(r"[\w-]{1,80}", name, re.ASCII), "bad name", "InvalidName")
        require(len(request["input"]) <= 256 << 10, "too long", "InvalidExecutionInput")
        require(name not in self.executions, "it exists", "ExecutionAlreadyExists")
        assert args["language"] == "shell" and args["container_image"] and args["output_S3_bucket"]
        assert config["ebs_size"] and (config.get("instance_type") or config["cpu"] * config["mem"])
        self.executions[name] = {"name": name, "status": "RUNNING", "input": request["input"]}
        # As on the instance: an assignment in which only quotes are escaped, and then `sh -c`.
        command = args["command"].replace('"', '\\"')
        boot = f'export COMMAND="{command}"\nexec sh -c "$COMMAND"'
        self.containers[job["jobid"]] = Container(["bash", "--norc", "-c", boot], self.root)
        return {"executionArn": name, "startDate": time.time()}

    def DescribeExecution(self, request):
        machine, _, name = request["executionArn"].rpartition(":")
        is_known = (
            machine == MACHINE.replace("stateMachine", "execution") and name in self.executions
        )
        require(is_known, "no such execution", "ExecutionDoesNotExist")
        return self.executions[name]

    def ListExecutions(self, request):
        found = [
            one for one in self.executions.values() if one["status"] == request["statusFilter"]
        ]
        return page(found, request, "executions")

    def StopExecution(self, request):
        """Its instance runs on."""
        self.DescribeExecution(request)["status"] = "ABORTED"
        return {}

    def PutItem(self, request):
        raise Fault("no table", "ResourceNotFoundException")

    def DescribeInstances(self, request):
        patterns = [value for key, value in request.items() if key.startswith("Filter.1.Value.")]
        require(len(patterns) <= 200, "too many values", "FilterLimitExceeded")
        items = "".join(
            f"<item><instancesSet><item><instanceId>i-{name}</instanceId><instanceState><name>"
            f"{'running' if one.process.poll() is None else 'terminated'}</name></instanceState>"
            f"<stateReason><code>{one.ending.get('code', '')}</code></stateReason><tagSet><item>"
            f"<key>Name</key><value>awsem-{name}</value></item></tagSet></item></instancesSet></item>"
            for name, one in self.containers.items()
            if any(fnmatch.fnmatch(f"awsem-{name}", pattern) for pattern in patterns)
        )
        return f"<R><reservationSet>{items}</reservationSet></R>"

    def TerminateInstances(self, request):
        for key, value in request.items():
            if key.startswith("InstanceId."):
                self.containers[value.removeprefix("i-")].end(code="Client.UserInitiatedShutdown")
        return "<R/>"

    def advance(self):
        for name, execution in self.executions.items():
            container = self.containers[name]
            if execution["status"] == "RUNNING" and (code := container.process.poll()) is not None:
                execution["status"] = "FAILED" if code else "SUCCEEDED"
                if container.ending:
                    execution["error"] = "EC2UnintendedTerminationException"
                elif code:
                    execution["error"] = "AWSEMJobErrorException"
                    bucket = json.loads(execution["input"])["config"]["log_bucket"]
                    s3 = boto3.Session().client("s3")
                    s3.put_object(Bucket=bucket, Key=f"{name}.log", Body=container.log.encode())


class AwsDouble:
    """`faults` holds, by operation, what befalls its next calls: "throttled" or "unanswered"."""

    def __init__(self, root):
        self.batch, self.tibanna = Batch(root), Tibanna(root)
        self.calls, self.faults = Counter(), {}
        self.lock = threading.RLock()
        double = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"])).decode()
                target = self.headers.get("X-Amz-Target", self.path.replace("/", "."))
                request = json.loads(body) if body[0] == "{" else dict(parse_qsl(body))
                status, code = 200, ""
                try:
                    answer = double.answer(request.get("Action", target.split(".")[-1]), request)
                except Fault as fault:
                    status, code = fault.status, fault.code
                    answer = {"__type": code, "message": fault.words}
                data = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
                self.send_response(status)
                self.send_header("Content-Length", str(len(data)))
                self.end_headers()
                self.wfile.write(data)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.service_actions = self._advance
        threading.Thread(target=self._server.serve_forever, args=[0.1], daemon=True).start()
        url = f"http://127.0.0.1:{self._server.server_port}"
        self.variables = {f"AWS_ENDPOINT_URL_{service}": url for service in _SERVICES}
        self.variables |= {"AWS_EC2_METADATA_DISABLED": "true"}
        self.variables |= {"AWS_EC2_METADATA_SERVICE_ENDPOINT": url}

    def answer(self, operation, request):
        with self.lock:
            self.calls[operation] += 1
            fault = self.faults[operation].pop(0) if self.faults.get(operation) else ""
            if fault == "throttled":
                raise Fault("Too Many Requests", "TooManyRequestsException", 429)
            service = self.batch if hasattr(self.batch, operation) else self.tibanna
            answer = getattr(service, operation)(request)
            if fault == "unanswered":
                raise Fault("it was done, but the answer is lost", "ServerException", 500)
            return json.loads(json.dumps(answer))

    def close(self):
        self._server.shutdown()
        self._server.server_close()
        for container in *self.batch.containers.values(), *self.tibanna.containers.values():
            container.end()

    def _advance(self):
        with self.lock:
            self.batch.advance()
            self.tibanna.advance()

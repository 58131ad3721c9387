"""moto, an independent model of AWS, accepts the back ends' requests. It runs nothing."""

import json
from unittest.mock import Mock

import boto3
import pytest
from moto import mock_aws

from jobyard.backends.aws_batch import AwsBatchBackend, AwsBatchOptions
from jobyard.backends.base import Busy, Phase, Refused, Submission, Ticket
from jobyard.backends.tibanna import TibannaBackend, TibannaOptions
from jobyard.backends.transport import LocalTransport
from jobyard.model.errors import JobyardError
from jobyard.model.outcome import Cause
from jobyard.model.resources import Resources
from jobyard.testing import BackendDriver

LARGE = Resources(cores=4, memory=3 << 30)


@pytest.fixture
def role(monkeypatch):
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("MOTO_EC2_LOAD_DEFAULT_AMIS", "false")
    monkeypatch.delenv("AWS_ENDPOINT_URL", raising=False)
    with mock_aws(config={"batch": {"use_docker": False}}):  # which sets dummy credentials
        made = boto3.client("iam").create_role(RoleName="any", AssumeRolePolicyDocument="{}")
        yield made["Role"]["Arn"]


def test_batch(role, tmp_path):
    batch = boto3.client("batch")
    pool = batch.create_compute_environment(
        computeEnvironmentName="pool", type="UNMANAGED", state="ENABLED", serviceRole=role
    )["computeEnvironmentArn"]
    order = [{"order": 1, "computeEnvironment": pool}]
    batch.create_job_queue(
        jobQueueName="main", state="ENABLED", priority=1, computeEnvironmentOrder=order
    )
    options = AwsBatchOptions(
        queue="main", image="lab/jobyard", job_role=role, environment={"A": 1}, tags={"lab": "x"}
    )
    driver = BackendDriver(lambda: AwsBatchBackend(options, LocalTransport()), str(tmp_path))
    driver.backend.check()
    one, array = driver.submit("true", resources=LARGE), driver.submit("true", 3)
    assert {r.cause for r in driver.wait(one + array, Phase.ENDED)} == {Cause.SUCCESS}
    assert driver.find(one[0]) == {0: one[0].native_id}
    assert driver.backend.survey().running == 0
    (definition,) = batch.describe_job_definitions()["jobDefinitions"]
    assert definition["containerProperties"]["image"] == "lab/jobyard"
    driver.close()


def test_tibanna(role, tmp_path):
    functions, ec2 = boto3.client("stepfunctions"), boto3.client("ec2")
    options = TibannaOptions(image="lab/jobyard", log_bucket="lab-bucket", disk=50 << 30, spot=True)
    driver = BackendDriver(lambda: TibannaBackend(options, LocalTransport()), str(tmp_path))
    with pytest.raises(JobyardError, match="no step function"):
        driver.backend.check()
    machine = functions.create_state_machine(name="tibanna_unicorn", definition="{}", roleArn=role)
    boto3.client("s3").create_bucket(Bucket="lab-bucket")
    driver.backend.check()
    (ticket,) = driver.submit("true", resources=LARGE)
    assert driver.report(ticket).phase is Phase.QUEUED
    assert driver.find(ticket) == {0: ticket.native_id}

    listed = functions.list_executions(stateMachineArn=machine["stateMachineArn"])
    (execution,) = listed["executions"]
    job = json.loads(functions.describe_execution(executionArn=execution["executionArn"])["input"])
    assert {"cpu": 4, "mem": 3, "ebs_size": 50, "spot_instance": True}.items() <= job[
        "config"
    ].items()
    tags = [
        {"ResourceType": "instance", "Tags": [{"Key": "Name", "Value": f"awsem-{job['jobid']}"}]}
    ]
    ec2.run_instances(ImageId="ami-12345678", MinCount=1, MaxCount=1, TagSpecifications=tags)
    assert driver.report(ticket).node.startswith("i-") and driver.backend.survey().running == 1
    driver.backend.cancel([ticket])
    assert driver.report(ticket).cause is Cause.CANCELLED
    driver.close()


def answering(backend, **answers):
    """Script the answers that moto cannot give, by operation."""
    aws = backend.aws
    aws.call = Mock(side_effect=lambda _, operation, **request: answers.get(operation, {}))
    return aws.call


def submission(options, resources=LARGE):
    return Submission("t", "n", "true", 1, resources, options, "", "")


def test_a_request_is_rounded_up_to_a_size_that_fargate_has():
    options = AwsBatchOptions(queue="main", job_definition="mine")
    backend = AwsBatchBackend(options, LocalTransport())
    usual = {"resourceRequirements": [{"type": "MEMORY", "value": "3072"}]}
    mine = {"revision": 2, "platformCapabilities": ["FARGATE"], "containerProperties": usual}
    listed = {"jobDefinitions": [{"revision": 1}, mine]}
    call = answering(backend, describe_job_definitions=listed, submit_job={"jobId": "7"})
    for cores, gibibytes, expected in (1, 1, "1 2048"), (1, 0, "1 3072"), (3, 33, "8 36864"):
        backend.submit(submission(options, Resources(cores, gibibytes << 30)))
        sizes = call.call_args.kwargs["containerOverrides"]["resourceRequirements"]
        assert " ".join(one["value"] for one in sizes) == expected
    with pytest.raises(Refused, match="Fargate has no size"):
        backend.submit(submission(options, Resources(64)))


def test_a_container_that_never_ran_our_script_gets_a_hint():
    backend = AwsBatchBackend(AwsBatchOptions(queue="main"), LocalTransport())
    job = {"jobId": "7", "jobName": "jobyard-t-n", "status": "FAILED", "container": {"exitCode": 2}}
    answering(backend, describe_jobs={"jobs": [job]})
    (report,) = backend.poll([Ticket("t", 0, "7", 0, "")]).values()
    assert "ENTRYPOINT" in report.reason


def test_a_job_beyond_the_quota_of_ec2_waits_and_holds_back_others():
    options = TibannaOptions(image="a", step_function="arn:a:stateMachine:b", log_bucket="c")
    backend = TibannaBackend(options, LocalTransport())
    failed = {"status": "FAILED", "error": "Exception", "cause": "... (VcpuLimitExceeded) ..."}
    answering(backend, describe_execution=failed)
    (name,) = backend.submit(submission(options))
    (report,) = backend.poll([Ticket("t", 0, name, 0, "")]).values()
    assert report.cause is Cause.NODE_LOST
    with pytest.raises(Busy, match="VcpuLimitExceeded"):
        backend.submit(submission(options))

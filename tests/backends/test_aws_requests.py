"""moto, an independent model of AWS, accepts the back ends' requests. It runs nothing."""

import json

import boto3
import pytest
from moto import mock_aws

from jobyard.backends.aws_batch import AwsBatchBackend, AwsBatchOptions
from jobyard.backends.base import Phase
from jobyard.backends.tibanna import TibannaBackend, TibannaOptions
from jobyard.backends.transport import LocalTransport
from jobyard.model.errors import JobyardError
from jobyard.model.outcome import Cause
from jobyard.model.resources import Resources
from jobyard.testing import Driver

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
    driver = Driver(lambda: AwsBatchBackend(options, LocalTransport()), str(tmp_path))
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
    driver = Driver(lambda: TibannaBackend(options, LocalTransport()), str(tmp_path))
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

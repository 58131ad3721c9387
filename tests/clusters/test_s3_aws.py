"""The AWS back ends, on a double that runs their commands against a real S3 server."""

import os

import pytest
from msgspec import structs
from support.aws_double import QUEUE, AwsDouble
from support.site_runs import BOOKS, PATIENCE, WORDCOUNT, await_events, causes, gated, on

from jobyard.backends import aws as aws_module
from jobyard.backends.aws_batch import AwsBatchBackend, AwsBatchOptions
from jobyard.backends.base import Busy, Phase, Refused
from jobyard.backends.commands import job_script
from jobyard.backends.tibanna import TibannaBackend, TibannaOptions
from jobyard.backends.transport import LocalTransport
from jobyard.model.outcome import Cause
from jobyard.model.resources import Resources
from jobyard.testing import BackendConformance

STORAGE = f"s3://{os.environ['TESTBED_S3_BUCKET']}/aws"
BATCH = on("aws-batch", storage=STORAGE, queue=QUEUE, image="lab/jobyard", poll=1)
TIBANNA = on("tibanna", storage=STORAGE, image="lab/jobyard", poll=1)


@pytest.fixture(autouse=True)
def aws(project, tmp_path, monkeypatch):
    (tmp_path / "nodes").mkdir()
    double = AwsDouble(tmp_path / "nodes")
    for name, value in double.variables.items():
        monkeypatch.setenv(name, value)
    project.env |= double.variables
    yield double
    double.close()


class OnTheDouble(BackendConformance):
    names_nodes = lists_nodes = False

    @pytest.fixture
    def work_folder(self, tmp_path):
        return str(tmp_path)

    @pytest.fixture
    def make_backend(self):
        class InItsFolder(self.kind):
            """The suite's scripts expect a folder and a spool, for which a run has storage."""

            storage = STORAGE

            def submit(self, submission):
                script = job_script(submission, "$JOBYARD_INDEX")
                return super().submit(structs.replace(submission, script=script))

        return lambda: InItsFolder(self.options, LocalTransport())

    def test_a_precommand_that_fails_is_quoted(self, driver):
        options = structs.replace(self.options, precommand=("A='`n$o'", 'echo "$A"; false'))
        (report,) = driver.wait(driver.submit("true", options=options), Phase.ENDED)
        assert report.cause is Cause.EXIT_CODE
        assert "`n$o; the precommand exited with status 1" in report.reason


class TestBatch(OnTheDouble):
    kind, options = AwsBatchBackend, AwsBatchOptions(queue=QUEUE, image="lab/jobyard")

    def test_keeps_to_the_limits(self, driver, aws, monkeypatch):
        monkeypatch.setattr(aws_module, "_PAUSES", (0, 0))
        aws.batch.is_stalled = True
        aws.faults["submitjob"] = ["throttled"] * 5
        with pytest.raises(Busy):
            driver.submit("true")
        tickets = driver.submit("true", 250, name="é" * 300, resources=Resources(4, 3 << 30, 1))
        (array,) = aws.batch.jobs.values()
        sizes = array["containerOverrides"]["resourceRequirements"]
        assert [one["value"] for one in sizes] == ["4", "3072", "1"]
        assert {report.phase for report in driver.backend.poll(tickets).values()} == {Phase.QUEUED}
        assert aws.calls["describejobs"] == 4
        assert len(driver.find(tickets[0])) == 250
        for _ in range(5):
            driver.submit("true")
        assert driver.backend.survey().waiting == 5
        with pytest.raises(Refused, match="must fit"):
            driver.submit("#" * 9000)
        driver.restart()
        driver.submit("true")
        assert len(aws.batch.definitions) == 1

    @pytest.mark.parametrize(
        ("ending", "cause"),
        [
            ({"container": {"reason": "OutOfMemoryError: killed"}}, Cause.OUT_OF_MEMORY),
            ({"statusReason": "Your Spot Task was interrupted."}, Cause.PREEMPTED),
            ({"container": {"reason": "CannotPullContainerError: 404"}}, Cause.MISSED_START),
            ({"statusReason": "by hand", "isTerminated": True}, Cause.CANCELLED),
        ],
    )
    def test_names_the_cause(self, driver, aws, ending, cause):
        aws.batch.is_stalled = True
        (ticket,) = driver.submit("true")
        aws.batch.end(ticket.native_id, **ending)
        assert driver.report(ticket).cause is cause


class TestTibanna(OnTheDouble):
    kind, options = TibannaBackend, TibannaOptions(image="lab/jobyard")

    def test_a_repeat_starts_nothing_and_the_instance_has_the_last_word(self, driver, aws):
        (ticket,) = driver.submit("sleep 600")
        assert driver.submit("sleep 600", token=ticket.token)[0].native_id == ticket.native_id
        (container,) = aws.tibanna.containers.values()
        aws.tibanna.executions[ticket.native_id]["status"] = "FAILED"
        assert driver.report(ticket).phase is Phase.RUNNING
        container.end(code="Server.SpotInstanceTermination")
        assert driver.report(ticket).cause is Cause.PREEMPTED


def test_the_word_count_on_batch_with_a_lost_answer(project, aws):
    for name, text in BOOKS.items():
        project.write(f"books/{name}.txt", text)
    aws.faults["submitjob"] = ["throttled", "unanswered"]
    project.run(WORDCOUNT, "--set", "data=books", *BATCH, seconds=PATIENCE)
    assert project.read("top.tsv") == "three\t3\ntwo\t3\nfour\t1\none\t1\n"
    assert len(aws.batch.containers) == 5 and any(":" in name for name in aws.batch.containers)


def test_a_spot_interruption_spends_no_retry(project, aws):
    command = f"[ {{attempt}} = 2 ] || {{ {gated(project, 'only')}; }}; echo $WORD | tee {{output}}"
    url = f"{STORAGE}/{os.urandom(4).hex()}"
    project.workflow(f"wf.job('only', output=['out', {url!r}], shell={command!r})")
    run = project.start(*BATCH, "-o", "precommand=export WORD=whole")
    await_events(project, "start only")
    (name,) = aws.batch.containers
    with aws.lock:
        aws.batch.end(name, statusReason="Host EC2 (instance i-0abc) terminated.")
    run.finish(seconds=PATIENCE)
    assert causes(project) == ["preempted", "success"] and project.read("out") == "whole\n"


def test_tibanna_runs_a_job_once_through_a_lost_answer_and_a_crash(project, aws):
    project.write("in", "`$HOME`")
    command = gated(project, "only") + "; tee {output} <{input}"
    project.workflow(f"wf.job('only', input='in', output='out', shell={command!r})")
    aws.faults["StartExecution"] = ["unanswered"]
    first = project.start(*TIBANNA)
    await_events(project, "start only")
    first.kill()
    project.write("only.go")
    project.run(*TIBANNA, seconds=PATIENCE)
    assert project.read("out") == project.jobyard("logs", "only").stdout.strip() == "`$HOME`"
    assert aws.calls["StartExecution"] == 1


@pytest.mark.parametrize(
    ("site", "variables", "words"),
    [
        (BATCH, {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "no AWS credentials"),
        (TIBANNA, {"PYTHONPATH": "without"}, "pip install 'jobyard[boto3]'"),
        (
            on("aws-batch", storage=STORAGE, queue="absent", image="a"),
            {},
            "no job queue 'absent' in us-east-1",
        ),
        ([*TIBANNA, "-o", "step_function=absent"], {}, "tibanna deploy_unicorn"),
        (on("tibanna", storage="s3://absent", image="a"), {}, "the bucket 'absent' does not exist"),
    ],
    ids=["credentials", "extra", "queue", "step function", "bucket"],
)
def test_what_is_missing_is_named_first(project, aws, site, variables, words):
    project.workflow("wf.job('only', shell='true')")
    project.write("without/boto3.py", "raise ImportError")
    nowhere = str(project / "none")
    project.env |= variables | {"AWS_SHARED_CREDENTIALS_FILE": nowhere, "AWS_CONFIG_FILE": nowhere}
    assert words in project.run(*site, expect=2).stderr
    assert not aws.batch.jobs and not aws.tibanna.executions

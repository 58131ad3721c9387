"""The Slurm back end against a real Slurm."""

import math
import os
import re
import shlex
import subprocess
import time
import tomllib
from pathlib import Path

import pytest
from msgspec.structs import replace

from jobyard.backends.base import Busy, Phase, Refused, Ticket, Unavailable
from jobyard.backends.cluster import ClusterBackend
from jobyard.backends.cluster_options import ClusterOptions
from jobyard.backends.slurm import SlurmBackend, SlurmOptions
from jobyard.backends.transport import LocalTransport
from jobyard.model.outcome import Cause
from jobyard.model.resources import Resources
from jobyard.model.units import MIB
from jobyard.testing import BackendConformance, BackendDriver, eventually

ACCOUNT = os.environ.get("SLURM_TESTBED_ACCOUNT", "")
HOLD = SlurmOptions(extra=("--hold",))


class Recorder(LocalTransport):
    def __init__(self):
        self.commands = []

    def run(self, argv, **keywords):
        self.commands.append(next(word for word in argv if word != "env" and word[0] != "-"))
        return super().run(argv, **keywords)


@pytest.fixture
def make_backend():
    return lambda: SlurmBackend(SlurmOptions(account=ACCOUNT), Recorder())


def slurm(*argv):
    return subprocess.run(argv, check=True, capture_output=True, text=True).stdout


class TestConformance(BackendConformance):
    @pytest.fixture
    def make_backend(self, make_backend):
        return make_backend

    @pytest.fixture
    def work_folder(self, tmp_path):
        return str(tmp_path)


def test_slurm_gets_the_whole_request(driver):
    (ticket,) = driver.submit(
        driver.gated(),
        name="count[book=îles]",
        resources=Resources(cores=2, memory=100 * MIB + 1, gpus=1, time=61),
        options=SlurmOptions(
            partition="short",
            account="other",
            qos="brief",
            constraint="fast",
            gpu_type="tiny",
            extra=("--comment=it's $HOME; `id`",),
        ),
    )
    driver.wait([ticket], Phase.RUNNING)
    shown = slurm("scontrol", "show", "job", ticket.native_id)
    assert {
        f"JobName=count-book-iles.{ticket.token}",
        "Partition=short",
        "Account=other",
        "QOS=brief",
        "Features=fast",
        "CPUs/Task=2",
        "MinMemoryNode=101M",
        "TimeLimit=00:02:00",
        "Requeue=0",
    } <= set(shown.split())
    assert "gpu:tiny:1" in shown
    assert "Comment=it's $HOME; `id`" in shown


def test_ranks_run_on_each_node(driver):
    script = "srun sh -c 'echo rank $(hostname) $SRUN_CPUS_PER_TASK'"
    (ticket,) = driver.submit(script, resources=Resources(nodes=2, tasks=2, cores=4))
    driver.wait([ticket], Phase.ENDED)
    ranks = [line.split()[1:] for line in driver.output(ticket).splitlines() if "rank" in line]
    assert len(ranks) == 4
    assert len({node for node, _ in ranks}) == 2
    assert {cores for _, cores in ranks} == {"2"}


def test_a_heterogeneous_job_is_one_member(driver):
    resources = Resources(components=(Resources(cores=2, tasks=2),))
    (ticket,) = driver.submit("echo once; srun --het-group=1 echo second", resources=resources)
    assert driver.find(ticket) == {0: ticket.native_id}
    (report,) = driver.wait([ticket], Phase.ENDED)
    assert report.cause is Cause.SUCCESS
    lines = driver.output(ticket).splitlines()
    assert (lines.count("once"), lines.count("second")) == (1, 2)


def test_cancelling_a_heterogeneous_job_ends_every_component(driver):
    tickets = driver.submit("sleep 600", resources=Resources(components=(Resources(),)))
    driver.wait(tickets, Phase.RUNNING)
    driver.backend.cancel(tickets)
    assert driver.wait(tickets, Phase.ENDED)[0].cause is Cause.CANCELLED


def test_the_largest_array_takes_one_call_to_submit_and_one_to_poll(driver):
    size = driver.backend.largest_submission()
    assert size == 1001
    tickets = driver.submit("true", size, options=HOLD)
    reports = driver.backend.poll(tickets)
    assert {report.phase for report in reports.values()} == {Phase.HELD}
    commands = [name for name in driver.backend.transport.commands if name != "sh"]
    assert commands == ["scontrol", "sbatch", "squeue"]
    assert len(driver.find(tickets[0])) == size

    driver.backend.cancel(tickets[1:])
    driver.wait(tickets[1:], Phase.ENDED, Phase.ABSENT)
    assert driver.report(tickets[0]).phase is Phase.HELD


@pytest.mark.parametrize(
    ("resources", "options", "words"),
    [
        (Resources(memory=1 << 45), SlurmOptions(), "Memory specification"),
        (Resources(gpus=9), SlurmOptions(), "node configuration"),
        (Resources(), SlurmOptions(partition="connection"), "Invalid partition"),
        (Resources(), SlurmOptions(account="none"), "Invalid account"),
        (Resources(), SlurmOptions(constraint="slow"), "Invalid feature"),
        (Resources(), SlurmOptions(extra=("--bogus",)), "unrecognized option"),
    ],
)
def test_a_refusal_has_slurms_words(driver, resources, options, words):
    with pytest.raises(Refused, match=words):
        driver.submit("true", resources=resources, options=options)


@pytest.mark.parametrize(
    ("resources", "options", "reason"),
    [
        (Resources(cores=99), SlurmOptions(), "PartitionConfig"),
        (Resources(nodes=3), SlurmOptions(partition="short"), "Partition(Config|NodeLimit)"),
        (Resources(time=3600), SlurmOptions(partition="short"), "Partition(Config|TimeLimit)"),
        (Resources(time=3600), SlurmOptions(qos="brief"), "QOSMaxWallDurationPerJobLimit"),
        (Resources(), HOLD, "JobHeldUser"),
    ],
)
def test_a_job_that_would_pend_for_ever_is_held(driver, resources, options, reason):
    tickets = driver.submit("true", resources=resources, options=options)
    assert re.fullmatch(reason, driver.wait(tickets, Phase.HELD)[0].reason)


def test_a_waiting_job_has_slurms_reason(driver):
    (ticket,) = driver.submit(
        "true", options=SlurmOptions(account=ACCOUNT, extra=("--begin=now+1hour",))
    )
    eventually(lambda: driver.report(ticket).reason == "BeginTime", lambda: "the reason")
    assert driver.report(ticket).phase is Phase.QUEUED


def test_a_submit_limit_is_busy_until_there_is_room(driver):
    limited = SlurmOptions(qos="one-job")
    first = driver.submit(driver.gated(), options=limited)
    with pytest.raises(Busy, match="QOSMaxSubmitJobPerUserLimit"):
        driver.submit("true", options=limited)
    driver.open_gate()
    driver.wait(first, Phase.ENDED)
    assert driver.wait(driver.submit("true", options=limited), Phase.ENDED)[0].cause == "success"


def test_the_users_defaults_apply_to_a_job_and_do_not_hide_it(driver, monkeypatch):
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "7")
    monkeypatch.setenv("SBATCH_PARTITION", "short")
    for name in "SQUEUE_PARTITION", "SCANCEL_PARTITION":
        monkeypatch.setenv(name, "main")
    script = 'echo "$SLURM_JOB_PARTITION ${SLURM_ARRAY_TASK_ID-unset}"; sleep 600'
    (ticket,) = driver.submit(script)
    assert eventually(lambda: driver.output(ticket), lambda: "output") == "short unset\n"
    assert driver.report(ticket).phase is Phase.RUNNING
    driver.backend.cancel([ticket])
    assert driver.wait([ticket], Phase.ENDED)[0].cause is Cause.CANCELLED


def test_every_command_goes_to_the_sites_cluster(tmp_path):
    def driver_on(cluster):
        options = SlurmOptions(cluster=cluster)
        return BackendDriver(lambda: SlurmBackend(options, LocalTransport()), str(tmp_path))

    here = driver_on("testbed")
    (ticket,) = here.submit("sleep 600")
    assert here.backend.largest_submission() > 1 and here.backend.survey().nodes
    here.wait([ticket], Phase.RUNNING)
    with pytest.raises(Unavailable, match="elsewhere"):
        driver_on("elsewhere").report(ticket)
    here.backend.cancel([ticket])
    assert here.wait([ticket], Phase.ENDED)[0].cause is Cause.CANCELLED


def test_a_job_in_a_hidden_partition_is_seen(driver):
    (ticket,) = driver.submit("true", options=replace(HOLD, partition="hidden"))
    assert driver.report(ticket).phase is Phase.HELD


def test_a_backslash_in_the_folder_and_a_directive_in_the_script_stay_text(driver):
    folder = f"{driver.folder}/back\\slash %a"
    tickets = driver.submit("#SBATCH --hold\npwd", 2, folder=folder)
    driver.wait(tickets, Phase.ENDED)
    assert [driver.output(ticket) for ticket in tickets] == [f"{folder}\n"] * 2


def test_the_script_does_not_run_elsewhere_when_its_folder_is_missing(driver):
    submission = driver.submission(f"touch {shlex.quote(driver.folder)}/ran")
    (native_id,) = driver.backend.submit(replace(submission, folder=f"{driver.folder}/missing"))
    ticket = Ticket(submission.token, 0, native_id, time.time(), submission.spool)
    assert driver.wait([ticket], Phase.ENDED)[0].reason.startswith("FAILED")
    assert "ran" not in driver.shell(f"ls {shlex.quote(driver.folder)}").split()


def test_the_survey_has_each_node_once(driver):
    nodes = driver.backend.survey().nodes
    assert [(node.name, node.cores, node.memory, node.gpus) for node in nodes] == [
        (name, 16, 16384 * MIB, 2) for name in ("n1", "n2", "n3")
    ]


@pytest.mark.parametrize(
    ("options", "most_time", "most_jobs", "memory"),
    [
        (SlurmOptions(), math.inf, math.inf, 256),
        (SlurmOptions(partition="short", qos="two-jobs"), 300, 2, 256),
        (SlurmOptions(partition="hidden", extra=("-qbrief", "--mem=1G")), 300, math.inf, 1024),
    ],
)
def test_the_limits_of_a_partition_and_of_a_qos_are_read(
    make_backend, options, most_time, most_jobs, memory
):
    first, *others = make_backend().partitions(options)
    assert (first.name, first.is_implied) == (options.partition or "main", True)
    assert (first.most_time, first.most_jobs) == (most_time, most_jobs)
    assert first.default_memory(Resources()) == memory * MIB
    assert [one.name for one in others] == ([] if options.partition else ["short", "urgent"])


def test_the_cluster_back_end_drives_slurm_as_its_page_shows(tmp_path):
    page = Path(__file__).parents[2] / "docs/sites/cluster.md"
    site = tomllib.loads(page.read_text().split("```toml")[1].split("```")[0])["sites"]["mine"]
    del site["backend"]
    driver = BackendDriver(
        lambda: ClusterBackend(ClusterOptions(**site), LocalTransport()), str(tmp_path)
    )
    driver.backend.check()
    tickets = driver.submit("sleep 600", resources=Resources(cores=2))
    driver.wait(tickets, Phase.RUNNING)
    driver.backend.cancel(tickets)
    driver.wait(tickets, Phase.ABSENT)


@pytest.mark.exclusive
class TestFaults:
    @pytest.fixture(autouse=True)
    def _restore(self, driver, as_root):
        yield
        as_root("up")

    def test_preemption_is_named(self, driver):
        whole_node = ("--nodelist=n3", "--exclusive")
        victim = driver.submit("sleep 600", options=SlurmOptions(extra=whole_node))
        driver.wait(victim, Phase.RUNNING)
        driver.submit("true", options=SlurmOptions(partition="urgent", extra=whole_node))
        assert driver.wait(victim, Phase.ENDED)[0].cause is Cause.PREEMPTED

    def test_a_crashed_node_is_named_and_its_job_is_not_requeued(self, driver, as_root):
        tickets = driver.submit("sleep 600", options=SlurmOptions(extra=("--nodelist=n3",)))
        driver.wait(tickets, Phase.RUNNING)
        as_root("crash", "n3")
        (report,) = driver.wait(tickets, Phase.ENDED)
        assert (report.cause, report.node) == (Cause.NODE_LOST, "n3")
        assert [node.name for node in driver.backend.survey().nodes if not node.usable] == ["n3"]

        # A request that the cluster can meet once the node is back must wait, and not be held.
        (wide,) = driver.submit("true", resources=Resources(nodes=3))
        for _ in range(6):
            report = driver.report(wide)
            assert report.phase is Phase.QUEUED, report
            time.sleep(1)
        as_root("up")
        assert driver.wait([wide], Phase.ENDED)[0].cause is Cause.SUCCESS

    def test_a_submission_that_timed_out_is_found(self, driver, as_root):
        submission, now = driver.submission("true"), time.time()
        as_root("pause", "slurmctld")
        try:
            with pytest.raises(Unavailable, match="timed out"):
                driver.backend.submit(submission)
        finally:
            as_root("resume", "slurmctld")
        ticket = Ticket(submission.token, 0, "", now, submission.spool)
        found = eventually(lambda: driver.find(ticket), lambda: "the job to show")
        (report,) = driver.wait([replace(ticket, native_id=found[0])], Phase.ENDED)
        assert report.cause is Cause.SUCCESS

    def test_a_forgotten_job_is_in_accounting_or_else_absent(self, driver, as_root):
        without_sacct = SlurmBackend(SlurmOptions(accounting=False), LocalTransport())
        as_root("configure", "MinJobAge=2")
        try:
            tickets = driver.submit("exit $JOBYARD_INDEX", 2)
            eventually(
                lambda: {r.phase for r in without_sacct.poll(tickets).values()} == {Phase.ABSENT},
                lambda: "Slurm to forget the job",
            )
        finally:
            as_root("configure")
        reports = driver.wait(tickets, Phase.ENDED)
        assert [report.reason for report in reports] == ["COMPLETED", "FAILED"]
        assert driver.find(tickets[0]) == {ticket.index: ticket.native_id for ticket in tickets}
        assert driver.report(replace(tickets[0], token="other")).phase is Phase.ABSENT
        child = driver.submit("true", after=(tickets[1].native_id,))
        assert driver.wait(child, Phase.ENDED)[0].cause is Cause.SUCCESS

        as_root("crash", "slurmdbd")
        assert driver.report(tickets[0]).phase is Phase.ABSENT

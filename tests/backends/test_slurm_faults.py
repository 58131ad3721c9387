"""Answers that the real testbed cannot be made to give."""

import pytest
from msgspec.structs import replace

from jobyard.backends.base import Busy, Phase, Refused, Submission, Ticket, Unavailable
from jobyard.backends.slurm import SlurmBackend, SlurmOptions
from jobyard.backends.slurm_submit import arguments_for
from jobyard.backends.transport import NoAnswer, Reply, Transport
from jobyard.model.errors import JobyardError
from jobyard.model.outcome import Cause
from jobyard.model.partition import choose
from jobyard.model.resources import Resources


class Scripted(Transport):
    def __init__(self, replies):
        self.replies = replies
        self.calls = []

    def run(self, argv, *, stdin="", timeout=180):
        self.calls.append(argv)
        reply = self.replies[next(word for word in argv if word in self.replies)]
        if isinstance(reply, Exception):
            raise reply
        return Reply(0, reply, "") if isinstance(reply, str) else reply

    def write(self, path, text, *, executable=False):
        pass


def slurm(**replies):
    return SlurmBackend(SlurmOptions(), Scripted(replies))


def queue(*rows):
    return "\n".join(["JOBID|STATE|NODELIST|PRIORITY|PARTITION|NAME|REASON", *rows])


def ticket(native_id="7"):
    return Ticket("tok", 0, native_id, 0, "/spool")


def submission(size=1, resources=None, after=()):
    return Submission(
        "tok", "a", "true", size, resources or Resources(), SlurmOptions(), "/w", "/spool", after
    )


@pytest.mark.parametrize(
    ("rows", "phase", "cause"),
    [
        (["7|OUT_OF_MEMORY|n1|1|p|a.tok|OutOfMemory"], Phase.ENDED, Cause.OUT_OF_MEMORY),
        (["7|BOOT_FAIL|n1|1|p|a.tok|None"], Phase.ENDED, Cause.NODE_LOST),
        (["7|STAGE_OUT|n1|1|p|a.tok|None"], Phase.RUNNING, None),
        (
            ["7|COMPLETED|n1|1|p|a.tok|burst_buffer/lua: JobHeldAdmin: slurm_bb_data_out failed"],
            Phase.ENDED,
            Cause.STAGE_OUT,
        ),
        (["7|A_NEW_STATE|n1|1|p|a.tok|None"], Phase.RUNNING, None),
        (["7|REQUEUED||1|p|a.tok|BeginTime"], Phase.QUEUED, None),
        (["7|PENDING||0|p|a.tok|burst_buffer/lua: a|b failed"], Phase.HELD, None),
        (["7|PENDING||1|short,long|a.tok|PartitionTimeLimit"], Phase.QUEUED, None),
        (["7|PENDING||1|p|a.tok|QOSMaxJobsPerUserLimit"], Phase.QUEUED, None),
        (["7+0|CANCELLED|n1|1|p|a.tok|None", "7+1|COMPLETING|n2|1|p|a.tok|"], Phase.RUNNING, None),
        (
            ["7+0|CANCELLED|n1|1|p|a.tok|None", "7+1|NODE_FAIL|n2|1|p|a.tok|NodeDown"],
            Phase.ENDED,
            Cause.NODE_LOST,
        ),
    ],
)
def test_states(rows, phase, cause):
    report = slurm(squeue=queue(*rows)).poll([ticket()])[ticket()]
    assert (report.phase, report.cause) == (phase, cause)


@pytest.mark.parametrize("reply", ["", "Welcome!\n", NoAnswer("the link dropped")])
def test_a_mute_squeue_is_not_an_empty_queue(reply):
    with pytest.raises(Unavailable):
        slurm(squeue=reply).poll([ticket()])


@pytest.mark.parametrize(
    ("sacct", "phase"),
    [
        (Reply(127, "", "sacct: No such file or directory"), Phase.ABSENT),
        (Reply(1, "", "Slurm accounting storage is disabled"), Phase.ABSENT),
        (NoAnswer("timed out"), Phase.ABSENT),
        ("7_4|RUNNING|n1|a.tok", Phase.ABSENT),
        ("7_[0-5,9%2]|CANCELLED by 1001|None assigned|a.tok", Phase.ENDED),
        ("7_4|TIMEOUT|n1|a.tok\n7_4|RUNNING|n2|later|job", Phase.ENDED),
    ],
)
def test_a_job_that_squeue_has_forgotten(sacct, phase):
    assert slurm(squeue=queue(), sacct=sacct).poll([ticket("7_4")])[ticket("7_4")].phase is phase


@pytest.mark.parametrize(
    ("reply", "rows", "error"),
    [
        (Reply(1, "", "submission failed: Resource temporarily unavailable"), [], Busy),
        (Reply(1, "", "Give a project code\nsubmission failed: Unspecified error"), [], Refused),
        (Reply(1, "", "Unspecified error"), ["7|PENDING||1|p|a.tok|None"], Unavailable),
        (Reply(-9, "", ""), [], Unavailable),
        (Reply(0, "", ""), [], Unavailable),
    ],
)
def test_failed_submissions(reply, rows, error):
    with pytest.raises(error):
        slurm(sbatch=reply, squeue=queue(*rows)).submit(submission())


def test_an_id_among_a_sites_chatter_and_with_a_cluster_name():
    backend = slurm(sbatch="You have 500 hours left\n12;alpha\n")
    assert backend.submit(submission(2)) == ["12_0", "12_1"]


def test_find_prefers_the_live_job_to_a_rejected_one():
    rows = queue("8|PENDING||1|p|a.tok|None", "9|FAILED||1|p|a.tok|BadConstraints")
    assert slurm(squeue=rows, sacct="").find("tok", 0, "/spool") == {0: "8"}


def test_a_failed_cancel_is_reported():
    backend = slurm(squeue=queue("7|RUNNING|n1|1|p|a.tok|None"), scancel=Reply(1, "", "denied"))
    with pytest.raises(Unavailable, match="denied"):
        backend.cancel([ticket()])


@pytest.mark.parametrize(
    ("config", "size"),
    [
        ("MaxArraySize = 0", 1),
        ("MaxArraySize = 90001\nSchedulerParameters = defer,max_array_tasks=500", 500),
        (NoAnswer("timed out"), 1),
    ],
)
def test_array_limits(config, size):
    assert slurm(scontrol=config).largest_submission() == size


def test_very_many_parents_become_whole_arrays():
    backend = slurm(sbatch="99\n")
    backend.submit(submission(after=tuple(f"{job}_{n}" for job in (1, 2) for n in range(9000))))
    assert "--dependency=afterany:1:2" in backend.transport.calls[0]


@pytest.mark.parametrize("argument", ["--requeue", "--job-name=x", "-J", "-Mother", "--wait"])
def test_extra_cannot_take_a_job_out_of_sight(argument):
    with pytest.raises(JobyardError, match="extra cannot hold"):
        slurm().check_request(Resources(), SlurmOptions(extra=("--wait-all-nodes=1", argument)))


def test_tasks_must_share_the_cores_evenly():
    with pytest.raises(JobyardError, match="evenly"):
        slurm().check_request(Resources(components=(Resources(cores=3, tasks=2),)), SlurmOptions())


def test_a_node_that_a_topology_block_keeps_idle_is_usable():
    nodes = slurm(sinfo="n1|blocked|8|100|p*||\nn2|down|8|100|p*||").nodes_for(SlurmOptions())
    assert [node.usable for node in nodes] == [True, False]


@pytest.mark.parametrize(
    ("variables", "cluster", "words"),
    [({"SBATCH_CLUSTERS": "a"}, "", "does not look"), ({}, "a,b", "cannot be the clusters")],
)
def test_a_site_is_one_cluster(monkeypatch, variables, cluster, words):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    options = SlurmOptions(cluster=cluster)
    with pytest.raises(JobyardError, match=words):
        SlurmBackend(options, Scripted({})).check_request(Resources(), options)


@pytest.mark.parametrize(
    "options, expected",
    [
        ({"extra": ("--nodes=4",)}, "--ntasks-per-node=1 --cpus-per-task=2 --mem=600M --nodes=4"),
        ({"extra": ("-n", "3", "--mem-per-cpu=1G")}, "--cpus-per-task=2 -n 3 --mem-per-cpu=1G"),
        (
            {"extra": ("--ntasks-per-core=1",), "memory_per_cpu": True},
            "--nodes=1 --ntasks=1 --ntasks-per-node=1 --cpus-per-task=2 --mem-per-cpu=300M"
            " --ntasks-per-core=1",
        ),
    ],
)
def test_flags_of_the_user_replace_those_that_would_contradict_them(options, expected):
    asked = submission(resources=Resources(2, 600 << 20))
    words = " ".join(arguments_for(replace(asked, options=SlurmOptions(**options))))
    assert words.partition(" --job-name")[0] == expected


@pytest.mark.parametrize(
    ("wanted", "options", "chosen"),
    [
        (Resources(time=1800), {}, "debug"),
        (Resources(time=7200), {}, "week"),
        (Resources(64, time=7200), {}, None),  # the QOS of `week` allows 32 cores
        (Resources(time=30 * 86400), {}, None),
        (Resources(gpus=1), {"gpu_type": "a100"}, "new"),
        (Resources(gpus=1), {"gpu_type": "v100"}, "old"),
        (Resources(time=7200), {"reservation": "course"}, None),
    ],
)
def test_a_partition_is_chosen_by_its_qos_its_groups_and_its_gpus(wanted, options, chosen):
    partitions = {
        "debug": "Default=YES MaxTime=01:00:00",
        "spare": "QoS=low MaxTime=UNLIMITED",
        "owners": "AllowGroups=physics MaxTime=UNLIMITED",
        "week": "QoS=week MaxTime=UNLIMITED",
        "new": "MaxTime=1-00:00:00",
        "old": "MaxTime=1-00:00:00",
    }
    gres = {"new": "gpu:a100:4(S:0-1)", "old": "gpu:v100:2"}
    backend = slurm(
        config="AccountingStorageEnforce = associations,limits\nPreemptType = preempt/qos",
        sh="Name = me\nGroups = biology",
        partition="\n".join(f"PartitionName={name} {rest}" for name, rest in partitions.items()),
        sinfo="\n".join(f"{p}|9|128|512000|{gres.get(p, '(null)')}|(null)" for p in partitions),
        user="lab|lab|||normal||||||||",
        qos="normal||low|||||||||||\nlow|||||||||||||\nweek||||||7-00:00:00|||||cpu=32,mem=1.50T||",
    )
    found = choose(backend.partitions(SlurmOptions(**options)), wanted)
    assert (found and found.name) == chosen

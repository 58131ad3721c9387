"""OAR 3, which has no testbed, and faults that the OAR 2 testbed cannot stage."""

import json

import pytest

from jobyard.backends.base import Busy, Phase, Submission, Ticket, Unavailable
from jobyard.backends.oar import OarBackend, OarOptions
from jobyard.backends.transport import Reply, Transport
from jobyard.model.errors import JobyardError
from jobyard.model.outcome import Cause
from jobyard.model.resources import Resources


class Scripted(Transport):
    """Gives the first answer whose key is among the command's words."""

    def __init__(self, answers):
        self.answers = {"printenv": "/bin", **answers}
        self.calls = []

    def run(self, argv, *, stdin="", timeout=180):
        self.calls.append(argv)
        answer = next(answer for word, answer in self.answers.items() if word in argv)
        if isinstance(answer, Reply):
            return answer
        return Reply(0, answer if isinstance(answer, str) else json.dumps(answer), "")

    def write(self, path, text, *, executable=False):
        pass


def oar(version, answers):
    return OarBackend(OarOptions(), Scripted({"--version": f"OAR version : {version}", **answers}))


def submission(resources=None):
    return Submission("tok", "name", "true", 1, resources or Resources(), OarOptions(), "/f", "/s")


def ticket(id):
    return Ticket("tok", 0, str(id), 1e9, "/s")


def job(id, state, **fields):
    return {str(id): {"id": id, "name": "name.tok", "state": state, **fields}}


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (Reply(9, "OAR_JOB_ID=7\n", "Job is killed"), Unavailable),
        (Reply(0, "", ""), Unavailable),
        (Reply(137, "", "Killed"), Unavailable),
        (Reply(8, "", "Admission Rule ERROR : you cannot have more than 200 jobs waiting"), Busy),
    ],
)
def test_a_failed_oarsub(reply, error):
    with pytest.raises(error):
        oar("2.5.9", {"--name": reply}).submit(submission())


@pytest.mark.parametrize("version", ["2.5.9", "3.0.2"])
def test_silence_is_not_absence(version):
    backend = oar(version, {"oarstat": ""})
    with pytest.raises(Unavailable):
        backend.poll([ticket(1)])
    with pytest.raises(Unavailable):
        backend.find("tok", 1e9, "/s")


def test_gpus_and_components_become_one_request():
    backend = oar("2.5.9", {"--name": "OAR_JOB_ID=7\n"})
    parts = Resources(cores=2, time=90000, components=(Resources(gpus=2, nodes=3),))
    assert backend.submit(submission(parts)) == ["7"]
    assert "/nodes=1/core=2+/nodes=3/gpu=2,walltime=25:00:00" in backend.transport.calls[-1]


@pytest.mark.parametrize("word", ["--name=x", "-nx", "--array", "--type=idempotent"])
def test_extra_cannot_hide_a_job(word):
    with pytest.raises(JobyardError, match=word):
        oar("2.5.9", {}).check_request(Resources(), OarOptions(extra=(word,)))


@pytest.mark.parametrize("grouped", [False, True])
def test_oar3_keeps_events_apart_from_jobs(grouped):
    events = [
        {"job_id": 2, "type": kind, "description": ""} for kind in ("FRAG_JOB_REQUEST", "WALLTIME")
    ]
    jobs = job(1, "Terminated", exit_code=768) | job(2, "Error") | job(3, "Waiting")
    backend = oar("3.0.2", {"-e": {"2": events} if grouped else events, "-j": jobs})
    reports = backend.poll([ticket(id) for id in (1, 2, 3, 4)]).values()
    assert [(report.phase, report.cause) for report in reports] == [
        (Phase.ENDED, Cause.EXIT_CODE),
        (Phase.ENDED, Cause.OUT_OF_TIME),
        (Phase.QUEUED, None),
        (Phase.ABSENT, None),
    ]


def test_oar3_finds_ended_and_waiting_members():
    ended, waiting = job(5, "Terminated", array_index=1), job(6, "Waiting", array_index=2)
    backend = oar("3.0.2", {"--gantt": ended, "--sql": waiting})
    assert backend.find("tok", 1e9, "/s") == {0: "5", 1: "6"}


def test_oar3_lists_its_resources():
    cores = [{"network_address": "n1", "state": state} for state in ("Dead", "Alive")]
    survey = oar("3.0.2", {"oarnodes": cores, "oarstat": job(1, "Waiting")}).survey()
    assert [(node.name, node.usable, node.cores) for node in survey.nodes] == [("n1", True, 2)]
    assert (survey.waiting, survey.running) == (1, 0)

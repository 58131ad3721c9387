"""What the HTCondor testbed cannot stage."""

import json

import pytest

from jobyard.backends.base import Phase, Refused, Submission, Ticket, Unavailable
from jobyard.backends.htcondor import HTCondorBackend
from jobyard.backends.htcondor_submit import HTCondorOptions, description
from jobyard.backends.transport import Reply, Transport
from jobyard.model.errors import JobyardError
from jobyard.model.outcome import Cause
from jobyard.model.resources import Resources

TICKET = Ticket("tok", 0, "1.0", 1e9, "/s")
NOTHING = Reply(0, "", "")


class Scripted(Transport):
    """Gives the first answer whose key is among the command's words."""

    def __init__(self, answers):
        self.answers = answers

    def run(self, argv, *, stdin="", timeout=180):
        return next((reply for word, reply in self.answers.items() if word in argv), NOTHING)

    def write(self, path, text, *, executable=False):
        pass


def pool(answers, **options):
    return HTCondorBackend(HTCondorOptions(**options), Scripted(answers))


def job(**attributes):
    ad = {"JobyardToken": "tok", "ClusterId": 1, "ProcId": 0, **attributes}
    return Reply(0, json.dumps([ad]), "")


def submission(**options):
    return Submission("tok", "n", "true", 1, Resources(), HTCondorOptions(**options), "/f", "/f/s")


def test_silence_is_not_absence():
    assert pool({}).poll([TICKET]) == {}
    with pytest.raises(Unavailable):
        pool({}).find("tok", 1e9, "/s")


def test_a_broken_history_leaves_unknown_only_the_jobs_that_left_the_queue():
    backend = pool({"condor_q": job(JobStatus=2), "condor_history": Reply(1, "", "I/O error")})
    assert backend.poll([TICKET, Ticket("tok", 1, "1.1", 1e9, "/s")]).keys() == {TICKET}


def test_a_pool_without_history_forgets_its_jobs():
    none = Reply(1, "", "Error: No passed search file and configuration key HISTORY is unset.")
    backend = pool({"-totals": Reply(0, "Total for query: 0 jobs", ""), "condor_history": none})
    assert backend.poll([TICKET])[TICKET].phase is Phase.ABSENT


@pytest.mark.parametrize(
    ("code", "reason", "cause"),
    [
        (34, "Job has gone over cgroup memory limit of 128 megabytes", Cause.OUT_OF_MEMORY),
        (34, "Job has exceeded request_disk", None),
        (46, "The job exceeded allowed job duration", Cause.OUT_OF_TIME),
        (13, "cannot read /data/memory.txt", None),
    ],
)
def test_hold_codes(code, reason, cause):
    held = job(JobStatus=5, HoldReasonCode=code, HoldReason=reason, ExitSignal=15)
    report = pool({"condor_q": held}).poll([TICKET])[TICKET]
    assert (report.phase, report.reason, report.cause) == (Phase.HELD, reason, cause)


def test_files_stay_put_when_every_machine_shares_them():
    domains = {"condor_config_val": Reply(0, "Lab\n", ""), "-af": Reply(0, "lab\nlab\n", "")}
    assert not pool(domains).carries_files


def test_an_oauth_token_that_is_not_granted_yet_gives_its_address():
    asking = submission(oauth_services=("box", "scitokens"))
    assert "use_oauth_services = box,scitokens\n" in description(asking, False, ())
    hello = Reply(0, "Hello, you.\nPlease visit: https://pool.example/key/1\n", "")
    with pytest.raises(Refused, match=r"pool\.example/key/1"):
        pool({"sh": hello}, transfer_files=False).submit(asking)


@pytest.mark.parametrize("line", ["queue 5", "a = 1\nqueue", "a = \\", "Max_Retries = 3", "log"])
def test_extra_cannot_add_jobs_or_restarts(line):
    with pytest.raises(JobyardError, match="extra"):
        pool({}).check_request(Resources(), HTCondorOptions(extra=(line,)))


@pytest.mark.parametrize("text", ["a\nqueue", "$$(Name)"])
def test_text_that_a_description_cannot_hold_is_refused(text):
    with pytest.raises(Refused):
        description(submission(attributes={"Note": text}), False, ())


@pytest.mark.parametrize(
    ("default", "slots", "mebibytes"),
    [
        ("128", "4096 500", 8192),
        ("2048", "4096", 16384),
        ("128", "500", 4000),
        ("a ?: 1", "", 8192),
    ],
)
def test_eight_cores_get_more_than_the_default_memory_of_one_job(default, slots, mebibytes):
    backend = pool({"JOB_DEFAULT_REQUESTMEMORY": Reply(0, default, ""), "-af": Reply(0, slots, "")})
    assert backend.default_memory(8) == mebibytes << 20

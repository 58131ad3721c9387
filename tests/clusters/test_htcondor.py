import os
import subprocess
from pathlib import Path

import pytest
from msgspec.structs import replace

from jobyard.backends.base import Busy, Phase, Refused, Ticket, Transfer, Unavailable
from jobyard.backends.htcondor import HTCondorBackend
from jobyard.backends.htcondor_submit import HTCondorOptions
from jobyard.backends.transport import LocalTransport
from jobyard.model.outcome import Cause
from jobyard.model.resources import Resources
from jobyard.model.tables import Table, read_table
from jobyard.testing import BackendConformance, eventually

NOWHERE = 'Machine == "gone.test"'


def site(**settings):
    options = read_table(Table(settings), HTCondorOptions)
    return lambda: HTCondorBackend(options, LocalTransport())


def condor(*argv):
    return subprocess.run(argv, check=True, capture_output=True, text=True).stdout


def having(driver, **changes):
    return replace(driver.backend.options, **changes)


def submit_with(driver, script, transfers):
    submission = replace(driver.submission(script, len(transfers)), transfers=transfers)
    ids = enumerate(driver.backend.submit(submission))
    return [Ticket(submission.token, index, id, 0, submission.spool) for index, id in ids]


@pytest.fixture
def make_backend():
    return site()


class Conformance(BackendConformance):
    @pytest.fixture
    def work_folder(self, tmp_path):
        return str(tmp_path)


class TestCarriedFiles(Conformance):
    @pytest.fixture
    def make_backend(self):
        return site()


class TestSharedFiles(Conformance):
    @pytest.fixture
    def make_backend(self):
        return site(transfer_files=False)


def test_files_are_carried_when_some_machine_does_not_share_them(driver):
    assert driver.backend.carries_files


def test_each_member_gets_its_own_inputs_at_their_relative_paths(driver, tmp_path):
    names = ["a/b/plain", "with space", "lr=1,seed=2", "$(Process) é", "tree/x/y", "real/file"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "linked").symlink_to("real")
    (tmp_path / "alias").symlink_to("a/b/plain")
    inputs = [("a/b/plain", "with space", "alias"), (), (*names[2:4], "tree/", "linked/file")]
    transfers = tuple(Transfer(paths, f"list{n}") for n, paths in enumerate(inputs))
    script = "grep -rHs '' [!_rs]* >list$JOBYARD_INDEX --exclude='list*' --exclude='*.sh'"
    tickets = submit_with(driver, script, transfers)
    driver.wait(tickets, Phase.ENDED)
    lists = [Path(ticket.spool, f"list{ticket.index}").read_text() for ticket in tickets]
    assert [set(text.splitlines()) for text in lists] == [
        {"a/b/plain:a/b/plain", "with space:with space", "alias:a/b/plain"},
        set(),
        {f"{name}:{name}" for name in names[2:5]} | {"linked/file:real/file"},
    ]


def test_a_script_that_dies_before_its_result_ends_instead_of_being_held(driver):
    tickets = driver.submit("rm result-0; echo last words; exit 3")
    (report,) = driver.wait(tickets, Phase.ENDED, Phase.HELD)
    assert (report.phase, report.reason) == (Phase.ENDED, "exit code 3")
    assert driver.output(tickets[0]) == "last words\n"


def test_death_by_signal(driver):
    (report,) = driver.wait(driver.submit("kill -9 $$"), Phase.ENDED)
    assert (report.cause, report.reason) == (Cause.SIGNAL, "killed by SIGKILL")


def test_a_missing_input_holds_only_its_member(driver):
    transfers = (Transfer(("absent.txt",), "result-0"), Transfer((), "result-1"))
    tickets = submit_with(driver, "true", transfers)
    held, ended = driver.wait(tickets, Phase.HELD, Phase.ENDED)
    assert (held.phase, ended.phase) == (Phase.HELD, Phase.ENDED)
    assert "absent.txt" in held.reason
    driver.backend.cancel(tickets)


@pytest.mark.parametrize("make_backend", [site(), site(transfer_files=False)])
def test_the_job_has_a_usable_environment(driver):
    text = 'it\'s "$(x)" $HOME\n;'
    options = having(driver, environment={"TEXT": text})
    script = 'printenv TEXT PATH; test -d "$HOME"'
    tickets = driver.submit(script, options=options)
    assert driver.wait(tickets, Phase.ENDED)[0].cause is None
    printed, _, path = driver.output(tickets[0]).rstrip().rpartition("\n")
    assert printed == text
    assert "/usr/bin" in path.split(":")
    assert (path == os.environ["PATH"]) != driver.backend.carries_files


def test_requests_and_attributes_reach_the_job_unchanged(driver):
    text = 'say "$(Cluster)" $ENV(HOME) a\\b, é'
    options = having(
        driver,
        requirements=NOWHERE,
        attributes={"Note": text, "Flag": True, "Count": 3},
        extra=("priority = 5",),
    )
    resources = Resources(cores=2, memory=300 << 20, gpus=1)
    (ticket,) = driver.submit("true", options=options, resources=resources)
    names = ["Note", "Flag", "Count", "JobPrio", "RequestCpus", "RequestMemory", "RequestGPUs"]
    values = condor("condor_q", ticket.native_id, "-af:t", *names).strip().split("\t")
    assert values == [text, "true", "3", "5", "2", "300", "1"]
    eventually(
        lambda: "no match found for 2 cores" in driver.report(ticket).reason,
        lambda: f"a reason, not {driver.report(ticket)}",
    )


def test_a_job_that_states_no_memory_gets_some_for_each_core(driver):
    options = having(driver, requirements=NOWHERE)
    (ticket,) = driver.submit("true", options=options, resources=Resources(cores=3))
    assert condor("condor_q", ticket.native_id, "-af", "RequestMemory").strip() == "3072"


@pytest.mark.parametrize("make_backend", [site(), site(transfer_files=False)])
def test_requirements_choose_the_machine_even_in_another_file_system_domain(driver):
    wanted = 'Machine == "sitec.test" && TARGET.FileSystemDomain =!= undefined'
    tickets = driver.submit("true", options=having(driver, requirements=wanted))
    assert driver.wait(tickets, Phase.ENDED)[0].node == "sitec.test"


def test_credentials(driver, tmp_path):
    with pytest.raises(Refused, match="proxy"):
        driver.submit("true", options=having(driver, x509_proxy=f"{tmp_path}/absent"))
    token = tmp_path / "token"
    token.write_text("made up")
    options = having(driver, scitokens_file=str(token), requirements=NOWHERE)
    (ticket,) = driver.submit("true", options=options)
    assert condor("condor_q", ticket.native_id, "-af", "ScitokensFile") == f"{token}\n"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"requirements": "Memory >"}, "Parse error"),
        ({"attributes": {"Project": "closed"}}, "that project is closed"),
    ],
)
def test_refusals_keep_the_words_of_the_pool(driver, changes, words):
    with pytest.raises(Refused, match=words):
        driver.submit("true", options=having(driver, **changes))


def test_a_hold_for_memory_by_the_pool(driver):
    tickets = driver.submit("sleep 600", options=having(driver, attributes={"Project": "greedy"}))
    assert driver.wait(tickets, Phase.HELD)[0].cause is Cause.OUT_OF_MEMORY


@pytest.mark.parametrize("make_backend", [site(transfer_files=False)])
@pytest.mark.parametrize(
    ("command", "phase", "cause"),
    [
        ("condor_rm", Phase.ENDED, Cause.CANCELLED),
        ("condor_hold", Phase.HELD, None),
        ("condor_vacate_job", Phase.ENDED, Cause.PREEMPTED),
    ],
)
def test_a_job_that_is_stopped_behind_our_back_is_over_only_when_its_process_is(
    driver, command, phase, cause
):
    (ticket,) = driver.submit("trap '' TERM; echo $$; exec sleep 600")
    pid = eventually(lambda: driver.output(ticket), lambda: "the job to start")
    condor(command, ticket.native_id)
    assert driver.wait([ticket], phase)[0].cause is cause
    assert not os.path.exists(f"/proc/{pid.strip()}")
    assert driver.output(ticket) == pid  # it started once


@pytest.mark.exclusive
def test_a_full_queue_is_busy(driver):
    options, size = having(driver, requirements=NOWHERE), driver.backend.largest_submission()
    assert size == 50
    driver.submit("true", size, options=options)
    with pytest.raises(Busy):
        driver.submit("true", size, options=options)


@pytest.mark.exclusive
@pytest.mark.parametrize("make_backend", [site(transfer_files=False)])
def test_a_pool_that_is_down_proves_nothing_and_its_restart_runs_nothing_twice(driver, as_root):
    (ticket,) = driver.submit("echo started; sleep 600")
    eventually(lambda: driver.output(ticket), lambda: "the job to start")
    as_root("down")
    try:
        for call in (driver.report, driver.find, lambda _: driver.submit("true")):
            with pytest.raises(Unavailable):
                call(ticket)
        with pytest.raises(Unavailable):
            driver.backend.cancel([ticket])
    finally:
        as_root("up")
    assert driver.wait([ticket], Phase.ENDED)[0].cause in (Cause.PREEMPTED, Cause.NODE_LOST)
    assert driver.output(ticket) == "started\n"

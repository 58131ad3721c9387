"""The tests that every back end must pass, against its real system. Needs pytest."""

from __future__ import annotations

import secrets
import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import pytest
from msgspec.structs import replace

from jobyard.backends.base import Backend, Phase, Report, Submission, Survey, Ticket, Transfer
from jobyard.model.outcome import Cause
from jobyard.model.resources import Pin, Resources

T = TypeVar("T")

OVER = (Phase.ENDED, Phase.ABSENT)
_INPUT, _INPUT_TEXT = "input.txt", "found the input"


def eventually(probe: Callable[[], T | None], what: Callable[[], str], patience: float = 150) -> T:
    """The first true value of `probe`. If none comes, the test fails with the words of `what`."""
    deadline, pause = time.monotonic() + patience, 0.2
    while not (value := probe()):
        if time.monotonic() > deadline:
            pytest.fail(f"waited {patience:g}s for {what()}")
        time.sleep(pause)
        pause = min(pause * 1.5, 1.5)
    return value


def new_token() -> str:
    return secrets.token_hex(8)


class BackendDriver:
    """Uses a back end as the controller does. Reaches files only through its transport."""

    def __init__(self, make_backend: Callable[[], Backend[Any]], folder: str) -> None:
        self.backend = make_backend()
        self.folder = folder
        self._make_backend = make_backend
        self._tickets: list[Ticket] = []

    def restart(self) -> None:
        """Go on with an instance that knows nothing."""
        self.backend.close()
        self.backend = self._make_backend()

    def submission(self, script: str, size: int = 1, **fields: Any) -> Submission[Any]:
        """A submission whose folders exist. `fields` replace its defaults."""
        token = fields.get("token") or new_token()
        folder = fields.get("folder", self.folder)
        spool = f"{folder}/spool-{token}"
        self.shell(f"mkdir -p {shlex.quote(spool)}")
        self.backend.transport.write(f"{folder}/{_INPUT}", f"{_INPUT_TEXT}\n")
        transfers: tuple[Transfer, ...] = ()
        if self.backend.carries_files:
            script = f'echo "result $JOBYARD_INDEX" >"result-$JOBYARD_INDEX"\n{script}'
            transfers = tuple(Transfer((_INPUT,), f"result-{index}") for index in range(size))
        options = self.backend.options
        plain = Submission(token, "test", script, size, Resources(), options, folder, spool)
        return replace(plain, transfers=transfers, **fields)

    def submit(self, script: str, size: int = 1, **fields: Any) -> list[Ticket]:
        submission, now = self.submission(script, size, **fields), time.time()
        tickets = [
            Ticket(submission.token, index, native_id, now, submission.spool)
            for index, native_id in enumerate(self.backend.submit(submission))
        ]
        self._tickets += tickets
        assert len({ticket.native_id for ticket in tickets}) == size, tickets
        return tickets

    def gated(self) -> str:
        """A script that runs until `open_gate`, or for a while where nodes cannot see the gate."""
        gate = shlex.quote(f"{self.folder}/gate")
        seconds = 30 if self.backend.carries_files else 600
        return f"n=0; until [ -e {gate} ] || [ $n = {seconds} ]; do sleep 1; n=$((n + 1)); done"

    def open_gate(self) -> None:
        self.backend.transport.write(f"{self.folder}/gate", "")

    def report(self, ticket: Ticket) -> Report:
        return self.backend.poll([ticket])[ticket]

    def wait(self, tickets: Sequence[Ticket], *phases: Phase) -> list[Report]:
        """The reports, once every ticket is in one of these phases."""
        latest: list[Report | None] = []

        def probe() -> list[Report] | None:
            answer = self.backend.poll(tickets)
            latest[:] = map(answer.get, tickets)
            arrived = [report for report in latest if report and report.phase in phases]
            return arrived if len(arrived) == len(tickets) else None

        return eventually(probe, lambda: f"{' or '.join(phases)}; the last answer was {latest}")

    def find(self, ticket: Ticket) -> dict[int, str]:
        return dict(self.backend.find(ticket.token, ticket.submitted, ticket.spool))

    def output(self, ticket: Ticket) -> str:
        return self.read(f"{ticket.spool}/{ticket.index}.out")

    def read(self, path: str) -> str:
        """Empty if there is no such file."""
        return self.shell(f"[ ! -e {shlex.quote(path)} ] || cat {shlex.quote(path)}")

    def shell(self, command: str) -> str:
        reply = self.backend.transport.run(["sh", "-c", command])
        assert reply.status == 0, reply
        return reply.stdout

    def close(self) -> None:
        try:
            if self._tickets:
                self.backend.cancel(self._tickets)
        finally:
            self.backend.close()


class BackendConformance:
    """Subclass it under a name that starts with `Test`, and override the first two fixtures."""

    remembers_ended = True  # False where the system forgets a job as soon as it ends
    names_nodes = True  # False where it does not tell where a job runs
    lists_nodes = True  # False where its survey has no nodes

    @pytest.fixture
    def make_backend(self) -> Callable[[], Backend[Any]]:
        """A function that gives a new instance each time."""
        raise NotImplementedError

    @pytest.fixture
    def work_folder(self) -> str:
        """An absolute folder of this test's own, as the back end's transport sees it."""
        raise NotImplementedError

    @pytest.fixture
    def driver(
        self, make_backend: Callable[[], Backend[Any]], work_folder: str
    ) -> Iterator[BackendDriver]:
        driver = BackendDriver(make_backend, str(work_folder))
        yield driver
        driver.close()

    def _wait_for_end(self, driver: BackendDriver, tickets: Sequence[Ticket]) -> list[Report]:
        return driver.wait(tickets, *([Phase.ENDED] if self.remembers_ended else OVER))

    def test_accepts_the_site_and_a_plain_request(self, driver: BackendDriver) -> None:
        driver.backend.check()
        driver.backend.check_request(Resources(), driver.backend.options)
        assert driver.backend.largest_submission() >= 1

    @pytest.mark.parametrize(
        "name", ["plain", 'it\'s a "café" $HOME `id` 100%j;#,:*'], ids=["plain", "awkward"]
    )
    def test_runs_in_its_folder_and_keeps_both_streams(
        self, driver: BackendDriver, name: str
    ) -> None:
        script = f'cat {_INPUT}; echo "index $JOBYARD_INDEX" >&2'
        (ticket,) = driver.submit(script, name=name, folder=f"{driver.folder}/{name}")
        (report,) = self._wait_for_end(driver, [ticket])
        assert report.cause in (None, Cause.SUCCESS), report
        assert {_INPUT_TEXT, "index 0"} <= set(driver.output(ticket).splitlines()), report

    def test_each_member_runs_once_with_its_index(self, driver: BackendDriver) -> None:
        size = min(3, driver.backend.largest_submission())
        tickets = driver.submit('echo "member $JOBYARD_INDEX"', size)
        self._wait_for_end(driver, tickets)
        for ticket in tickets:
            lines = [line for line in driver.output(ticket).splitlines() if "member" in line]
            assert lines == [f"member {ticket.index}"], lines
            if driver.backend.carries_files:
                result = driver.read(f"{ticket.spool}/result-{ticket.index}")
                assert result == f"result {ticket.index}\n", result

    def test_a_new_instance_follows_a_job_to_its_end(self, driver: BackendDriver) -> None:
        tickets = driver.submit(f"{driver.gated()}; echo finished")
        driver.wait(tickets, Phase.RUNNING)
        driver.restart()
        report = driver.report(tickets[0])
        assert report.phase is Phase.RUNNING, report
        assert report.node or not self.names_nodes, report
        driver.open_gate()
        self._wait_for_end(driver, tickets)
        assert "finished" in driver.output(tickets[0])
        driver.restart()
        assert driver.report(tickets[0]).phase in OVER

    def test_a_failed_script_ends_without_success(self, driver: BackendDriver) -> None:
        (report,) = self._wait_for_end(driver, driver.submit("exit 3"))
        assert report.cause in (None, Cause.EXIT_CODE), report

    def test_cancels_one_running_member_and_may_repeat_it(self, driver: BackendDriver) -> None:
        size = min(2, driver.backend.largest_submission())
        first, *others = tickets = driver.submit("sleep 600", size)
        driver.wait(tickets, Phase.RUNNING)
        driver.restart()
        driver.backend.cancel([first])
        driver.backend.cancel([first])
        (report,) = driver.wait([first], *OVER)
        assert report.cause is not Cause.SUCCESS, report
        driver.backend.cancel([first])
        assert all(driver.report(other).phase is Phase.RUNNING for other in others)

    def test_cancels_a_job_that_has_not_started(self, driver: BackendDriver) -> None:
        # Without dependencies nothing keeps it queued, and the cancel races with the start.
        blockers = driver.submit("sleep 600") if driver.backend.has_dependencies else []
        tickets = driver.submit("sleep 600", after=tuple(each.native_id for each in blockers))
        if blockers:
            driver.wait(tickets, Phase.QUEUED)
        driver.backend.cancel(tickets)
        (report,) = driver.wait(tickets, *OVER)
        assert report.cause is not Cause.SUCCESS, report

    def test_a_new_instance_finds_a_submission_by_its_token(self, driver: BackendDriver) -> None:
        tickets = driver.submit(driver.gated(), min(2, driver.backend.largest_submission()))
        expected = {ticket.index: ticket.native_id for ticket in tickets}
        driver.restart()
        found = driver.find(tickets[0])
        assert found == expected, found
        driver.open_gate()
        self._wait_for_end(driver, tickets)
        driver.restart()
        found = driver.find(tickets[0])
        assert found == expected or not (found or self.remembers_ended), found

    def test_finds_nothing_for_an_unknown_token(self, driver: BackendDriver) -> None:
        driver.submit(driver.gated())
        unsent = driver.submission("true")
        assert not driver.backend.find(unsent.token, time.time() - 60, unsent.spool)

    def test_leaves_alone_a_job_that_has_our_id_and_another_token(
        self, driver: BackendDriver
    ) -> None:
        (theirs,) = driver.submit(f"{driver.gated()}; echo finished")
        driver.wait([theirs], Phase.RUNNING)
        lost = driver.submission("true")
        ours = replace(theirs, token=lost.token, spool=lost.spool)
        answer = driver.backend.poll([ours, theirs])
        assert (answer[ours].phase, answer[theirs].phase) == (Phase.ABSENT, Phase.RUNNING), answer
        driver.backend.cancel([ours])
        time.sleep(3)  # for a wrong cancel to take effect
        driver.open_gate()
        self._wait_for_end(driver, [theirs])
        assert "finished" in driver.output(theirs)

    def test_a_dependent_starts_after_its_parents_however_they_end(
        self, driver: BackendDriver
    ) -> None:
        if not driver.backend.has_dependencies:
            pytest.skip("the back end has no dependencies")
        size = min(2, driver.backend.largest_submission())
        parents = driver.submit(f"{driver.gated()}; exit $JOBYARD_INDEX", size)
        parents += driver.submit("exit 1")
        (child,) = driver.submit("echo ran", after=tuple(each.native_id for each in parents))
        driver.wait(parents[:-1], Phase.RUNNING)
        driver.wait(parents[-1:], *OVER)
        time.sleep(3)  # for a wrong start to happen
        report = driver.report(child)
        assert report.phase is Phase.QUEUED, report
        driver.open_gate()
        self._wait_for_end(driver, [child])
        assert "ran" in driver.output(child)

    def test_keeps_a_job_on_or_off_a_node(self, driver: BackendDriver) -> None:
        backend = driver.backend
        if not backend.places_jobs:
            pytest.skip("it does not place jobs")
        nodes = backend.nodes_for(backend.options)
        *others, last = (node.name for node in nodes if node.usable and not node.on_request)
        script = 'echo "on ${JOBYARD_NODE:-$(uname -n)}."'
        tickets = driver.submit(script, resources=Resources(pin=Pin(last)))
        tickets += driver.submit(script, avoid=tuple(others))
        self._wait_for_end(driver, tickets)
        for ticket in tickets:
            assert f"on {last}." in driver.output(ticket)

    def test_surveys_the_site(self, driver: BackendDriver) -> None:
        driver.wait(driver.submit(driver.gated()), Phase.RUNNING)

        def probe() -> Survey | None:  # a pool's totals may lag behind its queue
            survey = driver.backend.survey()
            return survey if survey.running != 0 else None

        survey = eventually(probe, lambda: "the survey to count the running job")
        if self.lists_nodes and self.names_nodes:
            assert any(node.usable for node in survey.nodes), survey

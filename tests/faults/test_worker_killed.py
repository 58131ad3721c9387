"""Two attempts of one job never run at once, whatever the first has left behind."""

import contextlib
import random
import signal
import sys
import time

import psutil
import pytest
from support.faults import is_running, linux_only, seeds
from support.project import until

pytestmark = linux_only

# The first attempt leaves processes behind, each hidden in another way. The second looks for them.
HIDING = """
if [ -e pids ]; then
    for pid in $(cat pids); do
        if grep -qs '^State:.[^ZX]' /proc/$pid/status; then echo "$pid" >> met; fi
    done
    exit 0
fi
sleep 300 & echo $! >> pids
(trap '' TERM; exec sleep 300) & echo $! >> pids
(env -i sleep 300 > /dev/null 2>&1 & echo $! >> pids)
"$PYTHON" -c '
import subprocess as s
for env in None, {}:
    print(s.Popen(["/bin/sleep", "300"], env=env, start_new_session=True, cwd="/",
                  stdout=s.DEVNULL, stderr=s.DEVNULL).pid)
' >> pids
if [ -e fail ]; then exit 1; fi
echo $$ >> pids
touch hidden
exec env -i sleep 300 > /dev/null 2>&1
"""


@pytest.fixture
def hiding(project):
    project.write("hide.sh", HIDING)
    project.env["PYTHON"] = sys.executable
    began = time.time()
    yield
    for pid in project.lines("pids"):
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(int(pid))
            if process.cmdline()[-1:] == ["300"] and process.create_time() > began - 2:
                process.kill()


def assert_the_second_attempt_ran_alone(project, first):
    assert [one["cause"] for one in project.history()] == [first, "success"]
    assert len(project.lines("pids")) >= 5
    assert project.lines("met") == []


@pytest.mark.parametrize("with_controller", [False, True])
def test_survivors_are_killed_before_the_rerun(project, yard, hiding, with_controller):
    project.workflow("wf.job('a', shell='sh hide.sh')")
    run = project.start()
    until((project / "hidden").exists)
    if with_controller:
        run.kill()
    yard.kill_workers()
    if with_controller:
        assert all(is_running(int(pid)) for pid in project.lines("pids"))
        run = project.start()
    run.finish()
    assert_the_second_attempt_ran_alone(project, "node_lost")


def test_a_retry_waits_for_all_that_a_failure_left_behind(project, hiding):
    project.workflow("wf.job('a', shell='sh hide.sh', retries=1, backoff=0)")
    project.write("fail")
    project.run("--grace", "0.2s")
    assert_the_second_attempt_ran_alone(project, "exit_code")


def test_a_function_s_daemon_is_gone_before_its_retry(project):
    project.workflow(
        """
        import os, time, pathlib

        @wf.job("a", retries=1, backoff=0)
        def a(job):
            note = pathlib.Path("daemon")
            if note.exists():
                assert not os.path.exists(f"/proc/{note.read_text()}")
                return
            if not (pid := os.fork()):
                os.setsid()
                time.sleep(300)
            while os.getsid(pid) != pid:
                time.sleep(0.01)
            note.write_text(str(pid))
            raise SystemExit(1)
        """
    )
    project.run()
    assert [one["cause"] for one in project.history()] == ["exit_code", "success"]


def test_cancel_with_nothing_left_to_ask_kills_the_survivors(project, yard, hiding):
    project.workflow("wf.job('a', shell='sh hide.sh')")
    run = project.start()
    until((project / "hidden").exists)
    run.kill()
    yard.kill_workers()
    project.jobyard("cancel", "--all")
    assert not any(is_running(int(pid)) for pid in project.lines("pids"))
    assert project.states() == {"a": "cancelled"}


def test_only_the_unfinished_job_reruns_and_says_why(project, yard):
    yard.workflow("job('a'); job('b', 'a'); job('c', 'b')")
    yard.cut_power(yard.start(running=["b"]))
    assert "node lost" in project.jobyard("why", "b").text
    yard.open("b")
    project.run()
    assert yard.starts == {"a": 1, "b": 2, "c": 1}
    assert yard.are_whole("a", "b", "c")


def test_a_frozen_worker_is_not_taken_for_dead(project, yard):
    yard.workflow("job('a'); job('other')")
    yard.start("-j", 2, "a", running=["a"]).kill()
    [worker] = project.workers()
    worker.suspend()
    second = project.start("-j", 2)
    yard.await_state(other="done", a="running")
    yard.open("a")
    worker.resume()
    second.finish()
    assert yard.starts == {"a": 1, "other": 1}


def test_a_worker_told_to_end_stops_its_jobs_and_spends_no_retry(project, yard):
    yard.workflow("job('a')")
    run = yard.start(running=["a"])
    project.workers()[0].send_signal(signal.SIGTERM)
    until(lambda: yard.starts["a"] == 2)
    yard.open("a")
    run.finish()
    assert [one["cause"] for one in project.history()] == ["preempted", "success"]


@seeds(1, 2)
def test_killed_at_random_only_jobs_without_a_receipt_rerun(project, yard, seed):
    chance, chains = random.Random(seed), 150
    project.write(
        "step.sh",
        """
        echo "start $1 $JOBYARD_TOKEN" >> ledger
        [ -z "$2" ] || [ "$(cat "$2")" = "first\nsecond" ] || echo "$1" >> read-partial
        echo first > "$1"
        case $1 in *0) sleep 0.1;; esac
        echo second >> "$1"
        echo "end $1 $JOBYARD_TOKEN" >> ledger
        """,
    )
    yard.workflow(
        f"""
        wf.rule("a", output="out/a{{n}}", shell="sh step.sh {{output}}", max_starts=99)
        wf.rule("b", input="out/a{{n}}", output="out/b{{n}}", max_starts=99,
                shell="sh step.sh {{output}} {{input}}")
        wf.target(expand("out/b{{n}}", n=range({chains})))
        job("long", max_starts=99, priority=1)
        """
    )
    yard.shut("long")
    run = project.start("-j", 4)
    for _ in range(6):
        goal = yard.starts.total() + chance.randrange(1, 40)
        until(lambda: yard.starts.total() >= goal or len(yard.starts) > 2 * chains)  # noqa: B023
        with_controller = chance.random() < 0.5
        if with_controller:
            run.kill()
        yard.kill_workers()
        if with_controller:
            run = project.start("-j", 4)
    yard.open("long")
    run.finish()

    assert yard.are_whole(*(f"{rule}{n}" for rule in "ab" for n in range(chains)))
    assert project.lines("read-partial") == []
    tokens, causes = {}, {}
    for _, name, *token in map(str.split, project.lines("ledger")):
        tokens.setdefault(name, []).append(token)
    assert all(seen == sorted(seen) for seen in tokens.values()), "attempts overlapped"
    for attempt in project.history():
        causes.setdefault(attempt["job"], []).append(attempt["cause"])
    assert all(seen == ["node_lost"] * (len(seen) - 1) + ["success"] for seen in causes.values())
    assert yard.starts.total() <= sum(map(len, causes.values())) <= 2 * chains + 1 + 6 * 4
    yard.await_quiet()

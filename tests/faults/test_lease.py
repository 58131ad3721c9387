"""One controller at a time, with no unlock step."""

import os
import shutil
import signal
import time

import psutil
import pytest
from support.project import until

ELSEWHERE = "far-away another-boot 1 4242 1"
NAMESAKE = f"{os.uname().nodename} another-boot 1 4242 1"


def newest_lease(yard):
    return max(yard.state.glob("lease/[0-9]*"), key=lambda path: int(path.name))


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("after_a_crash", [False, True])
def test_one_of_racing_starters_wins_and_the_others_join_it(project, yard, after_a_crash):
    yard.workflow(
        """
        import os, time
        open(f"ready-{os.getpid()}", "w").close()
        while os.path.exists("hold"):
            time.sleep(0.001)
        job('a')
        """
    )
    if after_a_crash:
        yard.start(running=["a"]).kill()
    yard.shut("a")
    project.write("hold")
    racers = [project.start() for _ in range(5)]
    until(lambda: all((project / f"ready-{racer.pid}").exists() for racer in racers))
    (project / "hold").unlink()
    until(lambda: all("1 to run" in racer.text for racer in racers))
    assert newest_lease(yard).name == str(1 + after_a_crash)
    yard.open("a")
    assert [racer.process.wait(60) for racer in racers] == [0] * 5
    assert yard.starts == {"a": 1}


def test_a_dead_holder_s_recycled_process_id_keeps_no_one_out(project, yard):
    yard.workflow("job('a')")
    yard.start(running=["a"]).kill()
    *place, _, born = newest_lease(yard).read_text().split()
    newest_lease(yard).write_text(" ".join([*place, str(os.getpid()), born]))
    yard.open("a")
    assert "Waiting" not in project.run().text


def test_a_holder_on_another_host_keeps_the_folder_while_it_beats(project, yard):
    yard.workflow("job('a')")
    project.write(".jobyard/lease/7", ELSEWHERE)
    run = project.start()
    until(lambda: newest_lease(yard).touch() or "process 4242 on far-away" in run.text)
    assert not yard.starts


def test_a_silent_holder_on_another_host_is_replaced(project, yard):
    yard.workflow("import jobyard.store.lease as lease; lease.EXPIRY = 1; job('a')")
    project.write(".jobyard/lease/7", ELSEWHERE)
    assert "Waiting up to 1s" in project.run().text
    assert yard.starts == {"a": 1}


def test_a_holder_that_was_silent_for_two_minutes_may_have_met_a_stalled_server(project, yard):
    yard.workflow("job('a')")
    project.write(".jobyard/lease/7", ELSEWHERE)
    os.utime(newest_lease(yard), (time.time() - 120,) * 2)
    run = project.start()
    until(lambda: "Waiting" in run.text or run.process.poll() is not None)
    newest_lease(yard).touch()
    until(lambda: newest_lease(yard).touch() or "process 4242 on far-away" in run.text)
    assert not yard.starts


def test_a_holder_on_another_machine_of_the_same_name_keeps_the_folder(project, yard):
    yard.workflow("job('a')")
    project.write(".jobyard/lease/7", NAMESAKE)
    run = project.start()
    until(lambda: newest_lease(yard).touch() or "Waiting for a turn" in run.text)
    assert newest_lease(yard).name == "7" and not yard.starts


def test_a_reboot_ends_the_controller_and_the_worker_of_this_machine(project, yard):
    yard.workflow("job('a')")
    yard.cut_power(yard.start(running=["a"]))
    for path in yard.state.glob("state.db*"):
        path.unlink()
    for path in newest_lease(yard), yard.spool("claim"):
        path.write_text(NAMESAKE)
        os.utime(path, (psutil.boot_time() - 3600,) * 2)
    yard.open("a")
    assert "Waiting" not in project.run().text
    assert yard.starts == {"a": 2}


@pytest.mark.parametrize("how", ["silence", "deletion"])
def test_a_controller_that_lost_the_lease_writes_nothing_more(project, yard, how):
    yard.workflow("job('a'); job('b', 'a')")
    project.write("fail/a")
    frozen = yard.start(running=["a"])
    yard.await_state(a="running")
    frozen.signal(signal.SIGSTOP)
    until(lambda: psutil.Process(frozen.pid).status() == psutil.STATUS_STOPPED)
    if how == "silence":
        newest_lease(yard).write_text(ELSEWHERE)
        os.utime(newest_lease(yard), (0, 0))
    else:
        shutil.rmtree(yard.state / "lease")
    yard.open("a")
    project.run(expect=1)  # the failure, which the frozen one has yet to hear of
    (project / "fail/a").unlink()
    successor = yard.start(running=["b"])
    yard.await_state(a="done", b="running")
    before = files_in(project.path)

    frozen.signal(signal.SIGCONT)
    assert "another controller has taken this folder over" in frozen.finish(expect=1)

    assert files_in(project.path) == before
    yard.open("b")
    successor.finish()
    assert yard.are_whole("a", "b")


FREEZE_AT_THE_CALL = """
    import os, signal, sys

    def freeze(event, given):  # after every check that the controller could make
        if event in ("os.rename", "os.remove") and os.path.basename(given[0]) == "made":
            if os.path.exists("freeze"):
                os.unlink("freeze")
                os.kill(os.getpid(), signal.SIGSTOP)

    sys.addaudithook(freeze)
"""


@pytest.mark.parametrize(
    ("output", "make", "ending"),
    [
        ("'made'", "echo whole >made", "test ! -e first"),
        ("temp('made')", "echo whole >made", "true"),
        ("temp(directory('made'))", "mkdir made; echo whole >made/part", "true"),
    ],
    ids=["setting aside", "deleting a file", "deleting a folder"],
)
def test_a_replaced_controller_cannot_finish_with_a_file_that_was_made_again(
    project, output, make, ending
):
    project.workflow(
        FREEZE_AT_THE_CALL
        + f"""
    wf.rule("make", input="source", output={output}, shell="{make}; {ending}")
    wf.job("read", input="made", output="copy", shell="grep -rh whole made >copy")
    """
    )
    for name in "source", "first", "freeze":
        project.write(name)
    frozen = project.start()
    until(lambda: psutil.Process(frozen.pid).status() == psutil.STATUS_STOPPED)
    (lease,) = project.path.glob(".jobyard/lease/[0-9]*")
    lease.write_text(ELSEWHERE)
    os.utime(lease, (0, 0))
    (project / "first").unlink()
    project.write("source", "edited")
    project.run("workflow.py", "made")
    before = files_in(project.path)
    assert any("made" in path.relative_to(project.path).parts[:1] for path in before)

    frozen.signal(signal.SIGCONT)
    assert "another controller has taken this folder over" in frozen.finish(expect=1)
    assert files_in(project.path) == before


def test_files_are_still_deleted_after_empty_folders_were_purged(project):
    project.workflow("""
        wf.rule("make", output=temp("made"), shell="rmdir .jobyard/lease/*/; touch made")
        wf.job("read", input="made", output="copy", shell="cp made copy")
    """)
    project.run()
    assert not (project / "made").exists()


def test_a_file_that_cannot_be_written_is_named_as_its_user_knows_it(project):
    project.workflow('wf.job("a", shell="mkdir -p records/a.part", record="records/a")')
    assert "after a: records/a.part: Is a directory" in project.run().text


@pytest.mark.parametrize("worker", [ELSEWHERE, NAMESAKE], ids=["other name", "same name"])
def test_a_worker_on_another_host_is_awaited_until_a_person_says_it_is_dead(project, yard, worker):
    host = worker.split()[0]
    yard.workflow("job('a')")
    yard.cut_power(yard.start(running=["a"]))
    for path in yard.state.glob("state.db*"):
        path.unlink()
    yard.spool("claim").write_text(worker)
    yard.open("a")

    run = project.start()
    until(lambda: f"its worker is on {host}" in run.text)
    until(lambda: f"is on {host}" in project.jobyard("why", "a").text)
    assert yard.starts == {"a": 1}
    project.jobyard("cancel", "--assume-dead", "a")
    run.finish(expect=1)
    project.run()
    assert yard.starts == {"a": 2}


def test_assuming_one_job_dead_starts_no_other_job_of_its_worker_again(project, yard):
    yard.workflow("job('a'); job('b')")
    yard.cut_power(yard.start("-j", 2, running=["a", "b"]))
    for path in yard.state.glob("state.db*"):
        path.unlink()
    yard.spool("claim").write_text(ELSEWHERE)
    yard.open("a")
    yard.open("b")

    run = project.start("-j", 2, "-k")
    until(lambda: "its worker is on" in run.text)
    project.jobyard("cancel", "--assume-dead", "a")
    until(lambda: "Still waiting for b" in run.text)
    yard.await_state(a="cancelled", b="running")
    project.jobyard("cancel", "--assume-dead", "b")
    run.finish(expect=1)
    assert yard.starts == {"a": 1, "b": 1}

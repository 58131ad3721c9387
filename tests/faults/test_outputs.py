"""No job reads a partial output, and a failure stops what has not started."""

import os
import signal

import pytest
from support.project import until

SHORT = """
wf.rule("short", output="out/{n}", shell='''
    echo start {wildcards.n} >> ledger
    if [ $(wc -l < ledger) = 100 ]; then sh job.sh hundredth; fi
    touch {output}''')
wf.target(expand("out/{n}", n=range(300)))
"""


class TestSentAhead:
    """The hundredth short job waits at a gate, with more in its worker's queue behind it."""

    @pytest.fixture
    def run(self, project, yard):
        yard.workflow(SHORT)
        run = yard.start("-j", 1, running=["hundredth"])
        if "queued" not in project.states().values():
            pytest.skip("this machine is too busy for any job to count as short")
        return run

    @pytest.mark.parametrize("controller", ["alive", "frozen"])
    def test_nothing_starts_after_a_failure(self, project, yard, run, controller):
        project.write("fail/hundredth")
        if controller == "frozen":
            run.signal(signal.SIGSTOP)
        yard.open("hundredth")
        until(lambda: b'"returned"' in yard.spool("journal").read_bytes())
        journal = yard.spool("journal").read_bytes()
        run.signal(signal.SIGCONT)
        run.finish(expect=1)
        assert project.lines("ledger")[-1] == "fail hundredth"
        assert project.json("status")["counts"].get("waiting") == 200
        assert len(project.history()) == 100
        # A controller that has read only a part of the journal must not fill the freed places.
        assert journal.rindex(b'"receipt"') < journal.index(b'"returned"')

    def test_draining_takes_them_back(self, project, yard, run):
        run.signal(signal.SIGTERM)
        until(lambda: "queued" not in project.states().values())
        yard.open("hundredth")
        run.finish(expect=143)
        assert project.lines("ledger")[-1] == "end hundredth"

    def test_they_run_once_when_the_inbox_is_lost_with_the_controller(self, project, yard, run):
        run.kill()
        yard.spool("inbox").unlink()
        second = project.start("-j", 2)
        until(lambda: "adopted" in second.text)
        yard.open("hundredth")
        second.finish()
        yard.await_quiet()
        assert list(yard.starts.values()) == [1] * 301


def test_running_jobs_finish_after_a_failure(project, yard):
    yard.workflow("job('bad', priority=1); job('good', priority=1); job('other')")
    project.write("fail/bad")
    run = yard.start("-j", 2, running=["bad", "good"])
    yard.open("bad")
    until(lambda: "failed bad" in run.text)
    yard.open("good")
    run.finish(expect=1)
    assert project.states() == {"bad": "failed", "good": "done", "other": "waiting"}


def test_a_failed_attempt_s_outputs_are_moved_aside(project, yard):
    project.workflow(
        """
        wf.job("a", output=["file", directory("folder")],
               shell="echo half > file; mkdir folder; echo half > folder/inner; false")
        wf.job("b", input="file", shell="echo start b >> ledger")
        """
    )
    text = project.run("-k", expect=1).text
    [aside] = yard.state.glob("aside/*")
    assert str(aside.relative_to(project.path)) in text
    assert (aside / "file").read_text() == (aside / "folder/inner").read_text() == "half\n"
    assert not (project / "file").exists() and not (project / "folder").exists()
    assert not yard.starts


def test_a_reader_waits_for_a_writer_that_outlasts_its_shell(project):
    project.workflow(
        """
        wf.job("a", output="a", shell="(echo first; sleep 0.3; echo second) > a &")
        wf.job("b", input="a", output="b", shell="cp a b")
        """
    )
    project.run()
    assert project.read("b") == "first\nsecond\n"


def test_an_output_that_had_not_reached_the_disk_is_made_again(project, yard):
    yard.workflow("job('a'); job('b', 'a')")
    yard.cut_power(yard.start(running=["b"]))
    yard.open("b")
    written = (project / "out/a").stat()
    project.write("out/a", "")
    os.utime(project / "out/a", ns=(written.st_atime_ns, written.st_mtime_ns))
    project.run()
    assert yard.starts == {"a": 2, "b": 2}
    assert yard.are_whole("a", "b")


def test_a_late_output_is_awaited_while_other_jobs_go_on(project, yard):
    yard.workflow(
        """
        wf.job("late", output="out/late", shell="echo start late >> ledger", priority=1)
        job("reader", "late")
        job("other")
        """
    )
    run = project.start("-j", 1, "--output-wait", "5m")
    until(lambda: yard.noted("end"))
    yard.await_state(other="done", reader="waiting")
    assert "waiting for its outputs" in project.jobyard("why", "late").text

    run.kill()  # which must not cost the wait
    run = project.start("-j", 1, "--output-wait", "5m")
    until(lambda: "adopted" in run.text)
    project.write("out/late")
    run.finish()
    assert yard.starts == {"late": 1, "other": 1, "reader": 1}

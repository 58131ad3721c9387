"""Draining, interrupting, cancelling and losing the terminal."""

import contextlib
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest
from support.faults import is_running
from support.project import until

# A shell with a child, a grandchild and a daemon, each of which notes its process id.
TREE = """
echo first > out
sleep 300 & echo $! >> pids
sh -c 'sleep 300 & echo $! >> pids; wait' &
"$PYTHON" -c '
import subprocess
print(subprocess.Popen(["sleep", "300"], start_new_session=True).pid)' >> pids
echo $$ >> pids
while :; do sleep 0.05 || :; done
"""
TERMINAL = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"


def start_tree(project, *arguments, prelude=""):
    project.env["PYTHON"] = sys.executable
    project.write("tree.sh", prelude + TREE)
    project.workflow(
        """
        wf.job("tree", output="out", shell="sh tree.sh")
        wf.job("next", input="out", shell="true")
        """
    )
    run = project.start(*arguments)
    until(lambda: len(project.lines("pids")) == 4)
    return run


def left_of_tree(project):
    return [pid for pid in project.lines("pids") if is_running(int(pid))]


class TestInterrupt:
    def test_the_whole_tree_ends_and_its_output_is_moved_aside(self, project, yard):
        run = start_tree(project)
        run.signal(signal.SIGINT)
        run.finish(expect=130)
        assert left_of_tree(project) == []
        assert project.states() == {"tree": "cancelled", "next": "waiting"}
        assert not (project / "out").exists()
        assert [path.read_text() for path in yard.state.glob("aside/*/out")] == ["first\n"]
        yard.await_quiet()

    def test_term_comes_first_and_leaves_time_to_tidy_up(self, project):
        tidy = "trap 'sleep 0.2; touch tidied; exit 0' TERM"
        run = start_tree(project, "--grace", "5m", prelude=tidy)
        run.signal(signal.SIGINT)
        run.finish(expect=130)
        assert (project / "tidied").exists()
        assert project.states()["tree"] == "cancelled"  # though it exited with 0

    def test_a_job_that_ignores_term_is_killed_after_the_grace_time(self, project):
        run = start_tree(project, "--grace", "0.3s", prelude="trap '' TERM")
        run.signal(signal.SIGINT)
        run.finish(expect=130)
        assert left_of_tree(project) == []
        assert project.history()[0]["signal"] == signal.SIGKILL

    def test_a_second_one_kills_at_once(self, project):
        run = start_tree(project, "--grace", "1h", prelude="trap '' TERM")
        run.signal(signal.SIGINT)
        until(lambda: "Cancelling" in run.text)
        assert len(left_of_tree(project)) == 4
        run.signal(signal.SIGINT)
        run.finish(expect=130)
        assert left_of_tree(project) == []

    def test_it_goes_on_when_the_controller_is_killed(self, project, yard):
        run = start_tree(project, "--grace", "5s", prelude="trap 'touch termed' TERM")
        run.signal(signal.SIGINT)
        until((project / "termed").exists)
        run.kill()
        yard.await_quiet()
        assert project.states()["tree"] == "cancelled"

    def test_it_reaches_adopted_jobs(self, project):
        start_tree(project).kill()
        second = project.start()
        until(lambda: "adopted" in second.text)
        second.signal(signal.SIGINT)
        second.finish(expect=130)
        assert left_of_tree(project) == []


def test_sigterm_lets_running_jobs_finish_and_starts_no_more(project, yard):
    yard.workflow("job('a', priority=1); job('b'); job('c', 'a')")
    run = yard.start("-j", 1, running=["a"])
    run.signal(signal.SIGTERM)
    until(lambda: "Draining" in run.text)
    yard.open("a")
    run.finish(expect=143)
    assert project.states() == {"a": "done", "b": "waiting", "c": "waiting"}
    project.run()
    assert yard.starts == {"a": 1, "b": 1, "c": 1}


class TestCancel:
    def test_through_the_controller(self, project):
        run = start_tree(project)
        project.jobyard("cancel", "tree")
        run.finish(expect=1)
        assert left_of_tree(project) == []
        assert project.states() == {"tree": "cancelled", "next": "waiting"}

    def test_with_no_controller(self, project, yard):
        start_tree(project).kill()
        project.jobyard("cancel", "--all")
        assert left_of_tree(project) == []
        assert project.states() == {"tree": "cancelled", "next": "cancelled"}
        assert not (project / "out").exists()
        yard.await_quiet()

    def test_other_jobs_go_on(self, project, yard):
        yard.workflow("job('a'); job('b')")
        yard.start("-j", 2, running=["a", "b"]).kill()
        project.jobyard("cancel", "a")
        assert project.states() == {"a": "cancelled", "b": "running"}
        yard.open("a", "b")
        project.run("-j", 2)
        assert yard.starts == {"a": 2, "b": 1}

    def test_a_controller_that_dies_before_answering_is_stood_in_for(self, project, yard):
        run = start_tree(project)
        yard.await_state(tree="running")
        run.signal(signal.SIGSTOP)
        cancel = project.start("tree", command="cancel")
        until(lambda: list(yard.state.glob("requests/*.json")))
        run.kill()
        cancel.finish()
        assert left_of_tree(project) == []


class TestTerminal:
    @pytest.fixture
    def launch(self, project, yard):
        """Start a run of two jobs, and return once the first waits at its gate."""
        started = []

        def launch(*arguments, prefix=(), **streams):
            yard.workflow("job('a'); job('b', 'a')")
            yard.shut("a")
            command = [*prefix, *project.command, "run", *arguments]
            environment = project.env | {"TERM": "xterm"}
            started.append(subprocess.Popen(command, cwd=project.path, env=environment, **streams))
            until(lambda: yard.starts)
            return started[-1]

        yield launch
        for process in started:
            process.kill()
            process.wait()

    @staticmethod
    def on_terminal(launch):
        master, slave = os.openpty()
        run = launch(prefix=[sys.executable, "-c", TERMINAL], stdin=slave)
        os.close(slave)
        return run, master

    def test_closing_it_harms_no_job(self, project, yard, launch):
        run, master = self.on_terminal(launch)
        os.close(master)
        until((yard.state / "controller.log").exists)
        yard.open("a")
        assert run.wait(60) == 0
        assert yard.starts == {"a": 1, "b": 1}
        assert "Ran 2 jobs" in project.read(".jobyard/controller.log")

    def test_a_typed_ctrl_c_cancels(self, project, yard, launch):
        run, master = self.on_terminal(launch)
        os.write(master, b"\x03")
        with contextlib.suppress(OSError), open(master, "rb", buffering=0, closefd=False) as screen:
            screen.readall()
        assert run.wait(60) == 130
        os.close(master)
        assert project.states() == {"a": "cancelled", "b": "waiting"}

    def test_a_closed_pipe_harms_no_job(self, project, yard, launch):
        run = launch(stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        run.stdout.close()
        yard.open("a")
        assert run.wait(60) == 0
        assert yard.are_whole("a", "b")


class TestDetach:
    @pytest.fixture
    def controller(self, project, yard):
        yard.workflow("job('a'); job('b', 'a')")
        yard.shut("a")
        reply = project.run("--detach")
        controller = psutil.Process(int(re.search(r"process (\d+)", reply.text)[1]))
        yield controller
        with contextlib.suppress(psutil.NoSuchProcess):
            controller.kill()

    def test_the_run_goes_on_in_a_session_of_its_own(self, project, yard, controller):
        assert os.getsid(controller.pid) == controller.pid
        assert "already running" in project.run("--touch", expect=2).text
        yard.open("a")
        until(lambda: not is_running(controller.pid))
        assert yard.are_whole("a", "b")
        assert "Ran 2 jobs" in project.read(".jobyard/controller.log")

    def test_cancelling_all_ends_it(self, project, yard, controller):
        project.jobyard("cancel", "--all")
        until(lambda: not is_running(controller.pid))
        assert project.states() == {"a": "cancelled", "b": "cancelled"}
        yard.await_quiet()

"""Jobs that keep a ledger and wait at gates, so that a test decides what is running when."""

import contextlib
import os
import sys
import textwrap
from collections import Counter

import psutil
import pytest
from support.project import until

WHOLE = "first\nsecond\n"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

# `sh job.sh NAME` half writes out/NAME, and finishes it once shut/NAME has gone.
_JOB = """
echo first > "out/$1"
echo "start $1" >> ledger
while [ -e "shut/$1" ]; do sleep 0.02; done
if [ -e "fail/$1" ]; then echo "fail $1" >> ledger; exit 3; fi
echo second >> "out/$1"
echo "end $1" >> ledger
"""
_HELPER = """
def job(name, *needs, **more):
    inputs = [f"out/{one}" for one in needs]
    wf.job(name, input=inputs, output=f"out/{name}", shell=f"sh job.sh {name}", **more)
"""


class Yard:
    """A project whose workflow may call `job(name, *needs)`."""

    def __init__(self, project):
        self.project = project
        self.state = project / ".jobyard"
        project.write("job.sh", _JOB)

    def workflow(self, body):
        self.project.workflow(_HELPER + textwrap.dedent(body))

    def shut(self, *names):
        for name in names:
            self.project.write(f"shut/{name}")

    def open(self, *names):
        for name in names:
            (self.project / f"shut/{name}").unlink()

    def noted(self, verb):
        entries = (line.split() for line in self.project.lines("ledger"))
        return Counter(entry[1] for entry in entries if entry[0] == verb)

    @property
    def starts(self):
        return self.noted("start")

    def start(self, *arguments, running):
        """Start a run, and return once these jobs wait at their gates."""
        self.shut(*running)
        before = self.starts
        run = self.project.start(*arguments)
        until(lambda: run.process.poll() is not None or set(running) <= set(self.starts - before))
        assert run.process.poll() is None, run.text
        return run

    def await_state(self, **states):
        until(lambda: states.items() <= self.project.states().items())

    def await_quiet(self):
        until(lambda: not self.project.processes())

    def kill_workers(self):
        workers = self.project.workers()
        for worker in workers:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.kill()
        until(lambda: not any(is_running(worker.pid) for worker in workers))

    def cut_power(self, run):
        """End the controller, the worker and the jobs, none of which sees the others go."""
        run.kill()
        self.kill_workers()
        until(lambda: not self.project.kill_processes())

    def spool(self, kind):
        """The newest worker's inbox or journal."""
        return max(self.state.glob(f"allocations/*/0.{kind}"))

    def are_whole(self, *names):
        return all(self.project.read(f"out/{name}") == WHOLE for name in names)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextlib.contextmanager
def frozen(pid):
    """Stop a process and all below it.

    Parents stop first and go on last, so none can start or reap a child between two signals.
    """
    process = psutil.Process(pid)
    with contextlib.ExitStack() as thaw:
        process.suspend()
        thaw.callback(process.resume)
        until(lambda: process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE))
        for child in process.children():
            thaw.enter_context(frozen(child.pid))
        yield


def seeds(*usual):
    """JOBYARD_TEST_SEEDS=10-20 soaks the random tests with other seeds."""
    first, _, last = os.environ.get("JOBYARD_TEST_SEEDS", "").partition("-")
    return pytest.mark.parametrize(
        "seed", range(int(first), int(last or first) + 1) if first else usual
    )


class Injected:
    """Switches for the faults of `injected/sitecustomize.py`, in all of a project's processes."""

    def __init__(self, project):
        self._folder = project.path.parent / "injected"
        self._folder.mkdir()
        code = os.path.join(os.path.dirname(__file__), "injected")
        project.env |= {"PYTHONPATH": code, "INJECTED": str(self._folder)}

    def start(self, fault):
        (self._folder / fault).touch()

    def stop(self, fault):
        (self._folder / fault).unlink()

    @property
    def failures(self):
        path = self._folder / "failures"
        return path.read_text().split() if path.exists() else []


@contextlib.contextmanager
def hole(path, wanted):
    """Make the lines that hold `wanted` read as zeros for a while."""
    whole = path.read_bytes()
    lines = whole.splitlines(keepends=True)
    assert any(wanted in line for line in lines)
    with path.open("r+b", buffering=0) as file:
        file.write(b"".join(bytes(len(line)) if wanted in line else line for line in lines))
        yield
        os.pwrite(file.fileno(), whole, 0)

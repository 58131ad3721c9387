"""A folder with a workflow in it, driven through the real command line."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil
from support.forks import Forks

from jobyard.system.process_id import ProcessId

JOBYARD = [sys.executable, "-P", "-m", "jobyard"]
HEADER = "from jobyard import *; wf = Workflow()\n"
_FORKS = Forks(
    *(f"jobyard.cli.{name}" for name in ("run", "status", "why", "history", "logs", "steer")),
    *(f"jobyard.cli.{name}" for name in ("launch", "dry_run", "summary")),
    *("jobyard.api", "jobyard.formats.python_file", "jobyard.formats.pickling", "rich.table"),
    *("jobyard.control.run", "jobyard.sites.batch_site"),
)


def until(condition, seconds=60, pause=0.02):
    """The first true value of `condition`. One that is costly to ask is asked less often."""
    deadline = (asked := time.monotonic()) + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(max(pause, min(2 * (time.monotonic() - asked), 2)))
        asked = time.monotonic()
    return value


@dataclass
class Reply:
    status: int
    stdout: str
    stderr: str

    @property
    def text(self):
        return self.stdout + self.stderr


def complete(spawn, text="", seconds=180):
    """The reply of the process that `spawn` starts with the streams that it is given."""
    with tempfile.TemporaryDirectory() as folder:
        given, *taken = (Path(folder, name) for name in ("in", "out", "err"))
        given.write_text(text)
        with open(given) as stdin, open(taken[0], "a") as stdout, open(taken[1], "a") as stderr:
            process = spawn(stdin=stdin, stdout=stdout, stderr=stderr)
        try:
            process.wait(seconds)
        finally:
            process.kill()
            process.wait()
        return Reply(process.returncode, *(path.read_text(errors="replace") for path in taken))


class Background:
    """A `jobyard` command that is still running, in a session of its own."""

    def __init__(self, process, log):
        self.process = process
        self.pid = process.pid
        self._log = log

    @property
    def text(self):
        return self._log.read_text(errors="replace")

    def signal(self, number):
        self.process.send_signal(number)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def finish(self, expect=0, seconds=120):
        status = self.process.wait(seconds)
        assert status == expect and "Traceback" not in self.text, f"{status}\n{self.text}"
        return self.text


class Project:
    def __init__(self, root):
        self.path = Path(root, "project")
        self.path.mkdir()
        self.env = os.environ | {"XDG_CONFIG_HOME": str(Path(root, "config"))}
        self.env["XDG_STATE_HOME"] = str(Path(root, "state"))
        self.env.pop("CUDA_VISIBLE_DEVICES", None)
        self.command = JOBYARD  # a test may put a wrapper in front, or copy it to avoid a fork
        self._started = []

    def __truediv__(self, name):
        return self.path / name

    def write(self, name, text=""):
        (self / name).parent.mkdir(parents=True, exist_ok=True)
        (self / name).write_text(text)

    def read(self, name):
        return (self / name).read_text()

    def lines(self, name):
        """Of a file that jobs append to, and that may not exist yet."""
        return self.read(name).splitlines() if (self / name).exists() else []

    def workflow(self, body, name="workflow.py"):
        """Line 1 makes `wf`, so the body starts on line 2."""
        self.write(name, HEADER + textwrap.dedent(body).lstrip("\n"))

    def jobyard(self, *arguments, expect=0, stdin="", seconds=180):
        reply = complete(partial(self._spawn, arguments), stdin, seconds)
        assert expect in (None, reply.status), f"{reply.status}\n{reply.text}"
        assert not any(line.startswith("Traceback") for line in reply.text.splitlines()), reply.text
        return reply

    def run(self, *arguments, **options):
        return self.jobyard("run", *arguments, **options)

    def json(self, *arguments):
        return json.loads(self.jobyard(*arguments, "--json").stdout)

    def jobs(self):
        return {job["id"]: job for job in self.json("status")["jobs"]}

    def states(self):
        return {name: job["state"] for name, job in self.jobs().items()}

    def history(self, *arguments):
        return self.json("history", *arguments)["attempts"]

    def start(self, *arguments, command="run"):
        log = self.path.parent / f"background-{len(self._started)}.log"
        with open(os.devnull) as nothing, open(log, "wb") as output:
            streams = {"stdin": nothing, "stdout": output, "stderr": output}
            process = self._spawn([command, *arguments], **streams)
        self._started.append(process)
        return Background(process, log)

    def _spawn(self, arguments, **streams):
        words, options = list(map(str, arguments)), {"cwd": self.path, "env": self.env, **streams}
        if self.command is JOBYARD and _FORKS.suits(self.env):
            return _FORKS.start(["jobyard", *words], **options)
        return subprocess.Popen([*self.command, *words], start_new_session=True, **options)

    def processes(self):
        """The live workers that runs in this folder started on this machine, and their jobs."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.cwd() == str(self.path) and "JOBYARD_WORKER" in process.environ():
                    found.append(process)
        return found

    def workers(self):
        found = []
        for process in self.processes():
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                if os.getsid(process.pid) == process.pid and "jobyard.worker" in process.cmdline():
                    found.append(process)
        return found

    def kill_processes(self):
        """Returns those that it found."""
        found = self.processes()
        for process in found:
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)
        return found

    def close(self):
        for process in self._started:
            process.kill()
            process.wait()
        until(lambda: not self._kill_controllers() and not self.kill_processes())

    def controllers(self):
        """Those that were started in the background, even if they have no lease yet."""
        notes = (note.read_text() for note in self.path.glob(".jobyard/queue/started-by-*"))
        return [one for one in map(ProcessId.parse, notes) if one and one.is_alive()]

    def _kill_controllers(self):
        for process in (found := self.controllers()):
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGKILL)
        return found

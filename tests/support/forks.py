"""Run a command in a fork of a process that has imported it, since importing is most of its cost.

The fork is a whole process, with the folder, environment, streams and exit of a fresh one.
"""

import gc
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

_READ_AT_START = ("PYTHON", "LANG", "LC_", "TZ")


class Forks:
    def __init__(self, *modules):
        self._command = [sys.executable, "-P", __file__, *modules]
        self._environment = dict(os.environ)
        self._idle = []

    def suits(self, environment):
        """False if the interpreter itself would have started differently."""
        names = {*environment, *self._environment}
        early = (name for name in names if name.startswith(_READ_AT_START))
        return all(environment.get(name) == self._environment.get(name) for name in early)

    def run(self, argv, folder, environment, stdin="", seconds=180):
        """`argv[0]` is a package with a `cli.main`. Returns the exit status and both streams."""
        server = self._take()
        with tempfile.TemporaryDirectory() as streams:
            Path(streams, "0").write_text(stdin)
            request = [argv, str(folder), {k: str(v) for k, v in environment.items()}, streams]
            server.stdin.write(json.dumps(request).encode() + b"\n")
            pid = int(server.stdout.readline())
            ended = False
            try:
                if not (ended := select.select([server.stdout], [], [], seconds)[0]):
                    raise subprocess.TimeoutExpired(argv, seconds)
            finally:
                if not ended:
                    os.kill(pid, signal.SIGKILL)
                status = int(server.stdout.readline())
                self._idle.append(server)
            return status, *(Path(streams, n).read_text(errors="replace") for n in "12")

    def _take(self):
        try:
            return self._idle.pop()
        except IndexError:  # it leaves when its input closes
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
            return subprocess.Popen(self._command, env=self._environment, cwd="/", **pipes)


def _serve():
    """Returns in each fork, with its request."""
    with open(os.dup(0)) as requests:
        for line in requests:
            if not (pid := os.fork()):
                return json.loads(line)
            os.write(1, b"%d\n" % pid)
            os.write(1, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    sys.exit()


def _become(argv, folder, environment, streams):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    appending = os.O_WRONLY | os.O_CREAT | os.O_APPEND
    for number, flags in enumerate((os.O_RDONLY, appending, appending)):
        os.dup2(opened := os.open(f"{streams}/{number}", flags), number)
        os.close(opened)
    sys.argv = argv
    import_module(f"{argv[0]}.cli").main()


if __name__ == "__main__":
    for module in sys.argv[1:]:
        import_module(module)
    gc.freeze()
    _become(*_serve())

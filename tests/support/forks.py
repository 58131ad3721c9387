"""Run a command in a fork of a process that has imported it, since importing is most of its cost.

The fork is a whole process, with the session, folder, environment, streams and exit of a fresh one.
"""

import contextlib
import gc
import json
import os
import select
import signal
import socket
import subprocess
import sys
from importlib import import_module

_READ_AT_START = ("PYTHON", "LANG", "LC_", "TZ")


class Fork:
    """As much of a `Popen` as the tests use."""

    def __init__(self, argv, keeper):
        self.args, self.returncode = argv, None
        self._replies = keeper.makefile("rb", buffering=0)
        self.pid = int(self._replies.readline())

    def wait(self, timeout=None):
        if self.returncode is None:
            if not select.select([self._replies], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._replies:
                self.returncode = int(self._replies.readline())
        return self.returncode

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class Forks:
    def __init__(self, *modules):
        self._command = [sys.executable, "-P", __file__, *modules]
        self._environment = dict(os.environ)
        self._server = self._requests = None

    def suits(self, environment):
        """False if the interpreter itself would have started differently."""
        names = {*environment, *self._environment}
        early = (name for name in names if name.startswith(_READ_AT_START))
        return all(environment.get(name) == self._environment.get(name) for name in early)

    def start(self, argv, *, cwd, env, stdin, stdout, stderr):
        """`argv[0]` is a package with a `cli.main`, and the streams are open files."""
        if not self._server:  # it leaves when its input closes
            self._requests, theirs = socket.socketpair()
            with theirs:
                self._server = subprocess.Popen(
                    self._command, env=self._environment, cwd="/", stdin=theirs
                )
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                files = stdin, stdout, stderr, theirs
                socket.send_fds(self._requests, [b"."], [file.fileno() for file in files])
            request = argv, str(cwd), {name: str(value) for name, value in env.items()}
            ours.sendall(json.dumps(request).encode() + b"\n")
            return Fork(argv, ours)


def _serve():
    """Returns in a keeper for each request, with the request's descriptors."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=os.dup(0)) as requests:
        while descriptors := socket.recv_fds(requests, 1, 4)[1]:
            if not os.fork():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return descriptors
            for descriptor in descriptors:
                os.close(descriptor)
    sys.exit()


def _keep(*streams, channel):
    """Reports the id and the exit status of a fork. Returns in that fork, with its request."""
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    with open(channel) as requests:
        request = json.loads(requests.readline())
        if not (pid := os.fork()):
            os.setsid()
            os.write(channel, b"%d\n" % os.getpid())
            return request
        with contextlib.suppress(OSError):
            os.write(channel, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)


def _become(argv, folder, environment):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = argv
    import_module(f"{argv[0]}.cli").main()


if __name__ == "__main__":
    for module in sys.argv[1:]:
        import_module(module)
    gc.freeze()
    *streams, channel = _serve()
    _become(*_keep(*streams, channel=channel))

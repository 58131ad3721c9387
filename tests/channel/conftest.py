"""A channel server in this process, and real workers with their relays in others."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from support.project import until

from jobyard.channel import contact
from jobyard.channel.events import ChannelEvents
from jobyard.channel.server import ChannelServer
from jobyard.model.fingerprint import Fingerprint
from jobyard.model.layout import Spool
from jobyard.model.messages import Entry, Orders, Receipt, WorkerSettings
from jobyard.model.order import Executable, Order
from jobyard.model.resources import Resources
from jobyard.system.mailbox import Reader, Writer
from jobyard.system.observe import observe

PILOT = """
import os, signal, sys
from jobyard.channel import relay
from jobyard.model.layout import Spool
from jobyard.system.claim import claim
from jobyard.system.process_id import ProcessId
from jobyard.worker.loop import Worker

name, sandboxed, patience, first_connection = sys.argv[1:]
relay.FIRST_CONNECTION = float(first_connection)
spool, worker = Spool(name), os.getpid()
os.makedirs(spool.folder, exist_ok=True)
assert claim(spool, str(ProcessId.of(worker)))
if not (child := os.fork()):
    status = relay.run_relay(name, worker, sandboxed=sandboxed == "True", patience=float(patience))
    with open(spool.stem + ".status", "w") as file:
        file.write(str(status))
    os._exit(status)
loop = Worker(spool)
flush = loop._flush
loop._flush = lambda: (flush(), ProcessId.of(child).wake())[0]
loop.run()
"""


class Pilot:
    """Both ends of one allocation. Its worker never polls, so only a wake-up can move it."""

    def __init__(self, rig, name, sandboxed):
        self.rig, self.name, self.sandboxed = rig, name, sandboxed
        self.spool = Spool(name)
        self.folder = rig.home
        self.inbox = Writer(self.spool.inbox)
        self.journal = Reader(self.spool.journal, Entry)
        self.entries = []

    def start(self, patience=60, first_connection=60):
        self.errors = self.rig.root / f"errors{len(self.rig.processes)}"
        if self.sandboxed:
            self.folder = self.rig.root / f"sandbox{len(self.rig.processes)}"
            for path in contact.files():
                (self.folder / path).parent.mkdir(parents=True)
                shutil.copy(path, self.folder / path)
        arguments = map(str, (self.name, self.sandboxed, patience, first_connection))
        with self.errors.open("w") as errors:
            self.process = subprocess.Popen(
                [sys.executable, "-c", PILOT, *arguments],
                cwd=self.folder,
                stderr=errors,
                start_new_session=True,
            )
        self.rig.processes.append(self.process)
        return self

    def prepare(self):
        os.makedirs(self.spool.folder, exist_ok=True)
        self.tell(WorkerSettings(poll=3600, sandbox=self.sandboxed))
        return self

    def tell(self, *messages):
        self.inbox.add(*messages)
        self.inbox.flush()
        if self.rig.server:
            self.rig.server.wake(self.name)

    def order(self, command, inputs=(), outputs=(), **more):
        self.rig.token += 1
        digests = {path: state.digest if (state := observe(path)) else "x" for path in inputs}
        fingerprint = Fingerprint("", {}, digests, {})
        job = (
            self.rig.token,
            "job",
            "rule",
            1,
            command if isinstance(command, Executable) else Executable(command),
            Resources(),
        )
        self.tell(Orders([Order(*job, fingerprint=fingerprint, outputs=tuple(outputs), **more)]))
        return self.rig.token

    def find(self, kind, token=None):
        self.entries += self.journal.read()
        found = (one for one in self.entries if type(one) is kind)
        return next((one for one in found if token is None or one.token == token), None)

    def receipt(self, token):
        until(lambda: self.find(Receipt, token))
        return self.find(Receipt, token)

    def run(self, *arguments, **options):
        return self.receipt(self.order(*arguments, **options))

    def connected(self):
        until(lambda: self.rig.server.is_connected(self.name))
        return self

    def status(self):
        """The relay's, once it has returned."""
        path = self.folder / f"{self.spool.stem}.status"
        until(lambda: path.exists() and path.read_text())
        return int(path.read_text())


class Rig:
    def __init__(self, root):
        self.root, self.home = root, Path.cwd()
        self.server = None
        self.woken = threading.Event()
        self.processes = []
        self.token = self.names = 0
        self._problems = []

    def open(self, **options):
        self.events = ChannelEvents(self.woken.set)
        self.server = ChannelServer(self.events, listen="127.0.0.1", **options)

    def shut(self):
        if self.server:
            self.server.close()
        self.server = None

    def allocation(self, sandboxed, name=None):
        self.names += 1
        return Pilot(self, name or f"abc{self.names}/0", sandboxed)

    def pilot(self, sandboxed, **options):
        return self.allocation(sandboxed).prepare().start(**options).connected()

    def news(self):
        return set(self.events.take("news"))

    def dropped(self):
        return set(self.events.take("dropped"))

    def newcomers(self):
        return self.events.take("newcomers")

    def problems(self):
        self._problems += self.events.take("problems")
        return "\n".join(self._problems)


@pytest.fixture
def rig(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.chdir(tmp_path / "home")
    rig = Rig(tmp_path)
    rig.open()
    yield rig
    for process in rig.processes:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    rig.shut()

"""A client's end of the queue. It imports little, since `jobyard submit` must return at once."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import threading
import time
from typing import Final

from jobyard.model.errors import JobyardError
from jobyard.model.layout import CONTROLLER_LOG, QUEUE
from jobyard.model.messages import Message
from jobyard.model.queue import Bye, ClientHello, ClientWelcome, News
from jobyard.model.records import RunKind
from jobyard.store.lease import Lease
from jobyard.store.queue_files import ClientFiles, new_client_number
from jobyard.system import fresh
from jobyard.system.claim import read_owner
from jobyard.system.mailbox import Reader, Writer
from jobyard.system.process_id import ProcessId, this_process, this_user, typed_command
from jobyard.system.processes import ATTEMPT_MARK, WORKER_MARK, current_umask, inherited_environment

HEARTBEAT: Final = 5.0
_LOOK_AGAIN: Final = 0.25  # seconds between looks at the lease
_MOST_FALSE_STARTS: Final = 3


def hello_from_here(kind: RunKind) -> ClientHello:
    """Describe this process as a client. It offers nothing of the machine yet."""
    environment = [b"=".join(item) for item in inherited_environment().items()]
    python = "" if kind is RunKind.SUBMIT else sys.prefix
    return ClientHello(kind, this_process(), typed_command(), python, environment, current_umask())


class QueueClient:
    """Sends requests, and reads the news of its jobs. One thread at a time may use it."""

    def __init__(self) -> None:
        self.number = new_client_number()
        self.welcome: ClientWelcome | None = None  # from the latest controller to have seen it
        self.must_wait = False  # the controller that is running does not serve it
        self._files = ClientFiles(self.number, os.path.abspath(QUEUE))
        self._requests = Writer(self._files.requests, keep_open=True)
        self._news: Reader[News] = Reader(self._files.news, News)
        self._controller: ProcessId | None = None
        self._started: list[subprocess.Popen[bytes]] = []
        self._next_look = 0.0
        self._closed = threading.Event()

    def open(self, hello: ClientHello, *requests: Message) -> None:
        """Enter the queue, with these requests durable from the start."""
        self._files.create(hello, *requests)
        threading.Thread(target=self._beat, name="client", daemon=True).start()

    def send(self, *requests: Message) -> None:
        self._requests.add(*requests)
        self._requests.flush()
        self.wake_controller()

    def read_news(self) -> list[News]:
        news = self._news.read()
        for one in news:
            if type(one) is ClientWelcome:
                self.welcome = one
        return news

    def wake_controller(self) -> None:
        if self._controller:
            self._controller.wake()

    def find_controller(self) -> ProcessId | None:
        self._controller = Lease.holder()
        return self._controller

    def ensure_controller(self) -> None:
        """Start a controller unless one is running that may serve us. Call it while waiting."""
        if (now := time.monotonic()) < self._next_look:
            return
        self._next_look = now + _LOOK_AGAIN
        if not self.is_queued:
            raise JobyardError(
                "the controller has taken this process for dead, or the state folder was deleted",
                "Run the same command again.",
            )
        is_ours = self.find_controller() and Lease.holder_user() == this_user()
        is_declined = bool(self.welcome and self.welcome.obstacle)
        self.must_wait = bool(self._controller) and (is_declined or not is_ours)
        if is_ours and not is_declined:
            return
        self._started = [child for child in self._started if child.poll() != 0]
        if sum(child.returncode is not None for child in self._started) >= _MOST_FALSE_STARTS:
            from jobyard.store.logs import tail_of_file

            raise JobyardError(f"the controller cannot start:\n{tail_of_file(CONTROLLER_LOG)}")
        if child := start_controller():
            self._started.append(child)

    @property
    def is_queued(self) -> bool:
        """False once a controller is done with this client."""
        return fresh.exists(self._files.requests)

    def close(self) -> None:
        """Say that no more news is read."""
        if not self._closed.is_set():
            self._closed.set()
            with contextlib.suppress(OSError):  # the controller then waits for us to fall silent
                if self.is_queued:
                    self.send(Bye())

    def retract(self) -> None:
        """Leave a queue to which this client has added nothing."""
        self._closed.set()
        self._files.delete()

    def _beat(self) -> None:
        """Show a controller on another machine that this process lives."""
        while not self._closed.wait(HEARTBEAT):
            with contextlib.suppress(OSError):
                os.utime(self._files.requests)


def start_controller() -> subprocess.Popen[bytes] | None:
    """Start a controller in the background, unless one of this user's is waiting for the lease."""
    note = f"{QUEUE}/started-by-{os.geteuid()}"
    earlier = ProcessId.parse(read_owner(note))
    if earlier and earlier.pid != os.getpid() and earlier.is_alive():
        return None
    environment = inherited_environment()
    for name in ATTEMPT_MARK, WORKER_MARK:  # it is no part of a job that has started it
        environment.pop(name.encode(), None)
    with open(CONTROLLER_LOG, "ab") as log:
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "jobyard", "serve"],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    threading.Thread(target=child.wait, name="controller", daemon=True).start()
    with open(note, "w") as file:
        file.write(str(ProcessId.of(child.pid)))
    return child

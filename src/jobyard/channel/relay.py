"""Run the pilot's end of the channel, in a process beside the worker."""

from __future__ import annotations

import contextlib
import os
import selectors
import signal
import sys
import time
from typing import Final

from jobyard.channel import mirror
from jobyard.channel.contact import CONTACT
from jobyard.channel.self_pipe import SelfPipe
from jobyard.channel.wakeups import WakeupClient
from jobyard.model.layout import Spool
from jobyard.model.messages import Left
from jobyard.system.mailbox import frame
from jobyard.system.process_id import WAKEUP_SIGNAL, ProcessId

UNDELIVERED: Final = 1
TURNED_AWAY: Final = 3
FIRST_CONNECTION: Final = 20.0  # seconds, as are the rest
_PATIENCE_WHEN_ENDING: Final = 30.0
_LOOK: Final = 1.0
_EAGER_LOOK: Final = 0.2
_ENDINGS: Final = signal.SIGTERM, signal.SIGINT, signal.SIGHUP


def run_relay(
    name: str, worker_pid: int, *, sandboxed: bool, patience: float, contact: str = CONTACT
) -> int:
    """Relay until the worker has ended, and return an exit status. It takes over the signals."""
    watch = _WorkerWatch(Spool(name), worker_pid)
    if sandboxed:
        return _serve_sandbox(name, watch, contact, patience)
    _forward_wakeups(name, watch, contact)
    return 0


class _WorkerWatch:
    """Follows the worker and its journal."""

    def __init__(self, spool: Spool, worker_pid: int) -> None:
        self.spool = spool
        self.worker = ProcessId.of(worker_pid)
        self.is_over = False  # the journal will grow no more
        self.is_told_to_end = False
        self.self_pipe = SelfPipe()
        self._size = 0
        self._selector = selectors.DefaultSelector()
        self._selector.register(self.self_pipe.reading, selectors.EVENT_READ)
        signal.set_wakeup_fd(self.self_pipe.writing.fileno(), warn_on_full_buffer=False)
        for number in (*_ENDINGS, WAKEUP_SIGNAL):
            signal.signal(number, lambda *_: None)
        signal.signal(signal.SIGPIPE, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, (*_ENDINGS, WAKEUP_SIGNAL))

    def wait(self, seconds: float) -> bool:
        """Wait for a signal or a wake-up, and say whether the journal has news."""
        self._selector.select(seconds)
        signals = self.self_pipe.take()
        self.is_told_to_end |= any(number in signals for number in _ENDINGS)
        self.is_over |= not self.worker.is_alive()  # first, so that its last words are seen
        before = self._size
        with contextlib.suppress(OSError):
            self._size = mirror.size_of(self.spool.journal)
            if self._size != before:
                self.is_over |= mirror.tail(self.spool.journal, self._size).endswith(frame(Left()))
        # On NFS, growth that was seen here shows elsewhere only once the worker has said so.
        return self._size != before or WAKEUP_SIGNAL in signals


def _forward_wakeups(name: str, watch: _WorkerWatch, contact: str) -> None:
    wakeups = WakeupClient(contact, name, watch.worker.wake, lambda _: watch.self_pipe.wake())
    wakeups.client.start()
    pause, inbox_size = _EAGER_LOOK, 0
    while not watch.is_over:
        if changed := watch.wait(_LOOK if wakeups.is_connected else pause):
            wakeups.wake_controller()
        if wakeups.is_connected:
            pause = _EAGER_LOOK
            continue
        watch.worker.wake()
        with contextlib.suppress(OSError):
            before, inbox_size = inbox_size, mirror.size_of(watch.spool.inbox)
            changed |= inbox_size != before
        pause = _EAGER_LOOK if changed else min(_LOOK, pause * 1.2)
    deadline = time.monotonic() + _LOOK
    while wakeups.is_behind and time.monotonic() < deadline:
        time.sleep(0.005)
    wakeups.client.stop()


def _serve_sandbox(name: str, watch: _WorkerWatch, contact: str, patience: float) -> int:
    from jobyard.channel.sandbox import SandboxClient

    began = needed_since = time.monotonic()
    sandbox = SandboxClient(contact, name, watch.worker.wake, watch.self_pipe.wake)
    with contextlib.closing(sandbox):
        while True:
            was_over = watch.is_over
            if watch.wait(_LOOK if sandbox.journal.has_connected else _EAGER_LOOK):
                sandbox.send()
            now = time.monotonic()
            if sandbox.refusal:
                return _give_up(watch, f"the controller refused this pilot: {sandbox.refusal}")
            if not sandbox.journal.has_connected and now - began > FIRST_CONNECTION:
                return _give_up(watch, f"cannot reach the controller: {sandbox.journal.failure}")
            if watch.is_over and sandbox.owes_nothing():
                return 0
            if watch.is_told_to_end:
                patience = min(patience, _PATIENCE_WHEN_ENDING)
            if sandbox.has_controller or not was_over:
                needed_since = now
            elif now - needed_since >= patience:
                _say(f"no controller took this pilot's last reports: {sandbox.journal.failure}")
                return UNDELIVERED


def _give_up(watch: _WorkerWatch, reason: str) -> int:
    _say(reason)
    if watch.worker.is_alive():
        with contextlib.suppress(OSError):
            os.kill(watch.worker.pid, signal.SIGTERM)
    return TURNED_AWAY


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        print(f"jobyard: {text}", file=sys.stderr, flush=True)

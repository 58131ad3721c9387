"""The pilot's end of the channel: a process beside the worker, which knows only its files."""

from __future__ import annotations

import contextlib
import os
import selectors
import signal
import sys
import time
from typing import Final

from jobyard.channel import mirror
from jobyard.channel.bell import Bell
from jobyard.channel.contact import CONTACT
from jobyard.channel.nudge import Nudge
from jobyard.model.layout import Spool
from jobyard.model.messages import Left
from jobyard.worker.identity import DOORBELL, ProcessId
from jobyard.worker.mailbox import frame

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
    """Returns an exit status. Call it on the main thread of a process of its own."""
    watch = _Watch(Spool(name), worker_pid)
    if sandboxed:
        return _mirror(name, watch, contact, patience)
    _pass_on_rings(name, watch, contact)
    return 0


class _Watch:
    """Follows the worker and its journal."""

    def __init__(self, spool: Spool, worker_pid: int) -> None:
        self.spool = spool
        self.worker = ProcessId.of(worker_pid)
        self.is_over = False  # the journal will grow no more
        self.is_told_to_end = False
        self.nudge = Nudge()
        self._size = 0
        self._selector = selectors.DefaultSelector()
        self._selector.register(self.nudge.reading, selectors.EVENT_READ)
        signal.set_wakeup_fd(self.nudge.writing.fileno(), warn_on_full_buffer=False)
        for number in (*_ENDINGS, DOORBELL):
            signal.signal(number, lambda *_: None)
        signal.signal(signal.SIGPIPE, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, (*_ENDINGS, DOORBELL))

    def wait(self, seconds: float) -> bool:
        """Whether the journal has news."""
        self._selector.select(seconds)
        signals = self.nudge.take()
        self.is_told_to_end |= any(number in signals for number in _ENDINGS)
        self.is_over |= not self.worker.is_alive()  # first, so that its last words are seen
        before = self._size
        with contextlib.suppress(OSError):
            self._size = mirror.size_of(self.spool.journal)
            if self._size != before:
                self.is_over |= mirror.tail(self.spool.journal, self._size).endswith(frame(Left()))
        # On NFS, growth that was seen here shows elsewhere only once the worker has rung.
        return self._size != before or DOORBELL in signals


def _pass_on_rings(name: str, watch: _Watch, contact: str) -> None:
    bell = Bell(contact, name, watch.worker.ring, lambda _: watch.nudge.give())
    bell.dialer.start()
    pause, inbox_size = _EAGER_LOOK, 0
    while not watch.is_over:
        if changed := watch.wait(_LOOK if bell.is_connected else pause):
            bell.ring()
        if bell.is_connected:
            pause = _EAGER_LOOK
            continue
        watch.worker.ring()
        with contextlib.suppress(OSError):
            before, inbox_size = inbox_size, mirror.size_of(watch.spool.inbox)
            changed |= inbox_size != before
        pause = _EAGER_LOOK if changed else min(_LOOK, pause * 1.2)
    deadline = time.monotonic() + _LOOK
    while bell.is_behind and time.monotonic() < deadline:
        time.sleep(0.005)
    bell.dialer.stop()


def _mirror(name: str, watch: _Watch, contact: str, patience: float) -> int:
    from jobyard.channel.sandbox import Sandbox

    began = needed_since = time.monotonic()
    sandbox = Sandbox(contact, name, watch.worker.ring, watch.nudge.give)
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


def _give_up(watch: _Watch, reason: str) -> int:
    _say(reason)
    if watch.worker.is_alive():
        with contextlib.suppress(OSError):
            os.kill(watch.worker.pid, signal.SIGTERM)
    return TURNED_AWAY


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        print(f"jobyard: {text}", file=sys.stderr, flush=True)

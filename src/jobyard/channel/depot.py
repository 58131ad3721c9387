"""Admit sandboxed pilots, and give each copying connection a thread, as files may block."""

from __future__ import annotations

import contextlib
import os
import threading
import time

from jobyard.channel.bulletin import Bulletin
from jobyard.channel.intake import DISOWNED, Intake
from jobyard.channel.protocol import Breach, Hello, Lost
from jobyard.channel.supply import Supply
from jobyard.channel.wire import LARGE_FRAME, Wire
from jobyard.model.layout import Spool
from jobyard.worker import claim


class Depot:
    def __init__(self, bulletin: Bulletin) -> None:
        self._bulletin = bulletin
        self._lock = threading.Lock()
        self._threads: dict[Wire, threading.Thread] = {}
        self._serving: dict[tuple[str, str], Wire] = {}  # by allocation and role
        self._supplies: dict[Wire, Supply] = {}
        self._announced: set[str] = set()

    def __len__(self) -> int:
        return len(self._threads)

    def take_over(self, wire: Wire, hello: Hello) -> None:
        wire.limit = LARGE_FRAME
        wire.socket.setblocking(True)
        thread = threading.Thread(target=self._run, args=(wire, hello), daemon=True)
        with self._lock:
            try:
                thread.start()
            except RuntimeError as error:
                wire.socket.close()
                self._bulletin.complain(f"Pilot {hello.name}", f"has to wait: {error}")
            else:
                self._threads[wire] = thread

    def is_behind(self) -> bool:
        with contextlib.suppress(OSError):
            return any(supply.is_behind() for supply in list(self._supplies.values()))
        return False

    def close(self, deadline: float) -> None:
        with self._lock:
            threads = list(self._threads.values())
            for wire in self._threads:
                wire.hang_up()
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))

    def _run(self, wire: Wire, hello: Hello) -> None:
        who, key = f"Pilot {hello.name}", (hello.name, hello.role)
        try:
            owner = self._admit(hello)
            self._take_turn(wire, key)
            if hello.role == "journal":
                Intake(hello.name, owner, wire, self._bulletin).serve()
            else:
                self._supplies[wire] = supply = Supply(hello.name, wire, self._bulletin)
                supply.serve()
        except Lost:
            pass
        except Breach as error:
            self._bulletin.complain(who, f"was dropped: {error}")
            wire.refuse(str(error))
        except Exception as error:
            self._bulletin.complain(who, f"will try a copy again, which failed here: {error}")
        finally:
            with self._lock:
                del self._threads[wire]
                self._supplies.pop(wire, None)
                if self._serving.get(key) is wire:
                    del self._serving[key]
                wire.socket.close()

    def _admit(self, hello: Hello) -> str:
        """The claim here keeps out a duplicate, and a pilot that has been fenced off."""
        spool, owner = Spool(hello.name), f"sandboxed:{hello.owner}"
        if not hello.rejoining:
            os.makedirs(spool.folder, exist_ok=True)
            claim.claim(spool, owner)
        if claim.owner(spool) != owner:
            raise Breach(DISOWNED)
        # Also after a restart, in case the last controller died before it had taken note.
        is_new = hello.role == "journal" and not os.path.exists(spool.inbox)
        if is_new and hello.name not in self._announced:
            self._announced.add(hello.name)
            self._bulletin.post("newcomers", hello.name)
        return owner

    def _take_turn(self, wire: Wire, key: tuple[str, str]) -> None:
        """The thread of an earlier connection may still be writing."""
        while True:
            with self._lock:
                if (earlier := self._serving.setdefault(key, wire)) is wire:
                    return
                earlier.hang_up()
                thread = self._threads[earlier]
            thread.join()

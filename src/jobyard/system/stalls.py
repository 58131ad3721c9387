"""Notice that a file server has stalled, since no one could give a heartbeat meanwhile."""

from __future__ import annotations

import math
import time
from typing import Final

STALL: Final = 15.0  # seconds without an answer
# NFS's grace period is 90 s, and a client may wait 60 s before it repeats a call.
RECOVERY: Final = 150.0


class StallDetector:
    """Tells whether the file server has stalled lately.

    Its owner makes a call to the server every few seconds, and notes each answer.
    """

    def __init__(self) -> None:
        self._answered = time.monotonic()
        self._recovered = -math.inf

    def note_answer(self) -> None:
        now = time.monotonic()
        if now - self._answered > STALL:
            self._recovered = now + RECOVERY
        self._answered = now

    @property
    def is_answering(self) -> bool:
        return time.monotonic() - self._answered <= STALL

    @property
    def is_steady(self) -> bool:
        """Whether the server has answered for long enough that all other machines reach it too."""
        return self.is_answering and time.monotonic() >= self._recovered

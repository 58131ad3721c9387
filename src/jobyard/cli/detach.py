"""Go on in the background, once it is known that the run can start."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Final

from jobyard.cli import console
from jobyard.cli.console import write_to_log
from jobyard.model.layout import CONTROLLER_LOG

_ADVICE: Final = "Watch it with `jobyard status`; end it with `jobyard cancel --all`."


def detach(log: str = CONTROLLER_LOG, advice: str = _ADVICE) -> Callable[[], None]:
    """Fork, and return in the child. It keeps the terminal for errors until it calls the result."""
    sys.stdout.flush()
    reading, writing = os.pipe()
    if pid := os.fork():
        os.close(writing)
        if not os.read(reading, 1):
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            sys.exit(status if status >= 0 else 1)
        console.say(f"Running in the background as process {pid}, with output in {log}.")
        console.say(advice)
        sys.exit(0)
    os.close(reading)

    def let_go() -> None:
        sys.stdout.flush()
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        write_to_log()
        os.write(writing, b"!")
        os.close(writing)

    return let_go

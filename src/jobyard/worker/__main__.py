"""`python -m jobyard.worker TOKEN/INDEX`, in the project's folder."""

from __future__ import annotations

import os
import sys

from jobyard.model.layout import Spool
from jobyard.worker.claim import claim
from jobyard.worker.identity import ProcessId
from jobyard.worker.loop import Worker
from jobyard.worker.processes import adopt_orphans


def main(allocation: str) -> None:
    spool = Spool(allocation)
    if claim(spool, str(ProcessId.of(os.getpid()))):
        adopt_orphans()
        Worker(spool).run()
        os._exit(0)  # all is written, and the controller is waiting for this process to end


if __name__ == "__main__":
    main(sys.argv[1])

"""`python -m jobyard.worker TOKEN/INDEX`, in the project's folder."""

from __future__ import annotations

import os
import sys

from jobyard.model.layout import Spool
from jobyard.system.claim import claim
from jobyard.system.process_id import this_process
from jobyard.system.processes import adopt_orphans
from jobyard.worker.loop import Worker


def main(allocation: str) -> None:
    spool = Spool(allocation)
    if claim(spool, this_process()):
        adopt_orphans()
        worker = Worker(spool)
        worker.run()
        os._exit(worker.exit_status)  # all is written, and the controller is waiting for the end


if __name__ == "__main__":
    main(sys.argv[1])

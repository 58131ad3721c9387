"""Run a worker that takes job after job: `python -m jobyard.pilot ALLOCATION SETTINGS`."""

from __future__ import annotations

import os
import signal
import sys

import msgspec

from jobyard.model.layout import JOINING, Spool
from jobyard.model.messages import PilotSettings
from jobyard.system.claim import claim
from jobyard.system.offer import find_offer, slurm_job, widen_to_grant
from jobyard.system.process_id import WAKEUP_SIGNAL, ProcessId, this_user
from jobyard.system.processes import adopt_orphans
from jobyard.worker.loop import Worker


def main(allocation: str, settings: PilotSettings) -> int:
    spool, worker = Spool(allocation), os.getpid()
    if settings.by_hand or settings.sandboxed:
        os.makedirs(spool.folder, exist_ok=True)
    if not claim(spool, str(ProcessId.of(worker))):
        return 0
    # Blocked until each process has its handler, so that no early wake-up is lost.
    signal.pthread_sigmask(signal.SIG_BLOCK, [WAKEUP_SIGNAL])
    if not (relay := os.fork()):
        os._exit(_relay(allocation, worker, settings))
    offer = find_offer(settings.cores, settings.memory, settings.seconds)
    if settings.headroom is not None:
        widen_to_grant(offer, settings.headroom)
    offer.process, offer.slurm_job = str(ProcessId.of(worker)), slurm_job()
    if settings.by_hand and not settings.sandboxed:
        os.makedirs(JOINING, exist_ok=True)
        with open(f"{JOINING}/{spool.token}@{this_user()}", "w"):
            pass
    adopt_orphans()
    Worker(spool, offer, ProcessId.of(relay), settings.patience).run()
    try:
        if not settings.sandboxed:  # all that it could deliver is in the shared folder
            return 0
        return os.waitstatus_to_exitcode(os.waitpid(relay, 0)[1])
    except ChildProcessError:  # it ended first, and the worker reaped it
        return 1


def _relay(allocation: str, worker: int, settings: PilotSettings) -> int:
    status = 1
    try:
        os.setpgid(0, 0)  # the groups of a dead worker's survivors are killed, and ours is shared
        from jobyard.channel.contact import CONTACT
        from jobyard.channel.relay import run_relay

        signal.pthread_sigmask(signal.SIG_UNBLOCK, [WAKEUP_SIGNAL])
        status = run_relay(
            allocation,
            worker,
            sandboxed=settings.sandboxed,
            patience=settings.patience,
            contact=settings.contact or CONTACT,
        )
    except BaseException:
        sys.excepthook(*sys.exc_info())
    sys.stderr.flush()
    return status


if __name__ == "__main__":
    os._exit(main(sys.argv[1], msgspec.json.decode(sys.argv[2], type=PilotSettings)))

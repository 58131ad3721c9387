"""Faults to put into Jobyard itself, which show that the campaign can fail."""

from jobyard import pilot
from jobyard.store import lease
from jobyard.system import mounts, processes
from jobyard.worker import __main__ as worker


def claim() -> None:
    """A worker runs its allocation's jobs even if the claim is taken."""
    real = worker.claim
    worker.claim = pilot.claim = lambda spool, owner: real(spool, owner) or True


def receipt_order() -> None:
    """The receipt is written before the job's last process has ended."""
    processes.group_exists = lambda group: False


def lease_check() -> None:
    """A controller never notices that another has taken over."""
    lease.Lease.is_held = lambda self: True


def fresh_view() -> None:
    """Every file system is taken for a local disk, so no cache is ever refreshed."""
    mounts.has_network_mounts = lambda: False
    mounts.is_network = lambda device: False


BREAKAGES = {
    "claim": claim,
    "receipt-order": receipt_order,
    "lease": lease_check,
    "fresh-view": fresh_view,
}

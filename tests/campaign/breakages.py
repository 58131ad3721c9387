"""Faults to put into Jobyard itself, which show that the campaign can fail."""

from jobyard import pilot
from jobyard.store import lease
from jobyard.worker import __main__ as worker
from jobyard.worker import processes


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


BREAKAGES = {"claim": claim, "receipt-order": receipt_order, "lease": lease_check}

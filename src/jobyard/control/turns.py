"""Have the users of a shared folder take turns.

A controller reads another user's journals and takes their results. It never writes to their
workers or asks a scheduler about their jobs, so it can only wait for those to end.
"""

from __future__ import annotations

from collections.abc import Callable

from jobyard.control.tracker import AttemptTracker
from jobyard.model.errors import abridge
from jobyard.model.records import Attempt
from jobyard.sites.allocations import Allocation
from jobyard.store.lease import LeaseBusy


class NotYourTurn(LeaseBusy):
    pass


def check_turn(attempts: AttemptTracker, save: Callable[[], None]) -> None:
    """Raise `NotYourTurn` if another user has jobs that only their own controller can see to.

    It first has what has ended saved, or each try for a turn would archive that again.
    """
    out: dict[str, list[str]] = {}
    for allocation in attempts.allocations.values():
        for attempt in () if allocation.is_mine else allocation.attempts.values():
            if _needs_its_user(attempts, allocation, attempt):
                out.setdefault(allocation.record.user, []).append(attempt.order.job)
    for user, jobs in out.items():
        save()
        raise NotYourTurn(
            f"{user} still has jobs under way in this folder: {abridge(jobs)}",
            f"Let them end, or have {user} collect them with `jobyard run`, or cancel them. "
            "If they are gone for good, use `jobyard cancel --all --assume-dead`.",
        )


def _needs_its_user(attempts: AttemptTracker, allocation: Allocation, attempt: Attempt) -> bool:
    order = attempt.order
    is_in_buffer = bool(order.transfers.buffer) and not order.transfers.on_node
    return not attempts.has_receipt(order.token) or allocation.awaits_verdict or is_in_buffer

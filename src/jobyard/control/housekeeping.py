"""What a controller does for the folder as a whole, on arriving and on leaving."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from jobyard.control.packing import pack_old_allocations
from jobyard.control.tracker import AttemptTracker
from jobyard.model.errors import abridge
from jobyard.model.layout import SOFTWARE, VALUES
from jobyard.model.records import State
from jobyard.store.active_projects import ActiveProject
from jobyard.store.queue_files import client_numbers
from jobyard.store.store import StoreError
from jobyard.system import fresh
from jobyard.system.files import remove


@contextlib.contextmanager
def housekeeping(attempts: AttemptTracker, software_size: int | None) -> Iterator[None]:
    """List the folder among the user's active projects while it has work, and then tidy it."""
    project = ActiveProject.here()
    project.add()
    try:
        yield
        try:
            if not client_numbers():  # their jobs may yet need any value or function
                _delete_unused_values(attempts)
                if not attempts.open:
                    pack_old_allocations(attempts.store)
                    _trim_software(attempts, software_size)
        except (OSError, StoreError) as error:
            attempts.notice(f"Could not tidy the state folder: {error}.")
    finally:
        run = attempts.store.run
        left = (
            (State.HELD,)
            if run and run.ended and not client_numbers()
            else (State.HELD, State.WAITING)
        )
        if not attempts.open and not any(one.state in left for one in attempts.records.values()):
            project.remove()


def _trim_software(attempts: AttemptTracker, limit: int | None) -> None:
    if os.path.isdir(cache := os.environ.get("JOBYARD_SOFTWARE_CACHE") or SOFTWARE):
        from jobyard.control.software.eviction import trim_software

        if removed := trim_software(cache, limit):
            attempts.notice(f"Removed {abridge(removed)} from {cache}, to keep to software_size.")


def _delete_unused_values(attempts: AttemptTracker) -> None:
    """Delete the large parameters that no job is out with. A run writes anew those it needs."""
    if stored := {f"{VALUES}/{name}" for name in fresh.listdir(VALUES)}:
        orders = (attempt.order for attempt in attempts.open.values())
        for path in stored.difference(*(order.executable.attachments for order in orders)):
            remove(attempts.store.gated(path))

"""The attempt of a job whose outputs are in the shared cache."""

from __future__ import annotations

from jobyard.model.order import Order
from jobyard.system.files import remove_quietly
from jobyard.transfer.cache import Cache
from jobyard.transfer.urls import say


def run_step(order: Order) -> int:
    """Copy the outputs, in a process of its own. Returns the exit code."""
    assert order.cache
    location, origin = order.cache.settings.location, order.cache.origin
    try:
        if not order.cache.entry.startswith(f"{order.cache.key}/"):
            raise OSError("an input has changed since it was chosen")
        Cache(location).fetch(order.cache.entry, order.outputs)
    except Exception as error:  # each remote file system has errors of its own
        say(f"cannot use the entry {order.cache.entry} of {location}: {error}")
        for path in order.outputs:
            remove_quietly(path)
        return 1
    say(f"took the outputs from {location}; {origin.user} made them in {origin.project}")
    return 0

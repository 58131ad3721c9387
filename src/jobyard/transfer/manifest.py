"""List the files that travel to and from a node that shares none with the controller."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Final

from jobyard.model.files import folders_above, is_inside
from jobyard.model.layout import Spool
from jobyard.model.order import Order

# In place of a digest: the file's name tells its contents, so any copy of it will do.
IMMUTABLE: Final = "fixed"


class Manifest:
    """The files of some orders in one allocation. Paths outside the project's folder stay."""

    def __init__(self, spool: Spool, orders: Sequence[Order]) -> None:
        self.spool = spool
        self.orders = orders
        self.outputs = tuple(path for order in orders for path in order.files if is_inside(path))
        # These come back however a job ends, and need not exist.
        self.extras = [
            *filter(is_inside, (order.conditions.checkpoint_folder for order in orders)),
            *(path for order in orders for path in order.logs if self._is_beside_outputs(path)),
            *(spool.large_log(order.token) for order in orders),
            *filter(None, (order.value_file for order in orders)),
            *(
                order.transfers.extra_files.folder
                for order in orders
                if order.transfers.extra_files
            ),
        ]

    def _is_beside_outputs(self, log: str) -> bool:
        return is_inside(log) and {log, *folders_above(log)}.isdisjoint(self.outputs)

    @cached_property
    def inputs(self) -> dict[str, str]:
        """What goes to the node, with digests. A path whose digest is empty is sent each time."""
        found: dict[str, str] = {}
        for order in self.orders:
            if order.transfers.extra_files:
                found = dict.fromkeys(order.transfers.extra_files.arrivals(), "") | found
            found |= dict(order.transfers.own_files) | order.inputs
            found |= dict.fromkeys(
                (order.executable.function, *order.executable.attachments), IMMUTABLE
            )
            found[order.conditions.checkpoint_folder] = ""
        return {path: digest for path, digest in found.items() if is_inside(path)}

    @property
    def results(self) -> list[str]:
        """What may come back ahead of the receipts."""
        return [*outermost(self.outputs), *self.extras]

    @property
    def results_and_journal(self) -> list[str]:
        """All that comes back from an allocation that has ended. The journal is last."""
        return [*self.results, self.spool.log, self.spool.journal]


def outermost(paths: Iterable[str]) -> list[str]:
    """Leave out the paths that lie within another, as they travel with their folder."""
    unique = dict.fromkeys(paths)
    return [path for path in unique if not any(one in unique for one in folders_above(path))]

"""What a site's partitions give a job, and which of them a job goes to."""

from __future__ import annotations

import math
from collections.abc import Sequence

from msgspec import Struct, structs

from jobyard.model.resources import Bounds, Resources


class Partition(Struct, frozen=True, kw_only=True):
    """A queue of a site, within the user's own limits. An amount of 0 is not known."""

    name: str = ""
    nodes: tuple[Resources, ...] = ()  # for each size, what one job may have of how many nodes
    most_nodes: float = math.inf
    most_time: float = math.inf
    most_jobs: float = math.inf  # that the user may have queued or running
    serial_limits: frozenset[str] = frozenset()  # those under which no two jobs run at once
    most_core_memory: int = 0  # with more for each core, a job is given and billed more cores
    default_time: float = 0.0
    job_memory: int = 0  # a job that states no memory gets the largest of these three
    core_memory: int = 0
    gpu_memory: int = 0
    has_whole_nodes: bool = False  # a job is billed for all cores of its nodes
    is_implied: bool = True  # the site's options lead here, so that no one has to choose it
    is_preemptible: bool = False
    is_for_gpus: bool = False

    def default_memory(self, wanted: Resources) -> int:
        return max(self.job_memory, self.core_memory * wanted.cores, self.gpu_memory * wanted.gpus)

    def nodes_for(self, wanted: Resources) -> list[Resources]:
        return [
            node
            for node in self.nodes
            if wanted.cores <= node.cores
            and wanted.memory <= node.memory
            and wanted.gpus <= node.gpus
        ]

    def holds(self, wanted: Resources) -> bool:
        nodes = sum(node.nodes for node in self.nodes_for(wanted)) if self.nodes else math.inf
        return wanted.nodes <= min(nodes, self.most_nodes) and (wanted.time or 0) <= self.most_time

    def may_be_chosen_for(self, wanted: Resources) -> bool:
        """Whether a job may go here unasked: it loses no work, and leaves no GPU idle."""
        wastes_gpus = self.is_for_gpus and not wanted.gpus
        return self.is_implied or not (self.is_preemptible or wastes_gpus)


def choose(partitions: Sequence[Partition], wanted: Resources) -> Partition | None:
    """Choose the first partition that holds a job and may be chosen for it."""
    return next((p for p in partitions if p.holds(wanted) and p.may_be_chosen_for(wanted)), None)


def bounds(partitions: Sequence[Partition], wanted: Resources) -> Bounds:
    """Work out a job's defaults where it would go, and the most that it could be moved to."""
    if not (own := choose(partitions, wanted)):
        return Bounds()
    usable = [one for one in partitions if one.may_be_chosen_for(wanted)]
    least = structs.replace(wanted, memory=0)
    memories = [n.memory for one in usable if one.holds(least) for n in one.nodes_for(least)]
    most_time = max(p.most_time for p in usable if p.holds(structs.replace(wanted, time=None)))
    return Bounds(
        own.default_memory(wanted) or None,
        own.default_time or None,
        max(memories, default=None),
        most_time if most_time < math.inf else None,
    )

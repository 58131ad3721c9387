"""Take a job's outputs as up to date, for `--touch`."""

from __future__ import annotations

from collections.abc import Container

from jobyard.model.job import Job
from jobyard.model.records import JobRecord
from jobyard.plan.graph import Graph
from jobyard.plan.inventory import Inventory, never_seen


def take_as_done(
    job: Job, record: JobRecord | None, graph: Graph, inventory: Inventory, pending: Container[Job]
) -> str | None:
    """Record a job's existing outputs as its result.

    Returns why the job must run all the same, if it must.
    """
    if any(parent in pending for parent in job.parents):
        return "a job that it needs has no outputs"
    result = record.result if record else None
    recorded = {state.path: state for state in result.outputs} if result else {}
    outputs = []
    for path in job.outputs:
        if not (state := inventory.find(path, recorded.get(path))):
            if path not in graph.temporary:
                return f"output {path} is missing"
            inventory.absent.add(path)
        outputs.append(state or recorded.get(path) or never_seen(path, 0))
    ours = all(s.path in recorded and s.digest == recorded[s.path].digest for s in outputs)
    inventory.accept(job, tuple(outputs), result.token if result and ours else 0)
    if inventory.unsaved[job] == result:
        del inventory.unsaved[job]
    return None

"""Check, once every job is done, that nothing has changed behind the run's back."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec import Struct

from jobyard.control.planning import Plan
from jobyard.model.errors import abridge
from jobyard.model.files import STREAMED, is_url
from jobyard.model.job import Job
from jobyard.model.records import JobRecord, Result
from jobyard.plan.graph import Graph
from jobyard.system.observe import exists


class Changes(Struct):
    missing: list[str]  # targets
    changed: list[str]  # files that differ from what a finished job read or wrote

    def __bool__(self) -> bool:
        return bool(self.missing or self.changed)

    def __str__(self) -> str:
        lists = (self.missing, "deleted"), (self.changed, "changed")
        return ", and ".join(f"{abridge(paths)} was {how}" for paths, how in lists if paths)


def find_changes(plan: Plan, records: Mapping[str, JobRecord], earlier: Changes | None) -> Changes:
    """Compare the files with the results. What was missing `earlier` must be there by now.

    A source or an intermediate file that has gone is no change: the results are still true, and
    some commands use up their inputs. In a folder that is an input it is one, as a job may have
    read the folder without it.
    """
    graph, inventory = plan.graph, plan.inventory
    gone: list[str] = []
    changed: dict[str, None] = {}
    doubted: dict[Job, Result] = {}
    inventory.look_again()
    with inventory.fresh_view(graph.jobs):
        for path, made in inventory.made.items():
            if path in inventory.absent or is_url(path) or made.digest.startswith(STREAMED):
                continue
            if (found := inventory.find(path, made)) is None:
                gone.append(path)
            elif found.digest != made.digest:
                changed[path] = None
        for job in graph.jobs:
            if result := records[job.id].result if job.outputs else None:
                if result.fingerprint.own_files:
                    doubted[job] = result
                for path, digest in result.fingerprint.inputs.items():
                    state = None if is_url(path) else inventory.state_of(path)
                    if state and state.version != digest:
                        doubted[job] = result
        for job, result in doubted.items():
            changed |= dict.fromkeys(_changed_files(plan, job, result))
        changed |= dict.fromkeys(inventory.finder.replaced_programs())
        changed |= dict.fromkeys(_folders_lacking(set(gone), graph) if gone else ())
        missing = _targets_among(gone, graph) if gone else []
        missing += [p for p in earlier.missing if not exists(p, inventory.view)] if earlier else ()
    return Changes(list(dict.fromkeys(missing)), list(changed))


def _changed_files(plan: Plan, job: Job, result: Result) -> list[str]:
    """The inputs and own files that differ from the result's, unless the user has kept it so."""
    new, old = plan.inventory.fingerprint(job), result.fingerprint
    if result.kept and plan.assessor.lost_sources.loss(job, new, old):
        return []
    inputs = [path for path in new.inputs_changed_since(old) if plan.inventory.state_of(path)]
    used, own = old.own_files or {}, new.own_files or {}
    return inputs + [path for path in used if own.get(path, used[path]) != used[path]]


def _folders_lacking(gone: set[str], graph: Graph) -> list[str]:
    """List the folders that jobs read, and from which one of these outputs has gone."""
    folders = {found: name for inputs in graph.folders.values() for name, found in inputs.items()}
    return [name for found, name in folders.items() if not gone.isdisjoint(found.outputs.values())]


def _targets_among(paths: list[str], graph: Graph) -> list[str]:
    """Those that were asked for, or that serve to make no other file."""
    read: set[str] = set()
    # A Snakefile's jobs are all default ones, and its targets are what `rule all` reads.
    wanted = {path for path in graph.targets() if not graph.producers[path].rule.has_verdicts}
    for job in graph.jobs:
        (read if job.outputs else wanted).update(graph.outputs_read_by(job))
    return [p for p in paths if p not in graph.temporary and (p in wanted or p not in read)]

"""Lay out a job's buffer: its ledger entry, its copies, and the paths that the job sees."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Mapping
from typing import Final

from msgspec import Struct, structs
from msgspec.structs import replace

from jobyard.config.pools import choose_pool
from jobyard.model.buffer import BufferRequest, BufferTransfer, Persistent
from jobyard.model.errors import JobyardError, suggest
from jobyard.model.files import folders_above, mirrored
from jobyard.model.job import Job
from jobyard.model.order import Executable, Order
from jobyard.model.pool import Pool
from jobyard.model.pool_ledger import Entry, Owner, persistent_key, refusal_by
from jobyard.model.resources import Resources
from jobyard.pools.folder import Folder, root_of, varies_by_node
from jobyard.pools.ledger_file import LedgerFile
from jobyard.pools.staging import PERSISTENT_PREFIXES, SCRATCH_VARIABLES, Staging
from jobyard.pools.terms import pools_in_force
from jobyard.system.process_id import this_user

_VARIABLE: Final = re.compile(r"\$(?:\{([\w.-]+)\}|([\w.-]+))(?:/+|$)")


class BufferPaths(Struct):
    """What an attempt is told of its buffers."""

    staging: Staging
    job: Job
    scratch: str = ""
    buffers: tuple[tuple[str, str], ...] = ()

    def complete(self, order: Order) -> None:
        """Add the buffer to an order, with the variables that name it."""
        packed, on_node = self.staging.pack(), self.staging.pool.node_local
        order.transfers = replace(order.transfers, buffer=packed, on_node=on_node)
        variables = dict.fromkeys(SCRATCH_VARIABLES if self.scratch else (), self.scratch)
        for name, path in self.buffers:
            variables |= {prefix + _as_variable(name): path for prefix in PERSISTENT_PREFIXES}
        order.executable.environment = {**order.executable.environment, **variables}
        if self.scratch:  # it is not the worker's to delete
            order.conditions = replace(order.conditions, scratch="")
        if self.staging.repeats:
            order.executable = Executable(": stage out again")
            order.conditions = replace(order.conditions, checkpoint=None)
            order.on_exit = replace(order.on_exit, contested=False)


def pool_for(pools: Mapping[str, Pool], request: BufferRequest) -> Pool:
    if not request.pool and len(pools) > 1:
        keys = set(map(persistent_key, (*request.uses, *request.destroys)))
        for pool in pools.values() if keys else ():
            if not pool.node_local and keys & LedgerFile(root_of(pool)).read().entries.keys():
                return pool
    return choose_pool(pools, request.pool)


def check_buffer(job: Job, resources: Resources, site_options: object) -> None:
    """Refuse a job's request for a buffer if no state of any pool could satisfy it."""
    rule = job.rule
    try:
        request = rule.buffer_for(job, 0)
        if request is None:
            return
        pool = pool_for(pools_in_force(), request)
        if pool.node_local and (request.names or request.destroys):
            problem = f"a persistent buffer needs a shared pool, and {pool.name} is node-local"
            raise JobyardError(problem, "Choose another pool.")
        if pool.node_local and (resources.nodes > 1 or resources.components):
            problem = f"it has several nodes, and {pool.name} is node-local"
            raise JobyardError(problem, "Choose a shared pool.")
        for name in set(request.destroys) & set(request.names):
            problem = f"it needs the buffer {name}, which it destroys before it runs"
            raise JobyardError(problem, "Destroy it in a later job.")
        entry = entry_for(job, request, pool, resources, owner_for(request, pool, site_options))
        if refusal := refusal_by(pool, entry):
            remedy = "Ask for less, or change the pool's settings where `jobyard buffer list` says."
            raise JobyardError(f"{job.id} can never start: it {refusal}", remedy)
        staging_for(job, request, pool, entry)
    except JobyardError as error:
        raise error.at(rule.place_of(job)) from None


def owner_for(request: BufferRequest, pool: Pool, options: object) -> Owner:
    """Work out whose limits a buffer counts against. The site's `options` give the defaults."""
    account, partition, qos = (
        getattr(request, name) or getattr(options, name, "") for name in Owner.__struct_fields__[1:]
    )
    return Owner(this_user(), account or pool.account, partition, qos)


def entry_for(
    job: Job, request: BufferRequest, pool: Pool, resources: Resources, owner: Owner
) -> Entry:
    nodes = sum(part.nodes for part in (resources, *resources.components))
    return Entry(
        f"job-{os.urandom(8).hex()}",
        pool.rounded(request.size + request.per_node * nodes),
        owner,
        job=job.id,
        folder=os.getcwd(),
        uses=request.names,
        creates=request.creates,
        destroys=request.destroys,
        hurry=request.hurry,
    )


def entry_for_creating(new: Persistent, owner: Owner) -> Entry:
    """Make the entry for a buffer that a person creates, as if by a job that does nothing else."""
    return Entry(f"job-{os.urandom(8).hex()}", 0, owner, job=f"creating {new.name}", creates=(new,))


def staging_for(job: Job, request: BufferRequest, pool: Pool, entry: Entry) -> Staging:
    def inside(path: str) -> str:
        return f"{entry.key}/data/{_place_for(path)}"

    def named(end: str) -> str:
        return _in_pool(end, entry, request)

    inputs, outputs = (job.inputs, job.outputs) if entry.size else ((), ())
    for pattern in request.save:
        named(pattern)
    return Staging(
        pool,
        entry,
        (
            *(BufferTransfer(path, inside(path)) for path in inputs),
            *(
                BufferTransfer(os.path.expanduser(t.source), named(t.destination))
                for t in request.stage_in
            ),
        ),
        tuple(BufferTransfer(inside(path), path) for path in outputs),
        tuple(
            BufferTransfer(named(t.source), os.path.expanduser(t.destination))
            for t in request.stage_out
        ),
        request.save,
        tuple({posixpath.dirname(inside(path)) for path in outputs}),
    )


def shareable(job: Job, staging: Staging) -> list[str]:
    """List the inputs for which the job could do with links to another job's copy."""
    pool, paths = staging.pool, {*job.inputs, *job.outputs}
    if not (pool.node_local and pool.share_inputs and staging.entry.size) or pool.commands.create:
        return []  # what that command makes may be a file system of its own
    holders = {folder for path in paths for folder in folders_above(path)}
    apart = (path for path in dict.fromkeys(job.inputs) if paths.isdisjoint(folders_above(path)))
    return [path for path in apart if path not in holders]


def paths_for(job: Job, staging: Staging) -> BufferPaths:
    pool, entry = staging.pool, staging.entry
    root = "" if varies_by_node(pool) else root_of(pool)
    buffers = tuple((name, Folder(root, persistent_key(name)).data) for name in entry.uses)
    if not entry.size:
        return BufferPaths(staging, job, "", buffers)
    data = Folder(root, entry.key).data if root else staging.link
    inputs, outputs = (
        tuple(f"{data}/{_place_for(path)}" for path in paths) for paths in (job.inputs, job.outputs)
    )
    return BufferPaths(staging, structs.replace(job, inputs=inputs, outputs=outputs), data, buffers)


def _place_for(path: str) -> str:
    """Give a file its path inside the buffer, where /raw/a and raw/a must still be two files."""
    return "__root__/" * path.startswith("/") + mirrored(path)


def _in_pool(end: str, entry: Entry, request: BufferRequest) -> str:
    keys = dict.fromkeys(SCRATCH_VARIABLES if entry.size else (), entry.key) | {
        prefix + spelling: persistent_key(name)
        for name in request.names
        for spelling in (name, _as_variable(name))
        for prefix in PERSISTENT_PREFIXES
    }
    match = _VARIABLE.match(end)
    variable, rest = (
        (match[1] or match[2], end[match.end() :]) if match else ("JOBYARD_SCRATCH", end)
    )
    if variable not in keys:
        remedy = suggest(variable, keys) if match else "Give the job a buffer of its own."
        raise JobyardError(f"'{end}' is in a buffer that the job does not have", remedy)
    if rest.startswith("/") or ".." in rest.split("/"):
        raise JobyardError(f"'{end}' is not inside a buffer", "Give a path relative to it.")
    return posixpath.normpath(f"{keys[variable]}/data/{rest}") + "/" * rest.endswith("/")


def _as_variable(name: str) -> str:
    return re.sub(r"\W", "_", name)

"""Turn a job's request into a staging, and show the job its files where the buffer has them."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Final

from msgspec import Struct, structs

from jobyard.buffers.folder import Folder, root_of, varies_by_node
from jobyard.buffers.ledger_file import LedgerFile
from jobyard.buffers.staging import PERSISTENT_PREFIXES, SCRATCH_VARIABLES, Staging
from jobyard.buffers.upkeep import this_user
from jobyard.formats.pool_settings import choose_pool, read_pools
from jobyard.model.buffer import BufferRequest, Persistent, Transfer
from jobyard.model.errors import JobyardError, suggest
from jobyard.model.files import mirrored
from jobyard.model.job import Job
from jobyard.model.messages import Order
from jobyard.model.pool import Pool
from jobyard.model.pool_ledger import Entry, Owner, persistent_key, refusal_by
from jobyard.model.resources import Resources

if TYPE_CHECKING:
    from jobyard.control.sites.site_settings import SiteSettings

_VARIABLE: Final = re.compile(r"\$(?:\{([\w.-]+)\}|([\w.-]+))(?:/+|$)")


class Lodging(Struct):
    """What an attempt is told of its buffers."""

    staging: Staging
    job: Job
    scratch: str = ""
    buffers: tuple[tuple[str, str], ...] = ()

    def complete(self, order: Order) -> None:
        order.staging, order.on_node = self.staging.pack(), self.staging.pool.node_local
        variables = dict.fromkeys(SCRATCH_VARIABLES if self.scratch else (), self.scratch)
        for name, path in self.buffers:
            variables |= {prefix + _as_variable(name): path for prefix in PERSISTENT_PREFIXES}
        order.environment = {**order.environment, **variables}
        if self.scratch:
            order.scratch = ""  # it is not the worker's to delete
        if self.staging.repeats:
            order.command, order.function, order.argument = ": stage out again", "", b""
            order.checkpoint, order.contested, order.launcher, order.gist = None, False, (), ""


def pool_for(pools: Mapping[str, Pool], request: BufferRequest) -> Pool:
    if not request.pool and len(pools) > 1:
        keys = set(map(persistent_key, (*request.uses, *request.destroys)))
        for pool in pools.values() if keys else ():
            if not pool.node_local and keys & LedgerFile(root_of(pool)).read().entries.keys():
                return pool
    return choose_pool(pools, request.pool)


def check_buffer(job: Job, resources: Resources, site: SiteSettings | None) -> None:
    """Raises for a request that no state of any pool would make right."""
    rule = job.rule
    try:
        request = rule.buffer_for(job, 0)
        if request is None:
            return
        pool = pool_for(read_pools(), request)
        if pool.node_local and (request.names or request.destroys):
            problem = f"a persistent buffer needs a shared pool, and {pool.name} is node-local"
            raise JobyardError(problem, "Choose another pool.")
        if pool.node_local and (resources.nodes > 1 or resources.components):
            problem = f"it has several nodes, and {pool.name} is node-local"
            raise JobyardError(problem, "Choose a shared pool.")
        for name in set(request.destroys) & set(request.names):
            problem = f"it needs the buffer {name}, which it destroys before it runs"
            raise JobyardError(problem, "Destroy it in a later job.")
        entry = entry_for(job, request, pool, resources, owner_for(job, request, pool, site))
        if refusal := refusal_by(pool, entry):
            remedy = "Ask for less, choose another pool, or change its settings in jobyard.toml."
            raise JobyardError(f"{job.id} can never start: it {refusal}", remedy)
        staging_for(job, request, pool, entry)
    except JobyardError as error:
        raise error.at(rule.place_of(job)) from None


def owner_for(job: Job, request: BufferRequest, pool: Pool, site: SiteSettings | None) -> Owner:
    options = site.for_rule(job.rule.name)[1] if site else None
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
    """A buffer that a person makes is made as by a job that does nothing else."""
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
            *(Transfer(path, inside(path)) for path in inputs),
            *(
                Transfer(os.path.expanduser(t.source), named(t.destination))
                for t in request.stage_in
            ),
        ),
        tuple(Transfer(inside(path), path) for path in outputs),
        tuple(
            Transfer(named(t.source), os.path.expanduser(t.destination)) for t in request.stage_out
        ),
        request.save,
        tuple({posixpath.dirname(inside(path)) for path in outputs}),
    )


def lodging_for(job: Job, staging: Staging) -> Lodging:
    pool, entry = staging.pool, staging.entry
    root = "" if varies_by_node(pool) else root_of(pool)
    buffers = tuple((name, Folder(root, persistent_key(name)).data) for name in entry.uses)
    if not entry.size:
        return Lodging(staging, job, "", buffers)
    data = Folder(root, entry.key).data if root else staging.link
    inputs, outputs = (
        tuple(f"{data}/{_place_for(path)}" for path in paths) for paths in (job.inputs, job.outputs)
    )
    return Lodging(staging, structs.replace(job, inputs=inputs, outputs=outputs), data, buffers)


def _place_for(path: str) -> str:
    """In the buffer, where /raw/a and raw/a must still be two files."""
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

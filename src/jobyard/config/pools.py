"""`[pools.NAME]` tables, as users write them."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping

from jobyard.config.settings import read_settings
from jobyard.model.errors import JobyardError, suggest
from jobyard.model.pool import Pool, SiteCommands
from jobyard.model.tables import Table, read_table

_EXAMPLE = 'Add [pools.NAME] to jobyard.toml, with path = "/fast/disk" and capacity = "1T".'
_POSITIVE = (
    *("capacity", "granularity", "ahead", "transfers", "threads", "sweep_interval"),
    *("validate_timeout", "stage_in_timeout", "stage_out_timeout", "other_timeout"),
)


def read_pools() -> dict[str, Pool]:
    tables = read_settings().pools
    pools = {name: _read_pool(name, table) for name, table in tables.items()}
    if len(defaults := [name for name in pools if pools[name].default]) > 1:
        problem = f"the pools '{defaults[0]}' and '{defaults[1]}' are both the default"
        raise JobyardError(problem, "Keep one.", tables[defaults[1]].place_of("default"))
    return pools


def choose_pool(pools: Mapping[str, Pool], name: str | None) -> Pool:
    """The pool of this name; or with no name, the default or the only one."""
    if not pools:
        raise JobyardError("a buffer needs a pool, and none is defined", _EXAMPLE)
    if name:
        if name not in pools:
            raise JobyardError(f"there is no pool '{name}'", suggest(name, pools))
        return pools[name]
    for pool in pools.values():
        if pool.default or len(pools) == 1:
            return pool
    remedy = f"Name one of {', '.join(pools)}, or give one default = true."
    raise JobyardError("there are several pools, and none is the default", remedy)


def _read_pool(name: str, table: Table) -> Pool:
    capacity = next((key for key in table if key.lower() == "capacity"), "")
    file = os.path.realpath(table.place_of(capacity).rpartition(":")[0])
    known = {"name": name, "defined_in": file, "read_at": time.time()}
    given = Table({**table, **known}, table.place, table.places)
    if isinstance(commands := given.get("commands"), Table):
        given["commands"] = read_table(commands, SiteCommands)
    pool = read_table(given, Pool)

    def refuse(key: str, problem: str, remedy: str) -> JobyardError:
        return JobyardError(f"{key} {problem}", remedy, table.place_of(key))

    for key in _POSITIVE:
        if not getattr(pool, key) > 0:
            raise refuse(key, f"cannot be {getattr(pool, key):g}", "Give more than 0.")
    if not pool.path.strip() or "://" in pool.path or "\0" in pool.path:
        raise refuse("path", f"cannot be {pool.path!r}", "Give a folder.")
    if pool.granularity > pool.capacity:
        raise refuse("granularity", "is more than the capacity", "Give less.")
    if pool.allow_users and pool.deny_users:
        raise refuse("deny_users", "cannot go with allow_users", "Keep one.")
    return pool

"""Keep a pool's capacity and limits in its ledger, so that all who use it have the same.

They come from the first settings that use the pool, and follow the edits of that file. Those of
the folder's owner, or of root, replace another user's.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable

from msgspec import structs

from jobyard.config.pools import read_pools
from jobyard.model.errors import JobyardError
from jobyard.model.pool import Pool, Terms
from jobyard.model.pool_ledger import Ledger, StatedTerms
from jobyard.pools.folder import root_of
from jobyard.pools.ledger_file import LedgerFile
from jobyard.system import fresh
from jobyard.system.process_id import this_user


def under_its_terms(pool: Pool, ledger: Ledger) -> Pool:
    """Return the pool with the terms that hold. Ours go into the ledger, if we have the say."""
    stated = ledger.terms
    if not stated or _has_the_say(pool, stated):
        ledger.terms = StatedTerms(_terms_of(pool), this_user(), pool.defined_in, pool.read_at)
        return pool
    return structs.replace(pool, **structs.asdict(stated.terms))


def pools_in_force(notice: Callable[[str], None] = lambda _: None) -> dict[str, Pool]:
    """Read the pools' settings, and give each shared one the terms that hold. Changes nothing."""
    pools = read_pools()
    for name, own in pools.items():
        with contextlib.suppress(JobyardError, OSError):  # its first use says what is wrong
            ledger = Ledger() if own.node_local else LedgerFile(root_of(own)).read()
            pools[name] = under_its_terms(own, ledger)
            if (stated := ledger.terms) and (differing := _differences(own, pools[name])):
                notice(
                    f"The pool {name} has its own {' and '.join(differing)}, which {stated.user} "
                    f"has set in {stated.file}. Yours does not count."
                )
    return pools


def _has_the_say(pool: Pool, stated: StatedTerms) -> bool:
    if pool.read_at <= stated.since:  # a long run must not undo a later edit
        return False
    if stated.user != this_user():
        return _owns_folder(pool)
    if stated.file == pool.defined_in:
        return stated.terms != _terms_of(pool)
    return not fresh.exists(stated.file)


def _owns_folder(pool: Pool) -> bool:
    with contextlib.suppress(OSError):
        return os.getuid() in (0, os.stat(root_of(pool)).st_uid)
    return False


def _terms_of(pool: Pool) -> Terms:
    return Terms(**{name: getattr(pool, name) for name in Terms.__struct_fields__})


def _differences(one: Pool, other: Pool) -> list[str]:
    return [name for name in Terms.__struct_fields__ if getattr(one, name) != getattr(other, name)]

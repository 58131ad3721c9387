"""The shared cache, as settings and orders know it."""

from __future__ import annotations

from msgspec import Struct

from jobyard.model.provenance import Origin


class CacheSettings(Struct, frozen=True, omit_defaults=True):
    location: str = ""  # a folder or a URL
    size: int | None = None  # the limit, in bytes
    software_size: int | None = None  # that of the cache of environments and images


class CacheUse(Struct, frozen=True, omit_defaults=True):
    """What an attempt has to do with the cache: it copies an `entry`, or its result becomes one."""

    settings: CacheSettings
    key: str
    origin: Origin
    entry: str = ""

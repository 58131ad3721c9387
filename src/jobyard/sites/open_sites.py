"""The sites that one controller has open."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from msgspec.json import encode

from jobyard.model.job import LOCAL
from jobyard.model.tables import Table
from jobyard.sites.allocations import Allocation
from jobyard.sites.context import SiteContext
from jobyard.sites.local_site import LocalSite
from jobyard.sites.site import Site
from jobyard.system.digests import hash_bytes

if TYPE_CHECKING:  # a local run does not pay for importing these
    from jobyard.sites.batch_site import BatchSite
    from jobyard.sites.pilot_channel import PilotChannel
    from jobyard.sites.settings import SiteSettings


class OpenSites(dict[str, Site]):
    """The sites by name. There are none until `open`."""

    def __init__(self, context: SiteContext) -> None:
        self.batch: dict[str, BatchSite] = {}  # all but this machine
        self._context = context
        self._closing = contextlib.ExitStack()
        self._has_taken_back = False
        self._main = LOCAL

    def open(self, wanted: Mapping[str, SiteSettings], main: str, *, offline: bool) -> None:
        """Open this machine, the wanted sites, and those on which an earlier run has left jobs."""
        context, self._main = self._context, main
        self[LOCAL] = LocalSite(context)
        inherited = {one.record.site for one in context.allocations.mine()} - {LOCAL}
        if offline or not (wanted or inherited):
            return
        from jobyard.sites.connection import with_inherited

        stored = context.store.site_tables(inherited)
        for settings in with_inherited(wanted, inherited, stored).values():
            self._add(settings)

    def open_for_client(self, name: str, options: Mapping[str, Any], rule: str) -> str:
        """Find or open a site with these options for a client's rule, and return its name.

        If the open site of that name has others, this one gets a suffix.
        """
        if name == LOCAL:
            return name
        from jobyard.sites.settings import SiteSettings

        wanted = SiteSettings(name, Table(options))
        for other, site in self.batch.items():
            if other.partition("@")[0] == name and site.client.settings.is_like(wanted, rule):
                return other
        table = Table(wanted.table_for(rule))
        while wanted.name in self:
            wanted = SiteSettings(f"{name}@{hash_bytes(encode([wanted.name, table]))[:6]}", table)
        self._add(wanted)
        return wanted.name

    def _add(self, settings: SiteSettings) -> None:
        from jobyard.sites.batch_client import BatchClient
        from jobyard.sites.batch_site import BatchSite
        from jobyard.sites.connection import Connection

        context, name, channel = self._context, settings.name, self._channel
        connection = Connection(settings)
        self._closing.callback(connection.close)
        client = BatchClient(connection, context)
        context.scheduler.add_site(name, settings.common.max_queued)
        self[name] = self.batch[name] = BatchSite(client, channel)

    @cached_property
    def _channel(self) -> PilotChannel:
        from jobyard.sites.pilot_channel import PilotChannel

        context = self._context
        channel = PilotChannel(context.wake, context.notice, self._main, context.store.gated)
        self._closing.callback(lambda: channel.close(for_good=not context.allocations))
        return channel

    @property
    def tables(self) -> dict[str, dict[str, Any]]:
        """Each site's options, to store for a run that inherits its jobs."""
        return {name: dict(site.client.settings.table) for name, site in self.batch.items()}

    @property
    def storages(self) -> dict[str, str]:
        """The prefix in an object store of each site that has one."""
        prefixes = {name: site.client.staging.storage for name, site in self.batch.items()}
        return {name: prefix for name, prefix in prefixes.items() if prefix}

    def stop(self, allocation: Allocation, token: int, *, at_once: bool = False) -> None:
        if (
            allocation.is_mine
            and not allocation.is_over
            and (site := self.get(allocation.record.site))
        ):
            site.stop(allocation, token, at_once=at_once)

    def take_back(self) -> None:
        """Take back what has not started of a run that has halted, and store why."""
        if not self._has_taken_back:
            self._has_taken_back = True
            self.wind_down(keeps_pilots=self._context.scheduler.shares.has_clients)
            self._context.store.change_run(note=self._context.scheduler.halted)

    def wind_down(self, *, keeps_pilots: bool = False) -> None:
        for site in self.values():
            site.take_back()
        for batch in self.batch.values():
            batch.keep_pilots(keeps_pilots)

    def close(self) -> None:
        for site in self.values():
            site.close()
        self._closing.close()

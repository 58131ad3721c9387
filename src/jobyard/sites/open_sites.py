"""The sites that one controller has open."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, Final

from msgspec.json import encode

from jobyard.model.errors import JobyardError
from jobyard.model.job import LOCAL
from jobyard.model.tables import Table
from jobyard.schedule.task import StopAttempt
from jobyard.sites.allocations import Allocation
from jobyard.sites.context import SiteContext
from jobyard.sites.local_site import LocalSite
from jobyard.sites.site import Site
from jobyard.system.digests import hash_bytes

if TYPE_CHECKING:  # a local run does not pay for importing these
    from jobyard.sites.batch_site import BatchSite
    from jobyard.sites.pilot_channel import PilotChannel
    from jobyard.sites.settings import SiteSettings

_TRY_AGAIN: Final = 60.0  # seconds between tries to open a site, unless it has a `poll`


class OpenSites(dict[str, Site]):
    """The sites by name. There are none until `open`."""

    def __init__(self, context: SiteContext) -> None:
        self.batch: dict[str, BatchSite] = {}  # all but this machine
        self.unreachable: dict[str, SiteSettings] = {}  # those that have only clients' jobs
        self._next_try = 0.0
        self._context = context
        self._closing = contextlib.ExitStack()
        self._has_taken_back = False
        self._main = LOCAL
        self._wanted: set[str] = set()

    def open(
        self, wanted: Mapping[str, SiteSettings], main: str, *, offline: bool, serves: bool
    ) -> None:
        """Open this machine, the wanted sites, and those on which an earlier run has left jobs."""
        context, self._main, self._wanted = self._context, main, set(wanted)
        self[LOCAL] = LocalSite(context)
        inherited = {one.record.site for one in context.allocations.mine()} - {LOCAL}
        if offline or not (wanted or inherited):
            return
        from jobyard.sites.connection import with_inherited

        stored = context.store.site_tables(inherited)
        for settings in with_inherited(wanted, inherited, stored).values():
            try:
                self._add(settings)
            except JobyardError as error:
                if not serves or settings.name in wanted or self._has_a_runs_jobs(settings.name):
                    raise
                self.unreachable[settings.name] = settings
                self._put_off(settings)
                context.notice(f"The jobs on {settings.name} are left alone, as {error.problem}.")

    def try_again(self) -> None:
        """Open the unreachable sites that answer by now, and stop what was to be stopped there."""
        if time.monotonic() < self._next_try:
            return
        scheduler = self._context.scheduler
        for name, settings in list(self.unreachable.items()):
            try:
                self._add(settings)
            except JobyardError:
                self._put_off(settings)
            else:
                del self.unreachable[name]
                tasks = (task for task in scheduler.in_flight if task.site == name)
                scheduler.instructions += (StopAttempt(t) for t in tasks if t.record.intent)

    def _put_off(self, settings: SiteSettings) -> None:
        self._next_try = time.monotonic() + float(settings.common.poll or _TRY_AGAIN)

    def _has_a_runs_jobs(self, name: str) -> bool:
        durable = {run.number for run in self._context.store.latest_runs() if run.is_durable}
        here = (one for one in self._context.allocations.mine() if one.record.site == name)
        return any(attempt.run not in durable for one in here for attempt in one.attempts.values())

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
        while wanted.name in self or wanted.name in self.unreachable:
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

    def are_caught_up(self) -> bool:
        return all(site.is_caught_up for site in self.values())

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
        for name, batch in self.batch.items():
            # Workers that a person has started for a killed run await that run, not this one.
            is_for_another = batch.has_only_joining_workers and name not in self._wanted
            batch.keep_pilots(keeps_pilots or is_for_another)

    def close(self) -> None:
        for site in self.values():
            site.close()
        self._closing.close()

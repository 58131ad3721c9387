"""Reach a site: its transport, its back end, and whether it sees our files."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping
from hashlib import sha256
from typing import Any, Final

from msgspec.structs import asdict

from jobyard.backends.base import Backend, Unavailable
from jobyard.backends.commands import safe_name
from jobyard.backends.transport import LocalTransport, NoAnswer, Transport
from jobyard.config.settings import read_settings
from jobyard.model.errors import JobyardError
from jobyard.model.files import STATE_FOLDER
from jobyard.model.tables import Table
from jobyard.sites.settings import SiteSettings, site_table
from jobyard.sites.staging import SiteStaging, SshStaging
from jobyard.store.state_folder import close_to_others, stored_id

_MAKE_FOLDER: Final = f"""
mkdir -p -- "$1/{STATE_FOLDER}" && cd -- "$1" || exit
chmod go= {STATE_FOLDER}; pwd
"""


def with_inherited(
    wanted: Mapping[str, SiteSettings], inherited: Iterable[str], stored: Mapping[str, Any]
) -> dict[str, SiteSettings]:
    """Add the sites on which an earlier run has left jobs."""
    sites = dict(wanted)
    for name in inherited:
        if name not in stored:  # the store was lost
            plain = name.partition("@")[0]  # see `OpenSites.open_for_client`
            like = sites.get(plain) or SiteSettings(plain, site_table(plain, read_settings().sites))
            sites[name] = like if name == plain else SiteSettings(name, Table(like.table_for("")))
            continue
        old = SiteSettings(name, Table(stored[name]))
        new = sites.setdefault(name, old)
        before, now = (asdict(one.options) | asdict(one.common) for one in (old, new))
        for key in "backend", "host", "cluster", "shared_files", "remote_folder", "storage":
            if before.get(key) != now.get(key):
                raise JobyardError(
                    f"the site '{name}' has a new {key}, but jobs are still out on the old one",
                    "Change it back, or end them with `jobyard cancel --all`.",
                )
    return sites


class Connection:
    def __init__(self, settings: SiteSettings) -> None:
        self.settings = settings
        common = settings.common
        self.transport: Transport = LocalTransport()
        if common.host:
            from jobyard.backends.ssh_transport import SshTransport

            self.transport = SshTransport(common.host, common.ssh_config or None)
        self.backend: Backend[Any] = settings.backend_class(settings.options, self.transport)
        self.backend.storage = common.storage

    def open(self) -> SiteStaging:
        """Check the site, and choose how its files travel. Raises `Unavailable` if it is silent."""
        try:
            self.backend.check()
            if self.settings.common.storage:
                return self._storage_staging()
            self.backend.check_folder(os.getcwd())
            return SiteStaging() if self._shares_files() else self._remote_staging()
        except NoAnswer as error:
            raise Unavailable(str(error)) from None
        except JobyardError as error:
            raise JobyardError(
                f"site '{self.settings.name}': {error.problem}", error.remedy
            ) from None

    def close(self) -> None:
        self.backend.close()
        self.transport.close()

    def _shares_files(self) -> bool:
        common = self.settings.common
        if not common.host or common.shared_files is not None:
            return not common.host or bool(common.shared_files)
        probe = os.path.abspath(f"{STATE_FOLDER}/probe-{os.urandom(6).hex()}")
        with open(probe, "w"):
            pass
        try:  # a file that we have just made, and that the other side may also write
            return not self.transport.run(["test", "-w", probe]).status
        finally:
            os.unlink(probe)

    def _storage_staging(self) -> SiteStaging:
        from jobyard.sites.storage_staging import StorageStaging

        if self.backend.carries_files:
            raise JobyardError("it copies files itself", "Leave out storage, or turn that off.")
        common = self.settings.common
        url = f"{common.storage.rstrip('/')}/{_folder_name()}"
        if url.startswith("file://"):  # it gets a copy of each order
            with contextlib.suppress(OSError):  # its first use says what is wrong
                os.makedirs(folder := url.removeprefix("file://"), exist_ok=True)
                close_to_others(folder)
        return StorageStaging(url, common.source)

    def _remote_staging(self) -> SiteStaging:
        from jobyard.backends.ssh_transport import SshTransport

        assert isinstance(self.transport, SshTransport)
        common = self.settings.common
        parent = common.remote_folder or "~/.local/state/jobyard/runs"
        folder = f"{parent.removeprefix('~/')}/{_folder_name()}"
        reply = self.transport.run(["sh", "-c", _MAKE_FOLDER, "sh", folder])
        if reply.status:
            problem = f"cannot make {folder} on {common.host}: {reply.stderr.strip()}"
            raise JobyardError(
                problem, "Set remote_folder to one that you and the nodes can write."
            )
        return SshStaging(self.transport, reply.stdout.rstrip("\n"))


def _folder_name() -> str:
    """Name this folder on a site by a stored id, as a laptop's name changes with its network."""
    mark = sha256(stored_id(f"{STATE_FOLDER}/id").encode() + os.getcwdb()).hexdigest()[:10]
    return f"{safe_name(os.path.basename(os.getcwd()))}-{mark}"

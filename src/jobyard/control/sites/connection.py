"""Reach a site: its transport, its back end, and whether it sees our files."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from hashlib import sha256
from typing import Any

from jobyard.backends.base import Backend, Unavailable
from jobyard.backends.commands import safe_name
from jobyard.backends.transport import LocalTransport, NoAnswer, Transport
from jobyard.control.sites.site_settings import SiteSettings, site_table
from jobyard.control.sites.staging import RemoteStaging, Staging
from jobyard.formats.settings import read_settings
from jobyard.model.errors import JobyardError
from jobyard.model.files import STATE_FOLDER
from jobyard.model.records import Run
from jobyard.model.tables import Table


def with_inherited(
    wanted: Mapping[str, SiteSettings], inherited: Iterable[str], last: Run | None
) -> dict[str, SiteSettings]:
    """Add the sites on which an earlier run has left jobs."""
    sites = dict(wanted)
    for name in inherited:
        if not last or name not in last.sites:  # the store was lost
            sites[name] = sites.get(name) or SiteSettings(
                name, site_table(name, read_settings().sites)
            )
            continue
        old = SiteSettings(name, Table(last.sites[name]))
        new = sites.setdefault(name, old)
        for key in "backend", "host", "shared_files", "remote_folder", "storage":
            if getattr(old.common, key) != getattr(new.common, key):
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

    def open(self) -> Staging:
        """Asks the system. Raises `Unavailable` if it does not answer."""
        try:
            self.backend.check()
            if self.settings.common.storage:
                return self._storage_staging()
            self.backend.check_folder(os.getcwd())
            return Staging() if self._shares_files() else self._remote_staging()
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

    def _storage_staging(self) -> Staging:
        from jobyard.control.sites.storage_staging import StorageStaging

        if self.backend.carries_files:
            raise JobyardError("it copies files itself", "Leave out storage, or turn that off.")
        common = self.settings.common
        return StorageStaging(f"{common.storage.rstrip('/')}/{_folder_name()}", common.source)

    def _remote_staging(self) -> Staging:
        from jobyard.backends.ssh_transport import SshTransport

        assert isinstance(self.transport, SshTransport)
        common = self.settings.common
        parent = common.remote_folder or "~/.local/state/jobyard/runs"
        folder = f"{parent.removeprefix('~/')}/{_folder_name()}"
        reply = self.transport.run(
            ["sh", "-c", 'mkdir -p -- "$1" && cd -- "$1" && pwd', "sh", folder]
        )
        if reply.status:
            problem = f"cannot make {folder} on {common.host}: {reply.stderr.strip()}"
            raise JobyardError(
                problem, "Set remote_folder to one that you and the nodes can write."
            )
        return RemoteStaging(self.transport, reply.stdout.rstrip("\n"))


def _folder_name() -> str:
    return f"{safe_name(os.path.basename(os.getcwd()))}-{_folder_id()}"


def _folder_id() -> str:
    """Kept in the state folder, because a laptop's name changes with its network."""
    path = f"{STATE_FOLDER}/id"
    if not os.path.exists(path) or not os.path.getsize(path):
        with open(path, "w") as file:
            file.write(os.urandom(16).hex())
    with open(path, "rb") as file:
        return sha256(file.read() + os.getcwdb()).hexdigest()[:10]

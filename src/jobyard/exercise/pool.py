"""Ask a site what it has."""

from __future__ import annotations

import contextlib

from msgspec import Struct

from jobyard.backends.base import Node, Unavailable
from jobyard.backends.local import LocalBackend, LocalOptions
from jobyard.backends.transport import LocalTransport, NoAnswer
from jobyard.exercise.sampling import BY_NODE, resources_of
from jobyard.model.errors import JobyardError
from jobyard.sites.connection import Connection
from jobyard.sites.settings import SiteSettings


class PoolSnapshot(Struct):
    resources: dict[str, list[Node]]
    attribute: str = ""  # the one that groups the nodes, as the site spells it


def survey(site: SiteSettings | None, by: str) -> PoolSnapshot:
    if site is None:
        return PoolSnapshot(
            resources_of(LocalBackend(LocalOptions(), LocalTransport()).survey().nodes, "", "")
        )
    if not site.backend_class.places_jobs:
        problem = f"the site '{site.name}' cannot send a job to a chosen node"
        raise JobyardError(problem, f"`jobyard doctor --on {site.name}` tries it with one job.")
    asked = "" if by.lower() in BY_NODE else by
    with contextlib.closing(Connection(site)) as connection:
        backend = connection.backend
        try:
            backend.check()
            nodes = backend.nodes_for(site.options, asked)
        except (Unavailable, NoAnswer) as error:
            problem = f"the site '{site.name}' does not answer: {error}"
            raise JobyardError(problem, "Check that it is up, and try again.") from None
    usual = backend.resource_attribute
    if not (resources := resources_of(nodes, by, usual)):
        problem = (
            f"no node of '{site.name}' has '{by}'" if nodes else f"'{site.name}' lists no node"
        )
        raise JobyardError(problem, f"`jobyard sites {site.name}` shows what it has.")
    names = (name for node in nodes for name, _ in node.attributes)
    wanted = (by or usual).lower()
    return PoolSnapshot(resources, next((name for name in names if name.lower() == wanted), ""))

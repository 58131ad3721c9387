"""`jobyard sites` and `jobyard doctor`."""

from __future__ import annotations

import contextlib
from collections import Counter
from typing import Final

import click
from msgspec import Struct

from jobyard.backends.base import Node, Survey, Unavailable
from jobyard.backends.local import LocalBackend, LocalOptions
from jobyard.backends.registry import detected_backends
from jobyard.backends.transport import LocalTransport
from jobyard.cli import console
from jobyard.cli.common import folder_option, json_option, read_site_options
from jobyard.cli.progress import Lines
from jobyard.config.settings import read_settings
from jobyard.control.options import Options
from jobyard.control.site_choice import sites_of
from jobyard.model.errors import JobyardError
from jobyard.model.job import LOCAL, Blueprint
from jobyard.model.tables import Table
from jobyard.model.units import format_size, parse_duration
from jobyard.sites.connection import Connection
from jobyard.sites.settings import SiteSettings, site_table

_COLOURS: Final = {"ok": "green", "warning": "yellow", "failed": "red"}


class SiteStatus(Struct):
    name: str
    backend: str
    nodes: tuple[Node, ...] = ()
    waiting: int | None = None
    running: int | None = None
    error: str | None = None


@click.command()
@click.argument("names", nargs=-1, metavar="[SITE]...")
@folder_option
@json_option
def sites(names: tuple[str, ...], as_json: bool) -> int:
    """Show each site's nodes, and how many jobs wait and run there.

    Without names: this machine, the sites of jobyard.toml, and schedulers found on the PATH.
    """
    tables = read_settings().sites
    wanted = names or dict.fromkeys([LOCAL, *tables, *detected_backends()])
    found = [
        status_of(name, None if name == LOCAL else site_table(name, tables)) for name in wanted
    ]
    if as_json:
        console.print_json({"sites": found})
    else:
        header = "site", "back end", "nodes", "cores", "waiting", "running", "state"
        console.print_table(header, map(_row, found), "  rrrr")
        for site in found if names else ():
            _print_nodes(site.nodes)
    return int(any(site.error for site in found))


def status_of(name: str, table: Table | None) -> SiteStatus:
    if table is None:
        survey = LocalBackend(LocalOptions(), LocalTransport()).survey()
        return SiteStatus(name, LOCAL, survey.nodes)
    settings = SiteSettings(name, table)
    with contextlib.closing(Connection(settings)) as connection:
        try:
            connection.backend.check()
            survey, error = connection.backend.survey(), None
        except (Unavailable, JobyardError) as failure:
            survey, error = Survey(), getattr(failure, "problem", str(failure))
    return SiteStatus(
        name, settings.common.backend, survey.nodes, survey.waiting, survey.running, error
    )


def _row(site: SiteStatus) -> tuple[object, ...]:
    usable = [node for node in site.nodes if node.usable]
    states = console.describe_counts(Counter(node.state for node in site.nodes).items())
    return (
        site.name,
        site.backend,
        f"{len(usable):,}/{len(site.nodes):,}" if site.nodes else "-",
        f"{sum(node.cores for node in usable):,}" if site.nodes else "-",
        *("-" if number is None else f"{number:,}" for number in (site.waiting, site.running)),
        site.error or states,
    )


def _print_nodes(nodes: tuple[Node, ...]) -> None:
    if nodes:
        console.say()
        rows = ((n.name, n.state, n.cores, format_size(n.memory), n.gpus) for n in nodes)
        console.print_table(("node", "state", "cores", "memory", "gpus"), rows, "  rrr")


@click.command()
@folder_option
@click.option("--on", default=LOCAL, metavar="SITE", help="The site to try.  [default: local]")
@click.option("-o", "site_options", multiple=True, metavar="KEY=VALUE", help="Set a site option.")
@click.option("--timeout", default="10m", metavar="TIME", help="For it to start.  [default: 10m]")
@json_option
def doctor(on: str, site_options: tuple[str, ...], timeout: str, as_json: bool) -> int:
    """Run one tiny job on a site, and report what works."""
    from jobyard.exercise.doctor import examine

    options = Options(on=on, pilots="off", site_options=read_site_options(site_options))
    site = sites_of(Blueprint(), read_settings().sites, options).get(on)
    site = site and site.for_any_folder()
    findings = examine(site, options, parse_duration(timeout), _NoticesOnly(quiet=True))
    if as_json:
        console.print_json({"site": on, "checks": findings})
    for one in () if as_json else findings:
        status = console.styled(f"{one.status:<7}", _COLOURS[one.status])
        click.echo(f"{status}  {one.check:<12}  {console.printable(one.detail)}")
    return int(any(one.status == "failed" for one in findings))


class _NoticesOnly(Lines):
    def write(self, text: str) -> None:
        pass

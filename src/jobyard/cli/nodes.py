"""`jobyard nodes`."""

from __future__ import annotations

import time
from typing import Final

import click

from jobyard.cli import console
from jobyard.cli.common import folder_option, json_option
from jobyard.config.settings import read_settings
from jobyard.formats.node_names import read_node_names
from jobyard.model.errors import JobyardError, abridge, suggest
from jobyard.model.job import LOCAL
from jobyard.model.standing import Fact, NodeFinding
from jobyard.schedule.periodic import moment
from jobyard.sites import node_standing
from jobyard.sites.node_standing import NodeStanding
from jobyard.sites.settings import site_table

_DECISIONS: Final = {
    "exclude": (NodeFinding.EXCLUDED, "No job goes to {} until `jobyard nodes admit` or `reset`."),
    "admit": (
        NodeFinding.ADMITTED,
        "Jobs go to {}, whatever fails there, until `jobyard nodes reset`.",
    ),
    "reset": (NodeFinding.RESET, "All that was known of {} is forgotten."),
}


@click.command()
@click.argument("words", nargs=-1, metavar="[exclude|admit|reset NODE...]")
@folder_option
@click.option("--on", metavar="SITE", help="The site.  [default: all; to decide, the last run's]")
@click.option("--reason", default="", metavar="TEXT", help="Why, for whoever looks later.")
@click.option("--all", "everything", is_flag=True, help="Also ask the site for its other nodes.")
@json_option
def nodes(
    words: tuple[str, ...], on: str | None, reason: str, everything: bool, as_json: bool
) -> int:
    """Show which nodes are kept clear of work and why, or decide that yourself.

    Nothing automatic undoes `exclude` or `admit`. `reset` forgets the decision and the evidence.
    """
    from jobyard.store.node_facts import sites_with_facts

    if on and on not in sites_with_facts():
        site_table(on, read_settings().sites)
    if words:
        on = _decide(words[0].lower(), words[1:], on, reason)
        if not as_json:
            return 0
    found = node_standing.standings([on] if on else None)
    if everything:
        site = on or _usual_site(())
        known = {one.node for one in found if one.site == site}
        found += (NodeStanding(site, name) for name in _names(site) if name not in known)
    if as_json:
        console.print_json({"nodes": found})
    else:
        _print(found)
    return 0


def _decide(verb: str, words: tuple[str, ...], on: str | None, reason: str) -> str:
    if verb not in _DECISIONS:
        raise JobyardError(f"unknown decision '{verb}'", suggest(verb, _DECISIONS))
    names = read_node_names(" ".join(words))
    if not names:
        raise JobyardError("no node is named", f"Write `jobyard nodes {verb} NODE --on SITE`.")
    site, (finding, said) = on or _usual_site(names), _DECISIONS[verb]
    if finding is NodeFinding.EXCLUDED and site == LOCAL:
        said = "Sweeps leave out {}. Local runs have no other node, so they still use it."
    elif finding is NodeFinding.EXCLUDED:
        _check_exclusion(site, names)
    node_standing.record(site, [Fact(name, finding, time.time(), detail=reason) for name in names])
    console.warn(said.format(f"{abridge(names)} of {site}"))
    return site


def _check_exclusion(site: str, names: tuple[str, ...]) -> None:
    """Warn of names that the site does not list.

    It is no error: a node may be away today, and a site may need options to be asked.
    """
    try:
        known = _names(site)
    except JobyardError:
        return
    for name in names if known else ():
        if name not in known:
            console.warn(f"{site} lists no node '{name}' now. {suggest(name, known)}")


def _names(site: str) -> list[str]:
    from jobyard.cli.sites import status_of

    status = status_of(site, None if site == LOCAL else site_table(site, read_settings().sites))
    if status.error:
        raise JobyardError(f"cannot list the nodes of '{site}': {status.error}")
    return [node.name for node in status.nodes]


def _usual_site(names: tuple[str, ...]) -> str:
    """The site that has a record of these nodes, or else that of the last run in this folder."""
    from jobyard.queries.view import StateView

    sites = {one.site for one in node_standing.standings() if one.node in names}
    if len(sites) == 1:
        return sites.pop()
    with StateView.open() as view:
        if view.run and view.run.on != LOCAL:
            return view.run.on
    raise JobyardError("it is not plain which site is meant", "Name it with --on SITE.")


def _print(found: list[NodeStanding]) -> None:
    if not found:
        console.say("Nothing is known against any node.")
        return
    rows = (
        (n.site, n.node, n.standing, moment(n.since) if n.since else "", n.reason) for n in found
    )
    console.print_table(("site", "node", "standing", "since", "reason"), rows)
    for one in found:
        if any(node_standing.describe(fact) != one.reason for fact in one.evidence):
            console.say(f"\nEvidence against {one.node}:")
            for fact in one.evidence:
                console.say(f"  {moment(fact.time)}  {node_standing.describe(fact)}")

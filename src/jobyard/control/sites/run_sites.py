"""Which sites a run uses."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from msgspec import structs

from jobyard.control.options import Options
from jobyard.model.errors import JobyardError, suggest
from jobyard.model.job import LOCAL, NOTHING, Blueprint
from jobyard.model.tables import Table

if TYPE_CHECKING:
    from jobyard.control.sites.site_settings import SiteSettings


def sites_of(
    blueprint: Blueprint, tables: Mapping[str, Table], options: Options
) -> dict[str, SiteSettings]:
    """The settings of each site other than this machine. Asks no system."""
    rules = {*blueprint.rules, *(job.rule for job in blueprint.jobs)}
    wanted = {options.on: ""} | {rule.site: rule.place for rule in rules if rule.site}
    wanted.pop(LOCAL, None)
    if options.on == LOCAL and options.site_options:
        raise JobyardError("-o sets an option of a site, and this run has none", "Add --on SITE.")
    if not wanted:
        return {}
    from jobyard.control.sites.site_settings import SiteSettings, site_table

    sites = {}
    for name, place in wanted.items():
        table = site_table(name, tables, place)
        if name == options.on:
            places = {key: f"-o {key}" for key in options.site_options}
            table = table.overridden_by(Table(options.site_options, "", places))
        if pilots := "off" if options.submit_all else options.pilots:
            table = table.overridden_by(Table({"pilots": pilots}, "", {"pilots": "--pilots"}))
        sites[name] = SiteSettings(name, table)
    return sites


def fit_rules(blueprint: Blueprint, options: Options) -> None:
    """Tell each rule where it will run, and take the site options that it brings."""
    known = {name: structs.asdict(site.options) for name, site in options.sites.items()}
    for rule in dict.fromkeys([*blueprint.rules, *(job.rule for job in blueprint.jobs)]):
        if (site := options.sites.get(rule.site or options.on)) is None:
            rule.fit_site(LOCAL, NOTHING)
        elif (own := rule.fit_site(site.common.backend, known[site.name])) is not None:
            overridden = options.site_options if site.name == options.on else ()
            site.add_rule(rule.name, Table(own, rule.place), overridden)
        if site and rule.software:
            from jobyard.control.software.builds import fit_software

            fit_software(rule, rule.software, site)


def unknown_rules(blueprint: Blueprint, sites: Mapping[str, SiteSettings]) -> list[str]:
    """Only a warning, because one site file may serve several workflows."""
    names = {rule.name for rule in (*blueprint.rules, *(job.rule for job in blueprint.jobs))}
    return [
        f"The site '{site.name}' has options for a rule '{rule}' that this workflow lacks. "
        + suggest(rule, sorted(names)[:10_000])
        for site in sites.values()
        for rule in site.rules
        if rule not in names
    ]

"""Which sites a run uses."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from msgspec import structs

from jobyard.control.options import Options
from jobyard.model.errors import JobyardError, near_miss
from jobyard.model.job import LOCAL, NOTHING, Blueprint
from jobyard.model.tables import Table

if TYPE_CHECKING:
    from jobyard.sites.settings import SiteSettings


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
    from jobyard.sites.settings import SiteSettings, site_table

    sites = {}
    for name, place in wanted.items():
        table = site_table(name, tables, place)
        typed = options.site_options if name == options.on else {}
        flags = Table(typed, "", {key: f"-o {key}" for key in typed})
        if pilots := "off" if options.submit_all else options.pilots:
            flags = flags.overridden_by(Table({"pilots": pilots}, "", {"pilots": "--pilots"}))
        site = SiteSettings(name, table.overridden_by(flags), typed)
        if name == options.on and blueprint.site_options:
            known = structs.asdict(site.common) | structs.asdict(site.options)
            own = Table(blueprint.site_options(site.common.backend, known), blueprint.place)
            site = SiteSettings(name, table.overridden_by(own).overridden_by(flags), typed)
        sites[name] = site
    return sites


def fit_rules(blueprint: Blueprint, options: Options) -> None:
    """Tell each rule where it will run, and take the site options that it brings."""
    known = {name: structs.asdict(site.options) for name, site in options.sites.items()}
    for rule in dict.fromkeys([*blueprint.rules, *(job.rule for job in blueprint.jobs)]):
        if (site := options.sites.get(rule.site or options.on)) is None:
            rule.fit_site(LOCAL, NOTHING)
        elif (own := rule.fit_site(site.common.backend, known[site.name])) is not None:
            alone = not own or rule.needs_allocation
            site.add_rule(rule.name, Table(own, rule.place), site.typed, alone=alone)
        if site and rule.software:
            from jobyard.control.software.builds import fit_software

            fit_software(rule, rule.software, site)


def unknown_rules(blueprint: Blueprint, sites: Mapping[str, SiteSettings]) -> list[str]:
    """Warn of options for rules of other workflows, and refuse those for a mistyped rule."""
    from jobyard.sites.settings import rule_tables

    names = {rule.name for rule in (*blueprint.rules, *(job.rule for job in blueprint.jobs))}
    warnings = []
    for site in sites.values():
        tables = rule_tables(site.table)
        for rule in sorted(tables.keys() - names):
            problem = f"'{site.name}' has options for a rule '{rule}' that this workflow lacks"
            if meant := near_miss(rule, sorted(names - tables.keys())[:10_000]):
                table = f'[sites.{site.name}.rules."{meant}"]'
                remedy = f"Did you mean '{meant}'? If not, add an empty {table}."
                raise JobyardError(f"the site {problem}", remedy, tables[rule].place)
            warnings.append(f"The site {problem}.")
    return warnings

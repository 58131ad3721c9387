"""The keywords of `Executor` and of its `options`, as users write them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Final

from msgspec import structs

from jobyard.config import policy, resources
from jobyard.config.settings import read_settings
from jobyard.formats import rule_settings
from jobyard.formats.pickling import dumps
from jobyard.model.errors import JobyardError, suggest
from jobyard.model.job import LOCAL
from jobyard.model.policy import Policy
from jobyard.model.queue import QueuedRule
from jobyard.model.tables import Table

_KEYWORDS: Final = frozenset(
    {"on", "site_options", "cache", "priority", "resources", *resources.READERS, *policy.READERS}
)


def read_options(options: Mapping[str, Any]) -> QueuedRule:
    """Give what calls with these options have in common, as a rule that is yet to be named."""
    for keyword in options.keys() - _KEYWORDS:
        remedy = suggest(rule_settings.ELSEWHERE.get(keyword, keyword), sorted(_KEYWORDS))
        raise JobyardError(f"'{keyword}' is not an option of an Executor", remedy)
    rule = QueuedRule("", options.get("on") or LOCAL)
    rule.resources = resources.read_resources(rule_settings.take_resources(dict(options)))
    rule.priority = rule_settings.read_priority(options.get("priority")) or 0
    if own := policy.read_policy({key: options[key] for key in options.keys() & policy.READERS}):
        whole = Policy().overridden_by(read_settings().policy).overridden_by(own)
        rule = structs.replace(rule, pickled_policy=dumps(whole))
    if rule.site != LOCAL:
        from jobyard.sites.settings import SiteSettings, site_table

        table = site_table(rule.site, read_settings().sites)
        rule.site_options = {**table, **(options.get("site_options") or {})}
        SiteSettings(rule.site, Table(rule.site_options))  # which checks them
    elif options.get("site_options") and not options.get("on"):
        raise JobyardError("site_options are for a site, and none is named", 'Add on="SITE".')
    return rule

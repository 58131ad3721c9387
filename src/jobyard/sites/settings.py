"""A site's options: those that every site has, and those of its back end."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct, structs

from jobyard.backends.base import Backend
from jobyard.backends.registry import backend_class, backend_names
from jobyard.backends.transport import LocalTransport
from jobyard.model.errors import JobyardError, suggest
from jobyard.model.job import NOTHING
from jobyard.model.resources import Resources
from jobyard.model.tables import Duration, Size, Table, read_table

MOST_PILOTS = 100  # for `auto`


class PerRule(Struct, frozen=True, kw_only=True):
    preamble: tuple[str, ...] = ()
    job_name: str = "{job}"
    python: str = ""
    alone: bool = False


class Common(PerRule, frozen=True, kw_only=True):
    backend: str
    host: str = ""
    ssh_config: str = ""
    shared_files: bool | None = None
    remote_folder: str = ""
    storage: str = ""
    source: tuple[str, ...] | None = None
    max_queued: int = 1000
    submit_rate: float | None = None
    poll: Duration | None = None
    pilots: int | str = "auto"
    pilot_cores: int = 8
    pilot_memory: Size = Size(0)
    pilot_gpus: int = 0
    pilot_time: Duration | None = None
    pilot_idle: Duration = Duration(60)
    pilot_wait: Duration = Duration(600)
    controller_time: Duration | None = None
    controller_memory: Size = Size(0)
    node_health: bool = True
    probe_after: Duration = Duration(600)
    listen: str = ""
    port: int = 0


class SiteSettings:
    def __init__(self, name: str, table: Table, typed: Iterable[str] = ()) -> None:
        """The options in `typed` come from the command line, and win over a workflow's own."""
        self.name = name
        self.typed = tuple(typed)
        self.table = table
        plain = _without_rules(table)
        given = next((str(v) for key, v in plain.items() if key.lower() == "backend"), name)
        try:
            self.backend_class: type[Backend[Any]] = backend_class(given.lower())
        except JobyardError as error:
            raise error.at(table.place_of("backend")) from None
        self._plain = Table({"backend": given.lower()}, table.place).overridden_by(plain)
        self.common, self.options = self._read(self._plain)
        durations = "poll", "pilot_time", "pilot_wait", "controller_time"
        for key in "max_queued", "submit_rate", "pilot_cores", *durations:
            if (value := getattr(self.common, key)) is not None and not value > 0:
                raise JobyardError(
                    f"{key} cannot be {value}", "Give more than 0.", table.place_of(key)
                )
        try:
            self.most_pilots = most_pilots(self.common.pilots)
        except JobyardError as error:
            raise error.at(table.place_of("pilots")) from None
        if not self.most_pilots and not self.backend_class.takes_submissions:
            raise JobyardError(f"the site '{name}' has only pilots", "Leave out --pilots off.")
        if self.common.backend == "local":
            problem = f"the site '{name}' cannot have the local back end"
            raise JobyardError(problem, "Use --on local, with -j and --memory.", table.place)
        self._check_storage()
        self._rule_tables = rule_tables(table)  # with those that rules bring
        self.rules = {rule: self._read_rule(own) for rule, own in rule_tables(table).items()}

    @property
    def is_direct(self) -> bool:
        """Whether it takes submissions from this machine, and its nodes see this folder."""
        if self.common.host or self.common.storage or not self.backend_class.takes_submissions:
            return False
        return not self.backend_class(self.options, LocalTransport()).carries_files

    def for_any_folder(self) -> SiteSettings:
        """The same site, for a run in a folder other than this one."""
        if not self.common.ssh_config:
            return self
        absolute = os.path.abspath(os.path.expanduser(self.common.ssh_config))
        return SiteSettings(self.name, self.table.overridden_by(Table({"ssh_config": absolute})))

    def add_rule(
        self, rule: str, own: Table, overridden: Iterable[str], *, alone: bool = True
    ) -> None:
        """Give a rule its own options, less those `overridden`. The site's table for it wins."""
        table = self._own_table(rule, own, overridden)
        self._rule_tables[rule] = table.overridden_by(Table({"alone": True})) if alone else table
        self.rules[rule] = self._read_rule(self._rule_tables[rule])

    def table_for(self, rule: str) -> dict[str, Any]:
        """The options of a site that would do the same for this rule, under any name."""
        own = {"rules": {rule: dict(self._rule_tables[rule])}} if rule in self._rule_tables else {}
        return {**self._plain, **own}

    def is_like(self, other: SiteSettings, rule: str) -> bool:
        """Whether the two would do the same for this rule's jobs."""
        is_same = (self.common, self.options) == (other.common, other.options)
        return is_same and self.rules.get(rule) == other.rules.get(rule)

    def for_rule(self, rule: str, own: Mapping[str, Any] = NOTHING) -> tuple[PerRule, Struct]:
        """A rule's options, or those of one of its jobs that has its `own`."""
        if own:
            return self._read_rule(self._own_table(rule, Table(own), self.typed))
        return self.rules.get(rule) or (self.common, self.options)

    def check_request(
        self, rule: str, resources: Resources, own: Mapping[str, Any] = NOTHING
    ) -> None:
        """Refuse resources that the site cannot be asked for, without contacting it."""
        options = self.for_rule(rule, own)[1]
        if resources.pin and not self.backend_class.places_jobs:
            raise JobyardError("this site cannot send a job to a chosen node", "Use another site.")
        backend = self.backend_class(self.options, LocalTransport())
        backend.storage = self.common.storage
        backend.check_request(resources, options)

    def _check_storage(self) -> None:
        storage, place = self.common.storage, self.table.place_of("storage")
        if not storage and self.backend_class.needs_storage:
            problem = f"the site '{self.name}' needs an object store"
            raise JobyardError(problem, 'Set storage = "s3://BUCKET/PREFIX".', place)
        if storage and not re.fullmatch(r"[a-z][a-z0-9+]*://[^*?\[\]]+", storage):
            remedy = "Write s3://BUCKET/PREFIX, without wildcards."
            raise JobyardError(f"storage cannot be '{storage}'", remedy, place)
        if storage and (self.common.host or not self.backend_class.takes_submissions):
            remedy = "It is for sites that take submissions from this machine, without `host`."
            raise JobyardError(f"the site '{self.name}' cannot have storage", remedy, place)

    def _own_table(self, rule: str, own: Table, overridden: Iterable[str]) -> Table:
        beaten = set(map(_name, overridden))
        kept = Table({key: value for key, value in own.items() if key not in beaten}, own.place)
        return kept.overridden_by(rule_tables(self.table).get(rule, Table()))

    def _read_rule(self, own: Table) -> tuple[PerRule, Struct]:
        for key in own:
            if _name(key) in set(Common.__struct_fields__) - set(PerRule.__struct_fields__):
                remedy = "Set it for the whole site, or give the rule a site of its own."
                raise JobyardError(f"{key} cannot differ by rule", remedy, own.place_of(key))
        return self._read(self._plain.overridden_by(own))

    def _read(self, table: Table) -> tuple[Common, Struct]:
        kinds = Common, self.backend_class.options_type
        fields = [name for one in kinds for name in one.__struct_fields__]
        for key in table:
            if _name(key) not in fields:
                problem = f"the site '{self.name}' has no option '{key}'"
                raise JobyardError(problem, suggest(key, [*fields, "rules"]), table.place_of(key))
        common, options = (read_table(_only(table, one), one) for one in kinds)
        assert isinstance(common, Common)
        try:
            common.job_name.format(job="", rule="", project="")
        except (LookupError, ValueError, AttributeError):
            problem, remedy = "job_name has a bad placeholder", "Use {job}, {rule} or {project}."
            raise JobyardError(problem, remedy, table.place_of("job_name")) from None
        return structs.replace(common, backend=common.backend.lower()), options


def most_pilots(setting: int | str) -> int:
    word = str(setting).strip().lower()
    if word not in ("auto", "off") and not (word.isdecimal() and len(word) < 9):
        raise JobyardError(f"pilots cannot be {setting!r}", "Give auto, off or a number.")
    return {"auto": MOST_PILOTS, "off": 0}.get(word) or (int(word) if word.isdecimal() else 0)


def site_table(name: str, tables: Mapping[str, Table], place: str = "") -> Table:
    if name in tables:
        return tables[name]
    if name not in (names := backend_names()):
        remedy = f"{suggest(name, [*tables, *names])} A site of your own is a [sites.NAME] table."
        raise JobyardError(f"there is no site '{name}'", remedy, place)
    return Table()


def rule_tables(table: Table) -> dict[str, Table]:
    rules = table.get("rules", {})
    if not isinstance(rules, Mapping) or not all(isinstance(r, Mapping) for r in rules.values()):
        remedy = "Write [sites.SITE.rules.RULE] above each rule's options."
        raise JobyardError("rules must hold a table for each rule", remedy, table.place_of("rules"))
    return {
        rule: own if isinstance(own, Table) else Table(own, table.place_of("rules"))
        for rule, own in rules.items()
    }


def _without_rules(table: Table) -> Table:
    return Table({k: v for k, v in table.items() if k != "rules"}, table.place, table.places)


def _only(table: Table, kind: type[Struct]) -> Table:
    values = {key: value for key, value in table.items() if _name(key) in kind.__struct_fields__}
    return Table(values, table.place, table.places)


def _name(key: str) -> str:
    return key.lower().replace("-", "_")

"""The site options that a profile and a Snakefile's resources stand for."""

from __future__ import annotations

from collections.abc import Mapping
from statistics import mode
from typing import Any, Final

from jobyard.formats.snakemake import cluster_generic, slurm
from jobyard.formats.snakemake.engine import Snakefile
from jobyard.formats.snakemake.facts import JobFacts
from jobyard.formats.snakemake.resources import Budget, threads_of
from jobyard.model.errors import JobyardError
from jobyard.model.job import NOTHING
from jobyard.model.resources import Resources
from jobyard.model.units import MIB
from jobyard.system.text import warn

Options = Mapping[str, Any]

_SAME: Final = {"max_jobs_per_second": "submit_rate", "seconds_between_status_checks": "poll"}


class SiteRequests:
    """Gives options at three levels: for the site, then for each rule, then for each job."""

    def __init__(self, snakefile: Snakefile, budget: Budget) -> None:
        self._snakefile = snakefile
        self._given = snakefile.given
        self._budget = budget
        self._site: Options = NOTHING  # as it is without the profile
        self._rules: dict[str, Options] = {}
        self._by_job: set[str] = set()  # the rules whose jobs have options of their own
        self._job_script = ""  # with cluster-generic

    def for_site(self, backend: str, site: Options) -> Options:
        self._site, given = site, self._given
        options: dict[str, Any] = {}
        if most := self._budget.most_jobs:
            options["max_queued"] = min(most, site["max_queued"])
            if str(site["pilots"]) == "off":  # then each job has a place in the queue
                self._budget.most_jobs = 0
        if rate := given.get("max_jobs_per_timespan"):
            options["submit_rate"] = rate.max_jobs / rate.timespan
        options |= {option: given[name] for name, option in _SAME.items() if given.get(name)}
        if command := given.get("precommand"):
            options["preamble"] = (*site["preamble"], command)
        rules = [(name, place) for name, place, local in self._snakefile.rules() if not local]
        if backend == "slurm":
            options |= self._for_slurm(rules)
        elif backend == "cluster" and cluster_generic.applies(given, site):
            options |= cluster_generic.site_options(given, site)
            self._job_script = cluster_generic.job_script(given)
            self._by_job.update(name for name, _ in rules)
        return options

    def for_rule(self, name: str, site: Options) -> Options | None:
        """A rule's options, where they differ from the site's; see `Rule.fit_site`."""
        if name in self._by_job:
            return {}
        own = self._rules.get(name, NOTHING)
        return {key: value for key, value in own.items() if value != site.get(key)} or None

    def for_job(self, step: JobFacts, attempt: int, resources: Resources) -> Options:
        if step.rule not in self._by_job:
            return NOTHING
        values = self._snakefile.resources(step, attempt)
        if self._job_script:
            return self._for_cluster_generic(step, values, resources)
        if self._choose_partition and not values.get("slurm_partition"):
            values["slurm_partition"] = self._choose_partition(values)
        options = slurm.options_for(values, values, self._given, self._site)
        if options.pop("cluster", self._cluster) != self._cluster:
            raise JobyardError("its cluster differs by job", "Give all rules the same one.")
        return options | slurm.layout_options(values, resources)

    def _for_slurm(self, rules: list[tuple[str, str]]) -> Options:
        """Work out each rule's options. The site gets the usual value of those that all state."""
        given = self._given
        self._choose_partition = slurm.partition_chooser(given)
        for name, place in rules:
            values, varying = self._snakefile.rule_resources(name)
            names = values.keys() | varying
            for unknown in sorted(one for one in names - slurm.DECIDING if one[:6] == "slurm_"):
                warn(place, f"the resource {unknown} has no effect, as under Snakemake.")
            try:
                self._rules[name] = slurm.options_for(values, names, given, self._site)
                if (
                    varying & slurm.DECIDING
                    or slurm.has_own_layout(dict.fromkeys(varying & {"gpu"}, 1) | values)
                    or (self._choose_partition and not values.get("slurm_partition"))
                ):
                    self._by_job.add(name)
            except JobyardError as error:
                raise error.at(place) from None
        each = list(self._rules.values())
        stated = [key for key in (each[0] if each else ()) if all(key in one for one in each)]
        options = {key: mode(one[key] for one in each) for key in stated}
        self._cluster = options.get("cluster")
        if prefix := given.get("slurm_jobname_prefix"):
            options["job_name"] = f"{prefix}_{self._site['job_name']}"
        if given.get("slurm_status_command") == "squeue":
            options["accounting"] = False
        return options

    def _for_cluster_generic(self, step: JobFacts, values: Options, asked: Resources) -> Options:
        """Fill in the submit command with what is `asked`, which for a group is the sum."""
        amounts = {"_cores": threads_of(values, asked.cores)}
        if asked.memory and "mem_mb_per_cpu" not in values:
            amounts["mem_mb"] = asked.memory // MIB
        if asked.time:
            amounts["runtime"] = round(asked.time / 60)
        template = self._given["cluster_generic_submit_cmd"]
        command, properties = self._snakefile.submit_command(step, template, {**values, **amounts})
        folder = self._snakefile.folder
        return cluster_generic.job_options(command, self._job_script, properties, folder)

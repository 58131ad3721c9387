"""Refuse, with the arithmetic, a pipeline or a group that can never fit on one node."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from jobyard.control.options import Options
from jobyard.control.planning import Plan, capacity_for, foreseen_resources
from jobyard.model.errors import JobyardError, abridge
from jobyard.model.job import LOCAL, NOTHING, Job
from jobyard.model.resources import Resources, describe_amount
from jobyard.model.units import format_size
from jobyard.schedule.stages import stages_of


def check_fit(
    plan: Plan, options: Options, largest_nodes: Mapping[str, Resources | None] = NOTHING
) -> None:
    """Refuse jobs that must share a node and need more than the run, or their site's node, has."""
    run = capacity_for(options).amounts()
    for site, title, jobs in _sharers(plan, options):
        needs = {job: foreseen_resources(plan, job) for job in jobs}
        for job, one in needs.items():
            if one.nodes > 1 or one.components:
                problem = f"{job.id} needs several nodes, but {title} on one"
                raise JobyardError(problem, "Let it run by itself.", job.rule.place_of(job))
        limits = {
            name: (run.get(name, 0), "the run") for o in needs.values() for name, _ in o.named
        }
        if site == LOCAL:
            limits |= {name: (run[name], "the run") for name in ("cores", "memory", "gpus")}
        elif node := largest_nodes.get(site):
            amounts = node.amounts().items()
            limits |= {name: (n, f"the largest node of {site}") for name, n in amounts if n}
        for stage in stages_of(jobs, plan.graph.pipelines):
            _check_stage(title, {job: needs[job].amounts() for job in stage}, limits)


def _sharers(plan: Plan, options: Options) -> Iterator[tuple[str, str, list[Job]]]:
    pipelines, groups = {}, dict[tuple[str, str], list[Job]]()
    for job in plan.assessment.pending:
        site = job.rule.site or options.on
        if pipeline := plan.graph.pipelines.get(job):
            pipelines[pipeline] = site
        if job.rule.group and site != LOCAL and options.sites[site].backend_class.takes_submissions:
            groups.setdefault((site, job.rule.group_of(job)), []).extend(pipeline or [job])
    for pipeline, site in pipelines.items():
        yield site, "jobs that pipes connect run together", list(pipeline)
    for (site, name), jobs in groups.items():
        yield site, f"the jobs of the group '{name}' run together", jobs


def _check_stage(
    title: str, needs: Mapping[Job, Mapping[str, int]], limits: Mapping[str, tuple[int, str]]
) -> None:
    for name, (most, owner) in limits.items():
        parts = {job: amounts[name] for job, amounts in needs.items() if amounts.get(name)}
        if (total := sum(parts.values())) > most:
            show = format_size if name == "memory" else str
            terms = [f"{show(amount)} for {job.id}" for job, amount in parts.items()]
            first = next(iter(parts))
            raise JobyardError(
                f"{title}, and need {' + '.join(terms) if len(terms) < 9 else abridge(terms)} = "
                f"{describe_amount(name, total)}, but {owner} has {describe_amount(name, most)}",
                "Ask for less, give the run more, or let them run apart.",
                first.rule.place_of(first),
            )

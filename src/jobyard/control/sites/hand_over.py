"""`--submit-all`: give a whole graph to a scheduler, with its own dependencies."""

from __future__ import annotations

from jobyard.control.controller import Controller
from jobyard.control.execution import Execution
from jobyard.control.sites.batch_site import BatchSite
from jobyard.model.errors import JobyardError
from jobyard.model.messages import Parent
from jobyard.model.records import IN_FLIGHT, State
from jobyard.schedule import overrides
from jobyard.schedule.ready import withdraw
from jobyard.schedule.task import Task


def check_site(controller: Controller, name: str) -> None:
    site = controller.sites[name]
    remedy = "Leave it out, and use --detach to keep the controller running in the background."
    if not isinstance(site, BatchSite):
        raise JobyardError("--submit-all needs a scheduler", "Name one with --on.")
    if not site.backend.has_dependencies:
        raise JobyardError(
            f"--submit-all needs dependencies between jobs, and '{name}' has none", remedy
        )
    if site.terms.sandbox:
        raise JobyardError(f"--submit-all needs the nodes of '{name}' to see this folder", remedy)


def hand_over(controller: Controller, execution: Execution) -> None:
    """What only a controller can start stays waiting, with all that depends on it."""
    scheduler, books = controller.scheduler, controller.books
    sites = [site for site in controller.sites.values() if isinstance(site, BatchSite)]
    able = {site.name for site in sites if site.backend.has_dependencies and not site.terms.sandbox}
    for task in list(scheduler.tasks.values()):
        if task.record.state is not State.WAITING or task.site not in able or task.stray:
            continue
        if any(job.rule.buffer for job in (task.job, *task.job.parents)):
            continue
        unfinished = [
            parent
            for job in task.job.parents
            if (parent := scheduler.tasks.get(job.id)) and parent.record.state is not State.DONE
        ]
        if (
            task.band
            or task.resources.named
            or not (task.ticket or _can_follow(task, unfinished, execution))
        ):
            continue
        resources = task.resources
        if not task.ticket and task.record.overrides:
            resources = overrides.applied(task.record, resources, resources)
        if unfinished and not task.reason:
            task.reason = f"it is handed out with {unfinished[0].job.id}, which reruns"
        withdraw(task)
        scheduler.resume(task, task.site, resources, ())
        task.record.attempts += 1
        attempts = [books.open[parent.record.token] for parent in unfinished]
        controller.start(
            task, tuple(Parent(a.order.job, a.order.token, a.allocation) for a in attempts)
        )
    controller.dispatches = False
    controller.pump(lambda: bool(scheduler.halted) or not any(site.is_submitting for site in sites))
    controller.dispatches = True


def _can_follow(task: Task, parents: list[Task], execution: Execution) -> bool:
    """Its parents' receipts must be all that it needs to know."""
    return (
        0 < len(parents) == task.blockers
        and task.policy.not_before is None
        and not task.job.provisional
        and not execution.plan.inventory.absent_producers(task.job).keys()
        - {p.job for p in parents}
        and all(
            parent.record.state in IN_FLIGHT
            and parent.site == task.site
            and not parent.policy.on_exit
            for parent in parents
        )
    )

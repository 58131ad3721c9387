"""`--submit-all`: give a whole graph to a scheduler, with its own dependencies."""

from __future__ import annotations

from jobyard.control.controller import Controller
from jobyard.control.execution import Execution
from jobyard.model.errors import JobyardError
from jobyard.model.order import Parent
from jobyard.model.records import IN_FLIGHT, State
from jobyard.schedule.task import Task


def check_site(controller: Controller, name: str) -> None:
    remedy = "Leave it out, and use --detach to keep the controller running in the background."
    if not (site := controller.sites.batch.get(name)):
        raise JobyardError("--submit-all needs a scheduler", "Name one with --on.")
    if not site.client.backend.has_dependencies:
        raise JobyardError(
            f"--submit-all needs dependencies between jobs, and '{name}' has none", remedy
        )
    if site.client.job_settings.sandbox:
        raise JobyardError(f"--submit-all needs the nodes of '{name}' to see this folder", remedy)


def hand_over(controller: Controller, execution: Execution) -> None:
    """Submit every job that needs no controller. The rest stay waiting, with their dependants."""
    scheduler, open_attempts = controller.scheduler, controller.attempts.open
    sites = controller.sites.batch.values()
    clients = (site.client for site in sites)
    able = {c.name for c in clients if c.backend.has_dependencies and not c.job_settings.sandbox}
    if execution.is_busy:
        controller.run_until(lambda: not execution.is_busy, dispatches=False)
    for task in list(scheduler.tasks.values()):
        if task.record.state is not State.WAITING or task.site not in able or not task.is_own:
            continue
        if any(job.rule.buffer for job in (task.job, *task.job.parents)):
            continue
        unfinished = [
            parent
            for job in task.job.parents
            if (parent := scheduler.tasks.get(job.id)) and parent.record.state is not State.DONE
        ]
        if (
            task.group
            or task.resources.named
            or not (task.ticket or _can_follow(task, unfinished, execution))
        ):
            continue
        if unfinished and not task.reason:
            task.reason = f"it is handed out with {unfinished[0].job.id}, which reruns"
        scheduler.hand_over(task)
        attempts = [open_attempts[parent.record.token] for parent in unfinished]
        controller.start(
            task, tuple(Parent(a.order.job, a.order.token, a.allocation) for a in attempts)
        )
    controller.run_until(
        lambda: bool(scheduler.halted) or not any(site.is_submitting for site in sites),
        dispatches=False,
    )


def _can_follow(task: Task, parents: list[Task], execution: Execution) -> bool:
    """Whether its parents' receipts are all that a job needs to know."""
    return (
        0 < len(parents) == task.blockers
        and task.policy.not_before is None
        and not task.job.provisional
        and not execution.plan.graph.reads_indirectly(task.job)
        and not execution.plan.inventory.absent_producers(task.job).keys()
        - {p.job for p in parents}
        and all(
            parent.record.state in IN_FLIGHT
            and parent.site == task.site
            and not parent.policy.on_exit
            for parent in parents
        )
    )

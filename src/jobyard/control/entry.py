"""Get a run its controller: take the folder's lease, join its holder, or wait for a turn."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Final

from jobyard.control.controller import Controller
from jobyard.control.options import Options, Reporter
from jobyard.control.planning import capacity_for
from jobyard.model.job import Blueprint
from jobyard.model.policy import Policy
from jobyard.model.records import RunKind
from jobyard.plan.graph import Graph
from jobyard.store.lease import Lease, LeaseBusy
from jobyard.system.process_id import this_user

if TYPE_CHECKING:
    from jobyard.notify.notifier import Notifier

_LOOK_AGAIN: Final = 0.1  # seconds between looks at the lease, at first
_SLOWEST: Final = 5.0
_WORTH_SAYING: Final = 1.0  # seconds of waiting


@contextlib.contextmanager
def enter_folder(
    blueprint: Blueprint,
    graph: Graph,
    options: Options,
    policy: Policy,
    reporter: Reporter,
    notifier: Notifier | None,
) -> Iterator[Controller]:
    began, said, obstacle, has_watched = time.monotonic(), "", "", False
    with contextlib.ExitStack() as stack, contextlib.ExitStack() as waiting:
        while True:
            why = ""
            if not (holder := Lease.holder()) or not (holder.is_local or has_watched):
                has_watched = True  # only that tells whether a holder on another machine lives
                try:
                    capacity = capacity_for(options)
                    opening = Controller.open(capacity, options, reporter, notifier, serves=True)
                    controller = stack.enter_context(opening)
                    break
                except LeaseBusy as error:
                    why = f"{error.problem}. {error.remedy}"
            if (holder := Lease.holder()) and (user := Lease.holder_user()) != this_user():
                why = f"{user} has a run in this folder."
            elif holder and not obstacle:
                # A run that is alone in its folder does not pay for importing these.
                from jobyard.control.queue import joined_run

                rules = (*blueprint.rules, *(job.rule for job in graph.jobs))
                try:
                    if problem := joined_run.obstacle_to_joining(rules, graph, options):
                        raise joined_run.CannotJoin(problem)
                    joining = joined_run.JoinedController.join(options, policy, reporter, notifier)
                    controller = stack.enter_context(joining)
                    break
                except joined_run.CannotJoin as error:
                    if obstacle := error.problem:
                        waiting.enter_context(_asking_for_lease())
                why, holder = "", Lease.holder()
            if holder and (obstacle or not why):
                cause = obstacle or "that does not answer"
                why = f"this run cannot join process {holder.pid} on {holder.host}, as {cause}."
            waited = time.monotonic() - began
            if why and why != said and waited > _WORTH_SAYING:
                reporter.notice(f"Waiting for a turn: {(said := why)}")
            time.sleep(min(_SLOWEST, max(_LOOK_AGAIN, waited / 20)))
        waiting.close()
        yield controller


@contextlib.contextmanager
def _asking_for_lease() -> Iterator[None]:
    """Have a controller in the background leave. One that has a run of its own ends that first."""
    from jobyard.control.queue.client import QueueClient, hello_from_here

    client = QueueClient()
    client.open(hello_from_here(RunKind.CONTROLLER))
    try:
        yield
    finally:
        client.retract()

"""Put all that a worker needs to know of an attempt into an order."""

from __future__ import annotations

import os
from collections.abc import Mapping
from hashlib import sha256
from typing import TYPE_CHECKING

import msgspec

from jobyard.control.books import Books
from jobyard.control.planning import Plan
from jobyard.control.sites.cargo import load_cargo
from jobyard.model import layout
from jobyard.model.errors import JobyardError
from jobyard.model.files import is_url
from jobyard.model.job import LOCAL, Job, Rule, Setting
from jobyard.model.messages import Order, Parent
from jobyard.schedule.pilots import Pilot
from jobyard.schedule.task import Task
from jobyard.worker.outputs import write_whole

if TYPE_CHECKING:
    from jobyard.control.buffers.buffer_layout import Lodging


class Ordering:
    def __init__(self, plan: Plan, books: Books) -> None:
        self.hides_gpus = False  # some job has been given GPUs, so the others see none
        self._plan = plan
        self._books = books
        self._functions: dict[bytes, str] = {}
        self._attached: set[str] = set()

    def order(
        self,
        task: Task,
        parents: tuple[Parent, ...] = (),
        lodging: Lodging | None = None,
        *,
        copies: bool = False,
    ) -> Order:
        """Raises `JobyardError` if the job's own values cannot be put into its command."""
        job, rule, record, policy = task.job, task.job.rule, task.record, task.policy
        token = self._books.new_token()
        undecided = {self._books.scheduler.tasks[parent.job].job for parent in parents}
        fingerprint = self._plan.inventory.fingerprint(job, undecided)
        folder = ""
        if policy.checkpoint:  # saved state is only good for the very same work
            names = _digest(job.id.encode()), _digest(msgspec.json.encode(fingerprint))
            folder = os.path.join(layout.CHECKPOINTS, *names)
        scratch = f"{layout.SCRATCH}/{token}" if rule.uses_scratch else ""
        alone = task.site != LOCAL and not isinstance(task.holder, Pilot)
        setting = Setting(
            task.resources,
            record.attempts,
            folder,
            scratch,
            alone=alone,
            records=self._books.records,
        )
        cargo = None
        if copies:
            setting = msgspec.structs.replace(setting, cargo=f"{layout.CARGO}/{token}")
            cargo = rule.cargo(job, setting)
        seen = lodging.job if lodging else job  # with the paths that its command is to use
        if lodging:
            scratch_there = lodging.scratch or scratch
            setting = msgspec.structs.replace(
                setting, scratch=scratch_there, buffers=lodging.buffers
            )
        urls, paths = "", () if lodging and lodging.staging.repeats else seen.inputs + seen.outputs
        if "://" in "".join(paths) and any(map(is_url, paths)):
            from jobyard.control import urls as url_jobs

            urls, seen = url_jobs.localised(seen, task)
        call = rule.call(seen, setting)
        order = Order(
            token,
            job.id,
            rule.name,
            record.attempts,
            rule.command(seen, setting),
            task.resources,
            task.reason,
            fingerprint,
            job.outputs,
            rule.marks,
            record.result.outputs if record.result and record.result.token else (),
            task.gpus if task.gpus or (self.hides_gpus and task.site == LOCAL) else None,
            self._function_file(call.function) if call else "",
            call.argument if call else b"",
            policy.enforce_memory,
            policy.checkpoint,
            folder,
            scratch,
            rule.record_path(job) or "",
            bool(policy.on_exit),
            parents,
            task.needs,
            directives=rule.directives(job),
            cargo=cargo and load_cargo(cargo),
            preload=call.preload if call else "",
            environment=rule.environment(setting),
            gist=rule.gist(job),
        )
        if urls:
            order.urls, order.success_codes = urls, policy.success_codes
        if rule.software and not (lodging and lodging.staging.repeats):
            from jobyard.control.software.layers import wrap

            wrap(order, job, rule.software)
        if rule.attachments:
            order.attachments = self._attachments(rule)
        if lodging:
            lodging.complete(order)
        return order

    def order_beside(
        self, task: Task, stage: int, earlier: Mapping[Job, Order], *, copies: bool
    ) -> Order:
        """For a job that shares its allocation with the `earlier` ones."""
        pipeline = self._plan.graph.pipelines.get(task.job, (task.job,))
        parents = {earlier[p].token: p for one in pipeline for p in one.parents if p in earlier}
        beside = tuple(Parent(parent.id, token, "") for token, parent in parents.items())
        order = self.order(task, beside, copies=copies)
        order.stage = stage
        if len(pipeline) > 1:
            order.contested |= bool(task.policy.success_codes)
            mates = [*(earlier[job] for job in pipeline if job in earlier), order]
            for mate in mates:
                mate.mates = tuple(one.token for one in mates)
        return order

    def _function_file(self, function: bytes) -> str:
        if (path := self._functions.get(function)) is None:
            path = f"{layout.FUNCTIONS}/{_digest(function)}"
            _write(path, function, 0o666)
            self._functions[function] = path
        return path

    def _attachments(self, rule: Rule) -> tuple[str, ...]:
        for path in rule.attachments.keys() - self._attached:
            _write(path, rule.attachments[path], 0o777)
            self._attached.add(path)
        return tuple(rule.attachments)


def _write(path: str, content: bytes, mode: int) -> None:
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        write_whole(path, content, mode)
    except OSError as error:
        raise JobyardError(f"cannot write {path}: {error.strerror}") from None


def _digest(data: bytes) -> str:
    return sha256(data).hexdigest()[:20]

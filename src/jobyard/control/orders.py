"""Put all that a worker needs to know of an attempt into an order."""

from __future__ import annotations

from collections.abc import Container, Mapping
from hashlib import sha256
from typing import TYPE_CHECKING

from msgspec.structs import replace

from jobyard.control.backups import Backups
from jobyard.control.checkpoints import checkpoint_folder
from jobyard.control.planning import Plan
from jobyard.control.tracker import AttemptTracker
from jobyard.model import layout
from jobyard.model.errors import JobyardError
from jobyard.model.files import FileState, is_url
from jobyard.model.fingerprint import UNDECIDED, Fingerprint
from jobyard.model.job import LOCAL, Job, Setting
from jobyard.model.order import (
    Conditions,
    Executable,
    ExitHandling,
    Order,
    Parent,
    Peers,
    Transfers,
)
from jobyard.model.references import OwnFiles
from jobyard.model.resources import Resources
from jobyard.schedule.pilots import Pilot
from jobyard.schedule.sizing import origins_of
from jobyard.schedule.task import Task
from jobyard.store.state_folder import write_for_jobs
from jobyard.transfer.extra_files import gather_extra_files

if TYPE_CHECKING:
    from jobyard.buffers.buffer_layout import BufferPaths
    from jobyard.control.cache import CacheLookup


class OrderBuilder:
    def __init__(
        self, plan: Plan, attempts: AttemptTracker, cache: CacheLookup | None = None
    ) -> None:
        self.hides_gpus = False  # some job has been given GPUs, so the others see none
        self.backups = Backups(plan, attempts.notice)
        self._plan = plan
        self._cache = cache
        self._attempts = attempts
        self._functions: dict[bytes, str] = {}
        self._attached: set[str] = set()

    def build_order(
        self,
        task: Task,
        parents: tuple[Parent, ...] = (),
        buffer: BufferPaths | None = None,
        *,
        copies: bool = False,
        may_share: bool = False,  # another controller places it, perhaps in a pilot
    ) -> Order:
        """Describe a job's next attempt. Raises `JobyardError` if its values do not fit."""
        job, rule, record, policy = task.job, task.job.rule, task.record, task.policy
        token = self._attempts.records.new_token()
        undecided = {self._attempts.scheduler.tasks[parent.job].job for parent in parents}
        if not self._attempts.read_only:
            self.backups.move_out_of_reach(job)
        fingerprint = self._plan.inventory.fingerprint(job, undecided)
        folder = ""
        if policy.checkpoint:
            folder = checkpoint_folder(job, record, fingerprint)
            self._attempts.records.change(record, checkpoint=(folder, fingerprint))
        scratch = f"{layout.SCRATCH}/{token}" if rule.uses_scratch else ""
        alone = task.site != LOCAL and not (may_share or isinstance(task.holder, Pilot))
        named = self._plan.inventory.finder.look_up(job)
        own = named.files
        # An estimate must not steer the job, which would then use, and so be given, ever more.
        stated = task.resources
        if task.estimates:
            stated = stated.changed({name: getattr(Resources(), name) for name in task.estimates})
        setting = Setting(
            stated,
            record.attempts,
            folder,
            scratch,
            alone=alone,
            records=self._attempts.records,
            watched=own.watched,
        )
        extra_files = None
        if copies:
            setting = replace(setting, extras_folder=f"{layout.EXTRA_FILES}/{token}")
            extra_files = rule.extra_files(job, setting)
        seen = buffer.job if buffer else job  # with the paths that its command is to use
        if buffer:
            scratch_there = buffer.scratch or scratch
            setting = replace(setting, scratch=scratch_there, buffers=buffer.buffers)
        urls, paths = "", () if buffer and buffer.staging.repeats else seen.inputs + seen.outputs
        if "://" in "".join(paths) and any(map(is_url, paths)):
            from jobyard.control import urls as url_jobs

            urls, seen = url_jobs.localised(seen, task)
        executable = Executable(rule.command(seen, setting), rule.gist(seen, setting))
        executable.environment = rule.environment(setting)
        if call := rule.call(seen, setting):
            executable.function = self._function_file(call.function)
            executable.argument, executable.preload = call.argument, call.preload
            executable.imports = call.imports
            executable.attachments = self._attach(call.files) if call.files else ()
        if call or rule.software:
            executable.software = rule.software_names(job)
        gpus = task.gpus if task.gpus or (self.hides_gpus and task.site == LOCAL) else None
        order = Order(
            token,
            job.id,
            rule.name,
            record.attempts,
            executable,
            task.resources,
            task.reason,
            fingerprint,
            job.outputs,
            rule.marks,
            record.result.outputs if record.result and record.result.token else (),
            Conditions(gpus, scratch, policy.checkpoint, folder, policy.enforce_memory, task.needs),
            ExitHandling(
                bool(policy.on_exit),
                policy.success_codes,
                rule.record_path(job) or "",
                alone and rule.fails_allocation,
                rule.keeps_incomplete,
            ),
            Transfers(
                urls=urls,
                directives=rule.directives(job),
                extra_files=extra_files and gather_extra_files(extra_files),
                own_files=_digests(own) if copies else (),
            ),
            Peers(parents),
            self._sources(job, fingerprint, own),
            may_write=named.may_write(job) if named.watching else (),
            programs=own.installed,
            requested=record.requested,
        )
        if job in self._plan.graph.named:
            order.named = self._named_outputs(job, undecided)
        if logs := rule.logs(job):
            order.logs = tuple(path for path in logs if not path.startswith("/dev/"))
        if record.result and not self._plan.inventory.absent.isdisjoint(job.outputs):
            order.restores = not self._plan.inventory.change_since(job, fingerprint, record.result)
        if task.estimates or record.overrides or rule.set_resources:
            note_estimates(order, task)
        if not order.replaces:
            order.previous = record.result.outputs if record.result else record.previous
        if rule.software and not (buffer and buffer.staging.repeats):
            from jobyard.control.software.layers import wrap

            wrap(order, job, rule.software)
        if rule.attachments:
            executable.attachments += self._attach(rule.attachments)
        if buffer:
            buffer.complete(order)
        if task.uses_cache and self._cache:
            self._cache.complete(order, job, task.cache_hit)
        return order

    def build_member_order(
        self, task: Task, stage: int, earlier: Mapping[Job, Order], *, copies: bool
    ) -> Order:
        """Describe the attempt of a job that shares its allocation with the `earlier` ones."""
        pipeline = self._plan.graph.pipelines.get(task.job, (task.job,))
        parents = {earlier[p].token: p for one in pipeline for p in one.parents if p in earlier}
        beside = tuple(Parent(parent.id, token, "") for token, parent in parents.items())
        order = self.build_order(task, beside, copies=copies)
        order.peers = Peers(beside, stage)
        if len(pipeline) > 1:
            if task.policy.success_codes:
                order.on_exit = replace(order.on_exit, contested=True)
            mates = [*(earlier[job] for job in pipeline if job in earlier), order]
            for mate in mates:
                mate.peers = replace(mate.peers, mates=tuple(one.token for one in mates))
        return order

    def _named_outputs(self, job: Job, undecided: Container[Job]) -> dict[str, str]:
        graph, made = self._plan.graph, self._plan.inventory.made
        return {
            path: UNDECIDED if graph.producers[path] in undecided else made[path].digest
            for path in graph.outputs_named_by(job)
            if path in made or graph.producers[path] in undecided
        }

    def _sources(self, job: Job, fingerprint: Fingerprint, own: OwnFiles) -> tuple[FileState, ...]:
        """The files that the fingerprint speaks for, less those that jobs may rightly write in."""
        found = []
        for path in job.inputs:
            state = fingerprint.inputs[path] != UNDECIDED and self._plan.inventory.state_of(path)
            if state and not state.url and path not in job.rule.ancient:
                found.append(self._plan.inventory.with_present_time(state))
        if own.digests:
            states = (own.code | own.data).values()
            found += [one for one in states if one.path not in fingerprint.inputs]
        return tuple([one for one in found if not self._is_written_in(one.path, job)])

    def _is_written_in(self, folder: str, job: Job) -> bool:
        """Whether this job or later ones write in it, as they may in a Snakemake checkpoint's."""
        maker = self._plan.graph.producers.get(folder)
        if maker and maker.rule.decides and maker.rule.has_verdicts:
            return True
        if (found := self._plan.graph.folders.get(job, {}).get(folder)) and found.ignored:
            return True
        return folder == "." or any(path.startswith(folder + "/") for path in job.outputs)

    def _function_file(self, function: bytes) -> str:
        if (path := self._functions.get(function)) is None:
            path = f"{layout.FUNCTIONS}/{_digest(function)}"
            _write(path, function, 0o666)
            self._functions[function] = path
        return path

    def _attach(self, files: Mapping[str, bytes]) -> tuple[str, ...]:
        for path in files.keys() - self._attached:
            _write(path, files[path], 0o777)
            self._attached.add(path)
        return tuple(files)


def note_estimates(order: Order, task: Task) -> None:
    """Say where the order's resources come from. A job is neither told nor held to an estimate."""
    order.origins = {**order.origins, **origins_of(task)}
    if "memory" in task.estimates:
        order.executable.environment = {**order.executable.environment, "JOBYARD_MEMORY_MB": "0"}
        order.conditions = replace(order.conditions, enforce_memory=False)


def _digests(own: OwnFiles) -> tuple[tuple[str, str], ...]:
    return tuple((one.path, one.digest) for one in (own.code | own.data | own.loaded).values())


def _write(path: str, content: bytes, mode: int) -> None:
    try:
        write_for_jobs(path, content, mode)
    except OSError as error:
        raise JobyardError(f"cannot write {path}: {error.strerror}") from None


def _digest(data: bytes) -> str:
    return sha256(data).hexdigest()[:20]

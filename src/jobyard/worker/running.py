"""Watch over one started attempt until the last of its processes has gone."""

from __future__ import annotations

import os
import resource
import signal
import time
from collections.abc import Collection
from typing import TYPE_CHECKING, Final

from jobyard.model.messages import WorkerSettings
from jobyard.model.order import Order
from jobyard.model.outcome import Cause, Outcome, signal_name
from jobyard.model.units import format_duration, format_size
from jobyard.system import kernel, processes
from jobyard.system.observe import measure
from jobyard.system.process_id import LINUX

if TYPE_CHECKING:
    from jobyard.pools.real_use import BufferWatch
    from jobyard.worker.call_processes import CallEnd
    from jobyard.worker.leftovers import Leftovers

_MEMORY_UNIT: Final = 1024 if LINUX else 1
_ENFORCING_INTERVAL: Final = 0.1
_SAMPLING_INTERVAL: Final = 2.0
_DYING_INTERVAL: Final = 0.05
_DUMPING_SIGNALS: Final = frozenset(
    signal.Signals[f"SIG{name}"]
    for name in ("QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "SEGV", "XCPU", "XFSZ", "SYS")
)


class Running:
    """A started attempt and its processes. Times are on the monotonic clock."""

    __slots__ = (
        *("_began", "_ended", "_kill_at", "_next_sample", "_paused_at", "_peers"),
        *("_status", "_stopped_for", "_suspended", "_settings", "_usage", "_warned"),
        *("_adopted", "_leftovers", "_may_be_done", "_orphans", "_buffer"),
        *("due", "is_writing_late", "members", "order", "peak_memory", "pid", "slot"),
    )

    def __init__(
        self,
        order: Order,
        pid: int,
        slot: int,
        settings: WorkerSettings,
        peers: Collection[int],
        adopted: processes.Orphans,
        now: float,
    ) -> None:
        self.order = order
        self.pid = pid
        self.slot = slot
        self.due = now + _ENFORCING_INTERVAL  # when `check` next has something to do
        self.members: Collection[int] = ()  # its processes, when last looked for
        self._orphans: tuple[resource.struct_rusage, ...] = ()
        self._settings = settings
        self._peers = peers
        self._adopted = adopted
        self._began = now
        self._ended = now
        self._status: int | None = None
        self._usage: resource.struct_rusage | None = None
        self._stopped_for: tuple[Cause, str] | None = None
        self._kill_at: float | None = None
        self._paused_at: float | None = None
        self._suspended = 0.0
        self.peak_memory = 0
        self._next_sample = now + (0 if order.conditions.enforce_memory else _SAMPLING_INTERVAL / 4)
        self._warned = False
        self._may_be_done = False  # its command has ended in a way that may count as a success
        self._leftovers: Leftovers | None = None  # once the command is seen to have left some
        self.is_writing_late = False  # it has been kept waiting for one of them
        self._buffer: BufferWatch | None = None
        if order.transfers.buffer and not order.executable.step:
            from jobyard.pools import real_use

            self._buffer = real_use.BufferWatch.of(order)

    def note(self, status: int, usage: resource.struct_rusage, now: float) -> None:
        """Take in what `wait4` said of the first process."""
        if os.WIFSTOPPED(status):
            self._paused_at = self._paused_at or now
            return
        self._suspended += now - (self._paused_at or now)
        self._paused_at = None
        if not os.WIFCONTINUED(status):
            self._status, self._usage, self._ended, self.due = status, usage, now, now
            self._may_be_done = not status or self._is_excused(os.waitstatus_to_exitcode(status))

    def note_orphan(self, pid: int, status: int, usage: resource.struct_rusage) -> None:
        """A process that outlived its parent is not in the first process's usage."""
        self._orphans += (usage,)
        if self._leftovers:
            self._leftovers.note_end(pid, status)

    def note_freeze(self, since: float, now: float) -> None:
        """The whole allocation was suspended, worker and all."""
        if self._paused_at is None:
            self._suspended += now - max(since, self._began)

    def stop(self, cause: Cause, detail: str, now: float, *, at_once: bool = False) -> None:
        """Start to end the job's processes.

        A command that has already ended keeps its own outcome.
        """
        if self._stopped_for is None and (self._status is None or self._is_lingering()):
            self._stopped_for = cause, detail
        self._terminate(now, 0 if at_once else self._settings.grace)

    def check(self, now: float) -> bool:
        """Do what is due. True once no process is left."""
        if self._may_be_done and self._kill_at is None:
            if self._awaits_leftovers(now):
                return False
            if self._kill_at is None and not processes.group_exists(self.pid):
                return True  # a daemon that has detached itself is left to run
        if self._status is not None:
            if not processes.group_exists(self.pid) and not self._tree():
                return True
            if self._kill_at is None:
                self._terminate(now, self._settings.grace)
        if self._kill_at is None:
            self._enforce_limits(now)
        if self._kill_at is not None:
            if now >= self._kill_at:
                self._signal(signal.SIGKILL)
            self.due = now + _DYING_INTERVAL
        return False

    def outcome(self) -> Outcome:
        status, usage = self._status, self._usage
        assert status is not None and usage is not None
        outcome = Outcome(
            Cause.SUCCESS,
            wall=round(self._ended - self._began, 4),
            user_cpu=round(usage.ru_utime, 4),
            system_cpu=round(usage.ru_stime, 4),
            suspended=round(self._suspended, 3),
            peak_memory=max(self.peak_memory, usage.ru_maxrss * _MEMORY_UNIT),
        )
        for orphan in self._orphans:
            outcome.user_cpu = round(outcome.user_cpu + orphan.ru_utime, 4)
            outcome.system_cpu = round(outcome.system_cpu + orphan.ru_stime, 4)
            outcome.peak_memory = max(outcome.peak_memory, orphan.ru_maxrss * _MEMORY_UNIT)
        if os.WIFSIGNALED(status):
            outcome.cause, outcome.signal = Cause.SIGNAL, os.WTERMSIG(status)
            if os.WCOREDUMP(status):
                outcome.core_file = kernel.core_file(self.pid, self._age())
        else:
            outcome.exit_code = code = os.WEXITSTATUS(status)
            if code:
                outcome.cause = Cause.EXIT_CODE
            elif self.order.executable.values:
                outcome.cause, outcome.detail = (
                    Cause.EXIT_CODE,
                    "its process left before it returned",
                )
            if 128 < code < 160:
                outcome.detail = f"a shell's way to report {signal_name(code - 128)}"
                if code - 128 in _DUMPING_SIGNALS:
                    outcome.core_file = kernel.core_file(None, self._age())
        if self._stopped_for:
            outcome.cause, outcome.detail = self._stopped_for
        elif self._died_of_warning(outcome):
            outcome.cause = Cause.OUT_OF_TIME
            outcome.detail = "it did not handle the warning before its limit"
        elif self.order.conditions.enforce_memory and self._overran_unseen(usage):
            outcome.cause, outcome.detail = Cause.OUT_OF_MEMORY, self._overrun(outcome.peak_memory)
        if self._buffer:
            self._buffer.complete(outcome)
        if self.order.conditions.checkpoint:
            outcome.saved_after = self._saved_after(outcome)
        return outcome

    def outcome_of_call(self, end: CallEnd, now: float) -> Outcome | None:
        """Take in the end of a call, whose process lives on. None if that is being stopped."""
        if self._kill_at is not None:
            return None
        return Outcome(
            Cause.EXIT_CODE if end.exit_code else Cause.SUCCESS,
            end.exit_code,
            detail=end.problem,
            wall=round(now - self._began, 4),
            user_cpu=round(end.user_cpu, 4),
            system_cpu=round(end.system_cpu, 4),
            suspended=round(self._suspended, 3),
            peak_memory=max(self.peak_memory, end.peak_memory * _MEMORY_UNIT),
        )

    def _is_excused(self, code: int) -> bool:
        on_exit = self.order.on_exit
        return code in on_exit.success_codes or (on_exit.contested and code > 0)

    def _has_processes(self) -> bool:
        is_grouped = processes.group_exists(self.pid)
        return is_grouped or self._adopted.has_any_of(self.order.token, self._peers)

    def _awaits_leftovers(self, now: float) -> bool:
        """Whether to wait on for what the command left. It fails the job if a writer is cut off."""
        is_awaited = False
        if self._has_processes():
            pids = self._tree()
            if self._leftovers is None:
                from jobyard.worker.leftovers import Leftovers

                self._leftovers = Leftovers(self.order, self._settings.linger, pids, now)
            is_awaited = self._leftovers.are_awaited(pids, now)
        if not (leftovers := self._leftovers):
            return False
        if leftovers.problem:
            self.stop(Cause.MISSING_OUTPUT, leftovers.problem, now)
        elif leftovers.is_writing:
            self._ended, self.is_writing_late = now, True
            if is_awaited:
                self._enforce_limits(now)
        self.due = now + _DYING_INTERVAL
        return is_awaited and self._kill_at is None

    def _enforce_limits(self, now: float) -> None:
        if now >= self._next_sample:
            self._sample_memory(now)
            if self._buffer and (overrun := self._buffer.look()):
                self.stop(Cause.OUT_OF_DISK, overrun, now)
        self.due = self._next_sample
        limit, checkpoint = self.order.resources.time, self.order.conditions.checkpoint
        if not limit or self._paused_at is not None:
            return
        left = limit - (now - self._began - self._suspended)
        if left <= 0:
            self.stop(Cause.OUT_OF_TIME, f"its limit is {format_duration(limit)}", now)
        elif checkpoint and not self._warned:
            left -= min(checkpoint.before, limit / 2)
            if left <= 0:
                self._warned = True
                self._signal(signal.Signals[checkpoint.signal])
        self.due = min(self.due, now + max(left, 0))

    def _sample_memory(self, now: float) -> None:
        limit = self.order.resources.memory if self.order.conditions.enforce_memory else 0
        self._next_sample = now + (_ENFORCING_INTERVAL if limit else _SAMPLING_INTERVAL)
        pids = self._tree()
        used = processes.resident_memory(pids)
        if len(pids) > 1 and used > self.peak_memory:
            used = processes.resident_memory(pids, share_pages=True)
        self.peak_memory = max(self.peak_memory, used)
        if 0 < limit < used:
            self.stop(Cause.OUT_OF_MEMORY, self._overrun(used), now, at_once=True)

    def _died_of_warning(self, outcome: Outcome) -> bool:
        checkpoint = self.order.conditions.checkpoint
        if not self._warned or not checkpoint or outcome.exit_code == checkpoint.exit_code:
            return False
        return signal.Signals[checkpoint.signal] in (outcome.signal, (outcome.exit_code or 0) - 128)

    def _overran_unseen(self, usage: resource.struct_rusage) -> bool:
        """Whether memory peaked over the limit between two samples.

        A child's figure starts at the worker's, so one below that says nothing.
        """
        own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        limit = self.order.resources.memory
        return usage.ru_maxrss > own and 0 < limit < usage.ru_maxrss * _MEMORY_UNIT

    def _overrun(self, used: int) -> str:
        return f"it used {format_size(used)} of {format_size(self.order.resources.memory)}"

    def _saved_after(self, outcome: Outcome) -> float:
        ran = outcome.wall - outcome.suspended
        assert self.order.conditions.checkpoint
        if outcome.exit_code == self.order.conditions.checkpoint.exit_code:
            return ran
        _, written = measure(self.order.conditions.checkpoint_folder) or (0, 0)
        unsaved = (time.time() - written / 1e9) - (time.monotonic() - self._ended)
        return round(min(max(ran - unsaved, 0), ran), 3)

    def _age(self) -> float:
        return time.monotonic() - self._began

    def _is_lingering(self) -> bool:
        """Whether processes outlive the command, or did at the last look.

        A scheduler's signal reaches the job as it does the worker.
        """
        return self._may_be_done and (bool(self._leftovers) or self._has_processes())

    def _terminate(self, now: float, grace: float) -> None:
        if self._kill_at is None and grace:
            self._signal(signal.SIGTERM)
            self._signal(signal.SIGCONT)
        self._kill_at = min(self._kill_at or now + grace, now + grace)
        self.due = now

    def _signal(self, number: int) -> None:
        processes.send([*processes.outside_group(self._tree(), self.pid), -self.pid], number)

    def _tree(self) -> list[int]:
        self.members = found = processes.tree(self.pid, self.order.token, self._peers)
        return found

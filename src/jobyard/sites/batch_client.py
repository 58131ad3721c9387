"""What the parts of a batch site share: its connection, its settings and its partitions."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Final

from msgspec import Struct

from jobyard.backends.base import Node, Unavailable
from jobyard.backends.transport import NoAnswer
from jobyard.model import partition
from jobyard.model.errors import JobyardError, abridge
from jobyard.model.messages import WorkerSettings
from jobyard.model.partition import Partition
from jobyard.model.records import FileAccess
from jobyard.model.resources import Bounds, Resources
from jobyard.sites.client import SiteClient
from jobyard.sites.connection import Connection
from jobyard.sites.context import SiteContext

_HEARTBEATS_A_POLL: Final = 3
FAULTS: Final = (Unavailable, NoAnswer, OSError, JobyardError)


class BatchClient(SiteClient):
    def __init__(self, connection: Connection, context: SiteContext) -> None:
        self.settings = settings = connection.settings
        backend, shared = connection.backend, context.worker_settings
        poll = float(settings.common.poll or backend.poll_interval)
        super().__init__(settings.name, backend, poll, context)
        try:
            self.staging = connection.open()
            self.files = FileAccess.COPIED if self.staging.is_remote else FileAccess.SHARED
            if backend.carries_files:
                self.files = FileAccess.CARRIED
            self.largest_array = backend.largest_submission()
            self._partitions = {repr(settings.options): backend.partitions(settings.options)}
        except Unavailable as error:
            remedy = "Check that it is up, and try again. Jobs that it has are not disturbed."
            raise JobyardError(f"the site '{self.name}' does not answer: {error}", remedy) from None
        self.folder = self.staging.folder
        self.staging.patience, self.staging.gate = shared.linger, context.store.gated
        self.job_settings = WorkerSettings(  # for an allocation that runs one job
            site=self.name,
            grace=shared.grace,
            linger=shared.linger,
            poll=poll / _HEARTBEATS_A_POLL,
            direct=True,
            sandbox=self.files is not FileAccess.SHARED,
        )
        self.is_surveyed = False
        self.largest_node: Resources | None = None  # if the survey has said
        self._is_surveying = False
        self._last_error = ""
        self._said: set[object] = set()

    @property
    def carries_files(self) -> bool:
        return self.files is FileAccess.CARRIED

    def bounds(self, rule: str, resources: Resources) -> Bounds:
        """Tell what a rule's job gets here if it states nothing, and the most that it could get."""
        return partition.bounds(self._partitions_for(self.settings.for_rule(rule)[1]), resources)

    def route(self, options: Struct, resources: Resources) -> tuple[Struct, Partition | None]:
        """Choose a job's partition, and return it with the options that lead there."""
        if resources.pin or resources.components:
            return options, None
        chosen = partition.choose(self._partitions_for(options), resources)
        if chosen and not chosen.is_implied:
            return self.backend.in_partition(options, chosen.name), chosen
        return options, chosen

    def explain_route(self, rule: str, options: Struct, resources: Resources) -> None:
        """Tell the user, once for a rule, where its jobs go if the default cannot hold them."""
        chosen = self.route(options, resources)[1]
        if (chosen and chosen.is_implied) or resources.pin or resources.components:
            return
        text = f"The default partition of {self.name} cannot hold {rule} ({resources})"
        if chosen:
            billing = ", where a job pays for whole nodes" * chosen.has_whole_nodes
            self.say_once(f"{text}, so it goes to '{chosen.name}'{billing}.", (rule, chosen.name))
        elif others := [one.name for one in self._partitions_for(options) if one.holds(resources)]:
            remedy = f"To use {abridge(others)}, which is preemptible or for GPUs, set `partition`"
            self.say_once(f"{text}. {remedy}.", (rule, ""))

    def say_once(self, text: str, subject: object = None) -> None:
        """Tell the user something, unless it, or anything on this subject, has been said."""
        if (key := subject or text) not in self._said:
            self._said.add(key)
            self.context.notice(text)

    @property
    def passes_environment(self) -> bool:
        is_here = self.files is FileAccess.SHARED and not self.settings.common.host
        return is_here and self.backend.passes_environment

    def survey(self) -> None:
        """Ask, once, how large the site's nodes are. `is_surveyed` says when that is known."""
        if not self._is_surveying:
            self._is_surveying = True
            self.call(self._usable_nodes, self._surveyed)

    def report_error(self, error: Exception | None) -> None:
        """Tell the user once that the site does not answer, and once that it does again."""
        if error is not None and not isinstance(error, FAULTS):
            error = self.blame(error)
        if error and not self._last_error:
            self.context.notice(
                f"No answer from {self.name}: {error}. Its jobs are left as they are."
            )
        elif self._last_error and not error:
            self.context.notice(f"{self.name} answers again.")
        self._last_error = str(error or "")

    def blame(self, error: Exception) -> JobyardError:
        """Put an unforeseen error into words for clients. It is raised if it is our own run's."""
        tasks = self.context.scheduler.tasks.values()
        if any(task.is_own and task.site == self.name for task in tasks):
            raise error
        return JobyardError(f"the back end of {self.name} has failed: {error!r}")

    def _partitions_for(self, options: Struct) -> Sequence[Partition]:
        if (key := repr(options)) not in self._partitions:  # options may hold tables
            self._partitions[key] = self.backend.partitions(options)
        return self._partitions[key]

    def _usable_nodes(self) -> list[Node]:
        with contextlib.suppress(Unavailable):
            return [node for node in self.backend.survey().nodes if node.usable and node.cores]
        return []

    def _surveyed(self, nodes: list[Node] | Exception) -> None:
        self.is_surveyed = True
        if isinstance(nodes, Exception):
            self.report_error(nodes)
        elif nodes:
            sizes = zip(*((node.cores, node.memory, node.gpus) for node in nodes), strict=True)
            cores, memory, gpus = map(max, sizes)
            self.largest_node = Resources(cores, memory, gpus)

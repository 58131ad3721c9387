"""Where a site's pilots come from: its scheduler, or workers that join by themselves."""

from __future__ import annotations

import subprocess
import sys
import time
from typing import TYPE_CHECKING, Final

from msgspec import structs

from jobyard.control.link import Link
from jobyard.control.pilots.pilot_channel import PilotChannel
from jobyard.control.queries.logs import tail_of_file
from jobyard.model import layout
from jobyard.model.errors import JobyardError, count
from jobyard.model.resources import Resources
from jobyard.schedule.pilots import CORES, PilotPool

if TYPE_CHECKING:
    from jobyard.control.sites.batch_site import BatchSite

MOST_FAILURES: Final = 3
_SHORTEST_PILOT: Final = 600.0


class Submissions:
    """Asks the scheduler for pilots, until it is plain that they cannot work."""

    def __init__(self, site: BatchSite, pool: PilotPool, channel: PilotChannel) -> None:
        self._site = site
        self._pool = pool
        self._channel = channel
        self._failures = 0  # since a new pilot last started a job
        self._not_before = 0.0
        self.has_surveyed = False

    def survey(self) -> None:
        """Asks once, and briefly blocks: a pilot that fits no node could wait for ever."""
        self.has_surveyed = True
        if largest := self._site.largest_node():
            free = max(1, largest.cores - self._site.backend.reserved_cores)
            cores = min(self._pool.rules.cores, free)
            self._pool.rules = structs.replace(self._pool.rules, cores=cores, node=largest)

    def request(self, size: Resources, number: int) -> list[Link]:
        site, common = self._site, self._site.settings.common
        if time.monotonic() < self._not_before:
            return []
        if not self._channel.open(common.listen, common.port) and site.carries:
            self._give_up("they share no files with this folder, and it cannot listen for them")
            return []
        return site.submitter.add_pilots(size, number)

    def pause(self) -> None:
        self._not_before = time.monotonic() + min(self._site.pace.longest, 10)

    def refused(self, name: str, words: str) -> None:
        """A system that refuses a pilot may take a smaller and shorter one."""
        rules, pilot = self._pool.rules, self._pool.pilots.get(name)
        cores = pilot.capacity[CORES] if pilot else 1
        if pilot and (cores > rules.cores or pilot.lifetime > rules.time):
            return  # another of its wave has been counted, and the smaller size is yet to be tried
        self._pool.rules = structs.replace(
            rules,
            cores=cores // 2 or rules.cores,
            time=max(rules.time / 2, min(rules.time, _SHORTEST_PILOT)),
        )
        self.failed(words)

    def succeeded(self) -> None:
        self._failures = 0

    def failed(self, words: str) -> None:
        self._failures += 1
        if self._failures >= MOST_FAILURES:
            pilots = count(self._failures, "pilot")
            self._give_up(f"{pilots} in a row did not start. The last said:\n{words}")

    def _give_up(self, why: str) -> None:
        if self._pool.is_open:
            self._pool.is_open = False
            self._site.books.notice(
                f"No more pilots go to {self._site.name}, and jobs are submitted one by one: {why}"
            )


class Volunteers:
    """For a site that takes no submissions: start its workers, or say what the run waits for."""

    def __init__(self, site: BatchSite, pool: PilotPool) -> None:
        self._books = site.books
        self._pool = pool
        self._starts_workers = site.backend.starts_workers
        self._launcher: subprocess.Popen[bytes] | None = None
        self._launches = 0  # since a new worker last started a job
        self._last_empty = self._books.scheduler.now
        self._said: set[str] = set()

    def succeeded(self) -> None:
        self._launches = 0

    def seek(self) -> None:
        """There is work that no worker has taken."""
        if self._pool.pilots:
            self._report_misfits()
        elif not self._starts_workers:
            self._say_once("Waiting for workers: start `jobyard worker` in this folder.")
        else:
            self._last_empty = self._books.scheduler.now
            if self._launcher is None or self._launcher.poll() is not None:
                self._launch()

    def _report_misfits(self) -> None:
        pool, scheduler = self._pool, self._books.scheduler
        workers = [pilot for pilot in pool.pilots.values() if not pilot.closing]
        firsts = [shape.first()[-1] for shape in pool.queue.shapes.values()] if workers else []
        misfits = [t for t in firsts if not any(pool.suits(w, t, scheduler.now) for w in workers)]
        for task in misfits:
            self._say_once(f"No worker has the room or time for {task.job.id} ({task.resources}).")
        # By now all of an allocation's nodes have joined, and waiting would only waste it.
        complete = self._starts_workers and scheduler.now - self._last_empty > pool.rules.idle
        if complete and misfits and misfits == firsts and not scheduler.in_flight:
            scheduler.halt(f"this allocation has no room or time for {misfits[0].job.id}")

    def _launch(self) -> None:
        if self._launches >= MOST_FAILURES:
            raise JobyardError(f"no worker could start:\n{tail_of_file(layout.WORKERS_LOG)}")
        self._launches += 1
        with open(layout.WORKERS_LOG, "ab") as log:
            self._launcher = subprocess.Popen(
                [sys.executable, "-P", "-m", "jobyard", "worker", "--wait", "52w"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._books.notice(text)

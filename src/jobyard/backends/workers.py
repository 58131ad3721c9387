"""Workers that people start by hand, or that fill the allocation in which the controller runs."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Mapping, Sequence
from typing import Final

from jobyard.backends.base import Phase, Refused, Report, Submission, Survey, Ticket
from jobyard.backends.local import LocalBackend, LocalOptions
from jobyard.backends.transport import NoAnswer
from jobyard.model.errors import JobyardError
from jobyard.model.messages import Offer
from jobyard.model.outcome import Cause
from jobyard.system.offer import listed_nodes, slurm_owner

_ASKING_GAP: Final = 60.0
_NO_SUCH_COMMAND: Final = 127


def native_id_of(offer: Offer) -> str:
    return f"{offer.slurm_job}|{offer.process}"


class WorkersBackend(LocalBackend):
    """Watches workers that join by themselves.

    One on another machine has ended only if its Slurm job has. Silence proves nothing.
    """

    poll_interval = 2.0
    takes_submissions = False
    _asked = -_ASKING_GAP
    _owner: str | None = None  # whose jobs `squeue` lists here; empty if there is no Slurm

    def submit(self, submission: Submission[LocalOptions]) -> list[str]:
        raise Refused("it has only the workers that join it")

    def find(self, token: str, submitted: float, spool: str) -> Mapping[int, str]:
        return {}

    def poll(self, tickets: Sequence[Ticket]) -> Mapping[Ticket, Report]:
        parts = {ticket: ticket.native_id.split("|", 1) for ticket in tickets}
        plain = {t: Ticket(t.token, t.index, parts[t][1], t.submitted, t.spool) for t in tickets}
        seen = super().poll(list(plain.values()))
        reports = {ticket: seen[plain[ticket]] for ticket in tickets if plain[ticket] in seen}
        unseen = [ticket for ticket in tickets if ticket not in reports]
        live = self._live_slurm_jobs() if any(parts[ticket][0] for ticket in unseen) else None
        for ticket in unseen:
            if self._has_ended(parts[ticket][0], live):
                reports[ticket] = Report(
                    Phase.ENDED, "", "its allocation has ended", Cause.NODE_LOST
                )
        return reports

    def cancel(self, tickets: Sequence[Ticket]) -> None:
        """Do nothing: these workers leave when their inbox says so."""

    def survey(self) -> Survey:
        return Survey()

    def _has_ended(self, slurm_job: str, live: set[str] | None) -> bool:
        """Whether a Slurm job is over. Our queue never shows another cluster's or user's."""
        job, _, owner = slurm_job.partition(" ")
        return owner == self._owner and live is not None and job not in live

    def _find_owner(self) -> str | None:
        reply = self.transport.run(["env", "scontrol", "show", "config"])
        if found := re.search(r"^ClusterName *= *(\S+)", reply.stdout, re.MULTILINE):
            return slurm_owner(found[1])
        return "" if reply.status == _NO_SUCH_COMMAND else None

    def _live_slurm_jobs(self) -> set[str] | None:
        if time.monotonic() - self._asked < _ASKING_GAP:
            return None
        self._asked = time.monotonic()
        filters = [f"-u{name}" for name in os.environ if name.startswith("SQUEUE_")]
        try:
            self._owner = self._owner or self._find_owner()
            if not self._owner:
                return None
            reply = self.transport.run(["env", *filters, "squeue", "--me", "--all", "--format=%A"])
        except NoAnswer:
            return None
        return set(reply.stdout.split()) if not reply.status and "JOBID" in reply.stdout else None


class AllocationBackend(WorkersBackend):
    starts_workers = True

    def check(self) -> None:
        super().check()
        if "SLURM_JOB_ID" not in os.environ and not listed_nodes():
            raise JobyardError(
                "this command is not running inside an allocation",
                "Run it in a batch script or under salloc, or use --on with a scheduler.",
            )

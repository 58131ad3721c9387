"""What a finalizer's record means for its covered jobs."""

from __future__ import annotations

from collections.abc import Container, Mapping

from jobyard.model.finalizer import Finalizer
from jobyard.model.job import Job
from jobyard.model.outcome import Cause
from jobyard.model.records import IN_FLIGHT, JobRecord, State

_ENDED_BADLY = (Cause.EXIT_CODE, Cause.SIGNAL)
_JUDGEABLE = (State.FAILED, State.DONE)  # a run that spares a failed job calls it done


def why_repeated(job: Job, token: int, records: Mapping[str, JobRecord]) -> str:
    """Say why a finalizer has the job run again, if one does.

    That is so if the nearest one that is not done has failed since that attempt.
    """
    for finalizer in job.rule.coverage.finalizers if job.rule.coverage else ():
        if (record := records.get(finalizer.job)) is None:
            break
        if not record.result:
            failed = record.cause in _ENDED_BADLY and record.state not in IN_FLIGHT
            if failed and record.token > token and not finalizer.resumes:
                return f"it is tried again with {record.id}, which failed"
            break
    return ""


def is_accepted(job: Job, records: Mapping[str, JobRecord], pending: Container[Job]) -> bool:
    """Whether a finalizer has accepted that a job has no result, or has yet to judge that, and
    no parent is new since."""

    def token(name: str) -> int:
        return record.result.token if (record := records.get(name)) and record.result else 0

    def has_judged(finalizer: Finalizer) -> bool:
        """Its id may have its result from a time when it covered nothing."""
        result = record.result if (record := records.get(finalizer.job)) else None
        after = result.fingerprint.after if result and finalizer.accepts_failures else ()
        return any(name.startswith(finalizer.prefix) for name in after)

    finalizers = job.rule.coverage.finalizers if job.rule.coverage else ()
    accepted = max((token(one.job) for one in finalizers if has_judged(one)), default=0)
    last = record.token if (record := records.get(job.id)) else 0
    has_failed = record and record.cause in _ENDED_BADLY and record.state in _JUDGEABLE
    is_unjudged = has_failed and finalizers[0].judges and not token(finalizers[0].job)
    if not (accepted > last or is_unjudged) or why_repeated(job, last, records):
        return False
    if record and record.result:
        return False  # another job is taking that over
    was_tried = record and record.cause not in (None, Cause.SUCCESS)
    was_spared = record and record.state is State.DONE and record.reason  # as after a removal
    if not (was_tried or was_spared or is_blocked(job, records)):
        return False  # it is newer than the verdict
    return not any(p in pending or token(p.id) > max(accepted, last) for p in job.parents)


def is_blocked(job: Job, records: Mapping[str, JobRecord]) -> bool:
    """Whether a job has a parent with no result."""
    return not all((record := records.get(one.id)) and record.result for one in job.parents)

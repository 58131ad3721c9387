"""Choose the folder of a job's checkpoint. Saved state is only good for the very same work."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from hashlib import sha256

import msgspec

from jobyard.model.errors import abridge
from jobyard.model.fingerprint import Fingerprint
from jobyard.model.job import Job
from jobyard.model.layout import CHECKPOINTS
from jobyard.model.records import IN_FLIGHT, JobRecord
from jobyard.plan.inventory import Inventory
from jobyard.system import fresh
from jobyard.system.digests import EMPTY
from jobyard.system.files import remove
from jobyard.system.former_digests import former_digest


def checkpoint_folder(job: Job, record: JobRecord, work: Fingerprint) -> str:
    """The folder that the job last used, if that was for the same work, or else another.

    It is JOB/OUTPUTS-WORK, by digests, so that each configuration finds its own again.
    """
    top = f"{CHECKPOINTS}/{_name(record.id.encode())}"
    if record.checkpoint:
        folder, saved = record.checkpoint
        is_same = (work.inputs, work.after) == (saved.inputs, saved.after)
        is_same &= work.undecided == saved.undecided
        if is_same and _is_for(job, folder) and not work.change_since(saved):
            return folder
    elif record.token:  # format 1 named the folder after the parts that fingerprints had then
        for inputs in _as_in_format_1(work.inputs) if fresh.exists(top) else ():
            parts = work.code, work.params, inputs, work.after
            if fresh.exists(folder := f"{top}/{_name(msgspec.json.encode(parts))}"):
                return folder
    is_open = bool(work.undecided)
    return f"{top}/{_outputs_name(job)}-{'open-' * is_open}{_name(msgspec.json.encode(work))}"


def drop_checkpoint(folder: str, gated: Callable[[str], str]) -> None:
    """Delete the state of a job that is done. That of other work stays.

    State that was saved before the inputs were known goes too, or it would pass for later ones'.
    """
    top, _, name = folder.rpartition("/")
    for one in fresh.listdir(top):
        if one.startswith(f"{name.partition('-')[0]}-open-"):
            remove(gated(f"{top}/{one}"))
    remove(gated(folder))
    with contextlib.suppress(OSError):
        os.rmdir(gated(top))


def checkpoint_notices(
    pending: Mapping[Job, str], records: Mapping[str, JobRecord], inventory: Inventory
) -> Iterator[str]:
    """Say which jobs have saved state that they will not start from, and why."""
    names = set(fresh.listdir(CHECKPOINTS))
    dropped: dict[str, list[str]] = {}
    for job in pending if names else ():
        record = records.get(job.id)
        if not record or record.state in IN_FLIGHT or (name := _name(job.id.encode())) not in names:
            continue
        folders = (f"{CHECKPOINTS}/{name}/{one}" for one in fresh.listdir(f"{CHECKPOINTS}/{name}"))
        saved = [folder for folder in folders if _is_for(job, folder) and fresh.listdir(folder)]
        if saved and (why := _why_dropped(job, record, saved, pending, inventory)):
            dropped.setdefault(why, []).append(job.id)
    for why, jobs in dropped.items():
        yield f"The checkpoint of {abridge(jobs)} will not be used {why}."


def _why_dropped(
    job: Job, record: JobRecord, saved: list[str], pending: Mapping[Job, str], inventory: Inventory
) -> str:
    if record.checkpoint and record.checkpoint[0] not in saved:
        return ""
    work = None if job.provisional else inventory.fingerprint(job, pending)
    if work and checkpoint_folder(job, record, work) in saved:
        return ""
    if work and record.checkpoint and (change := work.change_since(record.checkpoint[1])):
        return f"because {change}"
    if parents := [parent.id for parent in job.parents if parent in pending]:
        return f"if {abridge(parents)} has a new result"
    return "because it was saved for other code or inputs"


def _as_in_format_1(inputs: dict[str, str]) -> Iterator[dict[str, str]]:
    """Yield the inputs' digests as they are, and as format 1 had them.

    A source that was brand new then has no record by which it could keep its former digest.
    """
    yield inputs
    with contextlib.suppress(OSError):
        yield {p: former_digest(p) if len(d) == len(EMPTY) else d for p, d in inputs.items()}


def _is_for(job: Job, folder: str) -> bool:
    """Whether a folder is for these outputs. Format 1 did not say."""
    outputs, dash, _ = folder.rpartition("/")[2].partition("-")
    return not dash or outputs == _outputs_name(job)


def _outputs_name(job: Job) -> str:
    return _name(ascii(sorted(job.outputs)).encode())


def _name(data: bytes) -> str:
    return sha256(data).hexdigest()[:20]

"""Judge the probes by how their jobs ended, and draw conclusions about nodes."""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Iterable, Mapping
from typing import Final

from jobyard.exercise.built_in import NOT_SHARED
from jobyard.exercise.pairing import Pairings, Trial
from jobyard.exercise.probes import Probe
from jobyard.exercise.records import Cell, Sample, Status, worst_of
from jobyard.exercise.sampling import sample_folder
from jobyard.model.outcome import Cause
from jobyard.model.records import IN_FLIGHT, Attempt, JobRecord, State
from jobyard.model.standing import TEST, Fact, NodeFinding
from jobyard.store import logs

_CUT_OFF: Final = (Cause.NODE_LOST, Cause.PREEMPTED)
_REFUSED: Final = " refused it: "


def matrix(
    probes: Iterable[Probe],
    records: Mapping[str, JobRecord],
    attempts: Mapping[str, Attempt],
    seen: Mapping[str, float],
) -> list[Cell]:
    """Judge each test on each resource.

    `attempts` has each job's last, and `seen` when this process heard of its end.
    """
    samples: dict[tuple[str, str], list[Sample]] = {}
    by_test: dict[str, list[Sample]] = {}
    paired: dict[str, list[Trial]] = {}
    for probe in probes:
        test, sample = probe.test.name, sample_of(probe, records, attempts, seen)
        own = samples.setdefault((probe.target.resource, test), [])
        if probe.jobs:
            by_test.setdefault(test, []).append(sample)
        if probe.has_partners:
            paired.setdefault(test, []).append((probe.target, sample))
        else:
            own.append(sample)
    for test, trials in paired.items():
        for target, sample in Pairings(trials).samples():
            samples[target.resource, test].append(sample)
    for submitted in by_test.values():
        if all(_REFUSED in one.reason and one.status is Status.UNREACHED for one in submitted):
            for sample in submitted:
                sample.status = Status.ERROR
    # Where no node shares our files, that is how the site is made, and no fault.
    inapplicable = {test for test, found in by_test.items() if all(map(_lacks_shared_files, found))}
    inapplicable = inapplicable if len(inapplicable) < len(by_test) else set()
    return [Cell.of(*key, found) for key, found in samples.items() if key[1] not in inapplicable]


def sample_of(
    probe: Probe,
    records: Mapping[str, JobRecord],
    attempts: Mapping[str, Attempt],
    seen: Mapping[str, float],
) -> Sample:
    test, target, parts = probe.test, probe.target, []
    for job in probe.jobs:
        attempt = attempts.get(job.id)
        sample = Sample(target.number, target.node, *_verdict(records.get(job.id), attempt))
        if attempt and attempt.outcome and attempt.started:
            sample.output, sample.seconds = logs.tail(attempt), round(attempt.outcome.wall, 3)
            _keep_output(probe, attempt)
            test.review(sample, target, attempt, seen.get(job.id) or time.time())
        parts.append(sample)
    if parts:
        return worst_of(parts)
    status = Status.ERROR if test.fault else Status.UNREACHED
    return Sample(target.number, target.node, status, test.fault or target.obstacle)


def _lacks_shared_files(sample: Sample) -> bool:
    """Whether the node only lacks our files. That is no fault: the probe ran, so jobs can."""
    return sample.reason.startswith(NOT_SHARED)


def _verdict(record: JobRecord | None, attempt: Attempt | None) -> tuple[Status, str]:
    if record and record.state is State.DONE:
        return Status.PASS, ""
    if record and record.state in IN_FLIGHT:
        return Status.UNREACHED, f"it is still {record.state}"
    if record and record.state is State.WAITING and not record.reason:
        return Status.UNREACHED, "it has not been submitted"
    if not record or record.by_user or record.state not in (State.FAILED, State.CANCELLED):
        return Status.UNREACHED, (record and record.reason) or "the sweep was stopped"
    outcome = attempt.outcome if attempt else None
    if outcome is None or outcome.cause in _CUT_OFF:
        return Status.UNREACHED, record.reason
    if outcome.cause is Cause.CANCELLED:
        # If we did not remove it, a person did so in the scheduler.
        is_ours = attempt and attempt.started and record.reason != str(outcome)
        return Status.TIMEOUT if is_ours else Status.UNREACHED, record.reason
    status = Status.TIMEOUT if outcome.cause is Cause.OUT_OF_TIME else Status.FAIL
    return status, record.reason.partition("; on_exit says")[0]


def _keep_output(probe: Probe, attempt: Attempt) -> None:
    os.makedirs(folder := f"{probe.test.name}/{sample_folder(probe.target)}", exist_ok=True)
    if attempt.log and attempt.log.length:
        with open(f"{folder}/output.txt", "wb") as file:
            file.writelines(logs.read_log(attempt))


def facts_from(cells: list[Cell], suspects: Collection[str]) -> list[Fact]:
    """What the results prove about nodes.

    A node is blamed only for a test that another passed. A pass is kept only for one of the
    `suspects`.
    """
    passed_somewhere = {
        c.test for c in cells if any(sample.status is Status.PASS for sample in c.samples)
    }
    facts, now = [], time.time()
    for cell in cells:
        for sample in cell.samples if cell.test in passed_somewhere else ():
            if sample.undecided:
                continue
            if sample.status in (Status.FAIL, Status.TIMEOUT) and not _lacks_shared_files(sample):
                finding = NodeFinding.FAILED_PROBE
            elif sample.status is Status.PASS and sample.node in suspects:
                finding = NodeFinding.PASSED
            else:
                continue
            facts.append(Fact(sample.node, finding, now, TEST + cell.test, detail=sample.reason))
    return facts

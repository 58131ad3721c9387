"""The tests that need no folder. checks.sh has what they run."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Sequence
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from shlex import join
from typing import Final

from jobyard.exercise.doctor import TOLERATED_SKEW, clock_skew
from jobyard.exercise.records import Sample, Status, Target
from jobyard.exercise.sampling import sample_folder
from jobyard.exercise.tests import Test
from jobyard.model.job import Job, Rule, Setting
from jobyard.model.outcome import Cause
from jobyard.model.records import Attempt
from jobyard.model.resources import Resources
from jobyard.model.units import MIB, format_duration

USUAL_SOFTWARE: Final = ("bash", "tar")
NOT_SHARED: Final = "it shares no files with us"  # the words of checks.sh
_SECONDS: Final = 30.0  # each needs under one; short limits let a scheduler fit them in
_MEMORY: Final = 400 * MIB
_PAYLOAD: Final = "transfer/payload"
_MARKER: Final = "shared/marker"


class _Check(Rule):
    def command(self, job: Job, setting: Setting) -> str:
        command: str = job.details
        return command


class BuiltIn(Test):
    def __init__(self, name: str, software: Sequence[str], longest: float) -> None:
        super().__init__(name)
        self._software = software or USUAL_SOFTWARE
        self._resources = Resources(1, _MEMORY, int(name == "gpu"), min(_SECONDS, longest))
        self._model = _Check(name)
        self._script = self._model.attach(
            "checks.sh", Path(__file__).with_name("checks.sh").read_bytes()
        )

    def prepare(self) -> None:
        if self.name == "transfer":
            os.mkdir(self.name)
            Path(_PAYLOAD).write_bytes(os.urandom(16384))
        elif self.name == "shared":
            os.mkdir(self.name)
            Path(_MARKER).write_text(os.urandom(8).hex())

    def applies_to(self, target: Target) -> bool:
        return self.name != "gpu" or bool(target.gpus)

    def jobs(self, target: Target) -> list[Job]:
        rule = _Check(self.name)
        rule.attachments, rule.resources = self._model.attachments, self._resources
        if self.name != "gpu":  # a GPU may be long in coming free
            rule.group, rule.at_once = f"{target.number} {target.resource}", 1
        job = Job(self.name, rule)
        if self.name == "transfer":
            job.inputs, job.outputs = (_PAYLOAD,), (_copy_for(target),)
        job.details = join(["sh", self._script, self.name, *self._arguments, *job.outputs])
        return [job]

    @cached_property
    def _arguments(self) -> Sequence[str]:
        match self.name:
            case "transfer":
                return _PAYLOAD, sha256(self._payload).hexdigest()[:16]
            case "shared":
                return os.path.abspath(_MARKER), Path(_MARKER).read_text()
            case "clock":
                return [str(round(TOLERATED_SKEW))]
        return self._software if self.name == "software" else ()

    @cached_property
    def _payload(self) -> bytes:
        return Path(_PAYLOAD).read_bytes()

    def review(self, sample: Sample, target: Target, attempt: Attempt, seen: float) -> None:
        if sample.status is Status.PASS:
            if problem := self._problem(sample, target, attempt, seen):
                sample.status, sample.reason = Status.FAIL, problem
        elif attempt.outcome and attempt.outcome.cause is Cause.EXIT_CODE and sample.output:
            sample.reason = sample.output.splitlines()[-1]

    def _problem(self, sample: Sample, target: Target, attempt: Attempt, seen: float) -> str:
        if self.name == "transfer":
            with contextlib.suppress(OSError):
                if Path(_copy_for(target)).read_bytes() == self._payload:
                    return ""
            return "its output came back damaged"
        if self.name == "clock" and (read := re.search(r"^clock (\d+)$", sample.output, re.M)):
            # An attempt's token is our clock's reading when it was ordered, in microseconds.
            skew = clock_skew(float(read[1]), attempt.order.token / 1e6, seen)
            if abs(skew) > TOLERATED_SKEW:
                way = "ahead of" if skew > 0 else "behind"
                return f"its clock is at least {format_duration(abs(skew))} {way} ours"
        return ""


def _copy_for(target: Target) -> str:
    return f"transfer/{sample_folder(target)}/payload"

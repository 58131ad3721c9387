"""Ask whether to keep a result, or apply the answer that the user has given."""

from __future__ import annotations

from collections.abc import Mapping
from zlib import crc32

from msgspec import structs

from jobyard.model.errors import abridge
from jobyard.model.fingerprint import Fingerprint
from jobyard.model.job import Job
from jobyard.model.question import Choice, Question, Topic
from jobyard.model.records import Result
from jobyard.plan.inventory import Inventory


class Questions:
    """A plan's questions. One with no answer is planned as if kept, so that all are found."""

    def __init__(self, inventory: Inventory, answer: Choice | None) -> None:
        self.answer = answer
        self.open: dict[Job, Question] = {}
        self.kept: dict[Job, Question] = {}  # by this run's answer, as is `remade`
        self.remade: dict[Job, Question] = {}
        self._inventory = inventory

    def ask(self, job: Job, topic: Topic, detail: str) -> str:
        """Ask about a job's result, or apply the answer.

        Returns why the job must run, or nothing if it is kept or there is no answer yet.
        """
        question = Question(job.id, topic, detail)
        if self.answer is Choice.REMAKE and topic is not Topic.CANNOT_REMAKE:
            self.remade[job] = question
            return detail
        (self.kept if self.answer is Choice.KEEP else self.open).setdefault(job, question)
        return ""

    def ask_once(self, job: Job, result: Result, topic: Topic, detail: str, case: str) -> str:
        """As `ask`, unless the result has been kept before in this `case`.

        `case` is short, and stands for what is different now, such as a program's new digest. It
        is stored with the result, whose record goes on saying what really made it.
        """
        if case in result.kept:
            return ""
        if self.answer is Choice.KEEP:
            result = self._inventory.unsaved.get(job, result)
            self._inventory.unsaved[job] = structs.replace(result, kept=(*result.kept, case))
        return self.ask(job, topic, detail)

    def ask_about_programs(
        self, job: Job, result: Result, now: Fingerprint, obstacle: str = ""
    ) -> str:
        """Ask once if installed programs have changed. An `obstacle` keeps the job from running."""
        if not (changed := now.programs_changed_since(result.fingerprint)):
            return ""
        names = abridge(name if " " in name else f"program {name}" for name in changed)
        case = f"{crc32(ascii(sorted(changed.items())).encode()):x}"
        topic = Topic.CANNOT_REMAKE if obstacle else Topic.PROGRAM_CHANGED
        return self.ask_once(job, result, topic, f"{names} changed{obstacle}", case)

    def withdraw(self, pending: Mapping[Job, str]) -> None:
        """Drop the questions about jobs that have turned out to run in any case."""
        for questions in self.open, self.kept:
            for job in [job for job in questions if pending.get(job)]:
                del questions[job]

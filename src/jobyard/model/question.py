"""What a run asks when both keeping a result and making it again could be wrong."""

from __future__ import annotations

from collections.abc import Sequence
from enum import StrEnum
from typing import Final

from msgspec import Struct

from jobyard.model.errors import JobyardError, count

_MOST_LISTED: Final = 10  # cases of each topic


class Choice(StrEnum):
    KEEP = "keep"
    REMAKE = "remake"


class Topic(StrEnum):
    NO_RECORD = "no_record"
    PROGRAM_CHANGED = "program_changed"
    SOURCES_GONE = "sources_gone"
    CANNOT_REMAKE = "cannot_remake"


_HEADINGS: Final = {
    Topic.NO_RECORD: "These outputs have no record, so they may be cut short or out of date",
    Topic.PROGRAM_CHANGED: "These results were made with software that has changed since",
    Topic.SOURCES_GONE: "These results would be replaced, since their sources have gone",
    Topic.CANNOT_REMAKE: "These results are out of date, and their sources have gone",
}


class Question(Struct, frozen=True, gc=False):
    job: str
    topic: Topic
    detail: str  # as in "program bwa changed"; it is the job's reason if it is remade


class Unanswered(JobyardError):
    """A run cannot go on until the user has answered its questions."""

    def __init__(
        self, questions: Sequence[Question], keep: str = "--keep", remake: str = "--remake"
    ) -> None:
        """`keep` and `remake` are the commands that give those answers."""
        self.questions = questions
        lines = [f"only you can say whether to keep {count(len(questions), 'result')}"]
        for topic, heading in _HEADINGS.items():
            if cases := [one for one in questions if one.topic is topic]:
                lines.append(f"  {heading}:")
                lines += [f"    {one.job}: {one.detail}" for one in cases[:_MOST_LISTED]]
                if (rest := len(cases) - _MOST_LISTED) > 0:
                    lines.append(f"    and {rest:,} more, which a dry run lists")
        remedy = f"To keep them as they are:  {keep}\n  To make them again:        {remake}"
        if any(one.topic is Topic.CANNOT_REMAKE for one in questions):
            remedy += "\n  To make a result again, first bring back its sources."
        super().__init__("\n".join(lines), remedy)

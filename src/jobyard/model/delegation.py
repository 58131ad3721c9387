"""What a submit file's job leaves to HTCondor itself, and where the two meet on the node.

The format makes a `Delegation`, and the back end gets it as the job's directives. The names are
those of files in HTCondor's scratch folder.
"""

from __future__ import annotations

from typing import Final

import msgspec

WORK_FOLDER: Final = ".jobyard-job"  # formats/htcondor/starter.sh lists its files
UPLOAD: Final = ".jobyard-upload-{}"  # by its place in `uploads`
MATCH_ATTRIBUTE: Final = "JobyardMatch{}"  # of the job's ad, by its place in `matches`


class Delegation(msgspec.Struct, frozen=True, omit_defaults=True):
    downloads: tuple[str, ...] = ()  # URLs
    uploads: tuple[str, ...] = ()
    matches: tuple[str, ...] = ()  # each a `$$(...)`, for the matched machine to decide
    streams: dict[str, str] = {}  # `output` or `error`, and the path that shows it meanwhile
    saves_on_exit: bool = False  # it exits to have a checkpoint taken
    saves_on_eviction: bool = False
    kill_signal: str = ""

    @property
    def saves(self) -> bool:
        return self.saves_on_exit or self.saves_on_eviction

    def as_directives(self) -> tuple[tuple[str, ...], ...]:
        return () if self == Delegation() else ((msgspec.json.encode(self).decode(),),)

    @staticmethod
    def from_directives(directives: tuple[tuple[str, ...], ...]) -> Delegation | None:
        return msgspec.json.decode(directives[0][0], type=Delegation) if directives else None

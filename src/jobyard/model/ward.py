"""Jobs for which a later one answers.

A guardian comes after its wards, but starts as soon as none of them can go on, whether they are
done, have failed, or wait for one that has. When it is retried, they are run again first.
"""

from __future__ import annotations

from msgspec import Struct


class Guardian(Struct, frozen=True):
    job: str
    absolves: bool = True  # once it is done, so are they
    resumes: bool = False  # its failure is no reason to repeat those that are done
    judges: bool = False  # its nearest wards' failures wait for it, even through a crash


class Ward(Struct, frozen=True):
    guardians: tuple[Guardian, ...]  # each is a ward of those that follow
    aborts: tuple[int, str] | None = None  # an exit code, and the guardian whose wards it cancels

"""Finalizers: jobs such as a DAG node's POST script, which have the last word on other jobs.

A finalizer comes after the jobs that it covers, but starts as soon as none of them can go on,
whether they are done, have failed, or wait for one that has. When it is retried, so are they.
"""

from __future__ import annotations

from msgspec import Struct


class Finalizer(Struct, frozen=True):
    job: str
    prefix: str  # of the ids of the jobs that it covers
    accepts_failures: bool = True  # once it is done, so are they
    resumes: bool = False  # its failure is no reason to repeat those that are done
    judges: bool = False  # the failures of the nearest wait for it, even through a crash


class Coverage(Struct, frozen=True):
    """The finalizers that cover a job."""

    finalizers: tuple[Finalizer, ...]  # each is itself covered by those that follow
    aborts: tuple[int, str] | None = None  # an exit code, and the finalizer whose jobs it cancels

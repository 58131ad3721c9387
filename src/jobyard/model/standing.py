"""What is known for and against the nodes of a site."""

from __future__ import annotations

from enum import StrEnum
from typing import Final

from msgspec import Struct

LIFETIME: Final = 7 * 86400.0  # seconds for which evidence counts; a decision stays
TEST: Final = "test "  # starts the kind of a sweep's test, as no rule's name can


class NodeFinding(StrEnum):
    FAILED = "failed"  # a job failed here, and then succeeded elsewhere
    FAILED_PROBE = "failed_probe"
    PASSED = "passed"
    EXCLUDED = "excluded"
    ADMITTED = "admitted"
    RESET = "reset"


DECISIONS: Final = frozenset({NodeFinding.EXCLUDED, NodeFinding.ADMITTED, NodeFinding.RESET})


class Fact(Struct, frozen=True):
    node: str
    finding: NodeFinding
    time: float
    kind: str = ""  # of job: its rule, or a test
    job: str = ""
    detail: str = ""
    in_a_row: bool = True  # nothing has succeeded on the node since this failure


class Standing(StrEnum):
    GOOD = "good"
    SUSPECT = "suspect"
    EXCLUDED = "excluded"  # by a person, as is the next
    ADMITTED = "admitted"

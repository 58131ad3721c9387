import os
import subprocess
import sys
from pathlib import Path

import pytest

CAMPAIGN = [sys.executable, str(Path(__file__).parent)]
SEEDS = os.environ.get("JOBYARD_TEST_SEEDS")


def campaign(*arguments):
    return subprocess.run([*CAMPAIGN, *arguments], capture_output=True, text=True)


@pytest.mark.timeout(900)  # Fifty seeds take minutes on a busy machine.
@pytest.mark.parametrize(
    "seeds", [SEEDS] if SEEDS else [f"{n}-{n + 49}" for n in range(0, 250, 50)]
)
def test_the_promises_hold(seeds):
    done = campaign(seeds)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("breakage", "complaint"),
    [
        ("claim", "promise 3: two attempts"),
        ("receipt-order", "promise 4: j"),
        ("lease", "has lost the lease goes on writing"),
        ("fresh-view", "because a cache hid"),
    ],
)
def test_it_fails_if_jobyard_is_broken_and_the_failure_replays(breakage, complaint):
    found = campaign("0-199", "--until", complaint, "--break", breakage)
    assert found.returncode == 1 and complaint in found.stdout, found.stdout + found.stderr
    problem, replay, _faults, _totals = found.stdout.splitlines()[-4:]
    command = replay.removeprefix("  replay: ")
    first, second = (subprocess.getoutput(command) for _ in range(2))
    assert problem in first and first == second

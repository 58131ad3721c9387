"""Programs that a test needs, and that only CI is sure to have."""

import os
import shutil

import pytest


def need(program):
    if not (path := shutil.which(program)):
        assert not os.environ.get("JOBYARD_TEST_ALL"), f"{program} is missing"
        pytest.skip(f"{program} is not installed")
    return path

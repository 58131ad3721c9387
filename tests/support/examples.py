"""What the tests of the examples need: real data, which is not in this repository, and tools."""

import os
import shutil
from pathlib import Path

import pytest

_CHECKOUT = Path(__file__).resolve().parents[2]
_DATA = Path(os.environ.get("JOBYARD_TEST_DATA", _CHECKOUT.parent / "shared/data")).resolve()
EXAMPLES = _CHECKOUT / "examples"


def real_data(name):
    if not (_DATA / name).is_dir():
        pytest.skip(f"the real data in {name}/ is absent; set JOBYARD_TEST_DATA to its parent")
    return _DATA / name


def require_tools(*tools):
    if absent := [tool for tool in tools if not shutil.which(tool)]:
        pytest.skip(f"not installed: {', '.join(absent)}")


def variants(vcf_lines):
    """Without the header, which holds paths and a date."""
    return [line for line in vcf_lines if not line.startswith("##")]

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobyard.backends.commands import safe_name
from jobyard.backends.drmaa import DrmaaBackend, DrmaaOptions
from jobyard.backends.slurm import SlurmBackend, SlurmOptions
from jobyard.backends.transport import LocalTransport, Transport
from jobyard.model.errors import JobyardError


@given(st.text())
def test_any_text_makes_a_safe_name(text):
    assert re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,39}", safe_name(text))


def test_missing_commands_are_named():
    backend = SlurmBackend(SlurmOptions(), LocalTransport())
    backend.commands = ("sh", "no-such-sbatch")
    with pytest.raises(JobyardError, match="cannot find no-such-sbatch\n"):
        backend.check()


def test_drmaa_names_the_extra_when_its_package_is_missing(tmp_path, monkeypatch):
    (tmp_path / "drmaa.py").write_text("raise ModuleNotFoundError('No module named drmaa')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(JobyardError, match=re.escape("jobyard[drmaa]")):
        DrmaaBackend(DrmaaOptions(), LocalTransport()).check()


def test_drmaa_refuses_another_host():
    class Remote(Transport):
        run = write = None

    with pytest.raises(JobyardError, match="Remove `host`"):
        DrmaaBackend(DrmaaOptions(), Remote()).check()

"""URLs among a job's files, on each kind of site."""

import shutil

import pytest
from support.project import until

from jobyard.channel.contact import CONTACT


@pytest.fixture
def far(project, tmp_path):
    project.write("seed", "1\n")
    project.workflow(f"""
        far = "file://{tmp_path}/far/"
        wf.job("out", input="seed", output=temp(far + "a"), shell="cp {{input}} {{output}}")
        wf.job("in", input=far + "a", output=[far + "b", "near"], shell="tee {{output}} <{{input}}")
    """)
    return tmp_path / "far"


def arrived(project, far):
    return {one.name: one.read_text() for one in far.iterdir()} == {"b": project.read("near")}


def test_through_a_queue(project, site, far):
    assert "a URL needs Jobyard" in project.run(*site, "-o", "python=none", expect=1).text
    project.run(*site)
    assert arrived(project, far)


def test_on_a_pilot_that_shares_no_files(project, tmp_path, far):
    run = project.start("--on", "workers", "-o", "listen=127.0.0.1")
    until((project / CONTACT).exists)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    shutil.copy(project / CONTACT, elsewhere)
    project.start("-C", elsewhere, "--contact", "contact.json", command="worker")
    run.finish()
    assert arrived(project, far)

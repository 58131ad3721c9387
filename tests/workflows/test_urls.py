"""URLs among inputs and outputs, as far as `file://` can show. The rest needs an S3 server."""

import os

import pytest
from support.project import until


def test_a_copy_that_fails_is_repeated_without_the_command(project, tmp_path):
    """The command puts a file where the copy needs a folder."""
    project.workflow(f"""
        wf.job("one", output=["file://{tmp_path}/far/out", "near"], shell='''
            echo ran >>events; echo 1 | tee {{output}}; touch {tmp_path}/far''')
    """)
    run = project.start()
    until(lambda: "trying again" in project.jobyard("logs", "one", expect=None).stdout, pause=0.5)
    run.signal(2)
    run.finish(130)
    assert not (project / "near").exists()
    (tmp_path / "far").unlink()
    project.run()
    assert (tmp_path / "far/out").read_text() == project.read("near") == "1\n"
    assert project.lines("events") == ["ran"]


def test_only_a_finished_job_delivers(project, tmp_path):
    project.workflow(f"""
        far = "file://{tmp_path}/far/"
        wf.job("fails", output=far + "a", shell="echo half >{{output}}; exit 3")
        wf.job("forgets", output=[far + "b", far + "c"], shell="touch {{output[0]}}")
        wf.job("excused", output=far + "d", shell="echo 1 >{{output}}; exit 3", success_codes=[3])
        wf.job("one", input=far + "d", output=far + "e", shell="cp {{input}} {{output}}", group="g")
        wf.job("too", input=far + "e", output="f", shell="cp {{input}} {{output}}", group="g")
    """)
    assert f"file://{tmp_path}/far/c was not made" in project.run("-k", expect=1).text
    assert sorted(os.listdir(tmp_path / "far")) == ["d", "e"] and project.read("f") == "1\n"
    (aside,) = project.path.glob(".jobyard/aside/**/a")
    assert aside.read_text() == "half\n"


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("input='nonsense://a/b'", "cannot use nonsense://a/b"),
        ("output=protected('file:///a/b')", "cannot be this output"),
        ("input=glob_wildcards('s3://{bucket}/a').bucket", "cannot search for buckets"),
    ],
)
def test_a_url_that_cannot_work_is_refused(project, setting, words):
    project.workflow(f"wf.job('one', {setting}, shell='true')")
    assert words in project.run(expect=2).stderr

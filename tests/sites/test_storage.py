"""A site's `storage`, with a folder for the object store. Real S3 is in tests/clusters."""

import shutil

import pytest
from support.site_runs import SiteFaults, SiteRuns, on, wrap

CHAIN = """
    import helpers

    wf.rule("first", input="seed", output=temp("tmp"), shell="bin/double < {input} > {output}")
    wf.rule("second", input="tmp", output=["mid *[1]", directory("tree")], shell='''
        cp {input} {output[0]}; mkdir -p tree/empty; cp bin/double tree/''')

    @wf.rule("third", input=["mid *[1]", "tree"], output="final")
    def third(job):
        assert (job.input[1] / "empty").is_dir() and (job.input[1] / "double").stat().st_mode & 64
        job.output[0].write_text(helpers.shout(job.input[0].read_text()))

    wf.rule("here", input="tree/double", output="copy", shell="cp {input} {output}", local=True)
    wf.target("final")
"""


@pytest.fixture
def bucket(tmp_path):
    return tmp_path / "bucket"


@pytest.fixture
def site(queue, bucket):
    return on("fake", storage=f"file://{bucket}")


def stored(bucket):
    files = (path.relative_to(bucket).parts[1:] for path in bucket.rglob("*") if path.is_file())
    return sorted("/".join(parts).rpartition("@")[0] for parts in files if ".jobyard" not in parts)


def ran(project):
    attempts = project.history()
    return sorted(one["job"] for one in attempts if one["run"] == attempts[-1]["run"])


def test_intermediates_stay_in_storage_until_they_are_needed_here(project, site, bucket):
    project.workflow(CHAIN)
    project.write("helpers.py", "def shout(text): return text.upper()")
    project.write("bin/double", "#!/bin/sh\nsed p")
    (project / "bin/double").chmod(0o755)
    project.write("seed", "a\n")
    project.run(*site)
    assert project.read("final") == "A\nA\n"
    assert not any((project / name).exists() for name in ("tmp", "mid *[1]", "tree"))
    names = "bin/double", "final", "helpers.py", "mid%20%2A%5B1%5D", "seed", "tree"
    kept = [f"@files/{name}" for name in names]
    assert stored(bucket) == kept
    assert "Nothing to do" in project.run().stdout

    project.write("seed", "b\n")
    project.run(*site)
    assert project.read("final") == "B\nB\n" and stored(bucket) == kept  # no old versions

    shutil.copytree(bucket, backup := bucket.with_name("backup"))
    shutil.rmtree(bucket)
    assert "output mid *[1] is missing" in project.run("-n").stdout
    backup.rename(bucket)

    assert "@files/tree@" in project.jobyard("clean", "-n", "second").stdout
    project.jobyard("clean", "second")
    assert stored(bucket) == [*kept[:3], "@files/seed"]
    assert "Nothing to do" in project.run(*site).stdout
    project.run("--force", "third", *site)

    project.run("copy", "mid *[1]")
    assert ran(project) == ["here"]
    assert project.read("mid *[1]") == "b\nb\n" and project.read("copy").endswith("sed p")
    assert "Nothing to do" in project.run("copy", "final").stdout


def test_a_duplicate_submission_finds_the_claim_taken(project, site):
    wrap(project, "fake-submit", 'real "$@" >/dev/null; real "$@"')
    project.workflow(f"wf.job('only', shell='echo ran >> {project / 'events'}')")
    project.run(*site)
    assert project.lines("events") == ["ran"]


def test_each_way_of_ending_comes_home(project, site):
    SiteRuns().test_each_way_of_ending_comes_home(project, site)


def test_a_group_a_pipeline_and_a_graph_that_grows(project, site):
    SiteRuns().test_a_group_a_pipeline_and_a_graph_that_grows(project, site)


def test_an_output_that_cannot_be_stored_is_named(project, site):
    project.workflow("wf.job('only', output='pipe', shell='mkfifo pipe')")
    assert "missing output: cannot store pipe: " in project.run(*site, expect=1).text


def test_a_killed_controller_costs_no_work(project, site):
    SiteFaults().test_a_killed_controller_costs_no_work(project, site)


def test_doctor_takes_storage_for_what_is_wanted_and_leaves_nothing_there(project, queue, bucket):
    report = project.json("doctor", "--on", "fake", "-o", f"storage=file://{bucket}")
    checks = {one["check"]: one for one in report["checks"]}
    assert checks["shared files"]["status"] == "ok"
    assert str(bucket) in checks["shared files"]["detail"]
    assert not [path for path in bucket.rglob("*") if path.is_file()]


def test_a_prefix_on_a_shared_disk_is_closed_to_others(project, queue, bucket):
    project.workflow("wf.job('a', output='a', env={'TOKEN': 'secret'}, shell='touch a')")
    project.run(*on("fake", storage=f"file://{bucket}"))
    assert [prefix.stat().st_mode & 0o077 for prefix in bucket.iterdir()] == [0]

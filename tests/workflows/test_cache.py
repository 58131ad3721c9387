"""The shared cache, between the projects of a lab."""

import os
import shutil

import pytest
from support.project import Project, until

INDEX = """
    wf.job("index", input="genome", output=["log", directory("index")], cache=True,
           params={"k": wf.config.get("k", 1)}, shell='''
        echo $JOBYARD_JOB >> ../ran; mkdir -p index/empty; echo {params.k} | tee log > index/k
        cp genome index/tool; chmod +x index/tool''')

    @wf.job("count", input="index", output="count", cache=True)
    def count(job):
        open("../ran", "a").write("count\\n")
        open("count", "w").write(open("index/k").read())
"""


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "the cache"


@pytest.fixture
def other(project, tmp_path, cache):
    """A second project. Both have the workflow, and the cache in their settings."""
    (tmp_path / "other").mkdir()
    other = Project(tmp_path / "other")
    for one in project, other:
        one.workflow(INDEX)
        one.write("genome", "ACGT")
        one.write("jobyard.toml", f'cache = "{cache}"\n')
    yield other
    other.close()


def ran(project):
    return project.lines("../ran")


def entries(cache):
    return sorted(path.parent for path in cache.glob("entries/*/*/entry.json"))


def test_another_project_takes_the_outputs_and_their_provenance(project, other, cache):
    project.run()
    (project / "index/k").write_text("edited in place\n")
    assert [job["cached"] for job in other.json("run", "-n")["jobs"]] == [True, True]
    assert "The cache has the outputs of 2" in other.run("-n").stdout
    assert "2 from the cache" in other.run().text
    assert not ran(other) and other.read("count") == other.read("index/k") == "1\n"
    assert os.access(other / "index/tool", os.X_OK) and (other / "index/empty").is_dir()
    assert os.stat(other / "log").st_mode & 0o300 == 0o200
    assert str(project.path) in other.jobyard("provenance", "count").stdout
    assert str(project.path) in other.jobyard("why", "count").stdout
    assert "Nothing to do" in other.run().text
    assert cache.stat().st_mode & 0o077 == 0


def test_a_reverted_parameter_hits_and_force_does_not(project, other, cache):
    for k in 1, 2, 1:
        project.run("--set", f"k={k}")
        assert project.read("count") == f"{k}\n"
    assert len(ran(project)) == 4
    before = entries(cache)
    project.run("--force", "index")
    assert ran(project)[4:] == ["index"]
    assert len(entries(cache)) == 4 and entries(cache) != before


@pytest.mark.parametrize("changed", ["data", "helper.sh", "bin/tool", "old"])
def test_whatever_decides_the_result_is_in_the_key(project, other, changed):
    for one in project, other:
        one.workflow("""wf.job("a", input="data", output="out", cache=True,
                               shell="sh helper.sh > out; tool >> out; cat data old >> out")""")
        for name in "data", "helper.sh", "bin/tool", "old":
            one.write(name, f"#!/bin/sh\necho {'new' if one is other and name == changed else 1}\n")
        (one / "bin/tool").chmod(0o755)
        one.env["PATH"] = f"{one / 'bin'}:{one.env['PATH']}"
        one.run()
    assert "new" in other.read("out")


def test_a_dry_run_foresees_a_hit_behind_a_deleted_temporary_file(project, other):
    project.workflow("""
        wf.job("t", output=temp("t"), shell="echo 1 > t")
        wf.job("a", input="t", output="a", cache=True, shell=f"echo {wf.config['k']} > a")
    """)
    for k in 1, 2:
        project.run("--set", f"k={k}")
    jobs = project.json("run", "-n", "--set", "k=1")["jobs"]
    assert {job["id"]: job["cached"] for job in jobs} == {"t": False, "a": True}
    assert "1 from the cache" in project.run("--set", "k=1").text


def test_a_job_behind_a_flag_is_not_cached(project, other, cache):
    project.workflow("""
        wf.job("load", output="loaded", shell="touch loaded")
        wf.job("query", input="loaded", output="out", shell="echo 1 > out", cache=True)
    """)
    assert "query is not cached, because its input loaded" in project.run().stderr
    assert not entries(cache)


@pytest.mark.parametrize("harm", ["changed", "missing", "manifest"])
def test_a_damaged_entry_is_made_again_at_no_cost_in_retries(project, other, cache, harm):
    project.run("index")
    (entry,) = entries(cache)
    (file := entry / ("entry.json" if harm == "manifest" else "1/tool")).unlink()
    if harm != "missing":
        file.write_text("ACGA")
    other.run("index")
    assert ran(other) == ["index"] and other.read("index/tool") == "ACGT"
    shutil.rmtree(project / "index")
    project.run("index")
    assert ran(project) == ["index"] and project.read("index/tool") == "ACGT"


def test_two_projects_fill_one_entry_at_once(project, other, cache, tmp_path):
    cache.mkdir()
    cache.chmod(0o2770)
    for one in project, other:
        one.workflow(f"""wf.job("a", output="out", cache=True, shell='''echo >> ../ran
            until [ -d {tmp_path}/go ]; do sleep 0.02; done; head -c 9M /dev/urandom > out''')""")
    runs = project.start(), other.start()
    until(lambda: ran(project) and ran(other))
    (tmp_path / "go").mkdir()
    for run in runs:
        assert "cache" not in run.finish()
    made = {(one / "out").read_bytes() for one in (project, other)}
    (project / "out").unlink()
    project.run()
    assert len(ran(project)) == 1 and (project / "out").read_bytes() in made
    assert {entry.stat().st_mode & 0o777 for entry in entries(cache)} == {0o770}
    assert {(entry / "0").stat().st_mode & 0o777 for entry in entries(cache)} == {0o440}


def test_the_entry_that_was_used_longest_ago_goes(project, cache):
    project.write("jobyard.toml", f'[cache]\nlocation = "{cache}"\nsize = "2500K"\n')
    project.workflow("""wf.rule("r", output="{n}.out", cache=True,
        shell="echo {wildcards.n} >> ../ran; head -c 1M /dev/zero >{output}")""")
    for name in "abacab":
        project.run(f"{name}.out")
        (project / f"{name}.out").unlink()
    assert ran(project) == list("abcb") and len(entries(cache)) == 2


def test_a_cache_that_cannot_be_written_costs_only_a_warning(project, other):
    reply = project.run("--cache", "genome/below")
    assert reply.stderr.count("The cache did not take") == 1 and project.read("count") == "1\n"
    assert "is not a folder" in project.run("--cache", "genome", expect=2).stderr
    assert "cannot use" in project.run("--cache", "nonsense://a/b", expect=2).stderr


def test_a_snakefiles_cache_directive(project, other):
    for one in project, other:
        one.write(
            "Snakefile",
            'rule index:\n  input: "genome"\n  output: "index"\n  cache: True\n'
            '  shell: "echo index >> ../ran; cp {input} {output}"\n',
        )
        assert "--cache" not in one.run("Snakefile").text
    assert (ran(project), ran(other), other.read("index")) == (["index"], [], "ACGT")
    assert "Nothing to do" in other.run("Snakefile").text


def test_an_entry_may_be_replaced_the_moment_that_it_is_whole(project, other, cache):
    job = 'wf.job("a", output="out", cache=True, shell="echo made > out")'
    other.workflow(job)
    project.workflow(f"""
        import os, subprocess, sys
        {job}

        def chmod(path, mode, usual=os.chmod, **more):
            if str(path).endswith("/entry.json"):
                words = sys.executable, "-m", "jobyard", "run", "--force", "a"
                subprocess.run(words, cwd="{other.path}", check=True)
            usual(path, mode, **more)

        os.chmod = chmod
    """)
    assert "cache" not in project.run().text
    assert other.read("out") == "made\n" and len(entries(cache)) == 1

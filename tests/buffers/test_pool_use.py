"""A pool's real use, its own terms, and the inputs that the jobs on a node share."""

import os

import pytest
from support.pools import COPY, Pool, gate
from support.project import Project, until
from support.users import GROUP, as_user, shared_project

M = 1 << 20
COUNTED = {"start_stage_in": f'echo "$JOBYARD_SOURCE" >> copied; {COPY}'}


def report_on(project):
    return project.json("buffer", "list")["pools"][0]


@pytest.mark.parametrize("node_local", [False, True])
def test_an_overrun_is_reported_and_counts_against_the_pool(project, node_local):
    pool = Pool(project, node_local=node_local)
    (project / "big").write_bytes(os.urandom(8 * M))  # moved in, so that no sample sees a part
    project.workflow(f"""
        wf.job("hog", scratch="1M", shell="mv big {{scratch}}; {gate("hog")}")
        wf.job("first", shell="{gate("first")}")
        wf.job("next", scratch="4M", after="first", shell="touch began")
    """)
    run = project.start("-j", 3)
    until(lambda: 8 * M in [entry.used for entry in pool.entries()])
    report = report_on(project)
    assert [report[key] / M for key in ("booked", "written", "used", "free")] == [1, 8, 8, 2]
    assert "8M (overrun)" in project.jobyard("buffer", "list").stdout
    project.write("go-first")
    until(lambda: pool.states().get("next") == "pending")
    assert not (project / "began").exists()
    project.write("go")
    assert run.finish().count("hog needs more scratch: it had 8M in a buffer of 1M") == 1
    assert "8M in a buffer of 1M" in project.history("hog")[0]["detail"]


def test_a_pool_can_end_the_jobs_that_overrun(project):
    pool = Pool(project, on_overrun="end")
    project.workflow("""
        fill = "head -c 2M /dev/urandom > {scratch}/big"
        wf.job("slow", scratch="1M", shell=fill + "; sleep 600")
        wf.job("quick", scratch="1M", output="quick", shell=fill + "; touch {output}")
        wf.job("sparse", scratch="1M", shell="truncate -s 1G {scratch}/holes")
    """)
    project.run("-k", "-j", 3, expect=1)
    causes = {one["job"]: one["cause"] for one in project.history()}
    assert causes == {"slow": "out_of_disk", "quick": "out_of_disk", "sparse": "success"}
    assert pool.is_empty() and not (project / "quick").exists()


@pytest.mark.parametrize("node_local", [False, True])
def test_other_settings_cannot_enlarge_a_pool_but_an_edit_can(project, tmp_path, node_local):
    pool = Pool(project, node_local=node_local)
    project.workflow("wf.job('a', scratch='1M', shell='true')")
    project.run()
    (tmp_path / "other").mkdir()
    other = Project(tmp_path / "other")
    Pool(other, pool.path, capacity="50M", node_local=node_local)
    other.workflow("wf.job('big', scratch='20M', shell='true')")
    assert "the pool fast holds 10M" in other.run(expect=1 if node_local else 2).text
    assert report_on(other)["total"] == 10 * M
    assert str(project / "jobyard.toml") in report_on(other)["set_by"]
    project.write("jobyard.toml", project.read("jobyard.toml").replace("10M", "30M"))
    project.jobyard("buffer", "gc")
    other.jobyard("release", "--all", expect=None)
    text = other.run().text
    assert node_local or "has its own capacity" in text


def test_the_owner_of_its_folder_has_the_last_word_on_a_pools_limits():
    with shared_project() as project:
        (path := project.path.parent / "fast").mkdir()
        os.chown(path, 64101, GROUP)
        path.chmod(0o3770)
        owner, guest = as_user(project, 64101), as_user(project, 64102)
        Pool(project, path, capacity="50M")
        guest.jobyard("buffer", "create", "early", "--size", "2M")
        project.write("jobyard.toml")
        Pool(project, path, user_limit="3M")
        owner.jobyard("buffer", "gc")
        project.write("jobyard.toml")
        Pool(project, path, capacity="50M")
        refusal = guest.jobyard("buffer", "create", "more", "--size", "2M", expect=2).text
        assert "user 64102 has 2M of 3M" in refusal


def test_the_jobs_on_a_node_share_one_copy_of_a_file_and_of_a_folder(project):
    pool = Pool(project, commands=COUNTED, node_local=True)
    project.write("ref", "one\n")
    project.write("index/deep/part", "two\n")
    project.workflow("""
        wf.rule("read", input=["ref", "index"], output="out/{n}", scratch="1M",
                shell="cat {input[0]} {input[1]}/deep/part > {output}; rm -r {input}")
        wf.target(expand("out/{n}", n=range(5)))
    """)
    project.run("-j", 3)
    assert sorted(map(os.path.basename, project.lines("copied"))) == ["index", "ref"]
    assert {project.read(f"out/{n}") for n in range(5)} == {"one\ntwo\n"}
    until(pool.is_empty)


def test_an_idle_copy_gives_way_to_a_job_that_needs_the_whole_pool(project):
    pool = Pool(project, commands=COUNTED, node_local=True)
    (project / "ref").write_bytes(os.urandom(M))
    project.workflow("""
        wf.job("a", input="ref", scratch="10M", shell="true")
        wf.job("b", input="ref", scratch="10M", after="a", shell="true")
        wf.job("whole", scratch="10M", after="b", shell="ls {scratch}/../.. > seen")
        wf.job("c", input="ref", scratch="10M", after="whole", shell="test -s {input}")
    """)
    project.run()
    assert len(project.lines("seen")) == 1 and len(project.lines("copied")) == 2
    until(pool.is_empty)


def test_a_write_to_a_shared_input_gives_no_result(project):
    Pool(project, node_local=True)
    project.write("ref", "one\n")
    project.workflow("""
        wf.job("a", input="ref", output="a", scratch="1M",
               shell="echo more >> {input}; cp {input} {output}")
        wf.job("b", input="ref", output="b", scratch="1M", shell="cp {input} {output}")
    """)
    assert "share_inputs = false" in project.run("-j", 1, "-k", expect=1).text
    assert not (project / "a").exists() and project.read("b") == project.read("ref") == "one\n"
    project.write("jobyard.toml")
    Pool(project, node_local=True, share_inputs=False)
    project.jobyard("release", "a")
    project.run()
    assert project.read("a") == "one\nmore\n"


def test_usage_has_the_pools_that_only_their_nodes_see(project, tmp_path):
    Pool(project, tmp_path / "on-$DISK", node_local=True, account="lab")
    project.workflow("wf.job('a', scratch='1M', shell='true')")
    project.env["DISK"] = "node"
    project.run()
    (on_the_node,) = project.json("buffer", "usage")["usage"]
    del project.env["DISK"]
    (elsewhere,) = project.json("buffer", "usage")["usage"]
    assert elsewhere["account"] == "lab"
    assert 0 < elsewhere["byte_hours"] <= on_the_node["byte_hours"]

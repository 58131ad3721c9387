"""Faults that random histories have found. A seed's story shifts whenever the test changes."""

import pytest
from support.project import until


@pytest.mark.parametrize("part", ["'parts/a'", "temp('parts/a')"])
def test_an_output_deleted_from_a_folder_under_its_reader_is_made_again(project, part):
    project.workflow(f"""
        wf.rule("part", output={part}, shell="echo a > {{output}}")
        wf.rule("gather", input="parts", output="all",
                shell="touch ../waiting; until [ -e ../go ]; do sleep 0.02; done; ls parts > all")
        wf.target("all")
    """)
    run = project.start()
    until((project / "../waiting").exists)
    (project / "parts/a").unlink()
    project.write("../go")
    run.finish()
    assert project.read("all") == "a\n"


@pytest.mark.parametrize("name", ["parts/{s}/n", "alias/{s}", "alias/{s}/n", "data/../parts/{s}"])
def test_dropping_a_sample_asks_nothing_about_its_deleted_temporary_files(project, name):
    for sample in "ab":
        project.write(f"data/{sample}", sample)
    (project / "alias").symlink_to("parts")
    project.workflow(f"""
        wf.rule("part", input="data/{{s}}", output=temp(directory("parts/{{s}}")),
                shell="mkdir {{output}}; cp {{input}} {{output}}/n")
        wf.rule("gather", input=expand({name!r}, s=list(wf.config["samples"])), output="all",
                shell="find -L {{input}} -type f | xargs cat > all")
        wf.target("all")
    """)
    project.run("--set", "samples=ab")
    project.run("--set", "samples=b")
    assert project.read("all") == "b"


def test_a_link_is_judged_only_when_the_output_that_it_leads_to_is_made(project):
    project.workflow("""
        n = wf.config["n"]
        wf.job("make", output="shared", shell=f"echo {n} > shared")
        wf.job("link", input="shared", output=f"link{n}", shell="ln -s shared {output}")
        wf.job("read", input=f"link{n}", output=f"copy{n}",
               shell="echo {output} >> ran; cp {input} {output}")
    """)
    for n in "121":
        assert "Keeping" not in project.run("--set", f"n={n}").text
    assert project.lines("ran") == ["copy1", "copy2"]


def test_a_job_that_died_with_its_run_is_in_no_other_run_s_way(project):
    project.workflow("""
        n = wf.config["n"]
        wf.job("fit", output="out", shell=f"touch began; echo {n} > out; [ {n} = 2 ] || sleep 60")
    """)
    run = project.start("--set", "n=1")
    until((project / "began").exists)
    run.kill()
    for worker in project.workers():
        worker.kill()
    until(lambda: not project.kill_processes())
    project.run("--set", "n=2")
    assert project.read("out") == "2\n"


def test_another_configuration_s_job_that_is_still_out_makes_no_result_stale(project):
    project.workflow("""
        n = wf.config["n"]
        wf.job("fit", output=f"out{n}", shell=f"echo {n} >> ran; touch began{n} out{n}; "
               f"until [ -e go{n} ]; do sleep 0.02; done")
    """)
    project.write("go1")
    project.run("--set", "n=1")
    run = project.start("--set", "n=2")
    until((project / "began2").exists)
    run.kill()
    assert "Nothing to do" in project.run("--set", "n=1").text
    project.write("go2")
    project.run("--set", "n=2")
    assert project.lines("ran") == ["1", "2"]


@pytest.mark.parametrize("detour", [[], ["out=B"]], ids=["renamed", "another configuration"])
def test_a_temporary_folder_that_came_out_the_same_is_remembered_as_such(project, detour):
    project.workflow("""
        out = wf.config.get("out", "A")
        wf.job(wf.config.get("name", "part"), output=temp(directory(f"{out}/part")),
               shell="mkdir {output}; echo {output} > {output}/n")
        wf.job("member", input=f"{out}/part/n", output=f"{out}/member", shell="cp {input} {output}")
        wf.job("whole", input=f"{out}/part", output=f"{out}/whole", shell="ls {input} > {output}")
    """)
    project.run()
    project.run("--force", "whole")
    for setting in detour:
        project.run("--set", setting)
    for _ in range(2):
        assert "Nothing to do" in project.run("--set", "name=part" + "s" * (not detour)).text

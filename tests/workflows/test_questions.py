"""What a run asks, what it does with the answer, and when it has no need to ask."""

import json
import os
import shlex
import subprocess
import sys
import time

import pytest
from support.project import until


def ran(project, *arguments, **options):
    project.write("ran")
    project.run(*arguments, **options)
    return sorted(project.lines("ran"))


def asked(project, *arguments):
    """What a run says as it stops, having started nothing."""
    project.write("ran")
    text = project.run(*arguments, expect=2).stderr
    assert "only you can say" in text and project.lines("ran") == []
    return text


def kept(project):
    return [path.read_text() for path in project.path.rglob("*.kept-*")]


class TestOutputsWithNoRecord:
    @pytest.fixture(autouse=True)
    def workflow(self, project):
        project.workflow("""
            n = wf.config.get("n", 3)
            wf.rule("make", output="{x}.rows", shell=f"echo make >> ran; seq {n} > {{output}}")
            wf.rule("count", input="a.rows", output="count",
                    shell="echo count >> ran; wc -l < {input} > {output}")
            wf.rule("other", output="other", priority=9,
                    shell="echo other >> ran; test ! -e stop; touch other")
            wf.target("count", "other")
        """)
        project.write("a.rows", "1\n")

    @pytest.mark.parametrize(
        "line, jobs, count, aside",
        [(-2, ["count", "other"], "1\n", []), (-1, ["count", "make", "other"], "4\n", ["1\n"])],
    )
    def test_either_command_that_is_given_works_for_good(self, project, line, jobs, count, aside):
        text = asked(project, "--set", "n=4", "-j", 1)
        assert "make[x=a]: a.rows has no record" in text
        program, command, *words = shlex.split(text.splitlines()[line].partition(":")[2])
        assert (program, command) == ("jobyard", "run")
        assert ran(project, *words) == jobs
        assert (project.read("count"), kept(project)) == (count, aside)
        assert ran(project, "--set", "n=4") == []

    def test_the_dry_run_and_why_know_it(self, project):
        assert asked(project, "-n").endswith("jobyard run --remake\n")
        plan = json.loads(project.run("-n", "--json", expect=2).stdout)
        question = {"job": "make[x=a]", "topic": "no_record", "detail": "a.rows has no record"}
        assert plan["questions"] == [question]
        assert project.json("why", "a.rows")["jobs"][0]["question"] == question
        assert "Would run 3 jobs" in project.run("-n", "--remake").stdout
        assert "Would run 2 jobs" in project.run("-n", "--keep").stdout
        asked(project)

    def test_a_script_is_asked_too(self, project):
        script = project.read("workflow.py") + "import sys; wf.run(keep='keep' in sys.argv)"
        project.write("script.py", script)
        call = {"cwd": project.path, "env": project.env, "capture_output": True, "text": True}
        reply = subprocess.run([sys.executable, "script.py"], **call)
        assert reply.returncode == 2 and "keep=True" in reply.stderr
        assert subprocess.run([sys.executable, "script.py", "keep"], **call).returncode == 0
        assert project.read("count") == "1\n"

    def test_force_answers_for_one_job(self, project):
        project.write("other")
        assert "a.rows" not in asked(project, "--force", "make")
        assert ran(project, "--force", "make", "--keep") == ["count", "make"]
        assert "do not go together" in project.run("--keep", "--remake", expect=2).stderr

    def test_remake_holds_until_the_job_has_run(self, project):
        project.write("stop")
        assert ran(project, "--remake", "-j", 1, expect=1) == ["other"]
        (project / "stop").unlink()
        assert ran(project) == ["count", "make", "other"]

    def test_an_answer_changes_nothing_that_was_not_asked(self, project):
        project.run("--keep")
        assert ran(project, "--remake") == []
        assert ran(project, "--keep", "--set", "n=5") == ["count", "make"]


def test_a_question_that_a_growing_graph_meets_stops_the_run_and_is_asked_again(project):
    project.workflow("""
        wf.rule("list", output="names", decides=True, shell="echo list >> ran; echo a b > names")
        wf.rule("part", output="{x}.part", shell="echo {wildcards.x} >> ran; echo whole > {output}")
        def parts(w):
            return [f"{name}.part" for name in wf.outputs_of("list")[0].read_text().split()]
        wf.rule("join", input=parts, output="all", shell="cat {input} > all")
    """)
    project.write("a.part", "cut\n")
    text = project.run(expect=2).stderr
    assert "a.part has no record" in text and "jobyard run --remake" in text
    assert project.lines("ran") == ["list"] and not (project / "all").exists()
    asked(project)
    assert ran(project, "--remake") == ["a", "b"]
    assert "cut" not in project.read("all") and kept(project) == ["cut\n"]


def test_a_state_folder_that_is_deleted_under_a_run_leaves_nothing_half_written_in_use(project):
    project.workflow("""
        wf.job("a", output="a", shell="echo 1 > a; until [ -e go ]; do sleep 0.05; done")
        wf.job("b", input="a", output="b", shell="cp a b")
    """)
    run = project.start()
    until(lambda: project.lines("a"))
    (project / ".jobyard").rename(project.path.parent / "deleted")
    assert "may still be writing" in run.finish(1)
    assert "a has no record" in asked(project)


class TestSourcesThatHaveGone:
    @pytest.fixture(autouse=True)
    def built(self, project):
        project.write("books/a.txt", "a\n")
        project.write("books/b.txt", "b\n")
        project.write("title", "title\n")
        project.workflow("""
            books = glob_wildcards("books/{book}.txt").book
            wf.rule("count", input="books/{book}.txt", output=temp("{book}.n"),
                    shell="echo count >> ran; cp {input} {output}")
            wf.rule("head", input="title", output="head", shell="head -1 title > head")
            wf.rule("total", input=["head", expand("{book}.n", book=books)], output="total",
                    shell="echo total >> ran; cat {input} > total")
        """)
        project.run()

    def unmount(self, project):
        (project / "books").rename(project / "disk")
        (project / "books").mkdir()

    def test_a_kept_result_stays_and_is_current_when_they_are_back(self, project):
        self.unmount(project)
        assert "total: folder books is missing or empty" in asked(project)
        assert ran(project, "--keep") == ran(project) == []
        (project / "disk").replace(project / "books")
        assert ran(project) == []
        assert project.read("total") == "title\na\nb\n"

    def test_it_is_replaced_if_the_user_says_so(self, project):
        self.unmount(project)
        assert ran(project, "--remake") == ["total"]
        assert ran(project) == [] and project.read("total") == "title\n"

    def test_a_further_change_is_asked_about_even_in_mid_run(self, project):
        self.unmount(project)
        project.run("--keep")
        project.write("title", "title\nwhich leaves the head the same\n")
        assert ran(project) == []
        project.write("title", "new\n")
        asked(project)
        assert project.read("head") == "new\n"
        assert ran(project, "--keep") == ran(project) == []
        assert project.read("total") == "title\na\nb\n"

    def test_links_that_lead_nowhere_count_as_gone(self, project):
        self.unmount(project)
        os.symlink("/no/such/disk/c.bin", project / "books/c.bin")
        asked(project)

    def test_one_file_among_others_is_an_ordinary_change(self, project):
        (project / "books/a.txt").unlink()
        assert ran(project) == ["count", "total"]

    def test_sources_that_have_moved_are_too(self, project):
        (project / "books").rename(project / "texts")
        project.write("workflow.py", project.read("workflow.py").replace("books/", "texts/"))
        assert "total" not in ran(project)


@pytest.mark.parametrize(
    "earlier",
    [
        'wf.job("fetch", output=directory("data"), shell="mkdir -p data/raw; touch data/raw/a")',
        'wf.job("fetch", output="data/raw/a", shell="touch data/raw/a")',
    ],
)
def test_sources_that_have_gone_are_asked_about_though_a_rule_once_made_them(project, earlier):
    project.workflow(earlier)
    project.run()
    project.workflow("""
        import glob
        wf.rule("unpack", input="{s}.tar", output=temp(directory("data/{s,r.w}")), shell="false")
        wf.job("sum", input=glob.glob("data/raw/*"), output="sum", shell="echo {input} > sum")
        wf.target("sum")
    """)
    project.run()
    (project / "data").rename(project / "disk")
    assert "data/raw is missing" in asked(project)


def test_a_new_program_is_not_mixed_with_a_result_that_cannot_be_made_again(project, tmp_path):
    (program := tmp_path / "env/bin/aligner").parent.mkdir(parents=True)
    program.write_text("#!/bin/sh\necho 1\n")
    program.chmod(0o755)
    project.env["PATH"] = f"{program.parent}:{project.env['PATH']}"
    for name in "a.fq", "b.fq":
        project.write(name)
    project.workflow("""
        wf.rule("align", input="{s}.fq", output="{s}.bam", shell="aligner > {output}")
        wf.rule("joint", input=["a.bam", "b.bam"], output="joint", shell="cat {input} > joint")
    """)
    project.run()
    (project / "a.fq").unlink()
    program.write_text("#!/bin/sh\necho 22\n")
    assert "program aligner changed, but a.bam cannot be made" in asked(project, "--remake")
    project.run("--keep", "--force", "align")
    assert project.read("joint") == "1\n22\n"
    assert "Nothing to do" in project.run().stdout


def test_a_large_graph_that_was_up_to_date_is_asked_too(project):
    project.write("a.fq")
    project.workflow("""
        wf.rule("align", input="{s}.fq", output="{s}.bam", params={"k": open("k").read()},
                shell="echo {params.k} > {output}")
        wf.rule("use", input="a.bam", output="out/{n}", shell="touch {output}")
        wf.target(expand("out/{n}", n=range(1000)))
    """)
    project.write("k", "19")
    project.run("a.bam")
    for n in range(1000):
        project.write(f"out/{n}")
    (project / "a.fq").unlink()
    until(lambda: time.time() - (project / "a.bam").stat().st_ctime > 2)  # its stamp has settled
    project.run("--keep")
    project.write("k", "15")
    asked(project)


def test_a_detached_run_asks_before_it_lets_go(project):
    project.write("a")
    project.workflow('wf.job("a", output="a", shell="touch a")')
    assert "jobyard run --detach --keep" in project.run("--detach", expect=2).text


def test_the_answer_to_a_dry_run_is_a_real_run(project):
    project.write("a")
    project.workflow('wf.job("a", output="a", shell="touch a")')
    assert "jobyard run -q --keep" in asked(project, "-nq")


def test_a_folder_that_is_an_input_is_asked_about_when_it_is_empty(project):
    project.write("data/a")
    project.workflow('wf.rule("list", input="data", output="list", shell="ls data > list")')
    project.run()
    (project / "data/a").unlink()
    assert "folder data is empty" in asked(project)
    assert project.read("list") == "a\n"


class TestResultsThatCannotBeMadeAgain:
    @pytest.fixture(autouse=True, params=["{s}.sam", 'temp("{s}.sam")'], ids=["kept", "temporary"])
    def archived(self, project, request):
        for name in "a.fq", "b.fq", "genome":
            project.write(name, name + "\n")
        sam = request.param if "temp" in request.param else repr(request.param)
        project.workflow(f"""
            wf.rule("index", input="genome", output="index", shell="cp genome index")
            wf.rule(wf.config.get("name", "align"), input=["{{s}}.fq", "index"], output={sam},
                    params={{"k": wf.config.get("k", 19)}},
                    shell="echo {{wildcards.s}} >> ran; echo {{params.k}} > {{output}}")
            wf.rule("sort", input="{{s}}.sam", output="{{s}}.bam", shell="cp {{input}} {{output}}")
            wf.rule("joint", input=["a.bam", "b.bam"], output="joint", shell="cat ?.bam > joint")
        """)
        project.run()
        (project / "a.fq").rename(project / "archive")

    def test_nothing_is_asked_while_nothing_changes(self, project):
        assert ran(project) == ran(project, "--set", "name=map") == []
        (project / "index").unlink()
        assert ran(project) == []

    def test_old_and_new_are_mixed_only_if_the_user_says_so(self, project):
        text = asked(project, "--set", "k=15")
        assert "k changed from 19 to 15, but a.sam cannot be made without a.fq" in text
        assert "k changed" in project.jobyard("why", "align[s=a]", "--set", "k=15").stdout
        assert "bring back" in asked(project, "--set", "k=15", "--remake")
        assert ran(project, "--set", "k=15", "--keep") == ["b"]
        assert ran(project, "--set", "k=15") == []
        asked(project, "--set", "k=11")
        (project / "archive").rename(project / "a.fq")
        assert ran(project, "--set", "k=15") == ["a"]
        assert project.read("joint") == "15\n15\n"

    def test_a_shared_input_that_is_to_change_is_asked_about_first_and_once(self, project):
        project.write("genome", "new\n")
        assert "input index is to change" in asked(project)
        assert ran(project, "--keep") == ["b"]
        assert ran(project) == []

    def test_a_target_is_asked_about_too(self, project):
        asked(project, "--set", "k=15", "a.bam")

    def test_touch_keeps_them(self, project):
        project.run("--set", "k=15", "--touch")
        assert ran(project, "--set", "k=15") == []

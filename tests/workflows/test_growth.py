"""Graphs whose later jobs are decided by an earlier job's output."""

import signal

import pytest
from support.project import until

from jobyard.system.files import remove

RULES = """
def logged(command):
    return "echo $JOBYARD_JOB >>ran; " + command

wf.rule("index", output=temp("index"), shell=logged("echo ix >{output}"))
wf.rule("early", input="index", output="early", shell=logged("cp {input} {output}"))
wf.rule("split", input="in/{s}", output=temp(directory("chunks/{s}")), decides=True,
        shell=logged("mkdir {output}; for w in $(cat {input}); do echo $w >{output}/$w.txt; done"))
wf.rule("shout", input=["chunks/{s}/{w}.txt", "index"], output=temp("loud/{s}/{w}"),
        shell=logged("while [ -e gate-{wildcards.w} ]; do sleep 0.05; done; "
                     "tr a-z A-Z <{input[0]} >{output}"))
wf.rule("gather", input=parts, output="out/{s}", shell=logged("cat /dev/null {input} >{output}"))
wf.target("early", "out/a", "out/b")
"""
GROWING = """
def parts(wildcards):
    folder = wf.outputs_of("split", s=wildcards.s)[0]
    return expand("loud/{s}/{w}", s=wildcards.s, w=glob_wildcards(folder / "{w}.txt").w)
"""
STATIC = """
def parts(wildcards):
    words = sorted(open(f"in/{wildcards.s}").read().split())
    return expand("loud/{s}/{w}", s=wildcards.s, w=words)
"""


@pytest.fixture
def growing(project):
    project.write("in/a", "x y")
    project.write("in/b", "p q r")
    project.workflow(GROWING + RULES)
    return project


def files(project):
    found = (path for path in project.path.rglob("*") if path.is_file())
    return {
        name: path.read_text()
        for path in found
        if not (name := str(path.relative_to(project.path))).startswith((".", "ran", "workflow"))
    }


def test_an_interrupted_growing_graph_equals_its_static_twin(growing):
    ends = []
    for source in GROWING, STATIC:
        growing.workflow(source + RULES)
        growing.write("gate-q")
        run = growing.start("-j", 2)
        until(lambda: {"gather[s=a]", "shout[s=b,w=q]"} <= set(growing.lines("ran")))
        run.signal(signal.SIGKILL)
        run.process.wait()
        (growing / "gate-q").unlink()
        growing.run("-j", 2)
        assert "Nothing to do" in growing.run().text
        ends.append((files(growing), sorted(growing.lines("ran")), growing.states()))
        for name in ".jobyard", "ran", "early", "out":
            remove(str(growing / name))
    assert ends[0] == ends[1]
    made, ran, _ = ends[0]
    assert made["out/b"] == "P\nQ\nR\n" and len(ran) == len(set(ran)) == 11
    assert set(made) == {"in/a", "in/b", "early", "out/a", "out/b"}


def test_a_dry_run_says_what_is_not_known_and_a_change_replans_only_its_part(growing):
    text = growing.run("-n").text
    assert "gather[s=a]: its inputs are not known until split[s=a] is done" in text
    assert "Further jobs are not known until split[s=a]" in text and "shout" not in text
    assert "not known until split[s=b]" in growing.jobyard("why", "out/b").text
    assert "[11/11]" in growing.run("-v").text
    assert "up to date" in growing.jobyard("why", "shout[s=b,w=q]").text
    assert "shout[s=a,w=x]" in growing.jobyard("graph").text

    growing.write("ran")
    growing.write("in/a", "x z")
    growing.run()
    assert growing.read("out/a") == "X\nZ\n"
    assert sorted(growing.lines("ran")) == [
        "gather[s=a]",
        "index",
        "shout[s=a,w=x]",
        "shout[s=a,w=z]",
        "split[s=a]",
    ]
    assert "shout[s=a,w=y]" not in growing.states()


def test_an_edit_to_a_rule_of_found_jobs_is_seen_though_the_deciding_files_are_gone(growing):
    growing.run()
    growing.workflow(GROWING + RULES.replace("tr a-z A-Z", "tr a-z b-z"))
    assert "shout[s=a,w=x]: its code changed" in growing.run("-n").text
    growing.run()
    assert growing.read("out/a") == "y\nz\n"
    growing.workflow(GROWING.replace('.txt").w)', '.txt").w[:1])') + RULES)
    growing.run()
    assert growing.read("out/b") == "P\n" and not list((growing / "chunks").iterdir())


def test_decisions_nest_give_parameters_and_may_find_nothing(project):
    project.workflow("""
        wf.rule("names", output="names", decides=True, shell="echo 2 0 >{output}")
        wf.rule("items", output="items/{n}", decides=True, shell="seq {wildcards.n} >{output}")
        wf.rule("item", output="item/{i}", shell="echo {wildcards.i} >>ran; echo i >{output}")

        def items(wildcards):
            try:
                names = wf.outputs_of("names")[0].read_text().split()
            except Exception:
                return "never"
            lists = wf.outputs_of("items", n=names)
            return [f"item/{i}" for one in lists for i in one.read_text().split()]

        wf.job("all", input=items, output="all", shell="echo {params.n} {input} >{output}",
               params={"n": lambda w: wf.outputs_of("names")[0].read_text().strip()})
    """)
    project.run()
    assert project.read("all") == "2 0 item/1 item/2\n"
    project.run("--force", "names", "--force", "item")
    assert sorted(project.lines("ran")) == ["1", "1", "2", "2"]
    assert "no job, rule or output matches 'itme'" in project.run("--force", "itme", expect=2).text


@pytest.mark.parametrize(
    ("returned", "extra", "words"),
    [
        ('"nowhere"', "", "needs the input 'nowhere', which does not exist"),
        ("1 / 0", "", "workflow.py:4: ZeroDivisionError"),
        ('"last"', "", "the jobs form a cycle: gather needs last needs gather"),
        ('"p/1"', 'wf.job("late", input="p/2", after="piece")', "only found during the run"),
    ],
)
def test_a_fault_that_shows_in_mid_run_fails_that_job_and_is_refused_next_time(
    project, returned, extra, words
):
    project.workflow(f"""
        wf.rule("split", output="list", decides=True, shell="touch {{output}}")
        wf.rule("piece", output="p/{{n}}", shell="touch {{output}}")
        wf.rule("gather", input=lambda w: wf.outputs_of("split") and {returned}, output="all",
                shell="touch {{output}}")
        wf.rule("last", input="all", output="last", shell="touch {{output}}")
        {extra}
    """)
    assert words in project.run(expect=1).text
    assert project.states()["split"] == "done" and project.states()["gather"] == "failed"
    assert words.partition(":")[0] in project.run(expect=2).text


@pytest.mark.parametrize(
    ("use", "words"),
    [
        ('lambda w: wf.outputs_of("plain")', "Give it decides=True"),
        ('lambda w: wf.outputs_of("spilt")', "Did you mean 'split'?"),
        ('lambda w: wf.outputs_of("split")', "no value for {s}"),
        ('wf.outputs_of("split", s=1)', "outside a function of the wildcards"),
    ],
)
def test_a_wrong_question_is_explained(project, use, words):
    project.workflow(f"""
        wf.rule("split", output="{{s}}.list", decides=True, shell="touch {{output}}")
        wf.rule("plain", output="plain", shell="touch {{output}}")
        wf.job("all", input={use})
    """)
    text = project.run(expect=2).text
    assert words in text and "workflow.py:4" in text


def test_after_can_name_a_rule_whose_jobs_are_found_during_the_run(project):
    project.workflow("""
        wf.job("late", after="piece", shell="ls p >> seen")
        wf.rule("split", output="list", decides=True, shell="touch {output}")
        wf.rule("piece", output="p/{n}", shell="touch {output}")
        wf.job("gather", input=lambda w: wf.outputs_of("split") and ["p/1", "p/2"], shell="true")
    """)
    project.run("late")
    assert "Nothing to do" in project.run().text and project.lines("seen") == ["1", "2"]


def test_found_jobs_that_run_again_are_counted_once(project):
    project.workflow("""
        wf.rule("list", output="list", decides=True, shell=f"seq {wf.config['n']} > list")
        wf.rule("part", input="list", output="{n}.part", shell="cp list {output}")
        def parts(_):
            return expand("{n}.part", n=wf.outputs_of("list")[0].read_text().split())
        wf.job("gather", input=parts)
    """)
    project.run("--set", "n=2")
    assert "[5/5] done gather" in project.run("-v", "--set", "n=3").text

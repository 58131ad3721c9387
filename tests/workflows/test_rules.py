"""Which jobs a workflow's rules and targets lead to."""

import os

import pytest

from jobyard import JobyardError, expand, glob_wildcards


def planned(project, *arguments):
    return [job["id"] for job in project.json("run", "-n", *arguments)["jobs"]]


def test_wildcards_chain_rules_together(project):
    project.write("books/isles.txt", "a b c")
    project.write("books/the abyss.txt", "d e")
    project.workflow("""
        books = glob_wildcards("books/{book}.txt").book
        wf.rule("count", input="books/{book}.txt", output="counts/{book}.txt",
                shell="wc -w < {input} > {output}")
        wf.rule("total", input=expand("counts/{book}.txt", book=books), output="total.txt",
                shell="cat {input} | awk '{n += $1} END {print n}' > {output}")
    """)
    project.run()
    assert project.read("total.txt") == "5\n"
    assert set(project.jobs()) == {"count[book=isles]", "count[book=the abyss]", "total"}


def test_constraints_choose_between_rules(project):
    project.workflow(r"""
        wf.rule("digits", output=r"{name,\d{1,3}}.txt", shell="touch {output}")
        wf.rule("letters", output="{name}.txt", constraints={"name": "^[a-z]+$"}, shell="true")
        wf.target("12.txt", "ab.txt")
    """)
    assert planned(project) == ["digits[name=12]", "letters[name=ab]"]


def test_a_rule_whose_input_cannot_be_had_is_passed_over_with_all_that_it_needed(project):
    project.write("a.csv")
    project.workflow("""
        wf.rule("schema", output="{x}.schema", shell="touch {output}")
        wf.rule("from_xml", input=["{x}.schema", "{x}.xml"], output="{x}.out", shell="true")
        wf.rule("from_csv", input="{x}.csv", output="{x}.out", shell="true")
    """)
    assert planned(project, "a.out") == ["from_csv[x=a]"]


def test_a_source_may_match_an_output_pattern(project):
    project.write("a.txt")
    project.workflow('wf.rule("sort", input="{x}.txt", output="{x}.sorted.txt", shell="true")')
    assert planned(project, "a.sorted.sorted.txt") == ["sort[x=a]", "sort[x=a.sorted]"]


def test_the_most_exact_output_of_a_rule_gives_the_wildcards(project):
    project.workflow('wf.rule("fit", output=["{x}.txt", "{x}.log.txt"], shell="true")')
    assert planned(project, "a.log.txt", "a.txt") == ["fit[x=a]"]


def test_paths_are_one_file_however_they_are_spelt(project):
    project.env["HOME"] = str(project.path)
    project.workflow("""
        from pathlib import Path
        wf.rule("a", output="./out//a", shell="true")
        wf.rule("b", input=[Path("out/a").absolute(), "~/out/a"], output="~/b", shell="true")
    """)
    assert planned(project, "b/") == ["a", "b"]
    assert planned(project, "./out/a") == ["a"]
    assert planned(project, project / "b") == ["a", "b"]


class TestTargets:
    @pytest.fixture(autouse=True)
    def workflow(self, project):
        project.workflow("""
            wf.rule("draw", output="{x}-{y}.dat", shell="touch {output}")
            wf.rule("plot", input="{x}-{y}.dat", output="{x}-{y}.png", shell="touch {output}")
            wf.rule("unused", output="{x}.pdf", shell="touch {output}")
            wf.rule("extra", output="extra.txt", shell="touch {output}")
            wf.job("hello", shell="echo hello")
            wf.target(["a-1.png"], "b-2.dat")
        """)

    def test_default(self, project):
        assert planned(project) == ["hello", "draw[x=a,y=1]", "plot[x=a,y=1]", "draw[x=b,y=2]"]

    def test_rule(self, project):
        assert planned(project, "draw", "extra") == ["draw[x=a,y=1]", "draw[x=b,y=2]", "extra"]

    def test_job_id(self, project):
        assert planned(project, r"draw[x=c\,d,y=3]") == [r"draw[x=c\,d,y=3]"]

    def test_rule_without_jobs(self, project):
        assert "workflow.py:4: rule 'unused' has wildcards" in project.run("unused", expect=2).text

    @pytest.mark.parametrize("typed, meant", [("helo", "hello"), ("a-1.pgn", "a-1.png")])
    def test_misspelt(self, project, typed, meant):
        assert f"Did you mean '{meant}'?" in project.run(typed, expect=2).text


class TestAfter:
    @pytest.fixture(autouse=True)
    def workflow(self, project):
        project.workflow("""
            wf.job("announce", shell="ls *.part >> seen", after="part")
            wf.job("third", shell="true", after=["part[n=3]"])
            wf.rule("part", output="{n}.part", params={"v": wf.config.get("v", 1)},
                    shell="echo {params.v} > {output}")
            wf.target("1.part", "2.part")
        """)

    def test_waits_for_every_job_of_a_rule_and_reruns_on_a_new_result(self, project):
        project.run()
        assert project.lines("seen") == ["1.part", "2.part", "3.part"]
        project.run("--force", "part")
        assert len(project.lines("seen")) == 3
        project.run("--set", "v=2")
        assert len(project.lines("seen")) == 6

    def test_holds_when_the_job_is_the_only_target(self, project):
        assert planned(project, "third") == ["part[n=3]", "third"]
        *parts, last = planned(project, "announce")
        assert (sorted(parts), last) == (["part[n=1]", "part[n=2]", "part[n=3]"], "announce")


@pytest.mark.parametrize(
    "body",
    [
        """
        wf.rule("step", input=lambda w: [f"{int(w.n) - 1}.out"] if int(w.n) else [],
                output=temp("{n}.out"), shell="touch {output}")
        wf.target("19999.out")
        """,
        """
        for n in reversed(range(20_000)):
            wf.job(f"step{n}", shell="true", after=[f"step{n - 1}"] if n else [])
        """,
    ],
    ids=["files", "after"],
)
def test_a_chain_may_be_very_deep(project, body):
    project.workflow(body)
    assert "Would run 20,000 jobs." in project.run("-n", "-q").stdout


def test_expand():
    assert expand("{a}/{b}", a=[1, 2], b="xy") == ["1/xy", "2/xy"]
    assert expand(["{a}.x", "{a}.y"], a=iter("pq")) == ["p.x", "q.x", "p.y", "q.y"]
    assert expand("{a}/{{b}}", a={2, 1}) == ["1/{b}", "2/{b}"]


def test_glob_wildcards(project, monkeypatch):
    monkeypatch.chdir(project.path)
    for name in "in/b/2.fq", "in/a/1.fq", "in/a/.hidden.fq", "in/a/x.fq":
        project.write(name)
    os.symlink("..", "in/a/loop")
    samples, lanes = found = glob_wildcards(r"in/{sample}/{index,\d}.fq")
    assert (samples, lanes) == (found.sample, found.index) == (["a", "b"], ["1", "2"])
    assert glob_wildcards("in/{x}.fq").x == ["a/1", "a/x", "b/2"]
    assert glob_wildcards("in/{x}.bam").x == []
    with pytest.raises(JobyardError, match="there is no folder 'inn'"):
        glob_wildcards("inn/{x}")

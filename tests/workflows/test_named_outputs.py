"""A job depends on the outputs of others that its command names, though it declares none."""

import pytest

PARTS = """
    wf.rule("part", input="{s}.in", output="parts/{s}.txt",
            shell="sleep 0.2; head -n1 {input} > {output}")
    wf.target(expand("parts/{s}.txt", s=list(wf.config.get("samples", "ab"))))
"""
SNAKEFILE = """
rule all:
    input: "sum", "table"
rule sum:
    output: "sum"
    params: table="./table"
    shell: "cat {params.table} > {output}"
rule table:
    input: "a.in"
    output: "table"
    shell: "sleep 0.2; head -n1 {input} > {output}"
"""
CHECKPOINT = """
rule all:
    input: "sum.in", "index"
checkpoint split:
    output: "list"
    shell: "echo x > list"
rule index:
    output: "index"
    shell: "cat *.in > index"
rule each:
    input: "index"
    output: "res/{s}"
    shell: "cp index {output}"
rule gather:
    input: lambda w: expand("res/{s}", s=open(checkpoints.split.get().output[0]).read().split())
    output: "sum.in"
    shell: "cat {input} > {output}"
"""


@pytest.fixture
def project(project):
    for name in "abc":
        project.write(f"{name}.in", f"{name}\n")
    return project


def ran(project, *arguments):
    """The jobs that a run starts."""
    before = len(project.history()) if (project / ".jobyard").exists() else 0
    project.run(*arguments)
    attempts = sorted(project.history(), key=lambda one: one["started"])
    return [one["job"] for one in attempts[before:]]


def steps(project, file):
    return {step["job"]: step for step in project.json("provenance", file)["steps"]}


@pytest.mark.parametrize(
    "reader",
    [
        'shell="cat made/table > sum"',
        'shell="cd made && sort < ./table > ../sum"',
        'shell="cat {params.p} > sum", params={"p": "made/table"}',
        'shell="cat made/{table,table} | uniq > sum"',
        'shell="cat made/t*e > sum"',
        'shell="cat */table > sum"',
    ],
)
@pytest.mark.parametrize("output", ['"made/table"', 'directory("made")'])
def test_it_waits_for_the_output_and_reruns_when_that_differs(project, reader, output):
    project.workflow(f"""
        wf.job("sum", output="sum", {reader})
        wf.job("table", input="a.in", output={output},
               shell="mkdir -p made; sleep 0.1; head -n1 a.in > made/table")
    """)
    assert ran(project, "-j2") == ["table", "sum"]
    project.write("a.in", "a\nmore\n")
    assert ran(project) == ["table"]
    project.write("a.in", "new\n")
    assert ran(project) == ["table", "sum"] and project.read("sum") == "new\n"


def test_a_snakefile(project):
    pytest.importorskip("snakemake")
    project.write("Snakefile", SNAKEFILE)
    project.run("-j2")
    project.write("a.in", "new\n")
    project.run("-j2")
    assert project.read("sum") == "new\n"
    assert "Nothing to do" in project.run().text


def test_a_function_that_is_given_its_name_and_a_script_that_a_job_writes(project):
    project.workflow("""
        @wf.rule("copy", output="copy", params={"script": "step.sh"})
        def copy(job):
            job.output[0].write_text(open(job.params.script).read())

        wf.job("call", output="said", shell="sh step.sh > said")
        wf.job("write", input="a.in", output="step.sh", shell="echo echo $(cat a.in) > step.sh")
        wf.target("copy", "said")
        wf.target("step.sh")
    """)
    project.run("-j1")
    project.write("a.in", "new\n")
    project.run("-j1")
    assert (project.read("said"), project.read("copy")) == ("new\n", "echo new\n")


def test_a_pattern_gains_and_loses_a_match_and_provenance_follows_it(project):
    project.workflow(PARTS + '    wf.job("sum", output="sum", shell="cat parts/*.txt > sum")')
    project.run("-j4")
    assert project.lines("sum") == ["a", "b"]
    assert ran(project, "--set", "samples=abc") == ["part[s=c]", "sum"]
    assert project.lines("sum") == ["a", "b", "c"]
    found = steps(project, "sum")
    assert [one["path"] for one in found["sum"]["inputs"]] == [f"parts/{s}.txt" for s in "abc"]
    assert len(found) == 4 and not found["sum"]["own_files"]
    assert ran(project) == ran(project, "sum") == ran(project, "sum", "parts/a.txt") == []
    (project / "parts/c.txt").unlink()
    reasons = [job["reason"] for job in project.json("run", "-n")["jobs"]]
    assert reasons == ["the output parts/*.txt has lost a match"]


def test_other_targets_rerun_nothing(project):
    project.workflow(PARTS + '    wf.job("sum", output="sum", shell="cat parts/a.txt > sum")')
    project.run()
    assert ran(project, "sum") == ran(project, "sum", "parts/a.txt") == ran(project) == []
    assert list(steps(project, "sum")) == ["part[s=a]", "sum"]
    project.write("a.in", "new\n")
    assert "it reruns if part[s=a] has a new result" in project.jobyard("why", "sum").stdout
    assert ran(project, "parts/a.txt") == ["part[s=a]"]
    for targets in (), ("sum",):
        reasons = [job["reason"] for job in project.json("run", "-n", *targets)["jobs"]]
        assert len(reasons) == 1 and reasons[0].endswith("parts/a.txt changed")


def test_a_temporary_one_stays_for_it_and_is_made_again(project):
    body = """
        wf.job("index", input="a.in", output=[temp("index"), "flag"], shell="tee {output} < a.in")
        wf.job("first", input="index", output="first", shell="cp index first")
        wf.job("use", input="first", output="used", shell="cat %s > used")
    """
    project.workflow(body % "index")
    assert ran(project) == ["index", "first", "use"] and not (project / "index").exists()
    assert ran(project) == []
    project.workflow(body % "index index")
    assert ran(project) == ["index", "use"] and project.lines("used") == ["a", "a"]


def test_no_job_waits_for_itself_or_reruns_for_what_it_writes(project):
    project.write("add.sh", 'date +%N >> "$1"')
    project.workflow("""
        wf.job("create", output="rows.db", shell="echo head > rows.db")
        wf.job("load", after="create", output="loaded.txt", shell="sh add.sh rows.db > {output}")
        wf.job("last", input="loaded.txt", output="last.txt", shell="date +%N > {output}")
        wf.job("one", output="one.x", shell="cat two.x *.x > {output} || date +%N > {output}")
        wf.job("two", output="two.x", shell="cat one.x > {output} || date +%N > {output}")
        wf.job("write", output=pipe("p"), shell="cat read.y || true; echo piped > p")
        wf.job("read", input="p", output="read.y", shell="cat p > {output}")
    """)
    assert len(ran(project, "-j2")) == 7
    assert ran(project, "-j2") == [] and len(project.lines("rows.db")) == 2


def test_jobs_that_are_found_in_mid_run(project):
    project.workflow("""
        wf.job("list", output="list", decides=True, shell="echo x y > list")
        wf.job("table", input="a.in", output="table", shell="sleep 0.5; cp a.in table")
        wf.rule("each", output="{s}.res", shell="cat table > {output}")
        wf.job("all", output="all", shell="cat {input} > all", input=lambda _: expand(
            "{s}.res", s=wf.outputs_of("list")[0].read_text().split()))
    """)
    project.run("-j3")
    project.write("a.in", "new\n")
    project.run("-j3")
    assert project.lines("all") == ["new", "new"] and ran(project) == []


def test_the_cache_tells_its_versions_apart(project, tmp_path):
    project.workflow("""
        wf.job("table", input="a.in", output="table", shell="cp a.in table")
        wf.job("sum", output="sum", cache=True, shell="cat table > sum; echo >> count.log")
    """)
    for text in "a\n", "new\n", "a\n":
        project.write("a.in", text)
        project.run("--cache", tmp_path / "cache")
        assert project.read("sum") == text
    assert len(project.lines("count.log")) == 2


@pytest.mark.parametrize("targets", ["index all table", "outer index all table"])
@pytest.mark.parametrize("first", [(), ("list",)])
def test_it_does_not_wait_for_a_job_that_turns_out_to_need_it(project, targets, first):
    project.workflow("""
        wf.job("list", output="list", decides=True, shell="echo x y > list")
        wf.job("table", input="a.in", output="table.txt", shell="sleep 0.2; cp a.in table.txt")
        wf.job("index", output="index", shell="cat t*.txt > index; ls *.txt")
        wf.rule("each", input="index", output="{s}.res", shell="cat index > {output}")
        listed = lambda _: expand("{s}.res", s=wf.outputs_of("list")[0].read_text().split())
        wf.job("outer", input=listed, output="outer", shell="cat {input} > outer")
        wf.job("all", input=listed, output="all.txt", shell="cat {input} > all.txt")
    """)
    targets = targets.split()
    project.run(*first or targets)
    project.run("-j3", *targets)
    assert project.lines("all.txt") == ["a", "a"] and ran(project, *targets) == []
    project.write("a.in", "new\n")
    (project / "list").unlink()
    project.run("-j3", *targets)
    assert project.lines("all.txt") == ["new", "new"] and ran(project, *targets) == []


def test_a_declared_pattern_gains_a_match_that_is_not_declared(project):
    project.workflow(
        PARTS
        + """
    wf.job("sum", input=["parts/a.txt", "parts/b.txt"], output="sum", shell="cat parts/*.txt > sum")
    """
    )
    project.run()
    assert ran(project, "--set", "samples=abc") == ["part[s=c]", "sum"]
    assert project.lines("sum") == ["a", "b", "c"] and ran(project, "--set", "samples=abc") == []


def test_a_result_that_was_made_in_a_run_without_the_other_job(project):
    project.workflow(PARTS + '    wf.job("sum", output="sum", shell="cat parts/*.txt > sum")')
    project.run("parts/a.txt", "parts/b.txt")
    project.run("sum")
    project.write("a.in", "new\n")
    project.run("parts/a.txt")
    assert ran(project) == ["sum"] and project.lines("sum") == ["new", "b"]
    assert ran(project) == []


@pytest.mark.parametrize("reader", ["cat made/table", "cat made/t*"])
@pytest.mark.parametrize("output", ['"made/table"', 'directory("made")'])
def test_a_change_counts_whatever_the_targets_were_before(project, reader, output):
    project.workflow(f"""
        wf.job("sum", output="sum", shell="{reader} > sum")
        wf.job("table", input="a.in", output={output}, shell="mkdir -p made; cp a.in made/table")
        wf.job("other", output="other", shell="touch other")
    """)
    for targets in ["table"], ["sum"]:
        project.run(*targets)
    for number, targets in enumerate(
        [(), ("sum", "table"), (), ("sum", "table"), ("sum", "table")]
    ):
        project.write("a.in", f"{number}\n")
        project.run(*targets)
        assert project.read("sum") == f"{number}\n"
    assert ran(project, "sum") == ran(project) == []


def test_a_path_whose_job_has_run_alone(project):
    project.workflow(PARTS + '    wf.job("sum", output="sum", shell="cat parts/a.txt > sum")')
    project.run()
    project.write("a.in", "new\n")
    project.run("parts/a.txt")
    assert ran(project, "sum") == ["sum"] and project.read("sum") == "new\n"
    assert ran(project, "sum") == ran(project) == []


def test_targets_that_leave_out_a_later_job_a_temporary_file_or_a_database(project):
    project.write("add.sh", 'echo row >> "$1"')
    project.workflow("""
        wf.job("a", input="a.in", output="a.txt", shell="cp a.in a.txt")
        wf.job("b", input="b.in", output=[temp("b.txt"), "flag"], shell="tee {output} < b.in")
        wf.job("sum", output="sum", after="a", shell="cat *.txt > sum")
        wf.job("final", input="sum", output="final.txt", shell="cp sum final.txt")
        wf.job("create", output="rows.db", shell="echo head > rows.db")
        wf.job("load", output="loaded", shell="sh add.sh rows.db > loaded")
    """)
    project.run("-j2")
    for _ in range(2):
        assert ran(project, "sum", "load") == ran(project) == []
    assert project.lines("sum") == ["a", "b"] and project.lines("rows.db") == ["head", "row"]


def test_a_declared_file_in_an_output_folder_counts_alone(project):
    project.workflow("""
        wf.job("make", input=["a.in", "b.in"], output=directory("d"), shell="mkdir d; cp {input} d")
        wf.job("use", input="d/a.in", output="used", shell="cat d/a.in > used")
    """)
    project.run()
    project.write("b.in", "new\n")
    assert ran(project) == ["make"]


def test_the_cache_tells_apart_the_matches_whose_jobs_are_not_in_the_run(project, tmp_path):
    reader = '    wf.job("sum", output="sum", cache=True, shell="cat parts/*.txt > sum")'
    project.workflow(PARTS + reader)
    for text in "a", "new":
        project.write("a.in", f"{text}\n")
        project.run("parts/a.txt")
        (project / "sum").unlink(missing_ok=True)
        project.run("sum", "--cache", tmp_path / "cache")
        assert project.lines("sum") == [text]


def test_a_checkpoint_whose_output_has_gone_hides_which_job_is_the_later(project):
    pytest.importorskip("snakemake")
    project.write("Snakefile", CHECKPOINT)
    project.run()
    (project / "list").unlink()
    assert ran(project) == [] and project.lines("sum.in") == ["a", "b", "c"]


@pytest.mark.parametrize("declared", [[], ["parts/a.txt", "parts/b.txt"]])
def test_a_target_hides_no_lost_match_and_no_identical_rebuild(project, declared):
    project.workflow(f"""{PARTS}
    wf.job("sum", input={declared}, output="sum", shell="cat parts/*.txt > sum")
    """)
    project.run("--set", "samples=abc")
    project.write("c.in", "c\nmore\n")
    assert ran(project, "sum", "part", "--set", "samples=abc") == ["part[s=c]"]
    assert ran(project, "sum", "part") == ran(project, "sum") == []
    (project / "parts/c.txt").unlink()
    assert ran(project, "sum", "part") == ["sum"] and project.lines("sum") == ["a", "b"]
    assert ran(project) == []


def test_a_result_that_read_an_edited_output_as_a_source(project):
    project.workflow(PARTS + '    wf.job("sum", output="sum", shell="cat parts/a.txt > sum")')
    project.run("part")
    project.write("parts/a.txt", "half\n")
    project.run("sum")
    project.write("parts/a.txt", "a\n")
    assert ran(project) == ["sum"] and project.lines("sum") == ["a"]

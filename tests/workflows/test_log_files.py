"""`log=`: a failure shows its cause, and the log stays where it is."""

import pytest

FAILS = """
    wf.rule("tool", output="out/{s}", log={"main": "logs/{s}.txt", "unused": "logs/{s}.more"},
            retries=1, backoff=0, shell="sh tool.sh {attempt} 2>> {log.main}; touch {output}")
    wf.target("out/a b")
"""


def test_each_attempt_keeps_the_end_of_its_own_log(project):
    project.workflow(FAILS)
    project.write("tool.sh", 'seq 1000 >&2; echo "<corrupt> $1" >&2; exit 1')
    said = project.run(expect=1).text
    assert "end of logs/a b.txt:" in said and "| <corrupt> 2" in said and ".more" not in said
    assert "sh tool.sh 2 2>> 'logs/a b.txt'" in said
    assert len(project.lines("logs/a b.txt")) == 1001
    assert project.jobyard("logs", "--attempt", 1, "tool").stdout.endswith("1000\n<corrupt> 1\n")
    project.jobyard("report", "-o", "report.html")
    assert "&lt;corrupt&gt; 2" in project.read("report.html").replace("\\u0026", "&")

    project.write("tool.sh", "echo fine >&2")
    project.run()
    assert project.json("logs", "tool")["logs"][0]["log_ends"] == {"logs/a b.txt": "fine"}
    (project / "logs/a b.txt").unlink()
    project.workflow(FAILS.replace("logs/", "elsewhere/"))
    assert "Nothing to do" in project.run().stdout


def test_a_log_in_an_output_folder_stays_and_is_not_in_the_way_of_the_next_attempt(project):
    project.workflow("""
        import os
        @wf.job("tool", output=directory("out"), log="out/logs/tool.log")
        def tool(job):
            job.log[0].write_text("the reason")
            (job.output[0] / "part").touch()
            assert os.path.exists("go")
    """)
    assert "| the reason" in project.run(expect=1).text
    assert [path.name for path in (project / "out").rglob("*")] == ["logs", "tool.log"]
    assert list(project.path.glob(".jobyard/aside/*/out/part"))
    project.write("go")
    project.run()
    project.run("--force", "tool")
    assert [path.name for path in project.path.glob("out*")] == ["out"]


@pytest.mark.parametrize(
    "settings, message",
    [
        ('log="all.log", shell="true"', "the log 'all.log' lacks {s}"),
        ('log="{s}.{t}", shell="true"', "nothing gives a value to {t}"),
        ('log="{s}.in", input="{s}.in", shell="true"', "the log a.in is an input too"),
        ('shell="true > {log}"', 'Add log="PATH"'),
        ('log="{s}.log", shell="true > {log.typo}"', "{log.typo} has no value"),
    ],
)
def test_a_bad_log_is_refused_by_a_dry_run(project, settings, message):
    project.write("a.in")
    project.workflow(f'wf.rule("r", output="{{s}}.out", {settings})')
    said = project.run("-nq", "a.out", expect=2).stderr
    assert "workflow.py:2" in said and message in said


SIMULATE = """
    wf.rule("sim", input="raw", output=["result", directory("d")],
            shell="mkdir d; echo made | tee result >d/x")
    wf.rule("plot", input="result", output="plot", log=%r, shell="touch plot; : >{log}")
"""


@pytest.mark.parametrize("log", ["real", "raw", "result", "d/x", "here/result", "sub/../real"])
def test_a_log_cannot_be_another_jobs_file_under_any_name(project, log):
    project.write("real", "data")
    project.write("sub/file")
    (project / "raw").symlink_to("real")
    (project / "here").symlink_to(".")
    project.workflow(SIMULATE % log)
    said = project.run(expect=2).stderr
    assert f"the log {log} " in said and "of sim" in said
    assert project.read("raw") == "data" and not (project / "result").exists()


@pytest.mark.parametrize("log, why", [("1.out", "an output of old[n=1]"), ("raw", "protected")])
def test_a_log_cannot_be_a_file_from_outside_the_run(project, log, why):
    project.write("raw", "data\n")
    (project / "raw").chmod(0o444)
    project.workflow(f"""
        wf.rule("old", output="{{n}}.out", shell="echo data >{{output}}")
        wf.rule("new", output="new", log={log!r}, shell="touch new")
    """)
    project.run("1.out")
    assert why in project.run("new", expect=2).stderr
    assert project.read(log) == "data\n"


def test_a_log_of_a_job_that_is_found_in_mid_run_is_checked(project):
    project.write("1.raw", "data")
    project.workflow("""
        wf.rule("choose", input="1.raw", output="n", decides=True, shell="printf 1 >n")
        wf.rule("each", output="{n}.out", log="{n}.raw", shell="touch {output}")
        wf.rule("all", input=lambda _: open(wf.outputs_of("choose")[0]).read() + ".out",
                output="all", shell="touch all")
    """)
    assert "the log 1.raw is an input too" in project.run("all", expect=1).text
    assert project.read("1.raw") == "data"


def test_a_later_job_reads_a_log_that_is_an_output_too(project):
    for word in "one", "two":
        project.workflow(f"""
            wf.rule("a", output=["a", "a.log"], log="a.log", shell="touch a; echo {word} >{{log}}")
            wf.rule("b", input="a.log", output="b", shell="cp a.log b")
        """)
        assert "Ran 2 jobs" in project.run().stdout
        assert project.lines("b") == [word]

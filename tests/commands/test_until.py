"""`jobyard run --until`."""

from support.snakefiles import forked

CHAIN = """
wf.rule("a", output=temp("a/{s}"), shell="echo $JOBYARD_JOB >>ran; echo x >{output}")
wf.rule("b", input="a/{s}", output=temp("b/{s}"), shell="echo $JOBYARD_JOB >>ran; >{output}")
wf.rule("c", input="b/{s}", output="c/{s}", shell="echo $JOBYARD_JOB >>ran; cp {input} {output}")
wf.rule("aside", output="aside", shell="echo aside >>ran; touch aside")
wf.target("c/1", "c/2", "aside")
"""


def test_a_run_stops_at_the_step_and_the_next_goes_on_from_there(project):
    project.workflow(CHAIN)
    planned = project.json("run", "-n", "--until", "b/2", "--until", "a[s=1*")["jobs"]
    assert {job["id"] for job in planned} == {"a[s=1]", "a[s=2]", "b[s=2]"}
    project.run("--until", "b")
    assert sorted(project.lines("ran")) == ["a[s=1]", "a[s=2]", "b[s=1]", "b[s=2]"]
    assert (project / "b/1").exists() and not (project / "a/1").exists()
    project.run()
    assert sorted(project.lines("ran")[4:]) == ["aside", "c[s=1]", "c[s=2]"]
    assert not (project / "b/1").exists()


def test_the_step_is_one_of_the_targets_graph(project):
    project.workflow(CHAIN)
    project.run("c/7", "--until", "b")
    assert project.lines("ran") == ["a[s=7]", "b[s=7]"]
    assert "matches 'aside'" in project.run("c/7", "--until", "aside", expect=2).text


def test_a_step_behind_a_deciding_job_is_reached_and_not_passed(project):
    project.workflow("""
        def parts(wildcards):
            return expand("loud/{w}", w=open(wf.outputs_of("split")[0]).read().split())
        wf.rule("split", output="words", decides=True, shell="echo x y >words")
        wf.rule("shout", output="loud/{w}", shell="touch {output}")
        wf.rule("gather", input=parts, output="out", shell="touch out")
    """)
    assert "Did you mean" in project.run("--until", "gathr", expect=2).text
    assert not (project / "words").exists()
    project.run("--until", "shout")
    assert project.states() == {"shout[w=x]": "done", "shout[w=y]": "done"}
    assert not (project / "out").exists()


def test_a_snakefile_stops_at_a_step_behind_its_checkpoint(project):
    project.write(
        "Snakefile",
        """
def parts(wildcards):
    return expand("loud/{w}", w=open(checkpoints.split.get().output[0]).read().split())
rule gather:
    input: parts
    output: "out"
    shell: "touch out"
checkpoint split:
    output: "words"
    shell: "echo x y >words"
rule shout:
    output: "loud/{w}"
    shell: "touch {output}"
""",
    )
    reply = forked("jobyard", str(project.path), "run", "--until", "shout", env=project.env)
    assert reply.status == 0, reply.text
    assert (project / "loud/y").exists() and not (project / "out").exists()
    assert forked("jobyard", str(project.path), "run", env=project.env).status == 0
    assert sorted(one["job"] for one in project.history()) == [
        *("gather", "shout[w=x]", "shout[w=y]", "split")
    ]

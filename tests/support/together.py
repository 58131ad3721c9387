"""A group, a pipeline and a graph that grows, to be tried on any site."""

import textwrap

RULES = """
wf.rule("first", input="in", output=temp("first/{n}"), group="g", time="1m",
        shell=logged("cp {input} {output}"))
wf.rule("second", input=expand("first/{n}", n=[1, 2]), output="second", group="g",
        time="2m", retries=1, backoff=0,
        shell=logged("echo said {attempt}; cat {input} >{output}; [ {attempt} = 2 ]"))
wf.rule("third", input="second", output="third", group="g", time="1m",
        shell=logged("wc -l <{input} >{output}"))

wf.rule("write", input="in", output=[pipe("the stream"), "side"], retries=1, backoff=0,
        shell=logged("touch side; cat {input} >{output[0]}; [ {attempt} != 1 ]"))
wf.rule("sort", input="the stream", output="sorted",
        shell=logged("[ -p {input} ]; sort {input} >{output}"))

wf.rule("split", input="in", output=temp(directory("parts")), decides=True,
        shell=logged("mkdir parts; for w in $(cat in); do echo $w >parts/$w; done"))
wf.rule("join", output="joined", shell=logged("cat {input} >{output}"),
        input=lambda w: sorted(wf.outputs_of("split")[0].iterdir()))
"""


def workflow(project, body):
    """In it, `logged(command)` also notes each attempt in the file `ran`."""
    line = f"echo $JOBYARD_JOB $JOBYARD_ATTEMPT >>{project / 'ran'}; "
    project.workflow(f"logged = {line!r}.__add__\n" + textwrap.dedent(body))


def try_them(project, *site, seconds=180):
    """Pitfall 19, among other things."""
    project.write("in", "b\na\n")
    workflow(project, RULES)
    project.run(*site, seconds=seconds)
    made = [project.read(name).strip() for name in ("third", "sorted", "joined")]
    assert made == ["4", "a\nb", "a\nb"] and (project / "side").exists()
    assert not any((project / name).exists() for name in ("first/1", "the stream", "parts"))
    assert sorted(set(project.lines("ran")) - {"sort 1"}) == [
        *("first[n=1] 1", "first[n=2] 1", "join 1", "second 1", "second 2"),
        *("sort 2", "split 1", "third 1", "write 1", "write 2"),
    ]
    assert project.jobyard("logs", "second").stdout == "said 2\n"
    assert "Nothing to do" in project.run(*site).text
